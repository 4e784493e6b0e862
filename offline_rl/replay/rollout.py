"""What a policy remembers between its calls, for each row of a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from offline_rl.data.named import each, leaves
from offline_rl.errors import DivergedError, InputError


class Rollout:
    """The latest frames, and what is left of the planned chunk."""

    def __init__(self, frame_stack: int, chunk_length: int) -> None:
        self.frame_stack, self.chunk_length = frame_stack, chunk_length
        self.frames: Any = None  # (B, frame_stack, ...), oldest first
        self.chunks: Any = None  # (B, chunk_length, ...), of which each row has `taken` some
        self.begun: list[int] = []  # rows whose next frame is an episode's first

    def reset(self, rows: Any = None) -> None:
        if rows is None:
            self.frames, self.begun = None, []
        else:
            self.begun += list(np.flatnonzero(rows) if np.asarray(rows).dtype == bool else rows)

    def pushed(self, frame: Any) -> Any:
        """The stacks that this frame would make."""
        if self.frames is None or self.frame_stack == 1:
            return each(lambda x: x[:, None].repeat(self.frame_stack, axis=1), frame)
        self.require_rows(len(frame))
        frames = each(lambda old, new: np.concatenate([old[:, 1:], new[:, None]], axis=1), self.frames, frame)
        frames[self.begun] = frame[self.begun, None]
        return frames

    def peek(self, frame: Any) -> Any:
        """The stacks that end with this frame, whether or not it has been acted on yet. Nothing is remembered."""
        if self.frames is None or self.begun:
            return self.pushed(frame)
        acted_on = all(map(np.array_equal, leaves(self.frames[:, -1]), leaves(frame), strict=True))
        return self.frames if acted_on else self.pushed(frame)

    def require_rows(self, n: int) -> None:
        if n != len(self.frames):
            raise InputError("The batch size has changed in mid-episode. Call policy.reset() first.")

    def step(self, frame: Any, plan: Callable[[Any], Any]) -> np.ndarray:
        """Each row's next action. plan(frames) gives (B, chunk_length, ...), only if a row has none left."""
        if self.frames is None or self.chunk_length == 1:
            self.chunks, self.taken = None, np.full(len(frame), self.chunk_length)
        else:
            self.require_rows(len(frame))
            self.taken[self.begun] = self.chunk_length
        self.frames = self.pushed(frame)
        self.begun, empty = [], self.taken == self.chunk_length
        if empty.any():
            chunks = np.array(plan(self.frames))
            if not np.isfinite(chunks).all():
                raise DivergedError("The policy's actions are not finite")
            if self.chunks is not None:
                chunks[~empty] = self.chunks[~empty]
            self.chunks, self.taken[empty] = chunks, 0
        self.taken += 1
        return self.chunks[np.arange(len(frame)), self.taken - 1]

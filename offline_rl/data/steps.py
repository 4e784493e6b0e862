"""Recorded steps in time order: what every reader returns."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from offline_rl.data.arrays import Arrays, aligned, slices
from offline_rl.data.observations import stored_type

type Origin = np.ndarray | float | None  # what to measure observations from. None: the reader chooses.


@dataclasses.dataclass
class Steps:
    """Each array has a row per step."""

    observations: np.ndarray  # minus `origin`
    actions: np.ndarray  # (N, d)
    rewards: np.ndarray
    terminals: np.ndarray  # The task really ended, so nothing follows.
    ends: np.ndarray  # The next row belongs to another episode.
    next_observations: np.ndarray | None = None
    extras: Arrays = dataclasses.field(default_factory=dict)
    unusable: np.ndarray | bool = False  # rows that the reader knows to be no transitions
    origin: Any = 0.0

    @classmethod
    def of(cls, arrays: Arrays, ends: np.ndarray, extras: Arrays, **others: Any) -> Self:
        required = {key: arrays[key] for key in ("observations", "actions", "rewards", "terminals")}
        return cls(ends=ends, next_observations=arrays.get("next_observations"), extras=extras, **required, **others)

    def first(self, n: int) -> Steps:
        """A copy of the first n rows, which keeps none of the others in memory."""
        columns = {name: x[:n].copy() for name, x in vars(self).items() if name != "origin" and np.ndim(x)}
        extras = {name: x[:n].copy() for name, x in self.extras.items()}
        return dataclasses.replace(self, **columns, extras=extras)

    @property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(np.append(True, self.ends[:-1]))

    @property
    def ages(self) -> np.ndarray:
        """The steps since each row's episode began."""
        starts = self.starts.astype(np.int32)
        return np.arange(len(self.ends), dtype=np.int32) - starts.repeat(np.diff(starts, append=len(self.ends)))

    @property
    def episode_returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.starts, dtype=np.float64)

    def convert_observations(self, shape: tuple[int, ...], images: bool, origin: Origin) -> None:
        """Gives them this shape, the type in which they are stored and, unless it is None, this origin."""
        own = np.reshape(self.origin, shape) if np.ndim(self.origin) else self.origin
        self.origin = own if origin is None else origin
        for name in ("observations", "next_observations"):
            if (x := getattr(self, name)) is not None:
                x = stored_type(x, images, name).reshape(-1, *shape)
                if np.any(own != self.origin):
                    x -= self.origin - own
                setattr(self, name, x)

    def take_observations(self) -> tuple[np.ndarray, np.ndarray]:
        """Each observation once, and for each step, the row of the one it led to.

        Most stored successors repeat the next row. The others go at the end. Both arrays leave this object, to save
        memory.
        """
        observations, stored, n = self.observations, self.next_observations, len(self.ends)
        del self.observations, self.next_observations
        rows = np.arange(n, dtype=np.int32)
        if stored is None:
            return observations, rows + ~self.ends
        differs = np.ones(n, bool)
        for piece in slices(observations, n - 1):
            unequal = stored[:-1][piece] != observations[1:][piece]
            differs[:-1][piece] = unequal.reshape(len(unequal), -1).any(axis=1)
        others = stored[differs]
        del stored
        joined = aligned((n + len(others), *observations.shape[1:]), observations.dtype)
        successors = rows + 1
        successors[differs] = n + np.arange(len(others))
        return np.concatenate([observations, others], out=joined), successors


class Recording(NamedTuple):
    steps: Steps
    sha256: str
    validation: Steps | None = None  # the benchmark's own held-out episodes
    source: str = ""  # its file, for messages

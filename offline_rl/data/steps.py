"""Recorded steps in time order: what every reader returns."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from offline_rl.data.arrays import Arrays, aligned, slices
from offline_rl.data.frames import as_bytes
from offline_rl.data.named import Layout, each, leaves, vectors_of

type Origin = np.ndarray | float | None  # what to measure observations from. None: the reader chooses.


@dataclasses.dataclass
class Steps:
    """Each array has a row per step."""

    observations: Any  # an array or a Named, with `origin` taken from its vectors
    actions: np.ndarray  # (N, d)
    rewards: np.ndarray
    terminals: np.ndarray  # The task really ended, so nothing follows.
    ends: np.ndarray  # The next row belongs to another episode.
    next_observations: Any = None
    extras: Arrays = dataclasses.field(default_factory=dict)
    unusable: np.ndarray | bool = False  # rows that the reader knows to be no transitions
    origin: Any = 0.0
    layout: Layout = Layout()

    @classmethod
    def of(cls, arrays: Arrays, ends: np.ndarray, extras: Arrays, **others: Any) -> Self:
        required: dict = {key: arrays[key] for key in ("observations", "actions", "rewards", "terminals")}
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
            x = getattr(self, name)
            if isinstance(x, np.ndarray):
                x = (as_bytes(x, name) if images else x.astype(np.float32, copy=False)).reshape(-1, *shape)
                setattr(self, name, x)
            if x is not None and np.any(own != self.origin):
                vectors_of(x)[:] -= self.origin - own

    def take_observations(self) -> tuple[Any, np.ndarray]:
        """Each observation once, and for each step, the row of the one it led to.

        Most stored successors repeat the next row. The others go at the end. Both arrays leave this object, to save
        memory.
        """
        observations, stored, n = self.observations, self.next_observations, len(self.ends)
        del self.observations, self.next_observations
        rows = np.arange(n, dtype=np.int32)
        if stored is None:
            return observations, rows + ~self.ends
        differs = rows == n - 1
        for unequal in map(differ_from_the_next_row, leaves(stored), leaves(observations), strict=True):
            differs[:-1] |= unequal
        others = stored[differs]
        del stored
        successors = rows + 1
        successors[differs] = n + np.arange(len(others))
        return each(appended, observations, others), successors


def differ_from_the_next_row(stored: np.ndarray, observations: np.ndarray) -> np.ndarray:
    differs = np.empty(len(stored) - 1, bool)
    for piece in slices(observations, len(differs)):
        unequal = stored[:-1][piece] != observations[1:][piece]
        differs[piece] = unequal.reshape(len(unequal), -1).any(axis=1)
    return differs


def appended(x: np.ndarray, more: np.ndarray) -> np.ndarray:
    return np.concatenate([x, more], out=aligned((len(x) + len(more), *x.shape[1:]), x.dtype))


class Recording(NamedTuple):
    steps: Steps
    sha256: str
    validation: Steps | None = None  # the benchmark's own held-out episodes
    source: str = "The data"  # its file, for messages

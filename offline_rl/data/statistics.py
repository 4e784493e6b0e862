"""What is measured on the data: its spaces, its features' spread, its split, and the facts that run.json records."""

from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from offline_rl.data.arrays import Arrays, combined_hash, slices
from offline_rl.data.named import Layout, vectors_of
from offline_rl.data.steps import Recording, Steps
from offline_rl.errors import InputError
from offline_rl.tasks.task import Task

UNBOUNDED = 1e30


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]
    low: np.ndarray  # in the shape of one action
    high: np.ndarray
    extras: Arrays  # an example of each
    layout: Layout


class Scaled(Protocol):
    """What the library reads of a script's Scale."""

    @property
    def mean(self) -> np.ndarray: ...
    @property
    def low(self) -> np.ndarray: ...
    @property
    def high(self) -> np.ndarray: ...
    @property
    def extras(self) -> Arrays: ...
    @property
    def layout(self) -> Layout: ...


class Split(NamedTuple):
    """Rows that are transitions."""

    measured: np.ndarray  # all but the held-out episodes'
    train: np.ndarray  # as many of those as data_size allows
    held_out: np.ndarray  # of the recording's own validation steps, if it has any and no fraction is asked for


def split(usable: np.ndarray, steps: Steps, validation_fraction: float, data_size: int | None) -> Split:
    """Chooses whole episodes, in a shuffle that no seed changes. `data_size` may cut the last one short."""
    if not len(rows := np.flatnonzero(usable).astype(np.int32)):
        raise InputError("The data holds no transition: every row ends an episode, and next_observations is missing.")
    episodes = episode_of(steps, rows)
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.bincount(episodes)))
    n_held = max(round(validation_fraction * len(order)), 1) if validation_fraction else 0
    if n_held >= len(order):
        raise InputError(f"validation_fraction leaves none of the data's {len(order)} episodes to train on.")
    places = np.zeros(episodes[-1] + 1, np.int32)
    places[order] = np.arange(len(order))
    held = places[episodes] < n_held
    train = measured = rows[~held]
    if data_size:
        train = np.sort(measured[np.argsort(places[episodes[~held]], kind="stable")[:data_size]])
    return Split(measured, train, rows[held])


def episode_of(steps: Steps, rows: np.ndarray) -> np.ndarray:
    return np.cumsum(np.append(False, steps.ends[:-1]), dtype=np.int32)[rows]


class Moments(NamedTuple):
    """Of each feature, in float64."""

    n: int
    mean: np.ndarray
    variance: Any
    example: np.ndarray  # one row

    @staticmethod
    def of(x: np.ndarray, rows: np.ndarray) -> Moments:
        pieces = slices(x, len(rows))
        first = x[rows[0]].astype(np.float64)  # Measured from one row, a feature that never varies has no spread.
        mean = first + sum((x[rows[piece]] - first).sum(axis=0) for piece in pieces) / len(rows)
        variance = sum(((x[rows[piece]] - mean) ** 2).sum(axis=0) for piece in pieces) / len(rows)
        return Moments(len(rows), mean, variance, first)

    def joined(self, other: Moments) -> Moments:
        share, gap = other.n / (self.n + other.n), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(self.n + other.n, self.mean + share * gap, variance, self.example)


class Survey:
    """Gathers statistics over all the data, which may come one file at a time."""

    def __init__(self, task: Task, saved: Scaled | None, features: bool) -> None:
        """`features`: whether their moments are wanted, which take a pass over the observations."""
        self.task, self.saved, self.features = task, saved, features
        self.shape, self.origin = task.observation_shape, np.asarray(0.0)
        self.layout = task.layout
        self.extras = task.extras or (saved.extras if saved else {})
        self.moments: Moments | None = None
        self.hashes: list[str] = []
        self.totals: Counter = Counter()
        self.extremes: dict[str, np.ndarray] = {}  # the least and the greatest of actions, rewards and returns

    def add(self, recording: Recording, rows: Split) -> None:
        steps, returns = recording.steps, recording.steps.episode_returns
        vectors = vectors_of(steps.observations)
        found = vectors.shape[1:], steps.actions.shape[1:]
        if self.hashes and found != (before := (self.shape, self.extremes["actions"].shape[1:])):
            raise InputError(f"{recording.source} has observations and actions of {found}, but earlier files {before}.")
        if self.hashes and steps.layout and not steps.layout.fits(self.layout):
            raise InputError(f"{recording.source} has {steps.layout}, but earlier files {self.layout}.")
        self.shape, self.origin, self.layout = found[0], np.asarray(steps.origin), steps.layout or self.layout
        self.extras = {key: np.zeros(x.shape[1:], x.dtype) for key, x in steps.extras.items()}
        self.hashes.append(recording.sha256)
        if self.features and vectors.dtype != np.uint8:
            moments = Moments.of(vectors, rows.measured)
            self.moments = self.moments.joined(moments) if self.moments else moments
        for name, x in dict(actions=steps.actions, rewards=steps.rewards, returns=returns).items():
            x = np.array([x.min(axis=0), x.max(axis=0), *self.extremes.get(name, [])])
            self.extremes[name] = np.array([x.min(axis=0), x.max(axis=0)])

        low, high = (self.saved.low, self.saved.high) if self.saved else self.declared_bounds()
        outside = 0  # If a checkpoint's bounds do not fit, `spaces` will say so.
        if np.size(low) == steps.actions.shape[1]:
            outside = int(np.count_nonzero((steps.actions < np.ravel(low)) | (steps.actions > np.ravel(high))))
        self.totals.update(
            transitions=len(rows.train),
            episodes=1 + int(np.count_nonzero(np.diff(episode_of(steps, rows.train)))),
            terminals=int(steps.terminals[rows.train].sum()),
            validation_transitions=len(rows.held_out),
            measured=len(rows.measured),
            reward_squares=np.square(steps.rewards[rows.measured], dtype=float).sum(),
            all_episodes=len(returns),
            rows=len(steps.ends),
            true_ends=int(steps.terminals[steps.ends].sum()),
            returns=returns.sum(),
            action_values=steps.actions.size,
            outside=outside,
        )

    def declared_bounds(self) -> tuple[Any, Any]:
        """The environment's and, where it has none, the user's."""
        box = self.task.action_box
        shape = self.extremes["actions"].shape[1:] if box is None else box.shape
        own = (np.full(shape, -np.inf), np.full(shape, np.inf)) if box is None else (box.low, box.high)
        bounds = []
        for name, bound, given in zip(("action_low", "action_high"), own, self.task.given_bounds, strict=True):
            if given and len(given) not in (1, bound.size):
                raise InputError(f"{name} has {len(given)} numbers, and an action has {bound.size}.")
            if given and np.abs(bound).max() < UNBOUNDED:
                raise InputError(f"{name} is for actions that have no such bound, and {self.task.name} sets one.")
            bounds.append(np.where(np.abs(bound) < UNBOUNDED, bound, np.resize(given, shape)) if given else bound)
        return bounds[0], bounds[1]

    def spaces(self) -> Spaces:
        """The environment's or, where it sets no bound, the data's. Those of saved weights must fit, and are kept."""
        task, saved, shape, extras, (low, high) = self.task, self.saved, self.shape, self.extras, self.declared_bounds()
        if self.hashes:
            least, most = self.extremes["actions"]
            low = np.where(low > -UNBOUNDED, low, least.reshape(np.shape(low) or -1))
            high = np.where(high < UNBOUNDED, high, most.reshape(np.shape(high) or -1))
        if np.any(low > high):
            raise InputError(f"action_low and action_high leave no room: the bounds would be {low} to {high}.")
        for key, live in task.extras.items():
            if live.size != extras[key].size:
                raise InputError(
                    f"{key} has the shape {extras[key].shape} in the data, and {live.shape} in {task.name}."
                )
        if saved:
            if (shape, np.size(low)) != (saved.mean.shape, saved.low.size):
                raise InputError(
                    f"The checkpoint is for observations {saved.mean.shape} and {saved.low.size} actions, "
                    f"but this task has {shape} and {np.size(low)}."
                )
            if (saved.layout.is_split or self.layout.is_split) and not saved.layout.fits(self.layout):
                raise InputError(
                    f"The checkpoint is for {saved.layout or 'an array'}, not {self.layout or 'an array'}."
                )
            declared = task.action_box is not None or any(task.given_bounds)
            if declared and (np.ravel([low, high]) != np.ravel([saved.low, saved.high])).any():
                print(f"The restored weights keep their action bounds, {saved.low} to {saved.high}.")
            return Spaces(saved.mean.shape, saved.low, saved.high, extras, self.layout or saved.layout)
        if shape is None or max(np.max(high), -np.min(low)) >= UNBOUNDED:
            raise InputError(f"The actions of {task.name} are unbounded, and there is no data to take bounds from.")
        low, high = np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32)
        return Spaces(shape, low, high, extras, self.layout)

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's. One that varies only by rounding has a σ of 0."""
        assert self.moments
        mean, std = self.moments.mean, np.sqrt(self.moments.variance)
        size, value = np.abs(mean + self.origin), self.moments.example + self.origin
        in_float32 = np.float32(value) == value  # even if it was saved as float64
        return mean, np.where(std > size * np.where(in_float32, 5e-7, 1e-13), std, 0)

    def reward_rms(self) -> float:
        return np.sqrt(self.totals["reward_squares"] / self.totals["measured"])

    def describe(self, scale: Scaled) -> dict[str, Any]:
        """Prints what the run understood of its data, and returns it for run.json."""
        totals = self.totals
        facts: dict[str, Any] = dict(
            transitions=totals["transitions"],
            episodes=totals["episodes"],
            sha256=combined_hash(self.hashes),
            terminals=totals["terminals"],
            mean_return=float(totals["returns"] / totals["all_episodes"]),
            clipped_actions=float(totals["outside"] / totals["action_values"]),
            validation_transitions=totals["validation_transitions"],
        )
        ends = f"{totals['true_ends']:,} end for real, and {totals['all_episodes'] - totals['true_ends']:,} are cut"
        worst, best = self.extremes["returns"]
        returns = f"from {worst:,.6g} to {best:,.6g}, with a mean of {facts['mean_return']:,.6g}"
        print(
            f"Data: {totals['rows']:,} rows in {totals['all_episodes']:,} episodes, of which {ends}.",
            f"Training on {totals['transitions']:,} transitions ({totals['terminals']:,} terminal), "
            f"with {totals['validation_transitions']:,} held out.",
            f"Observations: {self.layout or self.shape}.",
            f"Actions: {scale.low.shape}. {facts['clipped_actions']:.2%} of the values are out of bounds, and clipped.",
            f"Returns: {returns}." if self.extremes["rewards"].any() else "Rewards: none.",
            sep="\n  ",
        )
        return facts

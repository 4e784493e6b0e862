"""What is measured on the data: its spaces, its features' spread, its split, and the facts that run.json records."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from offline_rl.data.arrays import Arrays, slices
from offline_rl.data.steps import Steps
from offline_rl.errors import InputError
from offline_rl.tasks.task import Task

UNBOUNDED = 1e30


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]
    low: np.ndarray  # in the shape of one action
    high: np.ndarray
    extras: Arrays  # an example of each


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


def spaces_of(task: Task, steps: Steps | None, saved: Scaled | None) -> Spaces:
    """The environment's or, where it sets no bound, the data's. Those of `saved` weights must fit, and are kept."""
    shape = steps.observations.shape[1:] if steps else task.observation_shape
    low, high = (-np.inf, np.inf) if task.action_box is None else (task.action_box.low, task.action_box.high)
    extras = task.extras or (saved.extras if saved else {})
    if steps:
        low = np.where(low > -UNBOUNDED, low, steps.actions.min(axis=0).reshape(np.shape(low) or -1))
        high = np.where(high < UNBOUNDED, high, steps.actions.max(axis=0).reshape(np.shape(high) or -1))
        extras = {key: np.zeros(x.shape[1:], x.dtype) for key, x in steps.extras.items()}
    for key, live in task.extras.items():
        if live.size != extras[key].size:
            raise InputError(f"{key} has the shape {extras[key].shape} in the data, and {live.shape} in {task.name}.")
    if saved:
        if (shape, np.size(low)) != (saved.mean.shape, saved.low.size):
            raise InputError(
                f"The checkpoint is for observations {saved.mean.shape} and {saved.low.size} actions, "
                f"but this task has {shape} and {np.size(low)}."
            )
        if task.action_box is not None and (np.ravel([low, high]) != np.ravel([saved.low, saved.high])).any():
            print(f"The restored weights keep their action bounds, {saved.low} to {saved.high}.")
        return Spaces(saved.mean.shape, saved.low, saved.high, extras)
    if shape is None or max(np.max(high), -np.min(low)) >= UNBOUNDED:
        raise InputError(f"The actions of {task.name} are unbounded, and there is no data to take bounds from.")
    return Spaces(shape, np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32), extras)


def moments(steps: Steps, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation over these rows. One that varies only by rounding has a σ of 0."""
    x, pieces = steps.observations, slices(steps.observations, len(rows))
    first = x[rows[0]].astype(np.float64)  # measured from one row, a feature that never varies has exactly 0 spread
    mean = first + sum((x[rows[piece]] - first).sum(axis=0) for piece in pieces) / len(rows)
    std = np.sqrt(sum(((x[rows[piece]] - mean) ** 2).sum(axis=0) for piece in pieces) / len(rows))

    size, value = np.abs(mean + steps.origin), first + steps.origin
    in_float32 = np.float32(value) == value  # even if it was saved as float64
    return mean, np.where(std > size * np.where(in_float32, 5e-7, 1e-13), std, 0)


def shuffled_episodes(steps: Steps, rows: np.ndarray) -> np.ndarray:
    """For each of these rows, its episode's place in a fixed shuffle of the episodes that have any."""
    episodes = np.cumsum(np.append(False, steps.ends[:-1]), dtype=np.int32)[rows]
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.bincount(episodes)))
    places = np.zeros(episodes[-1] + 1, np.int32)
    places[order] = np.arange(len(order))
    return places[episodes]


def hold_out(places: np.ndarray, fraction: float) -> np.ndarray:
    """True for the rows of the first `fraction` of the shuffled episodes."""
    episodes = places.max() + 1
    held = max(round(fraction * episodes), 1) if fraction else 0
    if held >= episodes:
        raise InputError(f"validation_fraction leaves none of the data's {episodes} episodes to train on.")
    return places < held


def describe(
    steps: Steps, sha256: str, rows: np.ndarray, held_out: int, low: np.ndarray, high: np.ndarray
) -> dict[str, Any]:
    """Prints what the run understood of its data, and returns it for run.json."""
    episodes = np.cumsum(np.append(False, steps.ends[:-1]), dtype=np.int32)[rows]
    outside = (steps.actions < low.ravel()) | (steps.actions > high.ravel())
    facts: dict[str, Any] = dict(
        transitions=len(rows),
        episodes=1 + int(np.count_nonzero(np.diff(episodes))),
        sha256=sha256,
        terminals=int(steps.terminals[rows].sum()),
        mean_return=float(steps.episode_returns.mean()),
        clipped_actions=float(np.count_nonzero(outside) / outside.size),
        validation_transitions=held_out,
    )
    print(
        "Data: {transitions:,} transitions ({terminals:,} terminal) in {episodes:,} episodes, and "
        "{validation_transitions:,} held out. Mean return {mean_return:,.6g}.".format(**facts),
        f"Observations {steps.observations.shape[1:]}, actions {low.shape}.",
        f"{facts['clipped_actions']:.2%} of the action values were out of bounds, and are clipped.",
    )
    return facts

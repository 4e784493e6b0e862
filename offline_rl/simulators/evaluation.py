"""Keeps many episodes going side by side, so that one call of a policy serves them all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.compute.devices import on_cpu
from offline_rl.data.named import each
from offline_rl.errors import DivergedError, InputError
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.simulator import EVALUATING, Episode
from offline_rl.simulators.video import Camera
from offline_rl.simulators.workers import Group, RemoteGroup
from offline_rl.tasks.task import Task

MAX_PROCESSES = 8
WORTH_A_PROCESS = 100  # features x simulators. With less to step, the exchange costs more than the process saves.


class Episodes:
    """Numbered episodes in a pool of simulators. One whose episode has ended starts the next that is waiting.

    `observations` has a row for each simulator, idle or not, so that its shape never changes.
    """

    def __init__(self, groups: Sequence[Group | RemoteGroup], width: int, seed: int, numbers: Sequence[int]) -> None:
        self.groups, self.seed = groups, seed
        self.running, self.waiting = dict(enumerate(numbers[:width])), list(numbers[width:])
        self.phase = 0
        self.finished: dict[int, Episode] = {}
        first = self.reset(list(self.running))
        self.observations = each(stacked, *(first[row] for row in self.running))

    def step(self, actions: np.ndarray, period: int = 1) -> list[int]:
        """Returns the rows in which a new episode has begun. That is only after every `period` steps, or when all rows
        are idle, so that a policy plans all its chunks in the same calls.
        """
        outcomes, begun = self.call("step", {row: actions[row] for row in self.running}), []
        for row in sorted(outcomes):
            self.observations[row], episode = outcomes[row]
            if episode:
                self.finished[self.running.pop(row)] = episode
        self.phase = (self.phase + 1) % period if self.running else 0
        if self.phase == 0 and self.waiting:
            idle = [row for row in range(len(self.observations)) if row not in self.running]
            begun = idle[: len(self.waiting)] if self.running else idle
            self.running |= {row: self.waiting.pop(0) for row in idle[: len(self.waiting)]}
        for row, observation in self.reset([row for row in begun if row in self.running]).items():
            self.observations[row] = observation
        return begun

    @property
    def results(self) -> list[Episode]:
        return [self.finished[number] for number in sorted(self.finished)]

    def reset(self, rows: list[int]) -> dict[int, np.ndarray]:
        return self.call("reset", {row: (self.seed, EVALUATING, self.running[row]) for row in rows})

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """The first group is this process's own, and works while the others do."""
        busy, results = [], dict[int, Any]()
        for index, group in enumerate(self.groups):
            if share := {row: x for row, x in arguments.items() if row % len(self.groups) == index}:
                group.send(method, share)
                busy.append(group)
        for group in busy:
            results |= group.receive()
        return results


def stacked(*rows: np.ndarray) -> np.ndarray:
    """A step may return finer numbers than the reset did."""
    return np.stack(rows, dtype=np.uint8 if rows[0].dtype == np.uint8 else np.float64)


class Evaluator(ExitStack):
    """The simulators and the camera of a run's evaluations. Every evaluation of a seed starts from the same states."""

    def __init__(self, options: Housekeeping, task: Task, folder: Path = Path()) -> None:
        """Videos go into `folder`."""
        super().__init__()
        self.options, self.task, self.folder = options, task, folder
        if options.total_steps == 0 and not (task.blueprint and options.eval_episodes + options.video_episodes):
            raise InputError("Nothing to do: no steps, and no evaluation without env_name and eval_episodes.")
        # Whether every simulator is in another process, so that training can go on in this one.
        self.apart = task.self_contained and not options.video_episodes and not on_cpu()
        self.width = min(options.eval_episodes, 1 if task.images else task.width)
        self.groups: list[Group | RemoteGroup] = []
        self.callback(self.close_groups)
        if task.blueprint and options.video_episodes:
            self.camera = Camera(task.blueprint, options.video_frame_skip)
            self.callback(self.camera.close)

    @contextmanager
    def playing(self, seed: int, step: int) -> Iterator[Episodes]:
        """The episodes that score one seed."""
        assert self.task.blueprint
        if not self.groups:
            kinds = [RemoteGroup if self.apart else Group] + [RemoteGroup] * (self.processes() - 1)
            self.groups += [kind(self.task.blueprint) for kind in kinds]
        with located(seed, step), nullcontext() if self.apart else same_generator():
            yield Episodes(list(self.groups), self.width, seed, range(self.options.eval_episodes))
        if self.task.images:  # A renderer holds memory that training needs.
            self.close_groups()

    @contextmanager
    def filming(self, seed: int, step: int, index: int) -> Iterator[Episodes]:
        """One further episode, which is written to a file."""
        file = self.folder / "videos" / f"step_{step}_seed_{seed}_episode_{index}.mp4"
        with located(seed, step), same_generator(), self.camera.recording(file):
            yield Episodes([self.camera], 1, seed, [self.options.eval_episodes + index])

    def processes(self) -> int:
        if not self.task.self_contained or self.task.images:
            return 1
        work = self.width * int(np.prod(self.task.observation_shape or ()))
        return max(min(os.process_cpu_count() or 1, MAX_PROCESSES, self.width, work // WORTH_A_PROCESS), 1)

    def close_groups(self) -> None:
        while self.groups:
            self.groups.pop().close()


@contextmanager
def located(seed: int, step: int) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        raise type(error)(f"{error} in the evaluation of seed {seed} at step {step}.") from None


@contextmanager
def same_generator() -> Iterator[None]:
    """Keeps NumPy's global generator as it was, for the training environments that draw from it."""
    generator = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(generator)

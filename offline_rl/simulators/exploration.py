"""The host's side of online training: one environment for each seed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from offline_rl.data.named import each
from offline_rl.data.steps import Steps
from offline_rl.errors import require_finite
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.simulator import EXPLORING, Episode, Simulator, SimulatorError
from offline_rl.tasks.task import Task


class Outcome(NamedTuple):
    """What one environment did in one step."""

    reward: Any
    terminated: Any  # The task really ended.
    ended: Any  # The episode did, for any reason.
    age: Any  # steps that the episode had before this one
    successor: Any
    observation: Any  # the one to act on next: the successor, unless there was a reset
    extras: dict[str, Any]


class Finished(NamedTuple):
    """An episode that has just ended."""

    seed_index: int
    steps: Steps  # only its rewards and its end
    summary: Episode


class Explorer(ExitStack):
    def __init__(self, options: Housekeeping, task: Task) -> None:
        super().__init__()
        self.options, self.task = options, task
        self.simulators: list[Simulator] = []
        self.rewards: list[list[float]] = [[] for _ in options.seeds]

    def begin(self, step: int) -> Any:
        """Makes the environments, and returns their first observations."""
        assert self.task.blueprint
        self.simulators = [self.enter_context(Simulator(self.task.blueprint)) for _ in self.options.seeds]
        pairs = zip(self.simulators, self.options.seeds, strict=True)
        return each(
            lambda *rows: np.stack(rows), *(simulator.reset(seed, EXPLORING, step) for simulator, seed in pairs)
        )

    def step(self, actions: np.ndarray, step: int, stored: Callable) -> tuple[list[Outcome], list[Finished]]:
        """Takes the run's `step`-th step in each environment, and resets those whose episodes end.

        Observations are returned as `stored` makes them.
        """
        require_finite([actions], self.options.seeds, "actions", f"at step {step}")
        outcomes, finished = [], []
        for index, (simulator, seed) in enumerate(zip(self.simulators, self.options.seeds, strict=True)):
            try:
                successor, reward, terminated, ended = simulator.step(actions[index])
                reward, age = self.task.training_reward(reward, successor), len(self.rewards[index])
                observation, extras = successor, simulator.extras(self.options.extra_keys)
                self.rewards[index].append(reward)
                if ended:
                    finished.append(Finished(index, as_steps(self.rewards[index], terminated), simulator.episode()))
                    self.rewards[index] = []
                    observation = simulator.reset(seed, EXPLORING, step)
            except SimulatorError as error:
                raise SimulatorError(f"{error} at step {step} of seed {seed}.") from None
            outcomes.append(Outcome(reward, terminated, ended, age, stored(successor), stored(observation), extras))
        return outcomes, finished


def as_steps(rewards: list[float], terminated: bool) -> Steps:
    nothing, last = np.empty((len(rewards), 0)), np.arange(len(rewards)) == len(rewards) - 1
    return Steps(nothing, nothing, np.array(rewards), terminals=last & terminated, ends=last)

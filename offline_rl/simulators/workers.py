"""Groups of simulators, here or in other processes. Most of a step may be Python, which threads cannot share."""

import os
import pickle
import subprocess
import sys
from typing import Any

import numpy as np

from offline_rl.errors import InputError
from offline_rl.simulators.simulator import Blueprint, Episode, Simulator, SimulatorError

ENDLESS = 100_000  # steps, where no time limit is declared

type Outcome = tuple[np.ndarray, Episode | None]  # the next observation, and the episode if it has ended


class Group:
    """Simulators by number, made when they are first reset. `send` starts a call, and `receive` gives its result."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.simulators: dict[int, Simulator] = {}

    def send(self, method: str, arguments: dict[int, Any]) -> None:
        self.call = getattr(self, method), arguments

    def receive(self) -> dict[int, Any]:
        method, arguments = self.call
        return {number: method(number, argument) for number, argument in arguments.items()}

    def reset(self, number: int, entropy: tuple[int, ...]) -> np.ndarray:
        if number not in self.simulators:
            self.simulators[number] = Simulator(self.blueprint)
        return self.simulators[number].reset(*entropy)

    def step(self, number: int, action: np.ndarray) -> Outcome:
        simulator = self.simulators[number]
        step = simulator.step(action)
        if len(simulator.rewards) == ENDLESS and not simulator.has_time_limit:
            raise SimulatorError(f"{self.blueprint.name} needs max_traj_length: an episode reached {ENDLESS:,} steps")
        return step.observation, simulator.episode() if step.ended else None

    def close(self) -> None:
        while self.simulators:
            self.simulators.popitem()[1].env.close()


class RemoteGroup:
    """A Group in a process of its own. multiprocessing would import the script there, and JAX with it."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )
        self.write(blueprint)

    def write(self, message: Any) -> None:
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def send(self, method: str, arguments: dict[int, Any]) -> None:
        self.write((method, arguments))

    def receive(self) -> dict[int, Any]:
        try:
            reply = pickle.load(self.process.stdout)
        except EOFError:
            raise OSError(f"A process that steps simulators ended with status {self.process.wait()}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def serve() -> None:
    """Answers a RemoteGroup until its process ends. Signals to the whole job are for that process to handle."""
    from offline_rl.runs.signals import ignore_signals

    ignore_signals()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing an environment prints is taken for a reply
    try:
        group = Group(pickle.load(sys.stdin.buffer))
        while True:
            group.send(*pickle.load(sys.stdin.buffer))
            try:
                reply: Any = group.receive()
            except (SimulatorError, InputError) as error:
                reply = error
            pickle.dump(reply, replies)
            replies.flush()
    except EOFError, BrokenPipeError:
        os._exit(0)

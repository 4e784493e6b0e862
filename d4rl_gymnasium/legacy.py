"""The original `d4rl` and `gym` packages behind Gymnasium's interface. They need an older Python, so another process
runs them."""

import json
import os
import subprocess
import weakref
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

INSTALL = (
    "The legacy simulator runs in an older Python: set D4RL_PYTHON to an interpreter that has d4rl, gym and "
    "MuJoCo 2.1.0. docs/d4rl.md lists the steps."
)


class Worker:
    """One process holds every environment, since each would take seconds and hundreds of megabytes to start."""

    def __init__(self, python: str) -> None:
        self.python, self.numbers = python, count()
        self.process: Any = subprocess.Popen(
            [python, Path(__file__).with_name("legacy_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for this process, which may still step while it saves.
        )
        weakref.finalize(self, self.process.communicate)  # The worker ends when its input does.

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        print(json.dumps([number, method, arguments]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.python} ended with status {self.process.wait()}.")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]


@cache
def worker_for(python: str) -> Worker:
    return Worker(os.path.expanduser(python))


class LegacyEnv(gymnasium.Env):
    """Has no time limit of its own, so the old `done` always means termination."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        python = os.environ.get("D4RL_PYTHON")
        if not python:
            raise ImportError(INSTALL)
        try:
            self.worker = worker_for(python)
            self.number = next(self.worker.numbers)
            observation_shape, action_shape = self.worker.call(self.number, "make", name)
        except (OSError, RuntimeError) as error:
            raise ImportError(f"{INSTALL}\nLoading {name} in {python} failed: {error}") from error
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observation_shape, np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, action_shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        simulator_seed, goal_seed = self.np_random.integers(2**31, size=2).tolist()
        return np.array(self.worker.call(self.number, "reset", simulator_seed, goal_seed)), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        action = np.asarray(action)
        observation, reward, done, info = self.worker.call(self.number, "step", action.tolist(), action.dtype.name)
        return np.array(observation), reward, done, False, info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        pixels, shape = self.worker.call(self.number, "render")
        return np.frombuffer(bytes.fromhex(pixels), np.uint8).reshape(shape)

    def close(self) -> None:
        self.worker.call(self.number, "close")

    def versions(self) -> dict[str, str]:
        """Of the other interpreter's simulator packages."""
        return self.worker.call(self.number, "versions")

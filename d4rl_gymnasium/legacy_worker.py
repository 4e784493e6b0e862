"""Serves D4RL's own environments to legacy.py, a line of JSON for each call. It runs on Python 3.8 and later."""

from __future__ import annotations

import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not hide any that d4rl imports.

import collections.abc
import contextlib
import importlib.metadata
import json
import os
import tempfile
from typing import Any

import numpy as np


class Environment:
    env: Any = None

    def make(self, name: str) -> Any:
        vars(collections).setdefault("Mapping", collections.abc.Mapping)  # kitchen needs it; gone since Python 3.10
        import d4rl  # noqa: F401  (registers the names)
        import gym

        self.env = gym.make(name).unwrapped
        # D4RL's action-scaling wrappers hide the simulator, and one of them drops the seed.
        self.core = getattr(self.env, "wrapped_env", self.env)
        return self.env.observation_space.shape, self.env.action_space.shape

    def reset(self, simulator_seed: int, goal_seed: int) -> Any:
        np.random.seed(goal_seed)  # antmaze draws its goal from NumPy's global generator
        self.core.seed(simulator_seed)
        return self.env.reset().tolist()

    def step(self, action: list[float], dtype: str) -> Any:
        observation, reward, done, info = self.env.step(np.array(action, dtype))
        scalars = {key: np.asarray(value).item() for key, value in info.items() if np.isscalar(value)}
        return observation.tolist(), float(reward), bool(done), scalars

    def render(self) -> Any:
        frame = self.core.sim.render(480, 480)[::-1]
        return frame.tobytes().hex(), frame.shape

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def versions(self) -> dict[str, str]:
        found = {}
        for package in ("d4rl", "gym", "mujoco-py"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
        return found


def serve() -> None:
    environments: dict[int, Environment] = collections.defaultdict(Environment)
    with os.fdopen(os.dup(1), "w") as replies, tempfile.TemporaryFile() as output:
        # D4RL reports each missing optional suite on import, and antmaze prints its goal on every reset.
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        for line in sys.stdin:
            number, method, arguments = json.loads(line)
            try:
                reply = {"result": getattr(environments[number], method)(*arguments)}
            except Exception as error:  # mujoco_py raises a bare Exception when its binaries are missing
                output.seek(0)
                printed = output.read().decode(errors="replace")[-2000:]
                reply = {"error": f"{type(error).__name__}: {error}\n{printed}".strip()}
            if method == "close":
                del environments[number]
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()

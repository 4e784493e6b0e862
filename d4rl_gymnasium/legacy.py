"""The original `d4rl` and `gym` packages behind Gymnasium's interface."""

import collections.abc
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

INSTALL = (
    "The legacy simulator needs the `legacy` extra (pip install -e '.[legacy]'), MuJoCo 2.1.0 and mjrl. "
    "docs/d4rl.md lists the steps."
)


@contextlib.contextmanager
def _quiet() -> Iterator[io.StringIO]:
    """D4RL reports each missing optional suite on import, and antmaze prints its goal on every reset."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield output


class LegacyEnv(gymnasium.Env):
    """Has no time limit of its own, so the old `done` always means termination."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        vars(collections).setdefault("Mapping", collections.abc.Mapping)  # kitchen needs it; gone since Python 3.10
        with _quiet() as output:
            try:
                import d4rl  # noqa: F401  (registers the names)
                import gym

                self.env = gym.make(name).unwrapped
            except Exception as error:  # mujoco_py raises a bare Exception when its binaries are missing
                raise ImportError(f"{INSTALL}\nLoading {name} failed: {error}\n{output.getvalue()}".strip()) from error
        # D4RL's action-scaling wrappers hide the simulator, and one of them drops the seed.
        self.core = getattr(self.env, "wrapped_env", self.env)
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.env.observation_space.shape, np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, self.env.action_space.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        simulator_seed, goal_seed = self.np_random.integers(2**31, size=2).tolist()
        callers_state = np.random.get_state()
        np.random.seed(goal_seed)  # antmaze draws its goal from NumPy's global generator
        try:
            with _quiet():
                self.core.seed(simulator_seed)
                return self.env.reset(), {}
        finally:
            np.random.set_state(callers_state)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, done, info = self.env.step(action)
        return observation, float(reward), bool(done), False, info

    def render(self) -> Any:
        return self.core.sim.render(480, 480)[::-1] if self.render_mode else None

    def close(self) -> None:
        self.env.close()

"""The panel's problems: each is an environment, the behaviour that its data records, and a length of training."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from offline_rl.simulators.making import make_env

Controller = Callable[[np.ndarray], Any]
Behaviour = Callable[[np.random.Generator], Controller]  # draws one episode's controller
Step = tuple[np.ndarray, float, bool, bool, dict]


class Slider(gym.Env):
    """Steer to 500 mm. The second sensor reads a clock's steady offset, and the cost is in micrometres."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-50, 50, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0, 1000)
        return np.array([self.position, 86_400.0]), {}

    def step(self, action: np.ndarray) -> Step:
        self.position += float(action[0])
        return np.array([self.position, 86_400.0]), -1000 * abs(self.position - 500), False, False, {}


class Point(gym.Env):
    """A point that moves up to 0.1 a step along each axis of a square."""

    observation_space = Box(-1, 1, (2,), np.float64)
    action_space = Box(-1, 1, (2,))

    def start(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 2)

    def observe(self) -> np.ndarray:
        return self.position.copy()

    def outcome(self) -> tuple[float, bool]:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.start()
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Step:
        self.position = np.clip(self.position + 0.1 * action, -1, 1)
        return self.observe(), *self.outcome(), False, {}


class Reach(Point):
    """Pays 1, and ends, near (0.5, 0.5)."""

    def outcome(self) -> tuple[float, bool]:
        arrived = bool(np.linalg.norm(self.position - 0.5) < 0.12)
        return float(arrived), arrived


class Detour(Point):
    """Pays 1 at the top. A pit lies straight ahead, so the mean of the two ways round it fails."""

    def start(self) -> np.ndarray:
        return np.array([0, -0.6]) + self.np_random.uniform(-0.05, 0.05, 2)

    def outcome(self) -> tuple[float, bool]:
        arrived = bool(self.position[1] > 0.6)
        return float(arrived), arrived or bool(np.abs(self.position).max() < 0.3)


class Spot(Point):
    """Seen only as a blurred spot on 12 x 12 pixels. It costs its distance from the centre."""

    observation_space = Box(0, 255, (12, 12, 1), np.uint8)

    def observe(self) -> np.ndarray:
        x, y = np.exp(-(((np.linspace(-1, 1, 12) - self.position[:, None]) / 0.25) ** 2))
        return (255 * np.outer(y, x)[..., None]).astype(np.uint8)

    def outcome(self) -> tuple[float, bool]:
        return -float(np.linalg.norm(self.position)), False


for _env, _limit in ((Slider, 50), (Reach, 40), (Detour, 40), (Spot, 20)):
    gym.register(f"{_env.__name__}-v0", f"{__name__}:{_env.__name__}", max_episode_steps=_limit)


def random(bound: float, size: int) -> Behaviour:
    return lambda rng: lambda _: rng.uniform(-bound, bound, size)


def sloppy_slider(rng: np.random.Generator) -> Controller:
    return lambda observation: 0.05 * (500 - observation[:1]) + rng.normal(0, 25)


def wandering(rng: np.random.Generator) -> Controller:
    """Heads for the goal in a third of the episodes, and for some other place in the rest."""
    target = np.full(2, 0.5) if rng.random() < 1 / 3 else rng.uniform(-1, 1, 2)
    return lambda position: np.clip(3 * (target - position), -0.7, 0.7) + rng.normal(0, 0.3, 2)


def either_side(rng: np.random.Generator) -> Controller:
    side = rng.choice([-0.55, 0.55])
    return lambda position: np.array([np.clip(8 * (side - position[0]), -0.9, 0.9), 0.5]) + rng.normal(0, 0.1, 2)


def rocking(rng: np.random.Generator) -> Controller:
    """Pushes the way that the car is moving, in some episodes too weakly to get out."""
    strength = rng.choice([0.0, 0.1, 0.8])
    return lambda observation: strength * np.sign(observation[1:]) + rng.normal(0, 0.3)


def noisy_expert(file: Path, rng: np.random.Generator) -> Controller:
    """A two-layer tanh policy, with a level of noise drawn for each episode."""
    w, noise = dict(np.load(file)), rng.choice([0.1, 0.3, 0.6])

    def control(observation: np.ndarray) -> np.ndarray:
        hidden = np.tanh(np.tanh((observation - w["mean"]) / w["std"] @ w["w0"] + w["b0"]) @ w["w1"] + w["b1"])
        action = (hidden @ w["w2"] + w["b2"]).ravel()
        return action + rng.normal(0, noise, action.shape)

    return control


class Problem(NamedTuple):
    name: str
    half: Literal["tuning", "held-out"]  # The defaults were chosen on the first alone.
    quality: Literal["expert", "mixed", "random"]
    env_name: str
    updates: int
    source: Behaviour | str  # or a path in the folder of real data: a dataset, or an expert to record
    rows: int = 0

    def dataset(self, real: Path | None, folder: Path) -> Path:
        """The problem's file, recorded into `folder` the first time."""
        behaviour = self.source
        if isinstance(behaviour, str):
            file = Path(real or "", behaviour)
            if not self.rows:
                return file
            behaviour = partial(noisy_expert, file)
        path = folder / f"{self.name}.npz"
        if not path.exists():
            np.savez(path, **record(make_env(self.env_name), behaviour, self.rows))
        return path


def record(env: Any, behaviour: Behaviour, rows: int) -> dict[str, Any]:
    rng, steps = np.random.default_rng(0), list[tuple]()
    while len(steps) < rows:
        control, ended = behaviour(rng), False
        observation = env.reset(seed=int(rng.integers(2**31)))[0]
        while not ended:
            action = np.clip(control(observation), env.action_space.low, env.action_space.high).astype(np.float32)
            successor, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, terminated, truncated))
            observation, ended = successor, terminated or truncated
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


# With the module's name in front, these are plain environments for a user's own file, and bring no settings.
HOPPER, WALKER = "d4rl_gymnasium:hopper-medium-v2", "d4rl_gymnasium:walker2d-medium-v2"
PROBLEMS = [
    Problem("pendulum-expert", "tuning", "expert", "Pendulum-v1", 20_000, "datasets/pendulum_expert.npz"),
    Problem("pendulum-random", "tuning", "random", "Pendulum-v1", 5000, random(2, 1), 20_000),
    Problem("slider", "tuning", "mixed", "problems:Slider-v0", 2000, sloppy_slider, 10_000),
    Problem("reach", "tuning", "mixed", "problems:Reach-v0", 2000, wandering, 10_000),
    Problem("hopper", "tuning", "mixed", HOPPER, 3000, "experts/hopper.npz", 50_000),
    Problem("cheetah-expert", "held-out", "expert", "HalfCheetah-v5", 2000, "datasets/halfcheetah_expert.npz"),
    Problem("detour", "held-out", "expert", "problems:Detour-v0", 2000, either_side, 5000),
    Problem("car", "held-out", "mixed", "MountainCarContinuous-v0", 2000, rocking, 30_000),
    Problem("walker", "held-out", "mixed", WALKER, 3000, "experts/walker2d.npz", 50_000),
    Problem("spot", "held-out", "random", "problems:Spot-v0", 300, random(1, 2), 10_000),
]

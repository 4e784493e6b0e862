"""One environment, with seeded resets, array observations and a record of its episode."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from offline_rl.data.arrays import Arrays
from offline_rl.data.named import Layout, parts_of, vectors_of
from offline_rl.data.observations import View
from offline_rl.errors import DivergedError, InputError

type Episode = dict[str, float]  # return, length and perhaps success

# An episode's seed is drawn from a run's seed, one of these, and a number.
EXPLORING, EVALUATING, RECORDING = range(3)


class SimulatorError(DivergedError):
    """An environment returned something that cannot be trained on or scored."""


class Blueprint(NamedTuple):
    """How to make a simulator. Unless it is a user's own, it can be sent to another process."""

    name: str
    make: Callable[..., gym.Env]
    time_limit: int | None = None
    view: View = View()


class Step(NamedTuple):
    observation: Any  # an array or a Named
    reward: float
    terminated: bool  # The task really ended.
    ended: bool  # The episode did, for any reason.


class Simulator:
    def __init__(self, blueprint: Blueprint, **options: Any) -> None:
        env, limit = blueprint.make(**options), blueprint.time_limit
        self.blueprint, self.env = blueprint, gym.wrappers.TimeLimit(env, limit) if limit else env
        self.box: Any = env.action_space
        self.rewards: list[float] = []
        self.info: dict[str, Any] = {}
        self.success: float | None = None
        self.raw: Any = None  # the latest observation, as the environment gave it
        self.layout = Layout()

        spec = env.unwrapped.spec
        self.maker = str(spec.kwargs.get("original", spec.entry_point)) if spec else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.env.close()

    @property
    def has_time_limit(self) -> bool:
        env = self.env
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
            env = env.env
        return isinstance(env, gym.Wrapper)

    @property
    def is_self_contained(self) -> bool:
        """Whether it is known to keep no state outside itself. OGBench's teleports draw from NumPy's generator."""
        known = re.match(r"(gymnasium\.envs\.(mujoco|classic_control)|d4rl_gymnasium|ogbench)\.", self.maker)
        wrappers = [wrapper.entry_point for wrapper in self.env.spec.additional_wrappers] if self.env.spec else []
        stock = all(wrapper.startswith(("gymnasium.", "offline_rl.")) for wrapper in wrappers)
        return bool(known) and stock and "teleport" not in self.blueprint.name

    def reset(self, *entropy: int) -> Any:
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
        np.random.seed(seed)  # OGBench's mazes draw from the global generator
        self.box.seed(seed)
        self.rewards, self.success = [], None
        return self.observe(self.env.reset(seed=seed)[0])

    @property
    def own_orders(self) -> list[tuple[str, ...]]:
        """The parts of a dictionary observation, as the environment's space and its values list them."""
        return [order for x in (self.env.observation_space, self.raw) if (order := tuple(parts_of(x, sort=False)))]

    def step(self, action: np.ndarray) -> Step:
        action = action.reshape(self.box.shape).clip(self.box.low, self.box.high).astype(self.box.dtype)
        raw, reward, terminated, truncated, self.info = self.env.step(action)
        observation, reward = self.observe(raw), float(np.asarray(reward).item())
        if not abs(reward) < 3e38:
            raise SimulatorError(f"{self.blueprint.name} returned the reward {reward}")
        self.rewards.append(reward)
        success = self.info.get("success", self.info.get("is_success"))
        if success is not None:  # OGBench asks for success on the last step, and others at any.
            self.success = float(success if self.maker.startswith("ogbench.") else max(success, self.success or 0))
        return Step(observation, reward, bool(terminated), bool(terminated or truncated))

    def observe(self, raw: Any) -> Any:
        view = self.blueprint.view if parts_of(raw) else self.blueprint.view._replace(keys=None)  # They are the data's.
        self.raw, (observation, self.layout) = raw, view.assemble(raw)
        if (vectors := vectors_of(observation)).dtype.kind == "f" and not np.abs(vectors).max(initial=0) < 3e38:
            raise SimulatorError(f"{self.blueprint.name} returned an observation that is not finite")
        return observation if view.images or vectors.dtype.kind == "f" else observation.astype(np.float64)

    def extras(self, keys: Sequence[str]) -> Arrays:
        """The last step's values for extra_keys. The key infos/x of a file is x in an environment's info."""
        extras = {}
        for key in keys:
            name = key.removeprefix("infos/")
            if name not in self.info:
                raise InputError(
                    f"Online, extra_keys come from a step's info, and {self.blueprint.name}'s has no {name}."
                )
            extras[key] = np.asarray(self.info[name])
        return extras

    def episode(self) -> Episode:
        success = {} if self.success is None else {"success": self.success}
        return {"return": sum(self.rewards), "length": len(self.rewards), **success}


def average(episodes: list[Episode]) -> Episode:
    names = dict.fromkeys(name for episode in episodes for name in episode)
    return {name: float(np.mean([episode.get(name, 0) for episode in episodes])) for name in names}

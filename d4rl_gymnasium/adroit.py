"""The Adroit hand: gymnasium-robotics 1.4.2's scenes with D4RL's rewards and terminations."""

from typing import Any

import numpy as np

from d4rl_gymnasium.robotics import adroit_hand
from d4rl_gymnasium.simulator import D4RLEnv


class Pen(D4RLEnv, adroit_hand.AdroitHandPenEnv):
    def step(self, action: np.ndarray) -> Any:
        observation, reward, _, truncated, info = super().step(action)
        dropped = bool(observation[26] < 0.075)  # the pen's height
        return observation, reward, dropped, truncated, info


class Reaching(D4RLEnv):
    """D4RL charges a tenth of the distance from palm to object. The stock scenes pay it instead."""

    def palm_to_object(self, observation: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def step(self, action: np.ndarray) -> Any:
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.2 * np.linalg.norm(self.palm_to_object(observation)), *rest


class Door(Reaching, adroit_hand.AdroitHandDoorEnv):
    def palm_to_object(self, observation: np.ndarray) -> np.ndarray:
        return observation[35:38]


class Hammer(Reaching, adroit_hand.AdroitHandHammerEnv):
    def palm_to_object(self, observation: np.ndarray) -> np.ndarray:
        return observation[33:36] - observation[36:39]


class Relocate(Reaching, adroit_hand.AdroitHandRelocateEnv):
    def palm_to_object(self, observation: np.ndarray) -> np.ndarray:
        return observation[30:33]

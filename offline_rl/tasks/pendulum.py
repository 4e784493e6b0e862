"""The built-in task's data: 250 episodes of uniformly random actions in Pendulum-v1."""

import gymnasium as gym
import numpy as np

from offline_rl.data.arrays import hash_arrays
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError

EPISODES, LENGTH = 250, 200


def collect(extra_keys: tuple[str, ...], origin: Origin) -> Recording:
    if extra_keys:
        raise InputError(f"The built-in data has no {extra_keys[0]}, nor any other column for extra_keys.")
    env, rows = gym.make("Pendulum-v1").unwrapped, EPISODES * LENGTH
    actions = np.random.default_rng(0).uniform(-2, 2, (EPISODES, LENGTH, 1)).astype(np.float32)
    observations, rewards = np.empty((EPISODES, LENGTH + 1, 3), np.float32), np.empty((EPISODES, LENGTH), np.float32)
    for episode in range(EPISODES):
        observations[episode, 0] = env.reset(seed=episode)[0]
        for t in range(LENGTH):
            observations[episode, t + 1], rewards[episode, t] = env.step(actions[episode, t])[:2]
    arrays: dict = dict(
        observations=observations[:, :-1].reshape(rows, 3),
        next_observations=observations[:, 1:].reshape(rows, 3),
        actions=actions.reshape(rows, 1),
        rewards=rewards.ravel(),
        terminals=np.zeros(rows, bool),
        ends=np.arange(rows) % LENGTH == LENGTH - 1,
    )
    return Recording(Steps(**arrays), hash_arrays(arrays))

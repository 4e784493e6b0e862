"""Small environments with known answers. Scripts can name them as env_name=toys:Counter-v0."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Counter(gym.Env):
    """Counts its steps, and pays 2 for each."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, falls_at=None):
        self.falls_at = falls_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), 2.0, self.count == self.falls_at, False, {}


class Target(gym.Env):
    """One step, in a lopsided action box. The best action is (75, -1)."""

    observation_space = Box(-1, 1, (2,))
    action_space = Box(np.float32([0, -2]), np.float32([100, 2]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(2, np.float32), -float(np.abs((action - [75, -1]) / [50, 2]).sum()), True, False, {}


class Dot(gym.Env):
    """A bar drifts left or right around an 8 x 8 screen. The reward is action x direction, which no one frame shows."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    observation_space = Box(0, 255, (8, 8, 1), np.uint8)
    action_space = Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def frame(self):
        image = np.zeros((8, 8, 1), np.uint8)
        image[:, self.column % 8] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column, self.direction = self.np_random.integers(8), self.np_random.choice([-1, 1])
        return self.frame(), {}

    def step(self, action):
        self.column += self.direction
        return self.frame(), float(action[0] * self.direction), False, False, {}

    def render(self):
        return self.frame().repeat(3, axis=2).repeat(4, axis=0).repeat(4, axis=1)


class Maze(gym.Env):
    """Dictionary observations whose live order is not alphabetical."""

    observation_space = Dict(observation=Box(-9, 9, (2,)), goal=Dict(z=Box(-9, 9, (1,)), a=Box(-9, 9, (1,))))
    action_space = Box(-1, 1, (1,))

    def __init__(self, maze_map=None):
        self.maze_map = maze_map

    def observe(self):
        return {"observation": np.float32([3, self.count]), "goal": {"z": np.float32([2]), "a": np.float32([1])}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, False, False, {}


gym.register("Counter-v0", "toys:Counter", max_episode_steps=3)
gym.register("Falling-v0", "toys:Counter", max_episode_steps=3, kwargs={"falls_at": 2})
gym.register("Target-v0", "toys:Target")
gym.register("Dot-v0", "toys:Dot", max_episode_steps=10)
gym.register("Maze-v0", "toys:Maze", max_episode_steps=3)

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


class Glitchy(Counter):
    """Pays NaN at one step, unless the action is 0, as when it is first tried."""

    def __init__(self, at=8):
        super().__init__()
        self.at = at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.count == self.at and action.any() else reward, *rest


class Whole(Counter):
    """Starts with whole numbers, and goes on with halves."""

    def reset(self, **options):
        return super().reset(**options)[0].astype(int), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation / 2, *rest


class Passing(Counter):
    """Succeeds on its second step only, and reports a cost."""

    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.count == 2, "cost": np.float32([self.count, -1])}


class Uneven(Counter):
    """Ends after 1 to 11 steps, and pays each action."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.falls_at = self.np_random.integers(1, 12)
        return first

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class Slider(gym.Env):
    """Steer to 500. Its rewards are times `unit`, and it shows factor * position + shift."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-50, 50, (1,))

    def __init__(self, unit=1, factor=1, shift=0):
        self.unit, self.factor, self.shift = unit, factor, shift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0, 1000)
        return np.array([self.factor * self.position + self.shift]), {}

    def step(self, action):
        self.position += float(action[0])
        reward = -self.unit * abs(self.position - 500) / 100
        return np.array([self.factor * self.position + self.shift]), reward, False, False, {}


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


class Beacon(gym.Env):
    """Steer to a light. The camera shows the light but not the robot, and the state says where the robot is."""

    action_space = Box(-0.4, 0.4, (2,))

    def __init__(self, wrist=False):
        extra = {"wrist": Box(0, 255, (8, 12, 1), np.uint8)} if wrist else {}
        self.observation_space = Dict(top=Box(0, 255, (16, 16, 3), np.uint8), state=Box(-9, 9, (2,)), **extra)

    def observe(self):
        x, y = (np.exp(-(((np.linspace(-1.2, 1.2, 16) - at) / 0.3) ** 2)) for at in self.light)
        parts = {"top": np.uint8(np.outer(x, y)[..., None] * [255, 128, 64]), "state": np.float32(self.position)}
        if "wrist" in self.observation_space.keys():  # noqa: SIM118 (`in` asks a space about a value)
            parts["wrist"] = self.np_random.integers(0, 256, (8, 12, 1), np.uint8)
        return parts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.light = self.np_random.uniform(-1, 1, (2, 2))
        return self.observe(), {}

    def step(self, action):
        self.position = self.position + action
        distance = float(np.linalg.norm(self.position - self.light))
        return self.observe(), -distance, False, False, {"success": distance < 0.15}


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
gym.register("Uneven-v0", "toys:Uneven")
gym.register("Beacon-v0", "toys:Beacon", max_episode_steps=8)
gym.register("TwoCameras-v0", "toys:Beacon", max_episode_steps=8, kwargs={"wrist": True})
gym.register("Target-v0", "toys:Target")
gym.register("Dot-v0", "toys:Dot", max_episode_steps=10)
gym.register("Maze-v0", "toys:Maze", max_episode_steps=3)
gym.register("Glitchy-v0", "toys:Glitchy", max_episode_steps=100)
gym.register("Endless-v0", "toys:Counter")
gym.register("Passing-v0", "toys:Passing", max_episode_steps=3)
gym.register("Steering-v0", "toys:Slider", max_episode_steps=10)
gym.register("OddSteering-v0", "toys:Slider", max_episode_steps=10, kwargs=dict(unit=1024, factor=1 / 64, shift=1.7e9))
gym.register("Broken-v0", "toys:Glitchy", max_episode_steps=100, kwargs={"at": 1})
gym.register("Whole-v0", "toys:Whole", max_episode_steps=3)

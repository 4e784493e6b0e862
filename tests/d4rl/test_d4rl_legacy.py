"""The bridge to the old interpreter, with stand-ins for `d4rl` and `gym` and, given D4RL_PYTHON, with the real ones."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import TINY, read_log

import sac
from d4rl_gymnasium import TASKS, legacy, make

GYM = """
import os, types, numpy as np

class Env:
    observation_space, action_space = types.SimpleNamespace(shape=(11,)), types.SimpleNamespace(shape=(3,))
    sim = types.SimpleNamespace(render=lambda width, height: np.arange(24, dtype=np.uint8).reshape(2, 4, 3))
    unwrapped = property(lambda self: self)
    def seed(self, seed): self.rng = np.random.RandomState(seed)
    def close(self): pass
    def reset(self):
        os.write(1, b"Target Goal: noise on the replies' own stream\\n")
        self.state = self.rng.normal(size=11) + np.random.normal()
        return self.state
    def step(self, action):
        if action[0] < 0: os._exit(3)
        self.state = self.state + action.sum()
        return self.state, np.float64(1 / 3), action[1] > 0, {"goal_achieved": np.bool_(True), "obs": self.state}

make = lambda name: Env()
"""


@pytest.fixture
def stand_ins(monkeypatch):
    Path("gym.py").write_text(GYM)
    Path("d4rl.py").write_text("print('Warning: CARLA failed to import.')")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    monkeypatch.setenv("D4RL_PYTHON", sys.executable)
    legacy.worker_for.cache_clear()
    yield
    legacy.worker_for.cache_clear()


@pytest.mark.parametrize("python", ["", "/no/python", sys.executable])
def test_a_missing_stack_says_what_to_set(python, monkeypatch):
    monkeypatch.setenv("D4RL_PYTHON", python)
    with pytest.raises(ImportError, match="set D4RL_PYTHON"):
        make("hopper-medium-v2", legacy=True)


def test_values_cross_exactly_and_environments_stay_apart(stand_ins):
    first, second = (make("hopper-medium-v2", legacy=True, render_mode="rgb_array") for _ in range(2))
    start = first.reset(seed=1)[0]
    assert (second.reset(seed=1)[0] == start).all() and (second.reset(seed=2)[0] != start).all()
    action = np.float32([0.1, 0.2, 0.3])
    observation, *rest = first.step(action)
    assert (observation == start + action.sum()).all() and rest == [1 / 3, True, False, {"goal_achieved": True}]
    np.testing.assert_array_equal(first.render(), np.arange(24).reshape(2, 4, 3)[::-1])
    with pytest.raises(RuntimeError, match="ended with status 3"):
        second.step(-action)


@pytest.mark.skipif(not os.environ.get("D4RL_PYTHON"), reason="needs the legacy simulator")
@pytest.mark.parametrize("name", ["hopper-medium-v2", "antmaze-umaze-v2", "maze2d-umaze-v1", "door-human-v1"])
def test_episodes_are_seeded_and_their_endings_told_apart(name):
    env, episodes = make(name, legacy=True), []
    for seed in (1, 2, 1):
        observations, terminated, truncated = [env.reset(seed=seed)[0]], False, False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(np.zeros(env.action_space.shape))
            observations.append(observation)
        falls = name.startswith("hopper")
        assert (terminated, truncated, len(observations) <= TASKS[name].horizon) == (falls, not falls, falls)
        episodes.append(np.array(observations).tolist())
    assert episodes[0] == episodes[2] != episodes[1]


def test_a_script_trains_and_evaluates_through_the_other_interpreter(stand_ins):
    Path("gym.py").write_text(GYM.replace("action[0] < 0", "False"))
    options = dict(env_name="hopper-medium-v2", legacy_simulator=True, max_traj_length=3, online_steps=2, **TINY)
    run = sac.train(sac.Config(recipe="sac", **options))
    (row,) = read_log(run, "eval")
    assert row["return"] == pytest.approx(row["length"] / 3) and row["length"] >= 1

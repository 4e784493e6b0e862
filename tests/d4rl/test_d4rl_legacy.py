import importlib.util
import sys

import numpy as np
import pytest

from d4rl_gymnasium import TASKS, make

needs_legacy = pytest.mark.skipif(not importlib.util.find_spec("mujoco_py"), reason="needs the legacy simulator")


def test_a_missing_stack_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "d4rl", None)
    with pytest.raises(ImportError, match="`legacy` extra"):
        make("hopper-medium-v2", legacy=True)


@needs_legacy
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
        episodes.append(np.append(observations, getattr(env.unwrapped.core, "target_goal", [])).tolist())
    assert episodes[0] == episodes[2] != episodes[1]

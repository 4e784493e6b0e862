"""OGBench's and Minari's environments step as they did on MuJoCo 3.2.7, where `recordings/` was made.

The arms' steps come from OGBench's oracles, and the others from random actions. Run with a folder of recordings, this
prints the errors with and without the patches.
"""

import re
import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import ogbench  # noqa: F401 (registers the environments)
import pytest

import d4rl_gymnasium.robotics  # noqa: F401 (likewise)
from offline_rl.simulators import making

RECORDINGS = Path(__file__).parent / "recordings"


def errors(env, path):
    """For each recorded step, the largest error in the next joint positions."""
    env, steps, found = env.unwrapped, dict(np.load(path)), []
    env.reset(seed=0)
    for i, action in enumerate(steps["action"]):
        mujoco.mj_resetData(env.model, env.data)
        env.set_state(*(steps[key][i] for key in ("qpos", "qvel", "button_states") if key in steps))
        env.step(action)
        found.append(np.abs(env.data.qpos - steps["next_qpos"][i]).max())
    return np.array(found)


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.npz")), ids=lambda path: path.stem)
def test_steps_match_the_recordings(path):
    found = errors(making.make_env(path.stem, old_physics="singletask" not in path.stem), path)
    if re.match("cube|scene|puzzle", path.stem):  # Unpatched, the median is 1e-3.
        assert np.median(found) < 5e-5 and np.quantile(found, 0.75) < 1e-4
    else:
        assert found.max() < 1e-6


def test_a_locked_drawer_stays_shut_and_an_unlocked_one_slides():
    env, moved = making.make_env("scene-singletask-v0").unwrapped, []
    env.reset(seed=0)
    for unlocked in (0, 1):
        env.set_state(env.data.qpos.copy(), np.zeros(env.model.nv), np.array([unlocked, unlocked]))
        drawer = env.data.joint("drawer_slide")
        drawer.qpos, drawer.qvel = -0.08, 0.5
        env.step(np.zeros(5))
        moved.append(abs(drawer.qpos[0] + 0.08))
    assert moved[0] < 1e-5 < 1e-3 < moved[1]


def test_a_module_prefix_gets_the_patches_and_a_plain_gymnasium_name_does_not():
    path = RECORDINGS / "antmaze-large-singletask-v0.npz"
    assert errors(making.make_env(f"ogbench:{path.stem}"), path).max() < 1e-6 < errors(gym.make(path.stem), path).max()
    path = RECORDINGS / "Ant-v5.npz"
    np.testing.assert_array_equal(errors(making.make_env("Ant"), path), errors(gym.make("Ant-v5"), path))


if __name__ == "__main__":
    print("Steps; then the median, 90th and 99th percentile of the error, patched and unpatched")
    for path in sorted(Path(sys.argv[1] if sys.argv[1:] else RECORDINGS).glob("*.npz")):
        both = errors(making.make_env(path.stem, old_physics=True), path), errors(gym.make(path.stem), path)
        print(f"{path.stem:36}{len(both[0]):5}", *(f"{x:6.0e}" for e in both for x in np.quantile(e, [0.5, 0.9, 0.99])))

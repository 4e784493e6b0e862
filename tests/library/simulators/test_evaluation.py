"""Pools of simulators: who plays an episode never changes it, and what counts as a success."""

import gymnasium as gym
import numpy as np
import pytest
import toys  # noqa: F401 (registers the environments)

import d4rl_gymnasium.robotics  # noqa: F401 (likewise)
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.evaluation import Episodes
from offline_rl.simulators.making import make_env
from offline_rl.simulators.workers import Group, RemoteGroup
from offline_rl.tasks.opening import open_task


def task_of(name, **options):
    return open_task(Housekeeping(env_name=name, **options), images=False)


def play(task, kinds, width, episodes=7):
    groups = [kind(task.blueprint) for kind in kinds]
    pool = Episodes(groups, width, 0, range(episodes))
    while pool.running:
        pool.step(np.sin(100 * pool.observations[:, : task.action_box.low.size]))
    for group in groups:
        group.close()
    return pool.results


def test_episodes_do_not_depend_on_processes_or_on_which_simulator_plays_them():
    task = task_of("Hopper-v5")
    shared = play(task, [Group, RemoteGroup], 3)
    assert len({episode["length"] for episode in shared}) > 1
    assert shared == play(task, [Group], 3) == play(task, [Group], 1)


def test_a_users_own_environment_stays_in_the_users_process():
    gym.register("Wrapped-v0", lambda: gym.Wrapper(gym.make("Ant-v5")))
    assert not task_of("Wrapped-v0").self_contained and not task_of("Counter-v0").self_contained
    assert task_of("Ant-v5").self_contained and task_of("door-human-v1").self_contained


def test_outside_ogbench_a_success_at_any_step_counts():
    assert play(task_of("Passing-v0"), [Group], 1, episodes=1) == [{"return": 6, "length": 3, "success": 1}]


@pytest.mark.parametrize("name", ["FetchReach-v4", "FetchPickAndPlace-v4", "FrankaKitchen-v1", "PointMaze_UMaze-v3"])
def test_the_environments_of_minaris_datasets_start(name):
    with make_env(name, old_physics=True) as env:
        before = env.reset(seed=0)[0]["observation"].copy()
        after = env.step(np.full(env.action_space.shape, 0.5))[0]["observation"]
    assert np.isfinite(after).all() and (after != before).any()


def test_a_users_own_registration_of_a_stock_simulator_reaches_the_workers():
    gym.register("Short-v0", "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv", max_episode_steps=4)
    assert [episode["length"] for episode in play(task_of("Short-v0"), [RemoteGroup], 1, episodes=1)] == [4]


def test_observations_keep_their_fractions_after_a_reset_to_whole_numbers():
    pool = Episodes([Group(task_of("Whole-v0").blueprint)], 1, 0, [0])
    pool.step(np.zeros((1, 1)))
    assert pool.observations.tolist() == [[0.5]]

"""The same data in other units gives the same policy, and logs in the user's units."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SCRIPTS, TINY, columns, load, read_log, rollouts, save, script, transitions

import cql

UNIT, FACTOR, SHIFT = 1024, 1 / 64, 1.7e9  # of OddSteering-v0
OPTIONS = dict(cql=dict(calibrate=True, cql_n_actions=2), sac=dict(random_steps=0, utd=1, num_qs=2))


@pytest.mark.parametrize("name", SCRIPTS)
def test_offline_and_online_training_and_the_loaded_policy(name):
    module, runs = script(name), []
    for env_name in ("Steering-v0", "OddSteering-v0"):
        options = dict(dataset=save(**rollouts(env_name, 10)), env_name=env_name, max_steps=20, online_steps=25)
        runs.append(module.train(module.Config(**TINY | options | OPTIONS.get(name, {}))))
    plain, odd = (module.load_policy(run) for run in runs)
    positions = np.linspace(0, 1000, 9)[:, None]
    np.testing.assert_allclose(odd(FACTOR * positions + SHIFT), plain(positions), atol=0.02)  # of ±50

    powers = {metric: power for power, metrics in module.Config.reward_metrics.items() for metric in metrics}
    powers |= {"exploration_return": 1, "return": 1, "return_std": 1}
    assert powers["q_mean"] == 1 and powers["td_error"] == 2
    for kind in ("train", "eval"):
        expected, found = ({name: x or 0 for name, x in read_log(run, kind)[-1].items()} for run in runs)
        found = {metric: x / UNIT ** powers.get(metric, 0) for metric, x in found.items()}
        assert found == pytest.approx(expected, rel=0.01, abs=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(unit=st.floats(-12, 12), factor=st.floats(-9, 9), shift=st.floats(-1e9, 1e9))
def test_the_networks_see_the_same_transitions_and_floors(unit, factor, shift):
    def seen(unit, factor, shift):
        rng = np.random.default_rng(0)
        observations, rewards = rng.normal(size=(120, 2)), np.where(np.arange(120) % 50 == 29, 3.0, -1.0)
        arrays = dict(observations=factor * (observations + shift), actions=rng.normal(size=120))
        path = save(**arrays, rewards=unit * rewards, terminals=rewards > 0, timeouts=np.arange(120) % 10 == 9)
        config, data, _ = load(cql, dataset=path, failure_reward=-unit)
        return columns(transitions(config.model_copy(update=dict(failure_reward=0)), data.scale, data.train))

    np.testing.assert_allclose(seen(10**unit, 10**factor, shift), seen(1, 1, 0), rtol=1e-4, atol=2e-4)


def test_a_users_own_reward_scale_multiplies_the_raw_reward():
    arrays = rollouts("Steering-v0", 2)
    for options, expected in [
        (dict(reward_scale=3), 3 * arrays["rewards"]),
        (dict(reward_bias=1), arrays["rewards"] + 1),
    ]:
        np.testing.assert_allclose(load(dataset=save(**arrays), **options)[1].train.rewards, expected, rtol=1e-5)


def test_benchmarks_and_runs_without_data_keep_raw_rewards():
    for task in (dict(env_name="hopper-medium-v2"), dict(env_name="Hopper-v5", max_steps=0, online_steps=9), {}):
        assert not cql.Config(**task).standardize_reward


@pytest.mark.parametrize("setting", [dict(standardize_reward=False), dict(reward_scale=2), dict(normalize_reward=True)])
def test_a_forks_recipe_can_choose_its_own_rewards(setting, monkeypatch):
    monkeypatch.setitem(cql.RECIPES, "tuned", setting)
    assert not cql.Config(dataset="x.npz").standardize_reward

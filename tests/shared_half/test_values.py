"""policy.q, in the user's units."""

import numpy as np
import pytest
from support import TINY, rollouts, save

import bc
import iql

QUICK = dict(hidden_dims=(16,), batch_size=64, critic_lr=3e-3, value_lr=3e-3, tau=0.1, max_steps=1500, discount=0.5)


def test_q_is_in_the_users_units_of_reward_and_action_and_takes_chunks():
    actions = np.random.default_rng(0).uniform(0, 100, 2000)
    data = dict(obs=np.arange(2000) % 2, actions=actions, rewards=10 * actions, terminals=np.arange(2000) % 2)
    policy = iql.load_policy(iql.train(iql.Config(horizon_length=2, **QUICK), data))
    assert policy.q([0], [[20], [80]]) == pytest.approx(200 + 0.5 * 800, rel=0.06)
    np.testing.assert_allclose(policy.q([[0], [1]], [[[80], [20]], [[50], [90]]]), [900, 500], rtol=0.06)
    with pytest.raises(iql.InputError, match=r"q takes .*\(1, 2, 1\), not \(1,\)"):
        policy.q([0], [20])


def test_q_sees_the_policys_frame_stack_before_and_after_it_acts_and_leaves_it_alone():
    run = iql.train(iql.Config(dataset=save(**rollouts("Counter-v0", 2)), frame_stack=2, max_steps=1, **TINY))
    policy, other = iql.load_policy(run), iql.load_policy(run)
    alone = policy.q([2], [0.1])
    policy([0]), other([0])
    before = policy.q([2], [0.1])
    assert policy([2]) == other([2]) and policy.q([2], [0.1]) == before != alone


def test_a_script_without_critics_says_so():
    policy = bc.load_policy(bc.train(bc.Config(dataset=save(**rollouts("Counter-v0", 2)), max_steps=1, **TINY)))
    with pytest.raises(bc.InputError, match="has no q"):
        policy.q([0], [0])

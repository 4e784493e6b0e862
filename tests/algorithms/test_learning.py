"""Whole runs on problems whose answers are known."""

import jax
import numpy as np
import pytest
from support import SCRIPTS, read_log, rollouts, save, script

import cql

RATES = dict(
    cql=dict(qf_lr=3e-3, policy_lr=3e-3, soft_target_update_rate=0.1, cql_n_actions=2),
    iql=dict(actor_lr=3e-3, critic_lr=3e-3, value_lr=3e-3, tau=0.1),
    **{name: dict(lr=3e-3, tau=0.1) for name in ("fql", "ifql", "rebrac", "sac")},
)
UNPENALISED = dict(cql=dict(use_cql=False), rebrac=dict(alpha_critic=0), sac=dict(backup_entropy=False))


def train(name, **options):
    module = script(name)
    small = dict(hidden_dims=(16,), batch_size=64) | ({} if name == "sac" else dict(recipe=next(iter(module.RECIPES))))
    return module.train(module.Config(**small | RATES[name] | options))


@pytest.mark.parametrize("name", SCRIPTS)
def test_q_reaches_its_known_value(name):
    # Nothing tells the steps that terminate from the others, so Q = 1 + 0.5 (share that bootstraps) Q.
    rng, rows = np.random.default_rng(0), np.arange(400)
    actions = rng.uniform(-1, 1, 200).repeat(2)
    data = dict(observations=np.zeros(400), next_observations=np.zeros(400), actions=actions, rewards=np.ones(400))
    for terminals, answer in ((rows < 0, 2), (rows % 2 == 1, 4 / 3)):
        path = save(**data, terminals=terminals, timeouts=rows % 2 == 1)
        run = train(name, dataset=path, discount=0.5, max_steps=1500, log_interval=50, **UNPENALISED.get(name, {}))
        assert np.mean([row["q_mean"] for row in read_log(run)[-10:]]) == pytest.approx(answer, abs=0.06)


@pytest.mark.parametrize("name", ["fql", "ifql"])
def test_flow_policies_keep_two_modes_apart(name):
    actions = np.tile([-0.7, 0.7], 100) + np.random.default_rng(0).normal(0, 0.02, 200)
    path = save(observations=np.zeros(200), actions=actions, rewards=np.full(200, 1e-9), terminals=np.ones(200))
    options = dict(hidden_dims=(4,), actor_hidden_dims=(32, 32), max_steps=2000, eval_episodes=0, reward_scale=1)
    run = train(name, dataset=path, env_name="Counter-v0", **options, **(dict(num_samples=1) if name == "ifql" else {}))
    drawn = script(name).load_policy(run)(np.zeros((1000, 1)))
    assert 0.3 < (drawn > 0).mean() < 0.7
    assert (np.abs(np.abs(drawn) - 0.7) < 0.2).mean() > 0.8 and (np.abs(drawn) < 0.3).mean() < 0.1


def test_cql_ranks_unseen_actions_below_the_datas():
    path = save(observations=np.zeros(9), actions=np.zeros(9), rewards=np.ones(9), terminals=np.ones(9))
    saved = cql.Checkpoint.read(train("cql", dataset=path, env_name="Counter-v0", max_steps=300, eval_episodes=0))
    shapes = cql.new_learners.eval_shape(saved.config(cql.Config), cql.Data(cql.Scale(**saved.scale)))
    critic = saved.state_of_seed(shapes, 0)[0].critic
    q = np.asarray(critic(np.zeros((3, 1)), np.array([[-0.9], [0.0], [0.9]])))
    assert (q[:, [0, 2]] < q[:, [1]] - 0.5).all()


def test_evaluation_collection_and_the_loaded_policy_use_the_environments_units():
    data = rollouts("Target-v0", 50) | dict(actions=np.tile([75, -1], (50, 1)), rewards=np.full(50, 1e-9))
    options = dict(max_steps=600, online_steps=20, alpha_actor=1, normalize_q_loss=False, online_bc_decay=False)
    options |= dict(reward_scale=1)
    run = train("rebrac", dataset=save(**data), env_name="Target-v0", **options)
    np.testing.assert_allclose(script("rebrac").load_policy(run)([0.3, -0.3]), [75, -1], rtol=0.1)
    assert read_log(run, "eval")[-1]["return"] > -0.15 and read_log(run)[-1]["exploration_return"] > -0.15


def test_sac_learns_online():
    run = train("sac", env_name="Target-v0", online_steps=1200, random_steps=100, init_temperature=0.05)
    assert read_log(run, "eval")[-1]["return"] > -0.3  # the box's centre gets -1


@pytest.mark.parametrize(("name", "chunks"), [*((name, True) for name in SCRIPTS), ("fql", False), ("iql", False)])
def test_q_of_windows_reaches_its_known_value(name, chunks):
    # Five steps pay 1 each, and then the task ends. The observation says which step it is.
    age = np.arange(1000) % 5
    actions = np.random.default_rng(0).uniform(-1, 1, 1000)
    path = save(observations=np.eye(5)[age], actions=actions, rewards=np.ones(1000), terminals=age == 4)
    options = dict(horizon_length=3, action_chunking=chunks, num_qs=3, q_pessimism=0.5, **UNPENALISED.get(name, {}))
    policy = script(name).load_policy(train(name, dataset=path, discount=0.5, max_steps=1500, **options))
    critic = jax.tree.unflatten(policy.structure, policy.leaves)[0].critic
    q = critic(policy.scale.inputs(np.eye(5)[:, None]), np.zeros((5, 3 if chunks else 1)))
    np.testing.assert_allclose(q.mean(axis=0), [1.9375, 1.875, 1.75, 1.5, 1], atol=0.05)


def test_chunks_keep_a_plan_that_single_steps_cannot_see():
    # The screen is blank, and each episode repeats its first action, which is left or right at random.
    actions = np.tile([-0.7, 0.7], 100).repeat(3)
    path = save(
        observations=np.zeros(600), actions=actions, rewards=np.full(600, 1e-9), terminals=np.arange(600) % 3 == 2
    )
    options = dict(hidden_dims=(4,), actor_hidden_dims=(32, 32), max_steps=2000, reward_scale=1, horizon_length=3)
    run = train("fql", dataset=path, actor_type="best_of_n", num_samples=1, **options)
    policy = script("fql").load_policy(run)
    signs = np.sign([policy(np.zeros((500, 1)))[:, 0] for _ in range(4)])
    assert (signs[0] == signs[1:3]).mean() > 0.9 and 0.4 < (signs[0] == signs[3]).mean() < 0.6

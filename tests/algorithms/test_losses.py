"""Every loss and its gradient against NumPy."""

import jax
import numpy as np
import pytest
import reference as ref
from cases import (
    ACTIONS,
    ROWS,
    START,
    applied_gradient,
    assert_close,
    assert_gradients,
    assert_metrics,
    case,
    check,
    each_point,
    noise_for,
    outcome,
    weights_of,
    zeroed,
)


@each_point
def test_losses_and_metrics_match_numpy(name, clock):
    assert_metrics(*outcome(name, clock))


@each_point
def test_each_network_gets_the_gradient_of_its_own_loss_alone(name, clock):
    run, step = outcome(name, clock)
    assert all(ref.flat(gradient).any() for gradient in step.gradients.values())
    assert_gradients(case(name).config, run, step)


@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [
        ("cql-plain", "q1_td_loss", 1),
        ("fql-plain", "critic_loss", 1),
        ("ifql-plain", "critic_loss", 2),
        ("iql-original", "critic_loss", 2),
        ("rebrac-original", "critic_loss", 2),
        ("sac-sac", "critic_loss", 1),
    ],
)
def test_row_weights_pair_with_their_own_rows(name, metric, expected):
    """Weights (1, 0) and errors (2, 4) give 1 per critic. Broadcasting one against the other would give 1.5."""
    weights, errors = np.tile(np.float32([[1, 0], [2, 4]]), ROWS // 2)
    batch = case(name).batch._replace(weights=weights, rewards=np.sqrt(errors), masks=0 * errors)
    metrics = case(name).run(state=zeroed(case(name).state(), "critic"), batch=batch).metrics
    assert metrics[metric] == pytest.approx(expected)
    assert_close(metrics["td_error"], errors)


def test_cql_clones_actions_exactly_on_the_bound():
    batch = case("cql-lagrange").batch
    run = check("cql-lagrange", batch=batch._replace(actions=np.sign(batch.actions)))
    assert np.isfinite(ref.flat(weights_of(run.new))).all()


def test_cql_multiplier_stops_at_a_million():
    state = case("cql-lagrange").state()
    state = state._replace(log_alpha_prime=state.log_alpha_prime.replace(params=np.float32(15)))
    metrics = case("cql-lagrange").run(state=state).metrics
    assert (metrics["alpha_prime"], metrics["lagrange_grad_norm"]) == (1e6, 0)
    assert metrics["q1_penalty"] == pytest.approx(1e6 * 2 * (metrics["q1_gap"] - 0.8))


def test_cql_calibration_floors_some_candidates_but_no_unfinished_episode():
    metrics = outcome("cql-calql", START)[0].metrics
    assert 0 < metrics["current_floored"] < 1
    batch = case("cql-calql").batch._replace(returns=np.full(ROWS, -np.inf, np.float32))
    metrics = check("cql-calql", batch=batch).metrics
    assert metrics["current_floored"] == metrics["next_floored"] == 0


def test_default_target_entropy_follows_the_action_size():
    run = outcome("cql-plain", START)[0]
    assert run.metrics["temperature_loss"] == pytest.approx(-run.old.log_alpha.params * (run.metrics["log_prob"] - 6))
    metrics = outcome("sac-sac", START)[0].metrics
    assert metrics["temperature_loss"] == pytest.approx(metrics["alpha"] * (metrics["entropy"] + 3))


@pytest.mark.parametrize(("name", "layer"), [("cql-plain", ("mlp", "Dense_1")), ("sac-sac", ("mean",))])
def test_a_saturated_policy_keeps_its_exact_log_probability(name, layer):
    state = case(name).state()
    output = state.actor.params["head"]
    for part in layer:
        output = output[part]
    output["bias"][:ACTIONS] = 30
    assert (check(name, state=state).actions[1] == 1).all()


@pytest.mark.parametrize("name", ["iql-original", "sac-unsquashed"])
def test_learned_log_std_is_clipped_and_has_no_gradient_outside(name):
    state = case(name).state()
    state.actor.params["head"]["log_std"][:2] = (2.5, -6) if name == "iql-original" else (2.5, 3)
    gradient = applied_gradient(case(name).config, check(name, state=state), "actor")["head"]["log_std"]
    assert (np.abs(gradient) < 1e-6).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize(("raw", "limit"), [(-25, -20), (3, 2)])
@pytest.mark.parametrize("name", ["cql-plain", "sac-sac"])
def test_state_dependent_log_std_is_clipped(name, raw, limit):
    state = zeroed(case(name).state(), "actor")
    head = state.actor.params["head"]
    (head["log_std_offset"] if name == "cql-plain" else head["log_std"]["bias"])[...] = raw
    noise = noise_for(case(name).script, 0, 2)["act"]
    np.testing.assert_allclose(case(name).run(state=state).actions[1], np.tanh(np.exp(limit) * noise), rtol=1e-4)


@pytest.mark.parametrize("name", ["fql-min", "iql-ddpgbc", "rebrac-original"])
def test_normalising_by_a_q_of_zero_stays_finite(name):
    state = zeroed(case(name).state(), "critic")
    state = state._replace(critic=jax.tree.map(np.zeros_like, state.critic))
    batch = case(name).batch._replace(weights=np.zeros(ROWS, np.float32))  # so that the critics stay at 0
    run = case(name).run(state=state, batch=batch)
    assert run.metrics["q_loss"] == 0
    assert np.isfinite(ref.flat(weights_of(run.new))).all()


def test_iql_weight_is_capped_even_when_exp_overflows():
    state = case("iql-fql").state()
    state.value.params["head"]["Dense_1"]["bias"][:] = -50
    metrics = check("iql-fql", state=state).metrics
    assert metrics["capped_share"] == 1
    assert metrics["actor_loss"] == pytest.approx(-100 * metrics["log_prob"], rel=1e-5)


def test_iql_squashes_the_mean_but_not_the_distribution():
    state = zeroed(case("iql-original").state(), "actor")
    state.actor.params["head"]["mlp"]["Dense_1"]["bias"][:] = 5
    run, actions = case("iql-original").run(state=state), case("iql-original").batch.actions
    np.testing.assert_allclose(run.actions[0], 0.99991, atol=1e-6)
    assert_close(run.metrics["log_prob"], -((actions - 0.99991) ** 2 + np.log(2 * np.pi)).sum(axis=1).mean() / 2)


def test_rebrac_draws_target_noise_for_each_row():
    batch = jax.tree.map(lambda x: x[:1].repeat(ROWS, axis=0), case("rebrac-original").batch)
    assert len(set(case("rebrac-original").run(batch=batch).metrics["td_error"])) == ROWS


def test_rebrac_ignores_unknown_next_actions_and_returns():
    batch, before = case("rebrac-original").batch, outcome("rebrac-original", START)[0].metrics["td_error"]
    batch = batch._replace(next_actions=-batch.next_actions, returns=np.full(ROWS, 100, np.float32))
    changed = case("rebrac-original").run(batch=batch).metrics["td_error"] != before
    assert changed.tolist() == (batch.has_next_action * batch.masks == 1).tolist()


def test_sac_redraws_distinct_targets_for_each_update_and_shares_them_between_rows():
    sac = case("sac-rlpd_fql")
    state = zeroed(sac.state(), "critic", "target_critic")
    state.target_critic.params["head"]["Dense_1"]["bias"][:, 0] = 1, 10, 100, 1000
    batch = sac.batch._replace(rewards=np.zeros(ROWS, np.float32), masks=np.ones(ROWS, np.float32))
    errors = np.array([sac.run(state=state, batch=batch, seed=seed).metrics["td_error"] for seed in range(30)])
    sums = np.rint(3 * np.sqrt(errors) / 0.9)
    assert (sums == sums[:, :1]).all()
    assert set(sums[:, 0]) == {111, 1011, 1101, 1110}

"""Whole updates and acting against NumPy: order, optimisers, targets, skipped steps and the options' effects."""

import importlib
from contextlib import suppress
from functools import cache

import jax
import numpy as np
import pytest
import reference as ref
from cases import (
    CASES,
    LATER,
    POINTS,
    ROWS,
    SCRIPTS,
    START,
    Case,
    assert_close,
    case,
    each_point,
    key_of,
    moments_of,
    ones,
    outcome,
    weights_of,
    zeroed,
)


def changed(run):
    """The parts of the state in which any bit changed, be it of weights, moments or step counts."""
    return {
        name
        for name, old, new in zip(run.old._fields, run.old, run.new, strict=True)
        if not all(map(np.array_equal, jax.tree.leaves(old), jax.tree.leaves(new), strict=True))
    }


@each_point
def test_weights_targets_and_moments_match_numpy(name, clock):
    run, step = outcome(name, clock)
    for net, weights in weights_of(run.new).items():
        moved, expected = (ref.each(np.subtract, new, step.old[net]) for new in (weights, step.new[net]))
        assert_close(moved, expected, net, 5e-4)
    for net, (first, second, count) in moments_of(run.new).items():
        assert_close(first, step.moments[net][0], net)
        np.testing.assert_allclose(ref.flat(second), ref.flat(step.moments[net][1]), rtol=1e-3, err_msg=net)
        assert count == step.moments[net][2]


@pytest.mark.parametrize("name", CASES)
def test_targets_move_towards_the_new_weights_and_have_no_optimiser(name):
    run = outcome(name, START)[0]
    old, new = weights_of(run.old), weights_of(run.new)
    for target in ["target_critic", "target_actor"] if name.startswith("rebrac") else ["target_critic"]:
        expected = 0.7 * ref.flat(old[target]) + 0.3 * ref.flat(new[target.removeprefix("target_")])
        np.testing.assert_allclose(ref.flat(new[target]), expected, atol=1e-6)
        assert getattr(run.new, target).opt_state is None


def test_eight_updates_move_the_target_eight_times():
    critic = case("iql-original").shapes.critic
    critic, target = critic.replace(params=np.float32(1)), critic.replace(params=np.float32(0))
    for _ in range(8):
        target = target.follow(critic, 0.005)
    assert target.params == pytest.approx(0.039307, abs=1e-6)


@pytest.mark.parametrize(("name", "period"), [("rebrac-original", 2), ("rebrac-fql", 2), ("rebrac-other", 3)])
def test_rebrac_skipped_steps_touch_only_the_critics(name, period):
    for updates in range(10, 17):  # The alternation follows updates, even when several share an environment step.
        everything = {"critic", "target_critic", "actor", "target_actor"}
        assert changed(case(name).run((10, updates, True))) == ({"critic"} if updates % period else everything)


def test_sac_moves_its_actor_and_temperature_only_on_a_steps_last_update():
    assert changed(case("sac-rlpd").run((11, 25, False))) == {"critic", "target_critic"}
    assert changed(case("sac-rlpd").run((11, 25, True))) == {"critic", "target_critic", "actor", "log_alpha"}


@pytest.mark.parametrize(
    ("name", "scalars"),
    [
        ("cql-plain", {"log_alpha"}),
        ("cql-lagrange", {"log_alpha", "log_alpha_prime"}),
        ("cql-unweighted", set()),
        ("cql-off", {"log_alpha"}),
    ],
)
def test_cql_trains_only_the_scalars_in_use(name, scalars):
    assert changed(outcome(name, START)[0]) == {"critic", "target_critic", "actor"} | scalars


def test_cql_warm_up_ignores_the_critics_and_then_ends():
    cql = case("cql-lagrange")
    for updates, cloning in [(2, True), (3, False)]:
        clock, state = (updates, updates, True), cql.state(updates)
        first, second = (cql.run(clock, x).metrics["actor_grad_norm"] for x in (state, zeroed(state, "critic")))
        assert (first == second) == cloning


def test_cql_penalty_lowers_unseen_actions():
    """One state, one action and no reward: only the penalty's gradient can tell actions apart."""
    cql = Case("cql", hidden_dims=(32,), qf_lr=0.003, policy_lr=0.001, use_automatic_entropy_tuning=False)
    batch = jax.tree.map(lambda x: np.zeros((ROWS, 1)[: x.ndim], np.float32), cql.batch)
    batch = batch._replace(weights=np.ones(ROWS, np.float32))

    @jax.jit
    def train(key):
        def step(i, state):
            return cql.module.update(
                cql.config, state, batch, jax.random.fold_in(key, i), cql.module.Clock(i, i, True)
            )[0]

        return jax.lax.fori_loop(0, 150, step, cql.module.init(cql.config, key, batch))

    q = ref.q_of(cql.config, weights_of(train(key_of(0)))["critic"], np.zeros(1), np.array([[-0.9], [0], [0.9]]))
    assert (q[:, [0, 2]] < q[:, [1]] - 0.5).all()


@pytest.mark.parametrize(
    ("name", "decays"), [("iql-original", True), ("iql-fql", False), ("iql-ddpgbc-sampled", False)]
)
def test_iql_schedule_stops_only_the_actor_and_only_in_offline_runs(name, decays):
    run = case(name).run((10, 10, True))
    old, new = weights_of(run.old), weights_of(run.new)
    still = {net for net in old if np.allclose(ref.flat(old[net]), ref.flat(new[net]), rtol=0, atol=1e-7)}
    assert still == ({"actor"} if decays else set())


def test_iql_dropout_follows_the_key_and_reaches_only_the_actors_loss():
    iql = Case("iql", actor_dropout=0.25)
    state, clock = iql.state(), iql.module.Clock(*START)

    @jax.jit
    def losses(key):
        metrics = iql.module.update(iql.config, state, iql.batch, key, clock)[1]
        return {name: metrics[name] for name in ("actor_loss", "critic_loss", "value_loss", "advantage")}

    first, second = (jax.device_get(losses(key_of(seed))) for seed in (0, 1))
    assert first["actor_loss"] != second["actor_loss"]
    assert all(first[name] == second[name] for name in ("critic_loss", "value_loss", "advantage"))


@pytest.mark.parametrize("name", CASES)
def test_acting_matches_numpy(name):
    run, step = outcome(name, START)
    assert_close(run.actions[0], step.actions[0], "evaluating")
    assert_close(run.actions[1], step.actions[1], "exploring")
    assert np.abs(run.actions).max() <= 1


@pytest.mark.parametrize("name", CASES)
def test_noise_is_fresh_for_each_row_and_key_and_only_flows_evaluate_with_it(name):
    batch = jax.tree.map(lambda x: x[:1].repeat(ROWS, axis=0), case(name).batch)
    evaluating, exploring = np.concatenate([case(name).run(batch=batch, seed=seed).actions for seed in (0, 1)], axis=1)
    assert len(np.unique(exploring, axis=0)) == 2 * ROWS
    assert_close(evaluating, exploring if case(name).script in ("fql", "ifql") else evaluating[[0] * 2 * ROWS])


def test_ifql_chooses_for_each_state_by_the_online_critics():
    ifql, state = case("ifql-plain"), case("ifql-plain").state()
    chosen = ifql.run().actions[0]
    np.testing.assert_array_equal(ifql.run(state=zeroed(state, "target_critic", "value")).actions[0], chosen)
    first = ifql.run(state=zeroed(state, "critic")).actions[0]  # A tie goes to the first proposal.
    assert 0 < (first == chosen).all(axis=1).sum() < ROWS
    observations = ifql.batch.observations.copy()
    observations[1:] *= -3
    np.testing.assert_array_equal(
        ifql.run(batch=ifql.batch._replace(observations=observations)).actions[0][0], chosen[0]
    )


def per_critic(names):
    return " ".join(f"q{k}_{name}" for k in (1, 2) for name in names.split())


VALUES = "v_mean v_min v_max target_mean"
IQL = f"{VALUES} log_prob action_mse std"
CQL = f"next_q log_prob data_log_prob alpha {per_critic('data td_loss loss')}"
PENALTY = per_critic("gap penalty uniform current next std")


@pytest.mark.parametrize(
    ("name", "losses", "others"),
    [
        ("cql-plain", "actor temperature", f"{CQL} {PENALTY}"),
        ("cql-lagrange", "actor temperature lagrange", f"{CQL} {PENALTY} alpha_prime"),
        ("cql-unweighted", "actor", f"{CQL} {PENALTY} current_floored next_floored"),
        ("cql-off", "actor temperature", CQL),
        ("fql-plain", "actor flow", "distill_loss q_loss actor_q action_mse"),
        ("ifql-plain", "value flow", VALUES),
        ("iql-original", "value actor", f"{IQL} advantage capped_share"),
        ("iql-ddpgbc", "value actor", f"{IQL} q_loss bc_loss actor_q actor_q_abs"),
        ("rebrac-original", "actor", "q_lower_mean q_loss bc_loss action_sse action_mse"),
        ("sac-rlpd", "actor temperature", "entropy actor_q std alpha"),
    ],
    ids=lambda value: value if "-" in value else "",
)
def test_metric_names(name, losses, others):
    kinds = "loss", "grad_norm", "grad_min", "grad_max"
    expected = {f"{loss}_{kind}" for loss in ["critic", *losses.split()] for kind in kinds}
    expected |= {"q_mean", "q_min", "q_max", "td_error", *others.split()}
    for clock in [START, *LATER.get(name, [])]:
        assert set(outcome(name, clock)[0].metrics) == expected


# These shape only the first weights or other options. test_networks.py and test_settings.py cover them.
NOT_IN_AN_UPDATE = {"recipe", "init", "orthogonal_init", "actor_fc_scale", "init_temperature", "failure_reward"}
NOT_IN_AN_UPDATE |= {"num_qs", "policy_log_std_multiplier", "policy_log_std_offset"}


def changes_that_matter(script, option):
    """Cases, moments and other values of the option, at which the maths says that an update or an action changes."""
    points = [(case(name), clock) for name, clock in POINTS if case(name).script == script]
    values = {points[0][0].module.AlgoConfig.model_fields[option].default}
    values |= {getattr(example.config, option) for example, _ in points}
    if option in ("cql_n_actions", "num_samples"):
        values = {1, 2}  # no more than the noise that is drawn

    def answer(example, clock, **options):
        step = example.expect(clock, differentiate=ones, **options)
        return ref.flat(dict(weights=step.new, metrics=step.metrics, actions=np.array(step.actions)))

    for example, clock in points:
        for value in values - {getattr(example.config, option)}:
            with suppress(KeyError, IndexError):  # The other value needs weights that this case lacks.
                if differ(answer(example, clock), answer(example, clock, **{option: value}), 0.005):
                    yield example, clock, value


def differ(a, b, tolerance):
    return a.shape != b.shape or np.abs(a - b).max() > tolerance


def program(example, clock, **changes):
    """What the script computes under these options, from the example's own weights. Nothing is compiled."""
    module, config, state = example.module, example.config.model_copy(update=changes), example.state(clock[1])
    fresh = jax.eval_shape(lambda key: module.init(config, key, example.batch), key_of(0))
    if len(jax.tree.leaves(fresh)) != len(jax.tree.leaves(state)):
        return np.zeros(len(jax.tree.leaves(fresh)))  # other networks
    state = jax.tree.unflatten(jax.tree.structure(fresh), jax.tree.leaves(state))
    with jax.disable_jit():
        new, metrics = module.update(config, state, example.batch, key_of(0), module.Clock(*clock))
        actions = [module.act(config, state, example.batch.observations, key_of(0), flag) for flag in (False, True)]
    return np.concatenate(jax.tree.leaves((new, metrics, actions)), axis=None)


@pytest.mark.parametrize("script", SCRIPTS)
def test_changing_any_one_option_changes_what_the_script_computes(script):
    unchanged, ignored = cache(program), []
    for option in importlib.import_module(script).AlgoConfig.model_fields.keys() - NOT_IN_AN_UPDATE:
        if option == "state_dependent_std":  # Each value reads weights of its own, and a case has each.
            continue
        example, clock, value = next(changes_that_matter(script, option))
        if not differ(unchanged(example, clock), program(example, clock, **{option: value}), 1e-4):
            ignored.append(option)
    assert ignored == []

"""Scripts under chosen options, with random weights and batches, beside what NumPy expects. Each compiles once."""

import importlib
from functools import cache, cached_property
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import reference as ref

ROWS, FEATURES, ACTIONS, SAMPLES = 8, 3, 6, 4
OFFLINE = 10  # max_steps in every case
SCRIPTS = ["cql", "fql", "ifql", "iql", "rebrac", "sac"]
# Rates are large, so that the weights before and after a step give clearly different answers.
COMMON = dict(dataset="x.npz", env_name="Pendulum-v1", hidden_dims=(7,), discount=0.9, max_steps=OFFLINE)
COMMON_TO = {
    "cql": dict(cql_n_actions=SAMPLES, policy_lr=0.03, qf_lr=0.05, soft_target_update_rate=0.3),
    "fql": dict(lr=0.05, tau=0.3),
    "ifql": dict(lr=0.05, tau=0.3, num_samples=SAMPLES),
    "iql": dict(actor_lr=0.03, critic_lr=0.05, value_lr=0.07, tau=0.3),
    "rebrac": dict(lr=0.05, tau=0.3),
    "sac": dict(lr=0.05, tau=0.3, recipe="rlpd"),
}
CHUNKS = dict(horizon_length=3, num_qs=3, q_pessimism=0.7)
CASES = {
    "cql-plain": {},
    "cql-lagrange": dict(
        cql_lagrange=True, cql_target_action_gap=0.8, cql_max_target_backup=True, backup_entropy=True, cql_temp=0.4,
        td_loss="smooth_l1", alpha_multiplier=0.3, bc_steps=3, cql_min_q_weight=2, cql_min_q_weight_online=0.5,
        online_steps=10, activation="elu", actor_hidden_dims=(9,),
    ),
    "cql-unweighted": dict(
        cql_importance_sample=False, cql_temp=2.5, calibrate=True, td_loss="l1", optimizer_type="sgd", weight_decay=0.2,
        use_automatic_entropy_tuning=False, alpha_multiplier=0.6, cql_min_q_weight_online=0, online_steps=10,
    ),
    "cql-calql": dict(
        recipe="calql", target_entropy=0, weight_decay=0.2, cql_clip_diff_min=6.5, cql_clip_diff_max=7.5,
        activation="tanh",
    ),
    "cql-off": dict(use_cql=False, cql_lagrange=True, backup_entropy=True, optimizer_type="sgd", hidden_dims=(7, 5)),
    "cql-chunks": dict(CHUNKS, cql_lagrange=True, bc_steps=3, target_entropy=-1, cql_max_target_backup=True),
    "fql-plain": {},
    "fql-chunks": dict(CHUNKS, flow_steps=2),
    "fql-best": dict(CHUNKS, actor_type="best_of_n", num_samples=SAMPLES, q_agg="min", flow_steps=2),
    "ifql-chunks": dict(CHUNKS, flow_steps=2),
    "iql-chunks": CHUNKS,
    "rebrac-chunks": dict(CHUNKS, alpha_actor=0.4, alpha_critic=0.2),
    "sac-chunks": dict(CHUNKS, target_entropy=-1),
    "fql-min": dict(
        q_agg="min", normalize_q_loss=True, alpha=0.3, flow_steps=3, layer_norm=False, actor_layer_norm=True,
        actor_hidden_dims=(9,),
    ),
    "ifql-plain": {},
    "ifql-other": dict(expectile=0.6, flow_steps=3, layer_norm=False, actor_layer_norm=True, actor_hidden_dims=(9,)),
    "iql-original": dict(max_weight=1.5),
    "iql-fql": dict(recipe="fql"),
    "iql-ddpgbc": dict(recipe="fql", actor_loss="ddpgbc", beta=0.2),
    "iql-ddpgbc-sampled": dict(
        actor_loss="ddpgbc", beta=0.2, actor_dropout=0.25, actor_layer_norm=True, activation="silu", online_steps=10,
        actor_hidden_dims=(9, 5),
    ),
    "rebrac-original": dict(alpha_actor=0.4, alpha_critic=0.2, online_steps=10, bc_floor=0.35, critic_lr=0.08),
    "rebrac-fql": dict(recipe="fql", alpha_actor=0.4, alpha_critic=0.2, online_steps=10, explore_clip=0.15),
    "rebrac-other": dict(
        tanh_squash=False, normalize_q_loss=False, actor_freq=3, actor_noise=0.6, actor_noise_clip=0.3,
        layer_norm=False, actor_layer_norm=True, actor_hidden_dims=(9,),
    ),
    "sac-sac": dict(recipe="sac"),
    "sac-rlpd": dict(recipe="rlpd", num_qs=5, target_entropy=0),
    "sac-rlpd_fql": dict(recipe="rlpd_fql", q_agg="mean", num_qs=4, num_target_qs=3, log_std_min=-0.7),
    "sac-unsquashed": dict(
        recipe="sac", tanh_squash=False, state_dependent_std=False, actor_q_agg="min", target_entropy_multiplier=1,
        num_target_qs=1, actor_layer_norm=True, actor_hidden_dims=(9,),
    ),
}  # fmt: skip
# Further moments in a run, as (step, updates, ends_step). Every case is also tried at the first.
START = (0, 0, True)
LATER = {
    "cql-lagrange": [(2, 2, True), (3, 3, True), (9, 9, True), (10, 10, True)],
    "cql-unweighted": [(10, 10, True)],
    "iql-original": [(3, 3, True), (9, 9, True)],
    "iql-fql": [(9, 9, True)],
    "iql-ddpgbc-sampled": [(9, 9, True)],
    "rebrac-original": [(9, 9, True), (10, 10, True), (13, 16, True), (19, 28, True)],
    "rebrac-fql": [(1, 1, True), (16, 16, True)],
    "rebrac-other": [(2, 2, True), (3, 3, True)],
    "sac-rlpd": [(11, 25, False)],
}
POINTS = [(name, clock) for name in CASES for clock in [START, *LATER.get(name, [])]]
each_point = pytest.mark.parametrize(("name", "clock"), POINTS, ids=[f"{name}@{clock[1]}" for name, clock in POINTS])


def assert_close(actual, expected, what="", tolerance=2e-4):
    """Trees or arrays agree, relative to the largest expected entry."""
    assert [np.shape(x) for x in ref.leaves(actual)] == [np.shape(x) for x in ref.leaves(expected)], what
    actual, expected = ref.flat(actual), ref.flat(expected)
    assert np.isfinite(expected).all(), what
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * (np.abs(expected).max() + 0.02), err_msg=what)


def keep(shape):
    """The dropout mask that both sides use."""
    return np.random.default_rng(shape).random(shape) < 0.75


def random_weights(shapes, rng):
    def fill(path, x):
        name = path[-1].key if path else ""
        spread = 1.2 / np.sqrt(x.shape[-2] * (9 if x.ndim == 4 else 1)) if name == "kernel" else 0.2
        centre = {"scale": 1, "log_std_multiplier": 0.7, "log_std_offset": -0.5, "": -0.7}.get(name, 0)
        return np.array(rng.normal(centre, spread, x.shape), np.float32)

    return jax.tree_util.tree_map_with_path(fill, shapes)


def random_batch(module, rng, images=None, chunks=False):
    def observations():
        return rng.integers(0, 256, (ROWS, *images), np.uint8) if images else rng.normal(size=(ROWS, FEATURES))

    columns = dict(
        observations=observations(),
        actions=rng.uniform(-0.95, 0.95, (ROWS, ACTIONS)),
        rewards=rng.normal(size=ROWS),
        next_observations=observations(),
        masks=np.array([1.0, 1, 0, 1, 1, 1, 0, 1]),
        next_actions=rng.uniform(-0.95, 0.95, (ROWS, ACTIONS)),
        has_next_action=np.array([1.0, 0, 1, 1, 0, 1, 0, 1]),
        returns=np.array([0.5, -0.5, 2, -np.inf, 0, 1, -2, 0.2]),
        weights=rng.uniform(0.2, 1, ROWS),
        real=np.arange(ACTIONS)
        < (np.array([[6], [6], [2], [6], [6], [6], [4], [6]]) if chunks else np.full((ROWS, 1), 6)),
    )
    return module.Batch(**{name: x if x.dtype == np.uint8 else x.astype(np.float32) for name, x in columns.items()})


@cache
def key_of(seed):
    return jax.random.key(seed)


@cache
def noise_for(script, seed, num_qs, best_of_n=False):
    """The draws that a script makes from its key. Which key feeds which draw is all that is taken from the scripts."""
    key, split = key_of(seed), jax.random.split
    one, many = (ROWS, ACTIONS), (SAMPLES, ROWS, ACTIONS)

    def normal(key, shape=one):  # A smaller draw is the start of a larger one, so one shape is compiled.
        return np.array(jax.random.normal(key, many), float).ravel()[: np.prod(shape)].reshape(shape)

    def uniform(key, shape):
        return np.array(jax.random.uniform(key, many), float).ravel()[: np.prod(shape)].reshape(shape)

    def flow(key):
        return {"x0": normal(split(key)[0]), "t": uniform(split(key)[1], (ROWS, 1))}

    noise = {"act": normal(key, many if script == "ifql" or best_of_n else one)}
    first, second = split(key)
    if script == "ifql":
        return noise | flow(key)
    if script == "iql":
        return noise | {"actor": normal(second), "keep": cache(keep)}
    if script == "rebrac":
        return noise | {"next": normal(key)}
    if script == "fql":
        keys = split(key, 3)
        return noise | {"next": normal(keys[0], many if best_of_n else one), "actor": normal(keys[2])} | flow(keys[1])
    noise["actor"], (first, second) = normal(second), split(first)
    if script == "sac":
        return noise | {"next": normal(first), "order": jax.random.permutation(second, num_qs).tolist()}
    keys = split(second, 3)
    noise |= {"backup": normal(first, many), "uniform": uniform(keys[0], many)}
    return noise | {"current": normal(keys[1], many), "following": normal(keys[2], many)}


def is_adam(node):
    return isinstance(node, optax.ScaleByAdamState)


def weights_of(state):
    return {name: ref.float64(net.params) for name, net in state._asdict().items() if net}


def moments_of(state):
    return {
        name: (ref.float64(node.mu), ref.float64(node.nu), int(node.count))
        for name, net in state._asdict().items()
        if net
        for node in jax.tree.leaves(net.opt_state, is_adam)
        if is_adam(node)
    }


class Case:
    """A script under some options, with random weights and a random batch."""

    def __init__(self, script, images=None, **options):
        self.script, self.module = script, importlib.import_module(script)
        recipe = next(iter(self.module.RECIPES))
        self.config = self.module.Config(**COMMON | dict(recipe=recipe) | COMMON_TO[script] | options)
        self.batch = random_batch(self.module, np.random.default_rng(0), images, self.config.chunk_length > 1)
        self.shapes = jax.eval_shape(lambda key: self.module.init(self.config, key, self.batch), key_of(0))

    def state(self, updates=0):
        """Every network differs from every other, its target included, and Adam is part-way through a run."""
        rng, nets = np.random.default_rng(1), []

        def fill(path, x):
            place = jax.tree_util.keystr(path)
            if place.endswith("count"):
                return np.int32(updates)
            moment = rng.uniform(0.001, 0.003, x.shape) if ".nu" in place else rng.normal(0, 0.02, x.shape)
            return np.array(moment, np.float32)

        for name, net in self.shapes._asdict().items():
            if net is None:
                nets.append(None)
                continue
            params = random_weights(net.params, rng)
            if name == "log_alpha" and not getattr(self.config, "use_automatic_entropy_tuning", True):
                params = np.float32(0)
            nets.append(net.replace(params=params, opt_state=jax.tree_util.tree_map_with_path(fill, net.opt_state)))
        return self.module.State(*nets)

    @cached_property
    def compiled(self):
        def everything(state, batch, key, clock):
            clock = clock._replace(ends_step=True) if self.config.utd == 1 else clock  # a constant, as in training
            actions = [self.module.act(self.config, state, batch.observations, key, flag) for flag in (False, True)]
            return *self.module.update(self.config, state, batch, key, clock), actions

        def mask(key, p, shape):
            assert p == 0.75
            return keep(tuple(shape))

        with mock.patch("jax.random.bernoulli", mask):
            return jax.jit(everything).lower(self.state(), self.batch, key_of(0), self.clock(START)).compile()

    def clock(self, clock):
        return self.module.Clock(np.int32(clock[0]), np.int32(clock[1]), np.bool_(clock[2]))

    def run(self, clock=START, state=None, batch=None, seed=0):
        state = state or self.state(clock[1])
        new, metrics, actions = jax.device_get(
            self.compiled(state, batch or self.batch, key_of(seed), self.clock(clock))
        )
        return SimpleNamespace(old=state, new=new, metrics=metrics, actions=actions)

    def expect(self, clock=START, state=None, batch=None, seed=0, differentiate=ref.finite_differences, **options):
        state, c = state or self.state(clock[1]), SimpleNamespace(**self.config.model_dump() | options)
        b = SimpleNamespace(**ref.float64((batch or self.batch)._asdict()))
        noise = noise_for(self.script, seed, c.num_qs, getattr(c, "actor_type", "") == "best_of_n")
        step = ref.Step(weights_of(state), moments_of(state), differentiate)
        getattr(ref, f"{self.script}_update")(step, c, b, noise, self.module.Clock(*clock))
        act = getattr(ref, f"{self.script}_act")
        step.actions = [act(c, step.old, b.observations, noise["act"], flag) for flag in (False, True)]
        return step


@cache
def case(name):
    return Case(name.partition("-")[0], **CASES[name])


@cache
def outcome(name, clock):
    return case(name).run(clock), case(name).expect(clock)


def ones(function, weights):
    """Stands in for a gradient where its value does not matter."""
    return ref.each(np.ones_like, weights)


def applied_gradient(config, run, name):
    """What the optimiser was given, read back from its first moment or, under SGD, from the step itself."""
    old, new = weights_of(run.old)[name], weights_of(run.new)[name]
    if getattr(config, "optimizer_type", "adam") == "sgd":
        rate = config.qf_lr if name in ("critic", "log_alpha_prime") else config.policy_lr
        gradient = ref.each(lambda a, b: (a - b) / rate, old, new)
    else:
        gradient = ref.each(lambda a, b: (b - 0.9 * a) / 0.1, *(moments_of(x)[name][0] for x in (run.old, run.new)))
    decay = getattr(config, "weight_decay", 0) if isinstance(old, dict) else 0
    return ref.each(lambda g, w: g - decay * w, gradient, old)


def assert_metrics(run, step):
    assert sorted(run.metrics) == sorted(step.metrics)
    for metric, value in step.metrics.items():
        assert_close(run.metrics[metric], value, metric)


def assert_gradients(config, run, step):
    for name, gradient in step.gradients.items():
        if step.new[name] is not step.old[name]:
            assert_close(applied_gradient(config, run, name), gradient, name)


def check(name, clock=START, **inputs):
    """Compares a case on other weights or another batch, and returns the script's side."""
    run, step = case(name).run(clock, **inputs), case(name).expect(clock, **inputs)
    assert_metrics(run, step)
    assert_gradients(case(name).config, run, step)
    return run


def zeroed(state, *names):
    nets = {name: getattr(state, name) for name in names}
    return state._replace(**{name: x.replace(params=ref.each(np.zeros_like, x.params)) for name, x in nets.items()})

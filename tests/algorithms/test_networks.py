"""Initial weights, hidden layers, image encoders and reduced precision."""

import importlib
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest
import reference as ref
from cases import ROWS, SCRIPTS, START, Case, assert_close, key_of, moments_of, ones, random_weights, weights_of

import iql

# ---- Initial weights -------------------------------------------------------------------------------------------------


def uniform(bound):
    def check(w):
        assert 0.9 * bound < np.abs(w).max() <= bound * (1 + 1e-6)
        assert np.sqrt(np.mean(w**2)) == pytest.approx(bound / 3**0.5, rel=2 / w.size**0.5)
        assert abs(w.mean()) < 2.5 * bound / w.size**0.5

    return check


def glorot(scale=1):
    return lambda w: uniform(np.sqrt(6 * scale / (np.prod(w.shape[:-2]) * sum(w.shape[-2:]))))(w)


def fanin(scale):
    return lambda w: uniform(np.sqrt(3 * scale / len(w)))(w)


def orthogonal(gain):
    def check(w):
        np.testing.assert_allclose(np.linalg.svd(w, compute_uv=False), gain, rtol=1e-4)

    return check


def lecun(w):
    z = w * len(w) ** 0.5
    assert z.std() == pytest.approx(1, rel=0.06)
    assert 2.1 < np.abs(z).max() <= 2 / 0.8796  # A normal cut at ±2 has a standard deviation of 0.8796.


def constant(value):
    return lambda b: np.testing.assert_allclose(b, value, rtol=1e-6)


def nonzero_within(bound):
    def check(b):
        assert b.all() and np.abs(b).max() <= bound

    return check


WIDTH, ZERO = 64, constant(0)
ROOT_2, GLOROT = (orthogonal(2**0.5), ZERO), (glorot(), ZERO)
INITS = {  # options, then (weights, biases) of the hidden layers, of Q's and V's outputs, and of the actors' outputs
    "cql": ({}, (lecun, ZERO), (fanin(0.01), ZERO), (fanin(0.01), ZERO)),
    "cql-orthogonal": (
        dict(recipe="calql", policy_log_std_multiplier=0.5, policy_log_std_offset=-2),
        ROOT_2, (orthogonal(0.01), ZERO), (orthogonal(0.01), ZERO),
    ),
    "fql": ({}, GLOROT, GLOROT, GLOROT),
    "ifql": ({}, GLOROT, GLOROT, GLOROT),
    "iql": ({}, ROOT_2, ROOT_2, ROOT_2),
    "iql-fql": (dict(recipe="fql"), GLOROT, GLOROT, (glorot(0.01), ZERO)),
    "rebrac": (
        {}, (fanin(1 / 3), constant(0.1)), (uniform(0.003), nonzero_within(0.003)),
        (uniform(0.001), nonzero_within(0.001)),
    ),
    "rebrac-fql": (dict(recipe="fql"), GLOROT, GLOROT, (glorot(0.01), ZERO)),
    "sac": (dict(recipe="rlpd", num_qs=3), GLOROT, GLOROT, GLOROT),
    "sac-fql": (dict(recipe="rlpd_fql", init_temperature=0.2), GLOROT, GLOROT, (glorot(0.01), ZERO)),
}  # fmt: skip


@cache
def initial(name):
    module = importlib.import_module(name.partition("-")[0])
    options = dict(recipe=next(iter(module.RECIPES))) | INITS[name][0]
    config = module.Config(dataset="x.npz", env_name="Pendulum-v1", hidden_dims=(WIDTH,), **options)
    batch = module.Batch(*[np.zeros((1, 20), np.float32), np.zeros((1, 5), np.float32)], *[None] * 8)
    return jax.device_get(jax.jit(lambda key: module.init(config, key, batch))(key_of(0)))


def layers(tree):
    if "kernel" in tree or "scale" in tree:
        return [tree]
    return [layer for part in tree.values() if isinstance(part, dict) for layer in layers(part)]


@pytest.mark.parametrize("name", INITS)
def test_initialisers(name):
    _, hidden, scalar, vector = INITS[name]
    kernels = []
    for net, weights in weights_of(initial(name)).items():
        for layer in layers(weights) if net in ("critic", "value", "actor", "flow") else []:
            if "scale" in layer:
                assert (layer["scale"] == 1).all() and not layer["bias"].any()
                continue
            size = layer["bias"].shape[-1]
            check_kernel, check_bias = hidden if size == WIDTH else scalar if size == 1 else vector
            check_bias(layer["bias"])
            for kernel in layer["kernel"] if net == "critic" else [layer["kernel"]]:
                check_kernel(kernel)
                kernels.append(tuple(np.sign(kernel.ravel()[:WIDTH])))
    assert len(set(kernels)) == len(kernels) >= 6  # No two layers, members or networks share a draw.


@pytest.mark.parametrize("name", INITS)
def test_targets_start_as_copies_and_adam_at_rest(name):
    weights = weights_of(initial(name))
    for net in weights:
        np.testing.assert_array_equal(ref.flat(weights[net]), ref.flat(weights[net.removeprefix("target_")]))
    for first, second, count in moments_of(initial(name)).values():
        assert not (ref.flat(first).any() or ref.flat(second).any() or count)


def test_learned_scalars_start_where_they_should():
    assert (initial("cql").log_alpha.params, initial("cql").log_alpha_prime.params) == (0, 1)
    for name, expected in [("cql", (1, -1)), ("cql-orthogonal", (0.5, -2))]:
        head = initial(name).actor.params["head"]
        assert (head["log_std_multiplier"], head["log_std_offset"]) == expected
    assert initial("sac").log_alpha.params == 0
    assert np.exp(initial("sac-fql").log_alpha.params) == pytest.approx(0.2)
    assert initial("iql").actor.params["head"]["log_std"].tolist() == [0] * 5
    assert "log_std" not in initial("iql-fql").actor.params["head"]


# ---- Hidden layers ---------------------------------------------------------------------------------------------------


def built(module, x):
    """The module as a function of (weights, input), and random weights for it."""
    shapes = jax.eval_shape(module.init, key_of(0), x)["params"]
    return lambda p, x: module.apply({"params": p}, x), random_weights(shapes, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("activation", "norm"),
    [("relu", False), ("relu", "pre"), ("gelu", True), ("elu", True), ("silu", "pre"), ("tanh", False)],
)
def test_hidden_layer_forms(activation, norm):
    x = np.random.default_rng(0).normal(0, 2, (20, 3)).astype(np.float32)
    apply, weights = built(iql.MLP(iql.Config(), (9, 8, 7), 2, activation, norm), x)
    expected = ref.mlp(ref.float64(weights), x, 3, activation, norm)
    assert_close(jax.jit(apply)(weights, x), expected, tolerance=1e-5)  # tight enough to tell GELU's two forms apart


def test_layer_norm_epsilon():
    x = np.random.default_rng(0).normal(0, 1e-3, (20, 3)).astype(np.float32)  # so that the variance is about ε
    apply, weights = built(iql.MLP(iql.Config(), (9,), 2, "relu", "pre"), x)
    weights["Dense_0"]["bias"][:] = 0
    assert_close(jax.jit(apply)(weights, x), ref.mlp(ref.float64(weights), x, 1, "relu", "pre"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_actors_have_their_own_widths_at_any_depth(script):
    shapes = Case(script, hidden_dims=(21, 22, 23), actor_hidden_dims=(24,)).shapes
    for name, net in shapes._asdict().items():
        if not name.startswith("log_"):
            widths = [layer["bias"].shape[-1] for layer in layers(net.params) if "kernel" in layer]
            assert [n for n in widths if n > 20] == ([24] if name.endswith(("actor", "flow")) else [21, 22, 23])


def test_bfloat16_stays_close_to_float32():
    x = np.random.default_rng(0).normal(size=(3, 16, 5)).astype(np.float32)

    def run(precision):
        apply, weights = built(iql.MLP(iql.Config(precision=precision), (32, 24), 4, "gelu", True), x)

        def loss(weights, x):  # an ensemble, as for the critics
            y = jax.vmap(apply, (0, None))(weights, x)
            return (y**2).mean(), y

        weights = ref.each(lambda w: np.stack([w, w[::-1]]), weights)
        gradients, y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, x)
        return jax.device_get(jax.tree.leaves((y, gradients)))

    for half, full in zip(run("bfloat16"), run("float32"), strict=True):
        assert half.dtype == np.float32
        assert 1e-5 < np.linalg.norm(half - full) / np.linalg.norm(full) < 0.03


def test_bfloat16_leaves_the_first_and_last_layers_alone():
    x = np.random.default_rng(0).normal(size=(16, 5)).astype(np.float32)
    apply, weights = built(iql.MLP(iql.Config(precision="bfloat16"), (32,), 4, "relu"), x)
    assert_close(jax.jit(apply)(weights, x), ref.mlp(ref.float64(weights), x, 1, "relu"), tolerance=1e-5)


# ---- Encoders --------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "flattened"), [("impala_small", 2048), ("impala", 2048), ("impala_large", 8192), ("impala_debug", 1024)]
)
def test_encoder_sizes(kind, flattened):
    channels, blocks, outputs = ref.IMPALA[kind]
    shapes = jax.eval_shape(iql.Encoder(kind).init, key_of(0), np.zeros((1, 64, 64, 9), np.uint8))["params"]
    widths = [9, *np.repeat(channels, 1 + 2 * blocks)]
    expected = {f"Conv_{i}": (3, 3, *widths[i : i + 2]) for i in range(len(widths) - 1)}
    assert {name: layer["kernel"].shape for name, layer in shapes.items()} == expected | {
        "Dense_0": (flattened, outputs)
    }


@pytest.mark.parametrize("kind", ref.IMPALA)
def test_encoders_match_numpy(kind):
    images = np.random.default_rng(0).integers(0, 256, (2, 10, 13, 3), np.uint8)  # Both odd and even sides get pooled.
    apply, weights = built(iql.Encoder(kind), images)
    assert_close(jax.jit(apply)(weights, images), ref.impala(ref.float64(weights), images, kind))


def test_encoder_initialisers():
    weights = jax.jit(iql.Encoder("impala_debug").init)(key_of(0), np.zeros((1, 4, 4, 3), np.uint8))["params"]
    for layer in ref.float64(weights).values():
        glorot()(layer["kernel"])
        assert not layer["bias"].any()


IMAGE, PROBED = (4, 4, 2), ("Conv_0", "Dense_0")
OWNERS = {
    "cql": {"critic", "actor"},
    "fql": {"critic", "flow", "actor"},
    "ifql": {"critic", "value", "flow"},
    "iql": {"critic", "value", "actor"},
    "rebrac": {"critic", "actor"},
    "sac": {"critic", "actor"},
}


@cache
def visual(script):
    return Case(script, IMAGE, encoder="impala_debug")


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_network_owns_one_encoder_and_never_encodes_a_state_per_candidate(script):
    example = visual(script)
    nets = {name: net for name, net in example.shapes._asdict().items() if not name.startswith("log_")}
    assert {name.removeprefix("target_") for name in nets} == OWNERS[script]
    for net in nets.values():  # No axis of members: an ensemble shares its encoder.
        assert net.params["encoder"]["Conv_0"]["kernel"].shape == (3, 3, 2, 4)

    def everything(state, key):
        module, config, batch = example.module, example.config, example.batch
        module.act(config, state, batch.observations, key, True)
        return module.update(config, state, batch, key, module.Clock(*START))[0]

    def encode(net, images):
        return jax.numpy.zeros((len(images), 512))

    with mock.patch.object(example.module.Net, "encode", autospec=True, side_effect=encode) as calls:
        jax.eval_shape(everything, example.shapes, key_of(0))
    assert {call.args[1].shape for call in calls.call_args_list} == {(ROWS, *IMAGE)}


def test_each_encoder_is_trained_by_its_own_networks_loss():
    example = visual("fql")
    state, step = example.state(), example.expect(differentiate=ones)

    @jax.jit
    def run(state, batch, key):  # Returning only what is checked keeps the compilation short.
        new, metrics = example.module.update(example.config, state, batch, key, example.module.Clock(*START))
        means = {name: getattr(new, name).opt_state[0].mu["encoder"] for name in OWNERS["fql"]}
        first_layers = [net.params["encoder"]["Conv_0"] for net in (new.critic, new.target_critic)]
        kernels = {name: {layer: mean[layer]["kernel"] for layer in PROBED} for name, mean in means.items()}
        return {name: metrics[f"{name}_loss"] for name in means}, kernels, *first_layers

    losses, means, critic, target = jax.device_get(run(state, example.batch, key_of(0)))
    assert_close(
        target, ref.each(lambda a, b: 0.7 * a + 0.3 * b, step.old["target_critic"]["encoder"]["Conv_0"], critic)
    )
    for name in OWNERS["fql"]:
        assert_close(losses[name], step.metrics[f"{name}_loss"], name)
        rng, weights = np.random.default_rng(0), step.old[name]
        for layer in PROBED:
            gradient = (means[name][layer] - 0.9 * moments_of(state)[name][0]["encoder"][layer]["kernel"]) / 0.1
            direction = rng.normal(size=gradient.shape)  # There are too many weights to try each.

            def loss(distance, name=name, weights=weights, layer=layer, direction=direction):
                moved = ref.float64(weights)
                moved["encoder"][layer]["kernel"] += distance * direction
                return step.losses[name](moved)

            slope = ref.finite_differences(loss, 0.0, 1e-7)
            assert_close(np.sum(gradient * direction), slope, f"{name} {layer}", 2e-3)

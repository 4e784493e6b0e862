"""What is done for speed leaves the results as they would be without it."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from cases import Case, assert_close

import cql
import iql
from offline_rl.compute import convolution, layers


@pytest.mark.parametrize("options", [dict(cql_lagrange=True), dict(recipe="calql", cql_importance_sample=False)])
def test_a_gradient_taken_in_slices_is_the_whole_batchs(options, monkeypatch):
    options |= dict(cql_n_actions=100)  # 8 rows of 301 passes make 4 slices
    sliced = Case("cql", **options)
    loss, rows_seen = cql.conservative_gaps, set()

    def spy(critic, config, batch, *rest):
        rows_seen.add(len(batch.actions))
        return loss(critic, config, batch, *rest)

    monkeypatch.setattr(cql, "conservative_gaps", spy)
    sliced = sliced.run()
    assert rows_seen == {2}
    monkeypatch.setattr(cql, "in_slices", lambda gradient, params, rows, passes: gradient(params, rows))
    whole = Case("cql", **options).run()
    for name, x in whole.metrics.items():
        assert_close(sliced.metrics[name], x, name)
    for ours, theirs in zip(jax.tree.leaves(sliced.new), jax.tree.leaves(whole.new), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(("width", "backend"), [(128, "cpu"), (40, "cpu"), (128, "gpu")])
def test_layer_norm_and_its_gradient_are_flaxs(width, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    x, weights = rng.normal(1, 2, (2, 3, 5, width)).astype(np.float32)
    params = {"params": dict(zip(["scale", "bias"], rng.normal(size=(2, width)).astype(np.float32), strict=True))}

    def results(module):
        y, pull = jax.vjp(module.apply, params, x)
        return jax.tree.leaves((module.init(jax.random.key(0), x), y, pull(weights)))

    for ours, theirs in zip(results(layers.LayerNorm()), results(nn.LayerNorm()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_cpu_encoder_equals_the_plain_one_that_accelerators_run(monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (12, 9, 8, 2), np.uint8)  # three parts of four
    encoder = iql.Encoder("impala_debug")
    params = jax.jit(encoder.init)(jax.random.key(0), images)

    def gradient():
        return jax.jit(jax.value_and_grad(lambda params: (encoder.apply(params, images) ** 2).sum()))(params)

    on_cpu = gradient()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for ours, plain in zip(jax.tree.leaves(on_cpu), jax.tree.leaves(gradient()), strict=True):
        assert_close(ours, plain)


def test_cpu_convolve_has_the_gradient_of_convolve():
    rng = np.random.default_rng(0)
    x, w, g = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 6, 7, 4), (3, 3, 4, 5), (2, 6, 7, 5)])

    @partial(jax.jit, static_argnums=0)
    def run(convolve, x, w, g):
        def one_seed(x, w, g):
            y, backward = jax.vjp(convolve, x, w)
            return y, *backward(g)

        return *one_seed(x, w, g), *jax.vmap(one_seed)(*(jax.numpy.stack([z, z[::-1]]) for z in (x, w, g)))

    for actual, expected in zip(
        run(convolution.cpu_convolve, x, w, g), run(convolution.convolve, x, w, g), strict=True
    ):
        assert_close(actual, expected, tolerance=1e-5)


@pytest.mark.parametrize("shape", [(2, 6, 8, 3), (12, 7, 5, 3), (1, 1, 2, 3)])
def test_pooled_convolutions_and_their_gradients_are_flaxs(shape):
    class Ours(nn.Module):
        @nn.compact
        def __call__(self, x):
            return convolution.conv(x, 4, nn.initializers.lecun_normal(), pool=True)

    class Flaxs(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.max_pool(nn.Conv(4, (3, 3))(x), (3, 3), (2, 2), "SAME")

    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    params = jax.jit(Flaxs().init)(jax.random.key(0), x)

    def results(module):
        gradient = jax.value_and_grad(lambda params, x: jax.numpy.sin(module.apply(params, x)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(gradient)(params, x))

    for ours, theirs in zip(results(Ours()), results(Flaxs()), strict=True):
        assert_close(ours, theirs, tolerance=1e-5)

"""What is done for speed leaves the results as they would be without it."""

import threading

import flax.linen as nn
import gymnasium as gym
import jax
import mujoco
import numpy as np
import pytest
from support import TINY, rollouts, save
from test_losses import START, Case, assert_close

import cql
import d4rl_gymnasium
import iql


@pytest.mark.parametrize("options", [dict(cql_lagrange=True), dict(recipe="calql", cql_importance_sample=False)])
def test_a_gradient_taken_in_slices_is_the_whole_batchs(options, monkeypatch):
    options |= dict(cql_n_actions=100)  # 8 rows of 301 passes make 4 slices
    sliced = Case("cql", **options)
    program = jax.make_jaxpr(cql.update, static_argnums=0)
    assert "length=4" in str(
        program(sliced.config, sliced.state(), sliced.batch, jax.random.key(0), sliced.clock(START))
    )
    sliced = sliced.run()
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

    for ours, theirs in zip(results(iql.LayerNorm()), results(nn.LayerNorm()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def play(config, width, concurrent=True):
    task = iql.open_task(config)
    data = iql.load_data(config, task, None)[0]
    policy = iql.Policy(config, iql.new_learners(config, data).state, data.scale, 0)
    with iql.Evaluator(config, task) as evaluator:
        pool = [evaluator.make() for _ in range(width)]
        pool[0].concurrent &= concurrent
        return evaluator.play(policy, pool, 0, range(7), 0)


def test_episodes_do_not_depend_on_threads_or_on_which_simulator_plays_them(monkeypatch):
    options = dict(env_name="Humanoid-v5", frame_stack=2, normalize_state=False)  # wild actions, so lengths differ
    config = iql.Config(**TINY, dataset=save(**rollouts("Humanoid-v5", 2)), **options)
    physics, threads = mujoco.mj_step, set()

    def step(*args, **kwargs):
        threads.add(threading.get_ident())
        physics(*args, **kwargs)

    monkeypatch.setattr(mujoco, "mj_step", step)
    monkeypatch.setattr(iql.psutil, "cpu_count", lambda: 2)
    threaded = play(config, 3)
    assert mujoco.mj_step is step and len(threads) > 1 and len({episode["length"] for episode in threaded}) > 1
    assert threaded == play(config, 3, concurrent=False)
    alone = play(config, 1)
    np.testing.assert_allclose([x["return"] for x in threaded], [x["return"] for x in alone], rtol=1e-3)


def test_a_users_own_environment_is_never_stepped_in_threads():
    class Mine(gym.make("Hopper-v5").unwrapped.__class__):
        pass

    def concurrent(make_env):
        return iql.Simulator(iql.Config(), iql.Task(None, None, make_env, None)).concurrent

    gym.register("Wrapped-v0", lambda: gym.Wrapper(gym.make("Ant-v5")))
    assert not concurrent(Mine) and not concurrent(lambda: gym.make("Wrapped-v0"))
    assert concurrent(lambda: gym.make("Ant-v5")) and concurrent(lambda: d4rl_gymnasium.make("door-human-v1"))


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

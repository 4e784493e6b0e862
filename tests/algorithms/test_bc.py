"""bc.py against NumPy, and on problems whose answers are known."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import reference as ref
from cases import assert_close, key_of, random_batch, random_weights
from support import load, read_log, save, transitions

import bc


@pytest.mark.parametrize("policy", ["deterministic", "gaussian", "flow"])
def test_the_loss_its_gradient_and_the_action_match_numpy(policy):
    config = bc.Config(policy=policy, hidden_dims=(7,), layer_norm=True, flow_steps=3, horizon_length=3)
    batch, key = random_batch(bc, np.random.default_rng(0), chunks=True), key_of(0)
    actor = bc.init(config, key, batch).actor
    state = bc.State(actor.replace(params=random_weights(actor.params, np.random.default_rng(1))))
    new, metrics = jax.jit(bc.update, static_argnums=0)(config, state, batch, key, None)

    c, b = (
        SimpleNamespace(**config.model_dump(), actor_layer_norm=True),
        SimpleNamespace(**ref.float64(batch._asdict())),
    )
    loss_key, act_key = jax.random.split(key)
    keys, weights = jax.random.split(loss_key), ref.float64(state.actor.params)
    noise = ref.float64(dict(x0=jax.random.normal(keys[0], (8, 6)), t=jax.random.uniform(keys[1], (8, 1))))

    def loss(weights):
        if policy == "flow":
            return ref.flow_loss(c, b, noise, weights)[0]
        outputs = ref.vector_of(c, weights, b.observations)
        if policy == "deterministic":
            return np.mean(b.real * (outputs - b.actions) ** 2)
        sigma = np.exp(7 / (1 + np.exp(-1 - outputs[:, 6:])) - 5)
        return -ref.log_normal(b.actions, outputs[:, :6], sigma, b.real == 1).mean() / 6

    if policy == "flow":
        action = ref.euler(c, weights, b.observations, ref.float64(jax.random.normal(act_key, (8, 6))))
    else:
        action = ref.clip(ref.vector_of(c, weights, b.observations)[:, :6])
    assert_close(metrics["actor_loss"], loss(weights))
    assert_close(metrics["action_mse"], np.mean((action - b.actions) ** 2, where=b.real == 1))
    assert_close(ref.each(lambda x: 10 * x, new.actor.opt_state[0].mu), ref.finite_differences(loss, weights))


def two_habits(**more):
    """Episodes of three steps go left, or right for a reward."""
    actions = np.tile([-0.7, 0.7], 100).repeat(3)
    return dict(observations=np.zeros(600), actions=actions, episode=np.arange(600) // 3, **more)


def clone(data, **options):
    small = dict(hidden_dims=(32, 32), batch_size=128, max_steps=1500, lr=3e-3, action_low=-1, action_high=1)
    run = bc.train(bc.Config(**small | options), data)
    return bc.load_policy(run)(np.zeros((500, 1))), read_log(run)[-1]


def test_a_gaussian_takes_the_mean_of_two_modes_and_a_flow_keeps_them_apart():
    actions, log = clone(two_habits(), policy="gaussian")
    assert np.abs(actions).max() < 0.15 and log["validation_action_mse"] == pytest.approx(0.49, abs=0.06)
    actions, _ = clone(two_habits(), policy="flow", horizon_length=2)
    assert 0.3 < (actions > 0).mean() < 0.7 and (np.abs(np.abs(actions) - 0.7) < 0.2).mean() > 0.8


def test_only_the_best_episodes_are_cloned():
    data = two_habits(rewards=np.tile([0, 1], 100).repeat(3))
    np.testing.assert_allclose(clone(data, top_fraction=0.4, max_steps=300)[0], 0.7, atol=0.02)


def test_every_row_is_cloned_and_a_chunk_is_real_until_its_episode_ends():
    path = save(observations=np.arange(5), actions=np.arange(5.0), episode=[0, 0, 0, 1, 1])
    config, data, _ = load(bc, dataset=path, horizon_length=3)
    assert transitions(config, data.scale, data.train).real.sum(axis=1).tolist() == [3, 2, 1, 2, 1]
    assert data.validation is None  # too few episodes to spare one


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(top_fraction=0.5), "all equal"),
        (dict(sampling="prioritized"), "TD error"),
        (dict(online_steps=5), "online_steps"),
    ],
)
def test_what_cloning_cannot_do_is_refused(options, message):
    with pytest.raises(bc.InputError, match=message):
        load(bc, dataset=save(**two_habits()), **options)

"""Epochs, priorities, random crops and the mix of offline and online rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import load, outcome, save

import iql


def setup(n, online=0, **options):
    """Offline rows have the rewards 0 ... n - 1, and online rows -1, -2, ..."""
    path = save(observations=np.zeros(n), actions=np.zeros(n), rewards=np.arange(n) + 1e-30, terminals=np.ones(n))
    config, data, _ = load(dataset=path, env_name="Counter-v0", online_steps=online, reward_scale=1, **options)
    priorities = jax.jit(iql.Priorities.create)(np.ones(n)) if config.sampling == "prioritized" else None
    learner = iql.Learner(np.uint32(0), 0, None, np.zeros(2, np.int32), priorities, np.float32(1), None)
    if online:
        ring = jax.tree.map(lambda x: np.asarray(x)[0], iql.new_rings(config, data.scale))
        ring, store = ring._replace(head=0), jax.jit(iql.Ring.store, static_argnums=2)
        for i in range(online):
            ring = store(ring, outcome(-1 - i, age=i), 1, learner.top_priority)
        learner = learner._replace(ring=ring)
    return config, jax.device_put(data), learner


def draws(config, data, learner, count, td_error=jnp.abs):
    def one(learner, key):
        batch, picks = iql.sample(config, data, learner, key)
        return iql.advance_sampler(config, data, learner, picks, td_error(batch.rewards)), batch

    return jax.device_get(jax.jit(lambda x: jax.lax.scan(one, x, jax.random.split(jax.random.key(0), count)))(learner))


@pytest.mark.parametrize(("n", "batch_size"), [(100, 32), (7, 20), (1, 4)])
def test_each_epoch_visits_every_row_once_and_leftovers_carry_over(n, batch_size):
    epochs = draws(*setup(n, sampling="epoch", batch_size=batch_size), n)[1].rewards.reshape(batch_size, n)
    assert (np.sort(epochs).round() == np.arange(n)).all()
    assert n == 1 or len(np.unique(epochs, axis=0)) > batch_size - 3


def test_epochs_go_on_through_a_merged_buffer():
    rewards = draws(*setup(10, online=10, sampling="epoch", batch_size=16), 20)[1].rewards.ravel()
    assert (np.sort(rewards[rewards >= 0][:100].reshape(10, 10)).round() == np.arange(10)).all()


@pytest.mark.parametrize("fraction", [0, 0.25, 0.29, 1])
def test_every_batch_has_its_offline_share(fraction):
    rewards = draws(*setup(10, online=5, offline_fraction=fraction, batch_size=100, utd=4), 8)[1].rewards
    assert ((rewards >= 0).sum(axis=1) == round(100 * fraction)).all()


def test_a_merged_buffer_is_uniform_over_the_dataset_and_the_newest_online_rows():
    config, data, learner = setup(6, online=11, buffer_size=4, batch_size=500)
    values, counts = np.unique(draws(config, data, learner, 20)[1].rewards.round(), return_counts=True)
    assert values.tolist() == [-11, -10, -9, -8, 0, 1, 2, 3, 4, 5] and learner.ring.size == 4
    np.testing.assert_allclose(counts, 1000, rtol=0.12)


def test_rows_are_drawn_by_priority_and_weighted_against_it():
    config, data, learner = setup(40, online=5, sampling="prioritized", batch_size=1000)
    learner, batches = draws(config, data, learner, 41, lambda rewards: rewards + 6)
    priorities = (np.arange(1, 46) + 1e-8) ** 0.7  # of the rewards -5 ... 39
    index = batches.rewards[1:].astype(int) + 5
    np.testing.assert_allclose(np.bincount(index.ravel()) / 40_000, priorities / priorities.sum(), atol=0.003)
    np.testing.assert_allclose(batches.weights[1:], (priorities[index] / priorities.min()) ** -0.5, rtol=1e-4)

    ring = jax.jit(iql.Ring.store, static_argnums=2)(learner.ring, outcome(age=5), 1, learner.top_priority)
    assert ring.priorities.sums[0][0] == pytest.approx(priorities.max())  # a new row gets the largest so far


def test_crops_shift_each_row_alike_in_both_observations_on_one_coin():
    image = np.arange(100, dtype=np.uint8).reshape(10, 10, 1)
    images = np.broadcast_to(np.concatenate([image, image + 100], axis=-1), (300, 10, 10, 2))
    batch = iql.Batch(*[np.zeros(300)] * 10)._replace(observations=images, next_observations=images + 1)
    crops = jax.jit(jax.vmap(lambda key: iql.random_crop(batch, key, 0.25)))(jax.random.split(jax.random.key(0), 60))
    np.testing.assert_array_equal(crops.next_observations, np.asarray(crops.observations) + 1)

    padded = np.pad(images[0], ((3, 3), (3, 3), (0, 0)), "edge")
    possible = {padded[y : y + 10, x : x + 10].tobytes() for y in range(7) for x in range(7)}
    seen = [{row.tobytes() for row in rows} for rows in np.asarray(crops.observations)]
    cropped = [rows for rows in seen if rows != {images[0].tobytes()}]
    assert 7 <= len(cropped) <= 25 and set().union(*seen) == possible and min(map(len, cropped)) > 40

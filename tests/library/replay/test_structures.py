"""The permutation and the priority tree."""

from functools import partial

import jax
import numpy as np
import pytest

from offline_rl.replay.permutation import permuted
from offline_rl.replay.priorities import Priorities


def test_a_shuffle_keeps_no_trace_of_the_order():
    order = np.asarray(jax.jit(partial(permuted, 50_001))(jax.random.key(1), np.arange(50_001)), float)
    assert (np.sort(order) == np.arange(50_001)).all()
    assert (
        abs(np.corrcoef(order, np.arange(50_001))[0, 1]) < 0.02 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    )


def test_the_priority_tree_follows_its_rows_and_never_draws_an_empty_one():
    rng = np.random.default_rng(0)
    values = np.where(rng.random(40_000) < 0.5, 0, rng.random(40_000) + 0.1).astype(np.float32)
    tree, change = jax.jit(Priorities.create)(values), jax.jit(Priorities.set)
    for _ in range(5):
        index, new, where = rng.choice(40_000, 64, replace=False), rng.random(64, np.float32), rng.random(64) < 0.5
        tree, values[index[where]] = change(tree, index, new, where), new[where]
    assert tree.total() == pytest.approx(values.sum(), rel=1e-5) and tree.least() == values[values > 0].min()
    assert (values[np.asarray(jax.jit(partial(Priorities.draw, n=20_000))(tree, jax.random.key(0)))] > 0).all()

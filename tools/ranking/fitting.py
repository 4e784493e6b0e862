"""Fitted Q evaluation (Le, Voloshin and Yue, 2019) of many fixed policies at once.

    L = mean (Q(s, a) - clip(r + γ^k m Q̄(s', a')))²    a' ~ π(s')
    value = mean Q̄(s₀, a₀)                              s₀ is an episode's first state;  a₀ ~ π(s₀)

Every policy gets the same first weights and the same batches, so that their differences owe little to chance.
"""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from offline_rl.compute import devices, layers

RECORDS = 50  # of the value, evenly through a fit


class Settings(NamedTuple):
    steps: int
    hidden_dims: tuple[int, ...]
    batch_size: int
    lr: float
    tau: float


class Problem(NamedTuple):
    features: Any  # of each observation
    now: Any  # (N, frame_stack) numbers of observations
    after: Any
    actions: Any
    rewards: Any
    discounts: Any  # γ^k m
    starts: Any  # (S, frame_stack)
    limits: Any  # of any policy's value
    unit: Any  # a usual size of values, in which the network gives them


class Critic(nn.Module):
    hidden_dims: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        zeros = nn.initializers.zeros
        for width in self.hidden_dims:
            x = layers.dense(x, width, nn.initializers.lecun_normal(), nn.initializers.normal(0.5))
            x = nn.relu(layers.LayerNorm()(x))
        return layers.dense(x, 1, zeros, zeros)[:, 0]


def resamples(episodes: np.ndarray, members: int, usable: np.ndarray | bool = True) -> np.ndarray:
    """For each member, the rows of a bootstrap of whole episodes, brought to the data's own length."""
    rng, n = np.random.default_rng(0), episodes[-1] + 1
    counts = [np.bincount(rng.integers(n, size=n), minlength=n)[episodes] * usable for _ in range(members)]
    rows = [rng.permutation(np.repeat(np.arange(len(episodes), dtype=np.int32), count)) for count in counts]
    return np.stack([np.resize(x, len(episodes)) for x in rows])


@partial(jax.jit, static_argnums=0, compiler_options=devices.loop_options())
def fit(settings: Settings, problem: Problem, rows: Array, next_actions: Array, first_actions: Array) -> Array:
    """(policies, members, RECORDS) values. `rows` has an axis of members, and the actions of policies and of draws."""
    critic, optimizer = Critic(settings.hidden_dims), optax.adamw(settings.lr, weight_decay=1e-5)

    def inputs(stacks: Array, actions: Array) -> Array:
        return jnp.concatenate([problem.features[stacks].reshape(len(stacks), -1), actions], axis=1)

    def value(params: Any, stacks: Array, actions: Array) -> Array:
        return jnp.clip(problem.unit * critic.apply(params, inputs(stacks, actions)), *problem.limits)

    def one_fit(next_actions: Array, first_actions: Array, rows: Array, key: Array) -> Array:
        def step(carry: Any, key: Array) -> tuple[Any, None]:
            params, target, optimizer_state = carry
            places = jax.random.randint(key, (settings.batch_size,), 0, len(rows))
            i, draw = rows[places], jnp.arange(settings.batch_size) % len(next_actions)
            y = problem.rewards[i] + problem.discounts[i] * value(target, problem.after[i], next_actions[draw, i])
            x = inputs(problem.now[i], problem.actions[i])
            gradient = jax.grad(lambda params: ((critic.apply(params, x) - y / problem.unit) ** 2).mean())(params)
            updates, optimizer_state = optimizer.update(gradient, optimizer_state, params)
            params = optax.apply_updates(params, updates)
            return (params, optax.incremental_update(params, target, settings.tau), optimizer_state), None

        def stretch(carry: Any, key: Array) -> tuple[Any, Array]:
            carry, _ = jax.lax.scan(step, carry, jax.random.split(key, settings.steps // RECORDS))
            return carry, jax.vmap(partial(value, carry[1], problem.starts))(first_actions).mean()

        init_key, key = jax.random.split(key)
        params = critic.init(init_key, inputs(problem.now[:1], problem.actions[:1]))
        return jax.lax.scan(stretch, (params, params, optimizer.init(params)), jax.random.split(key, RECORDS))[1]

    with devices.true_float32():
        members = jax.vmap(one_fit, (None, None, 0, 0))
        keys = jax.random.split(jax.random.key(0), len(rows))
        return jax.vmap(members, (0, 0, None, None))(next_actions, first_actions, rows, keys)

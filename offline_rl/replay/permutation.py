"""Random permutations that take no memory."""

import jax
import jax.numpy as jnp
from jax import Array

ROUNDS = 32


def permuted(n: int, key: Array, place: Array) -> Array:
    """Entry `place` of a random permutation of n, without building it: swap-or-not (Hoang, Morris and Rogaway)."""

    def swap_or_not(x: Array, bits: Array) -> tuple[Array, None]:
        partner = (bits[0] % n + n - x) % n
        heads = (jnp.maximum(x, partner) * (bits[1] | 1) + bits[2]) >> 31  # one coin, which both partners see
        return jnp.where(heads, partner, x), None

    return jax.lax.scan(swap_or_not, place.astype(jnp.uint32), jax.random.bits(key, (ROUNDS, 3)))[0].astype(int)

"""Takes a gradient a few rows at a time, where that keeps a CPU's activations in its cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from offline_rl.compute.devices import on_cpu

PASSES_PER_SLICE = 512


def in_slices(gradient: Callable, params: Any, rows: tuple, passes: int) -> tuple[Any, Any]:
    """gradient(params, rows), for a loss that is a mean over rows which each take `passes` passes of a network.

    A metric must be a mean over the rows, or an array whose first axis is the rows.
    """
    if not rows or not on_cpu() or jax.config.jax_disable_jit:
        return gradient(params, rows)
    size = len(jax.tree.leaves(rows)[0])
    most = max(size * passes // PASSES_PER_SLICE, 1)
    n = max(n for n in range(1, most + 1) if size % n == 0)
    if n == 1:
        return gradient(params, rows)

    def add(total: Any, part: tuple) -> tuple[Any, Any]:
        loss, grads = gradient(params, part)
        return jax.tree.map(lambda total, x: total + x / n, total, grads), loss

    parts = jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), rows)
    grads, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2) if x.ndim > 1 else x.mean(), losses), grads

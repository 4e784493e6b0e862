"""Faster drop-ins for Flax's Dense and LayerNorm, with the same parameters and the same maths.

They define their own backward passes, so forward-mode differentiation does not work through them.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offline_rl.compute.devices import on_cpu

# ---- Dense


def product(axes: str, dtype: str, a: Array, b: Array) -> Array:
    return jnp.einsum(axes, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def plain_matmul(dtype: str, x: Array, w: Array) -> Array:
    return product("bi,io->bo", dtype, x, w)


def matmul_backward(dtype: str, inputs: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = inputs  # Autodiff would leave g in float32, and give Adam w's gradient transposed, which a CPU reads slowly.
    return product("bo,io->bi", dtype, g, w), product("bi,bo->io", dtype, x, g)


tuned_matmul = jax.custom_vjp(plain_matmul, nondiff_argnums=(0,))
tuned_matmul.defvjp(lambda dtype, x, w: (plain_matmul(dtype, x, w), (x, w)), matmul_backward)


def matmul(dtype: str, x: Array, w: Array) -> Array:
    return (tuned_matmul if on_cpu() or dtype != "float32" else plain_matmul)(dtype, x, w)


def dense(
    x: Array, width: int, kernel: Callable, bias: Callable, dtype: str = "float32", repeated: Array | None = None
) -> Array:
    """nn.Dense, with x's leading axes flattened into one. `dtype` is that of the product's inputs.

    If x's first columns are `repeated` along its leading axes, their share of the product is computed once.
    """

    def multiply(x: Array, w: Array, *_: Any, **__: Any) -> Array:
        if repeated is None:
            return matmul(dtype, x, w)
        n = repeated.shape[1]
        rest = matmul(dtype, x[..., n:].reshape(-1, len(w) - n), w[n:]).reshape(-1, len(repeated), width)
        return (rest + matmul(dtype, repeated, w[:n])).reshape(-1, width)

    x = x.reshape(-1, x.shape[-1]) if repeated is None else x
    return nn.Dense(width, kernel_init=kernel, bias_init=bias, dot_general=multiply)(x)


# ---- LayerNorm


def row_mean(x: Array) -> Array:
    """A CPU first folds a row into 32 columns, which XLA can vectorise and fuse with whatever computes x."""
    folds = x.shape[-1] // 32 if on_cpu() and x.shape[-1] % 32 == 0 else 1
    return jnp.sum(sum(jnp.split(x, folds, axis=-1)), axis=-1, keepdims=True) / x.shape[-1]


def standardize_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    mean = row_mean(x)
    gain = jax.lax.rsqrt(jnp.maximum(row_mean(x * x) - mean**2, 0) + 1e-6)
    y = (x - mean) * gain
    return y, (y, gain)


def standardize_backward(saved: tuple[Array, Array], g: Array) -> tuple[Array]:
    y, gain = saved
    return (gain * (g - row_mean(g) - y * row_mean(g * y)),)


standardize = jax.custom_vjp(lambda x: standardize_forward(x)[0])
standardize.defvjp(standardize_forward, standardize_backward)


class LayerNorm(nn.Module):
    """nn.LayerNorm in fewer passes. XLA can also share this forward pass between losses, unlike autodiff's."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return standardize(x) * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])

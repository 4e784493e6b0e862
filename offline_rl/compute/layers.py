"""Faster drop-ins for Flax's Dense, LayerNorm and Conv, with the same parameters and the same maths.

They define their own backward passes, so forward-mode differentiation does not work through them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offline_rl.compute.devices import on_cpu

# ---- Dense


def product(axes: str, dtype: str, a: Array, b: Array) -> Array:
    return jnp.einsum(axes, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(dtype: str, x: Array, w: Array) -> Array:
    return product("bi,io->bo", dtype, x, w)


def matmul_backward(dtype: str, inputs: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = inputs  # Autodiff would leave g in float32, and give Adam w's gradient transposed, which it reads slowly.
    return product("bo,io->bi", dtype, g, w), product("bi,bo->io", dtype, x, g)


matmul.defvjp(lambda dtype, x, w: (matmul(dtype, x, w), (x, w)), matmul_backward)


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


# ---- Conv


def convolve(x: Array, w: Array) -> Array:
    return jax.lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC"))


def cpu_convolve_backward(inputs: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = inputs  # Inside a loop, XLA's CPU backend is 50 times slower on any other layout, such as autodiff's.
    w_grad = convolve(x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)
    return convolve(g, w[::-1, ::-1].swapaxes(2, 3)), w_grad


cpu_convolve = jax.custom_vjp(convolve)
cpu_convolve.defvjp(lambda x, w: (convolve(x, w), (x, w)), cpu_convolve_backward)


def max_pool(x: Array) -> Array:
    """3 x 3 with stride 2. As slices, its gradient takes a fraction of the memory that nn.max_pool's does on a CPU."""
    for axis in (1, 2):
        n = x.shape[axis]
        x = jnp.pad(x, [(n % 2, 1) if i == axis else (0, 0) for i in range(4)], constant_values=-jnp.inf)
        a, b, c = (jax.lax.slice_in_dim(x, i, i + n + n % 2 - 1, 2, axis) for i in range(3))
        x = jnp.maximum(jnp.maximum(a, b), c)
    return x


def conv(x: Array, channels: int, kernel: Callable, pool: bool = False) -> Array:
    """A 3 x 3 nn.Conv and, with `pool`, a 3 x 3 nn.max_pool of stride 2 after it."""

    def multiply(x: Array, w: Array, *_: Any, **__: Any) -> Array:  # The pooling commutes with adding the bias.
        if not on_cpu():
            return max_pool(convolve(x, w)) if pool else convolve(x, w)
        if not pool:
            return cpu_convolve(x, w)
        # Eight images at a time, and again for the gradient: the large unpooled maps never leave the cache.
        pooled = jax.checkpoint(lambda x: max_pool(cpu_convolve(x, w)), prevent_cse=False)
        return jax.lax.collapse(jax.lax.map(pooled, x.reshape(-1, math.gcd(len(x), 8), *x.shape[1:])), 0, 2)

    return nn.Conv(channels, (3, 3), kernel_init=kernel, conv_general_dilated=multiply)(x)

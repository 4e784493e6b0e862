"""A drop-in for Flax's 3 x 3 Conv and the pooling after it, which is faster on a CPU. It has its own backward pass."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offline_rl.compute.devices import on_cpu

IMAGES_AT_A_TIME = 8  # so that the large maps before pooling never leave the cache


def conv(x: Array, channels: int, kernel: Callable, pool: bool = False) -> Array:
    """A 3 x 3 nn.Conv and, with `pool`, a 3 x 3 nn.max_pool of stride 2 after it."""

    def multiply(x: Array, w: Array, *_: Any, **__: Any) -> Array:  # The pooling commutes with adding the bias.
        if on_cpu():
            return cpu_convolve_and_pool(x, w) if pool else cpu_convolve(x, w)
        return nn.max_pool(convolve(x, w), (3, 3), (2, 2), "SAME") if pool else convolve(x, w)

    return nn.Conv(channels, (3, 3), kernel_init=kernel, conv_general_dilated=multiply)(x)


def convolve(x: Array, w: Array) -> Array:
    return jax.lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC"))


# Inside a loop, XLA's CPU backend is 50 times slower on any other layout than these two, such as autodiff's.


def input_gradient(w: Array, g: Array) -> Array:
    return convolve(g, w[::-1, ::-1].swapaxes(2, 3))


def weight_gradient(x: Array, g: Array) -> Array:
    return convolve(x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)


def cpu_convolve_backward(inputs: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = inputs
    return input_gradient(w, g), weight_gradient(x, g)


cpu_convolve = jax.custom_vjp(convolve)
cpu_convolve.defvjp(lambda x, w: (convolve(x, w), (x, w)), cpu_convolve_backward)


def in_parts(x: Array) -> Array:
    return x.reshape(-1, math.gcd(len(x), IMAGES_AT_A_TIME), *x.shape[1:])


def pool_with_winners(maps: Array) -> Array:
    """Each window's maximum, and beside it which of the nine places held it.

    They are one array so that passes with and without a gradient are the same loop, which XLA then runs once.
    """
    _, height, width, _ = maps.shape
    maps = jnp.pad(maps, ((0, 0), (height % 2, 1), (width % 2, 1), (0, 0)), constant_values=-jnp.inf)
    places = [maps[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3)]
    best, winner = places[0], jnp.zeros_like(places[0])
    for number, place in enumerate(places[1:], 1):
        best, winner = jnp.maximum(best, place), jnp.where(place > best, number, winner)
    return jnp.stack([best, winner])


def spread(first: Array, middle: Array, last: Array, axis: int, length: int) -> Array:
    """Undoes the stride along one axis. A window's last place is the next one's first."""

    def shifted(x: Array, by: int) -> Array:
        return jax.lax.pad(x, 0.0, [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])

    pair = (middle, last + shifted(first, -1)) if length % 2 else (first + shifted(last, 1), middle)
    return jax.lax.slice_in_dim(jax.lax.collapse(jnp.stack(pair, axis + 1), axis, axis + 2), 0, length, axis=axis)


def pooled_forward(x: Array, w: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    both = jax.lax.map(lambda part: pool_with_winners(convolve(part, w)), in_parts(x))
    return jax.lax.collapse(both[:, 0], 0, 2), (x, w, both[:, 1].astype(jnp.uint8))


def pooled_backward(saved: tuple[Array, Array, Array], g: Array) -> tuple[Array, Array]:
    x, w, winners = saved

    def one_part(total: Array, part: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        images, winner, g = part
        winner, g = winner.transpose(1, 2, 0, 3), g.transpose(1, 2, 0, 3)  # as the weights' gradient will want them
        won = [jnp.where(winner == number, g, 0) for number in range(9)]
        top, middle, bottom = (spread(won[i], won[i + 1], won[i + 2], 1, x.shape[2]) for i in (0, 3, 6))
        g = spread(top, middle, bottom, 0, x.shape[1]).transpose(2, 0, 1, 3)
        return total + weight_gradient(images, g), input_gradient(w, g)

    w_gradient, x_gradient = jax.lax.scan(one_part, jnp.zeros_like(w), (in_parts(x), winners, in_parts(g)))
    return jax.lax.collapse(x_gradient, 0, 2), w_gradient


cpu_convolve_and_pool = jax.custom_vjp(lambda x, w: pooled_forward(x, w)[0])
cpu_convolve_and_pool.defvjp(pooled_forward, pooled_backward)

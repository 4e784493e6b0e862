"""A loaded policy as a pure function of its inputs and its noise, made from its script's own `act`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from offline_rl.compute.devices import PORTABLE


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one frame
    image: bool
    origin: np.ndarray  # to be subtracted in float64

    @property
    def dtype(self) -> type:
        return np.uint8 if self.image else np.float64 if self.origin.any() else np.float32


def inputs_of(scale: Any, images: bool) -> list[Input]:
    """One for each named part, with its share of the joined vectors' origin, or else the one observation."""
    layout, origin = scale.layout, np.broadcast_to(scale.origin, scale.mean.shape)
    if not layout:
        return [Input("observation", origin.shape, images, origin)]
    inputs, rest = [], origin.ravel()
    for name, shape in layout.shapes:
        if name in layout.cameras:
            inputs.append(Input(name, shape, True, np.zeros(())))
        else:
            own, rest = np.split(rest, [layout.widths[name]])
            inputs.append(Input(name, shape, False, own.reshape(shape)))
    return inputs


class Noise:
    """Answers JAX's draws in turn, each with an array of standard normal numbers. With none, it notes their shapes."""

    def __init__(self, draws: list[Array] | None) -> None:
        self.draws, self.shapes = draws, list[tuple[int, ...]]()

    def normal(self, key: Any, shape: Any = (), dtype: Any = float, **_: Any) -> Array:
        self.shapes.append((shape,) if isinstance(shape, int) else tuple(shape))
        return jnp.zeros(shape) if self.draws is None else self.draws[len(self.shapes) - 1].reshape(shape)

    def uniform(self, key: Any, shape: Any = (), dtype: Any = float, minval: Any = 0.0, maxval: Any = 1.0) -> Array:
        return minval + (maxval - minval) * (1 + jax.lax.erf(self.normal(key, shape) / 2**0.5)) / 2

    @contextmanager
    def in_place_of_jaxs(self) -> Iterator[None]:
        """JAX has no hook for its draws. Without jit, loops unroll, so that each pass takes numbers of its own."""
        usual = jax.random.normal, jax.random.uniform
        jax.random.normal, jax.random.uniform = self.normal, self.uniform  # type: ignore[assignment]
        try:
            with jax.disable_jit(), PORTABLE.set(True):
                yield
        finally:
            jax.random.normal, jax.random.uniform = usual


class PureFunction:
    def __init__(self, script: Any, policy: Any) -> None:
        self.act, self.config, self.scale = script.act, policy.config, policy.scale
        self.state = jax.tree.unflatten(policy.structure, policy.leaves)[0]
        self.inputs = inputs_of(self.scale, images=self.config.encoder is not None)
        self.sizes = self.sizes_of_draws()
        self.noise_size = sum(size for size, used in self.sizes if used)

    def frames(self, lead: tuple) -> list[jax.ShapeDtypeStruct]:
        stack = (*lead, self.config.frame_stack)
        return [jax.ShapeDtypeStruct(stack + x.shape, np.uint8 if x.image else np.float32) for x in self.inputs]

    def sizes_of_draws(self) -> list[tuple[int, bool]]:
        """With whether the action depends on each. Flax also draws, to check the shapes of its parameters."""
        noted = Noise(None)
        jax.eval_shape(lambda parts: self.one_row(parts, noted), self.frames(()))
        draws = [jax.ShapeDtypeStruct((math.prod(shape),), np.float32) for shape in noted.shapes]
        traced = jax.make_jaxpr(lambda draws, parts: self.one_row(parts, Noise(draws)))(draws, self.frames(()))
        _, used = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=False)
        used = used[len(used) - len(draws) - len(self.inputs) :]
        return [(draw.size, flag) for draw, flag in zip(draws, used, strict=False)]

    def one_row(self, parts: list[Array], noise: Noise) -> Array:
        frames = {x.name: part[None] for x, part in zip(self.inputs, parts, strict=True)}
        observations, layout = next(iter(frames.values())), self.scale.layout
        if layout:
            stack = (1, self.config.frame_stack, -1)
            vectors = [frames[name].reshape(stack) for name in layout.widths] or [jnp.zeros((*stack[:2], 0))]
            observations = layout.join(frames, jnp.concatenate(vectors, axis=-1))
        with noise.in_place_of_jaxs():
            actions = self.act(self.config, self.state, self.scale.inputs(observations), jax.random.key(0), False)
        chunk = self.scale.actions(actions)[0]
        return chunk if self.config.chunk_length > 1 else chunk[0]

    def __call__(self, parts: list[Array], noise: Array) -> Array:
        """Mapped over rows, so that `act` may ask for their number, which the graph leaves open."""
        draws, start = [], 0
        for size, used in self.sizes:
            if used:
                draws.append(noise[:, start : start + size])
                start += size
            else:
                draws.append(jnp.zeros((noise.shape[0], size)))
        return jax.vmap(lambda parts, draws: self.one_row(parts, Noise(draws)))(parts, draws)

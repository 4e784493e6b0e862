"""Draws rows in proportion to their priorities."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

CHILDREN = 32
LEVELS = 6  # at any size, so that a saved tree fits into an extended run's


class Priorities(NamedTuple):
    """A tree of sums, so that drawing and setting cost the same at any size. 0 marks an empty row."""

    sums: list[Array]  # from the rows' own priorities up to the root's children
    mins: list[Array]  # the least positive priority under each node, from the level above the rows

    @staticmethod
    def create(values: Array) -> Priorities:
        sums, mins, least = [], [], values
        for _ in range(LEVELS):
            sums.append(jnp.pad(values, (0, -len(values) % CHILDREN)))
            mins.append(jnp.pad(least, (0, -len(least) % CHILDREN)))
            values, least = families(sums[-1]).sum(axis=1), least_positive(families(mins[-1]))
        return Priorities(sums, mins[1:])

    def of(self, index: Array) -> Array:
        return self.sums[0][index]

    def total(self) -> Array:
        return self.sums[-1].sum()

    def least(self) -> Array:
        return least_positive(self.mins[-1])

    def draw(self, key: Array, n: int) -> Array:
        index = jnp.zeros(n, int)
        for level, u in zip(self.sums[::-1], jax.random.uniform(key, (LEVELS, n, 1)), strict=True):
            children = families(level)[index]  # (n, CHILDREN)
            edges = jnp.where(children > 0, children.cumsum(axis=1), -1)  # rounding must not pick an empty child
            index = CHILDREN * index + (edges >= u * edges.max(axis=1, keepdims=True)).argmax(axis=1)
        return index

    def set(self, index: Array, values: Array, where: Array) -> Priorities:
        index = jnp.where(where, index, 2**31 - 1)  # writes out of range are dropped
        sums = [self.sums[0].at[index].set(values)]
        mins = [sums[0]]
        for level, level_mins in zip(self.sums[1:], self.mins, strict=True):
            index = jnp.where(where, index // CHILDREN, index)
            sums.append(level.at[index].set(families(sums[-1])[index].sum(axis=1)))
            mins.append(level_mins.at[index].set(least_positive(families(mins[-1])[index])))
        return Priorities(sums, mins[1:])


def families(level: Array) -> Array:
    return level.reshape(-1, CHILDREN)


def least_positive(x: Array) -> Array:
    return jnp.nan_to_num(jnp.where(x > 0, x, jnp.inf).min(axis=-1), posinf=0)

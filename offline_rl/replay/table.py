"""The layout of transitions on the device, for a dataset and for an online buffer alike."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from offline_rl.data.named import Layout, Named, each
from offline_rl.data.statistics import Scaled

jax.tree_util.register_static(Layout)
jax.tree_util.register_pytree_with_keys(
    Named,
    lambda x: ([(jax.tree_util.DictKey(name), part) for name, part in x.parts.items()], tuple(x.parts)),
    lambda names, parts: Named(dict(zip(names, parts, strict=True))),
)


class Table(NamedTuple):
    """Steps in time order. Each observation is stored once, unscaled: successors and frame stacks are found by index.

    These names are keys in checkpoints.
    """

    observations: Any
    actions: Any  # inside ±1
    rewards: Any  # transformed
    masks: Any  # False where the task really ended
    returns: Any  # discounted, to the episode's end
    has_next_action: Any
    successors: Any  # the row of `observations` that each step led to
    ages: Any  # steps since its episode began
    rows: Any  # the steps at which a sample may start
    extras: dict[str, Any]
    continues: Any = None  # whether a window may go on to the next row. None: wherever that has an action.
    n_rows: Any = None  # how many of `rows` count, if the columns are padded

    @property
    def size(self) -> Any:
        return len(self.rows) if self.n_rows is None else self.n_rows

    @staticmethod
    def example(scale: Scaled, images: bool) -> Table:
        """One step of zeros, in the shapes that `scale` was fitted to."""
        observations = jnp.zeros((1, *scale.mean.shape), jnp.uint8 if images else jnp.float32)
        if (layout := scale.layout).is_split:
            frames = {name: jnp.zeros((1, *shape), jnp.uint8) for name, shape in layout.shapes}
            observations = layout.join(frames, observations.astype(jnp.float32))
        return Table(
            observations=observations,
            actions=jnp.zeros((1, scale.low.size)),
            rewards=jnp.zeros(1),
            masks=jnp.zeros(1, bool),
            returns=jnp.zeros(1),
            has_next_action=jnp.zeros(1, bool),
            successors=jnp.zeros(1, int),
            ages=jnp.zeros(1, int),
            rows=jnp.zeros(1, int),
            extras={name: jnp.zeros((1, *x.shape), x.dtype) for name, x in scale.extras.items()},
        )

    def write(self, row: Array, extras: dict[str, Any] | None = None, **values: Any) -> Table:
        """Sets one row of the named columns. The row's number wraps around."""
        columns = {name: each(partial(with_row, row), getattr(self, name), value) for name, value in values.items()}
        written = {name: with_row(row, self.extras[name], value) for name, value in (extras or {}).items()}
        return self._replace(**columns, extras=self.extras | written)


def with_row(row: Array, column: Array, value: Any) -> Array:
    return column.at[row % len(column)].set(jnp.asarray(value, column.dtype).reshape(column.shape[1:]))

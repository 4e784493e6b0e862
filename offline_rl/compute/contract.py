"""What an algorithm owes the training loop: results of the right shapes, and weights that stay finite."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from offline_rl.errors import InputError, require_finite
from offline_rl.runs.checkpoints import named


def check(act: Callable, update: Callable, states: Any, batch: Any, clock: Any, td_error: bool = True) -> None:
    """Traces both functions for their shapes alone. `states` has a leading axis of seeds."""
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), states)
    key = jax.eval_shape(jax.random.key, 0)
    for explore, rows in ((False, 1), (True, len(batch.actions))):
        observations = jax.tree.map(
            lambda x, n=rows: jax.ShapeDtypeStruct((n, *x.shape[1:]), x.dtype), batch.observations
        )
        actions = jax.eval_shape(lambda *x, explore=explore: act(*x, explore), state, observations, key)
        check_act(actions, (rows, *batch.actions.shape[1:]))

    def traced(state: Any, batch: Any, key: Any, count: jax.Array) -> Any:
        batch = batch._replace(extras=Extras(batch.extras))
        return update(state, batch, key, clock._replace(step=count, updates=count))

    check_update(jax.eval_shape(traced, state, batch, key, 0), state, len(batch.actions) if td_error else None)


class Extras(dict):
    def __missing__(self, name: str) -> None:
        raise InputError(f"update reads batch.extras[{name!r}], so the run needs extra_keys=[{name}].")


jax.tree_util.register_pytree_node(Extras, lambda x: ([dict(x)], None), lambda _, parts: Extras(*parts))


def check_act(actions: Any, expected: tuple[int, ...]) -> None:
    if getattr(actions, "shape", None) != expected:
        found = f"the shape {actions.shape}" if hasattr(actions, "shape") else f"a {type(actions).__name__}"
        raise InputError(f"act must return one action for each observation, here of shape {expected}, not {found}.")


def check_update(result: Any, state: Any, batch_size: int | None) -> None:
    if not (type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError("update must return the new state and a dictionary of metrics.")
    new_state, metrics = result
    old, new = ({name: f"{x.dtype}{list(x.shape)}" for name, x in named(tree).items()} for tree in (state, new_state))
    for name in old | new:
        if old.get(name) != new.get(name):
            raise InputError(
                f"update must return a state like the one it was given, but {name} was {old.get(name, 'absent')} "
                f"and is now {new.get(name, 'absent')}."
            )
    if jax.tree.structure(new_state) != jax.tree.structure(state):
        raise InputError("update must return a state like the one it was given, but its networks have changed places.")
    if batch_size and ("td_error" not in metrics or metrics["td_error"].shape != (batch_size,)):
        found = f"it has the shape {metrics['td_error'].shape}" if "td_error" in metrics else "there is none"
        raise InputError(f"update's metrics must have a td_error for each row, of shape {(batch_size,)}, but {found}.")


class FiniteWeights:
    """Checks each block's weights while the next block runs, so that the device never waits for the answer."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self.seeds = seeds
        self.unchecked: list[tuple[jax.Array, str]] = []

    def add(self, states: Any, start: int, end: int) -> None:
        self.unchecked.append((nan_unless_finite(states), f"in steps {start + 1} to {end}"))
        self.check(leave=1)

    def check(self, leave: int = 0) -> None:
        """Waits for the device. A DivergedError names the seed and the block."""
        while len(self.unchecked) > leave:
            flags, when = self.unchecked.pop(0)
            require_finite([flags], self.seeds, "weights", when)


@jax.jit
def nan_unless_finite(states: Any) -> jax.Array:
    finite = [jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves(states)]
    return jnp.where(jnp.array(finite).all(axis=0), 0, jnp.nan)

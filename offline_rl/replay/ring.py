"""One seed's newest online transitions."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offline_rl.data.named import leaves
from offline_rl.data.steps import Steps
from offline_rl.errors import InputError
from offline_rl.replay.priorities import Priorities
from offline_rl.replay.table import Table
from offline_rl.simulators.exploration import Outcome

MAX_STALE = 3  # windows that one step can overwrite
NOWHERE = 2**30  # A write to this row is dropped.
ONLY_THE_HEAD = np.ones(1, bool)


class Ring(NamedTuple):
    """Row numbers only grow, and wrap around when they index the table. These names are keys in checkpoints."""

    table: Table  # an episode of T steps takes T + 1 rows, since its last observation needs one
    head: Array  # the row of the observation that awaits an action
    count: Array  # windows ever completed: with horizon_length=1, transitions
    size: Array  # windows held
    priorities: Priorities | None

    @staticmethod
    def create(example: Table, capacity: int, frame_stack: int, prioritized: bool, horizon: int = 1) -> Ring:
        """An empty ring for `capacity` transitions like the example."""
        capacity = max(capacity, horizon)
        # Room for episodes' last observations: always enough for vectors, and for images if episodes average 8 steps.
        last_rows = capacity // 8 if leaves(example.observations)[0].dtype == jnp.uint8 else capacity
        length = capacity + last_rows + frame_stack + MAX_STALE + 2 * (horizon - 1)
        table = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), example)
        priorities = Priorities.create(jnp.zeros(capacity)) if prioritized else None
        return Ring(
            table._replace(rows=jnp.zeros(capacity, int)), jnp.int32(-1), jnp.int32(0), jnp.int32(0), priorities
        )

    def begin_episode(self, observation: Array) -> Ring:
        """Leaves any episode that was under way unfinished."""
        return self._replace(table=open_row(self.table, self.head + 1, observation, 0), head=self.head + 1)

    def with_action(self, action: Array) -> Ring:
        return self._replace(table=self.table.write(self.head, actions=action))

    def store(self, outcome: Outcome, frame_stack: int, priority: Array, completed: Any = ONLY_THE_HEAD) -> Ring:
        """Completes the transition at the head, and drops the windows whose frames are about to be overwritten.

        `completed` has a flag for each of the latest rows, oldest first: whether the window that starts there may now
        be drawn.
        """
        table, head, capacity = self.table, self.head, len(self.table.rows)
        table = table.write(head - 1, has_next_action=outcome.age > 0)
        table = table.write(
            head, outcome.extras, rewards=outcome.reward, masks=~outcome.terminated, successors=head + 1
        )
        places, added = (self.count + completed.cumsum() - 1) % capacity, completed.sum()
        starts = head - jnp.arange(len(completed))[::-1]
        table = table._replace(rows=table.rows.at[jnp.where(completed, places, NOWHERE)].set(starts))
        table = table.write(head + 1, observations=outcome.successor)
        head, count, size = head + 1 + outcome.ended, self.count + added, jnp.minimum(self.size + added, capacity)
        table = open_row(table, head, outcome.observation, jnp.where(outcome.ended, 0, outcome.age + 1))

        oldest = (count - size + jnp.arange(MAX_STALE)) % capacity
        overwritten = table.rows[oldest] - frame_stack < head + 1 - len(table.ages)
        stale = overwritten & (jnp.arange(MAX_STALE) < size - 1)
        priorities = self.priorities
        if priorities:
            values = jnp.append(jnp.zeros(MAX_STALE), jnp.full(len(completed), priority))
            priorities = priorities.set(jnp.append(oldest, places), values, jnp.append(stale, completed))
        return Ring(table, head, count, size - stale.sum(), priorities)

    def draw(self, key: Array, n: int) -> Array:
        """Places in `table.rows`: by priority if there are any, or else uniformly."""
        if self.priorities:
            return self.priorities.draw(key, n)
        return (self.count - 1 - jax.random.randint(key, (n,), 0, self.size)) % len(self.table.rows)


def open_row(table: Table, row: Array, observation: Array, age: Array | int) -> Table:
    return table.write(row, observations=observation, ages=age, returns=-jnp.inf, has_next_action=False)


def require_a_chunk(rings: Ring, seed_index: int, episode: Steps, chunk_length: int) -> None:
    """Refuses an episode that is cut too soon to give a chunk, if no earlier one has given any."""
    if len(episode.ends) < chunk_length and not episode.terminals[-1] and not rings.size[seed_index]:
        raise InputError(
            f"An episode was cut after {len(episode.ends)} steps, and a chunk needs horizon_length={chunk_length}."
        )


def with_returns(rings: Ring, seed_index: int, returns: np.ndarray) -> Ring:
    """Fills in the returns-to-go of the episode that one seed's next `store` completes. `rings` has every seed's."""
    length = 4 ** math.ceil(math.log(max(len(returns), 1024), 4))  # one of a few shapes, so that it seldom compiles
    return write_returns(rings, seed_index, np.resize(returns[::-1], length), len(returns))


@partial(jax.jit, donate_argnums=0)
def write_returns(rings: Ring, seed_index: Array, newest_first: Array, n: Array) -> Ring:
    column, back = rings.table.returns, jnp.arange(len(newest_first))
    rows = jnp.where(back < jnp.minimum(n, column.shape[1]), (rings.head[seed_index] - back) % column.shape[1], NOWHERE)
    return rings._replace(table=rings.table._replace(returns=column.at[seed_index, rows].set(newest_first)))


def pack(outcomes: list[Outcome]) -> np.ndarray:
    """A row for each seed, so that a step takes one transfer to the device."""
    return np.stack([np.concatenate(jax.tree.leaves(outcome), axis=None, dtype=np.float32) for outcome in outcomes])


def unpack(row: Array, table: Table) -> Outcome:
    """Undoes `pack` for one seed."""
    observation, extras = table.observations[0], {name: x[0] for name, x in table.extras.items()}
    flag = jnp.zeros((), bool)
    like = Outcome(jnp.zeros(()), flag, flag, jnp.zeros((), int), observation, observation, extras)
    examples, structure = jax.tree.flatten(like)
    parts = jnp.split(row, np.cumsum([x.size for x in examples])[:-1])
    return structure.unflatten(part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, examples, strict=True))

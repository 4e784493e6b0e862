"""Refuses data that is well formed, but would silently train a useless policy."""

import numpy as np

from offline_rl.data.arrays import slices
from offline_rl.data.named import leaves, vectors_of
from offline_rl.data.steps import Steps
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping

WAY_OUT = "If it is meant to be so, set allow_outliers=true."
NEEDS_NO_REWARD = "bc.py clones data that has no rewards."
RARE = 1000  # A glitch is in at most one row of this many.
MIN_ROWS = 100  # With fewer, nothing tells a glitch from a tail.


def require_plausible(steps: Steps, options: Housekeeping, source: str, bounded: bool) -> None:
    """`bounded`: an environment limits the actions, so a wild one is clipped and sets no scale."""
    if options.literal_data:
        return
    if not options.shard_interval:  # which asks it of all the files together
        require_a_reward(steps.rewards.any(), options, source)
    if options.allow_outliers or len(steps.ends) < MIN_ROWS:
        return
    require_no_padding(steps, source)
    if (vectors := vectors_of(steps.observations)).dtype != np.uint8:
        require_no_glitch("observations", vectors, source, limit=300, origin=steps.origin)
    if not bounded:
        require_no_glitch("actions", steps.actions, source, limit=4)
    require_no_glitch("rewards", steps.rewards, source, limit=10_000)


def require_a_reward(found: bool | np.bool_, options: Housekeeping, source: str) -> None:
    if options.learns_values and not (found or options.online_steps):
        raise InputError(f"{source}: every reward is 0, so no action is better than another. {NEEDS_NO_REWARD}")


def require_no_padding(steps: Steps, source: str) -> None:
    """Looks for runs of rows with nothing but zeros, up to the end of an episode or of the file."""
    blank = steps.rewards == 0
    *cameras, vectors = leaves(steps.observations)
    for columns, origin in ((steps.actions, 0.0), (vectors, steps.origin), *((frames, 0.0) for frames in cameras)):
        rows = np.flatnonzero(blank)
        for piece in slices(columns, len(rows)):
            values = columns[rows[piece]].reshape(len(rows[piece]), -1)
            blank[rows[piece]] = (values == -np.ravel(origin).astype(np.float32)).all(axis=1)
    repeated = blank[1:] & blank[:-1]
    starts = np.append(True, steps.ends[:-1])
    if repeated.mean() > 0.01 and (blank[-1] or (blank[:-1] & starts[1:]).any()):
        raise InputError(
            f"{source}: {blank.mean():.0%} of the rows, from row {repeated.argmax()} on, hold only zeros, like "
            f"padding. Cut them out. {WAY_OUT}"
        )


def require_no_glitch(key: str, x: np.ndarray, source: str, limit: float, origin: np.ndarray | float = 0.0) -> None:
    """A glitch lies beyond all other values of its column, by more than `limit` times their range.

    A column that is constant but for a few rows is a rare flag, and passes.
    """
    x, rare = x.reshape(len(x), -1), max(len(x) // RARE, 1)
    low, high = x.min(axis=0).astype(float), x.max(axis=0).astype(float)
    sample = np.sort(x[:: max(len(x) // RARE, 1)], axis=0).astype(float)  # Its middle half rules out most columns.
    spread = sample[3 * len(sample) // 4] - sample[len(sample) // 4]
    for column in np.flatnonzero(high - low > limit * spread):
        values = x[:, column]
        least, most = np.partition(values, [rare, -rare - 1])[[rare, -rare - 1]].astype(float)
        beyond = max(high[column] - most, least - low[column])
        if most > least and beyond > limit * (most - least):
            row = values.argmax() if beyond == high[column] - most else values.argmin()
            offset = np.broadcast_to(np.ravel(origin), x.shape[1])[column]
            raise InputError(
                f"{source}: {key} is {values[row] + offset:g} in row {row}, column {column}, counting from 0, and "
                f"nearly all its other values lie from {least + offset:g} to {most + offset:g}. It would set the "
                f"scale. Correct or remove it. {WAY_OUT}"
            )

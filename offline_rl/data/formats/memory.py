"""Arrays that a caller hands to `train`, laid out as an .npz file is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np

from offline_rl.data.arrays import hash_arrays
from offline_rl.data.files import ArrayFile
from offline_rl.data.formats import hdf5
from offline_rl.errors import InputError, as_input_error

NAME = "<arrays>"
HELD: ContextVar[Mapping[str, Any] | None] = ContextVar("arrays", default=None)


@contextmanager
def as_dataset(arrays: Mapping[str, Any]) -> Iterator[str]:
    """A name for the `dataset` option, which stands for these arrays meanwhile. They are copied, never changed."""
    if not isinstance(arrays, Mapping):
        raise InputError(f"data must be a dictionary of arrays, not a {type(arrays).__name__}.")
    with HELD.set(arrays):
        yield NAME


def read() -> ArrayFile:
    if (held := HELD.get()) is None:
        raise InputError("That run was trained on arrays in memory. Give them again with train(config, data=...).")
    values, used = hdf5.columns(held), dict[str, np.ndarray]()

    @cache
    def column(name: str) -> np.ndarray:
        with as_input_error(f"data[{name!r}] is not an array."):
            used[name] = np.asarray(values[name])
        return used[name]

    def numeric() -> dict[str, np.ndarray]:
        return {name: x for name, x in used.items() if x.dtype != object}

    return ArrayFile("data", {name: partial(column, name) for name in values}, lambda: hash_arrays(numeric()))

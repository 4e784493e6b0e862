"""Checks the lengths, shapes and values of a reader's arrays."""

from typing import Any

import numpy as np

from offline_rl.data.arrays import Arrays, slices
from offline_rl.data.named import Named, leaves
from offline_rl.errors import InputError

FLAGS = ("terminals", "timeouts")


def checked(arrays: Arrays, source: str) -> Arrays:
    """The same arrays, each in its usual shape and type."""
    n, result = len(arrays["actions"]), dict[str, Any]()
    require_rows(n, source)
    for key, x in arrays.items():
        if isinstance(x, Named):  # Its parts were checked as they were joined.
            result[key] = x
            continue
        check_column(key, x, n, source)
        if key in (*FLAGS, "rewards"):
            if x.size != n:
                raise InputError(f"{source}: {key} has the shape {x.shape}, but should hold one number per step.")
            result[key] = as_flags(key, x, source) if key in FLAGS else x.reshape(n).astype(np.float32, copy=False)
        elif key == "actions" or x.ndim == 1:
            result[key] = x.reshape(n, -1).astype(np.float32, copy=False)
        else:
            result[key] = x
    shapes = [[x.shape for x in leaves(result[key])] for key in ("observations", "next_observations") if key in result]
    if shapes[0] != shapes[-1]:
        raise InputError(f"{source}: observations and next_observations differ in shape.")
    return result


def require_rows(n: int, source: str) -> None:
    if n == 0:
        raise InputError(f"{source} is empty.")


def check_length(key: str, shape: tuple[int, ...], n: int, source: str) -> None:
    if shape[0] != n or 0 in shape:
        raise InputError(f"{source}: {key} has the shape {shape}, but actions has {n} rows.")


def check_column(key: str, x: np.ndarray, n: int, source: str) -> None:
    check_length(key, x.shape, n, source)
    if x.dtype.kind == "f":
        for rows in slices(x):
            if not (finite := np.isfinite(x[rows])).all():
                row = rows.start + np.argwhere(~finite)[0, 0]
                raise InputError(f"{source}: {key} is NaN or infinite (as float32) in row {row}, counting from 0.")


def as_flags(key: str, x: np.ndarray, source: str) -> np.ndarray:
    """True for each row with a 1."""
    if (wrong := (x != 0) & (x != 1)).any():
        raise InputError(f"{source}: {key} is neither 0 nor 1 in row {np.argwhere(wrong)[0, 0]}, counting from 0.")
    return x.reshape(len(x), -1).any(axis=1)

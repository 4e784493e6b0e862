"""Handles arrays that may fill most of the memory."""

import hashlib
import math
from typing import Any

import numpy as np

type Arrays = dict[str, np.ndarray]


def slices(x: np.ndarray, n: int | None = None) -> list[slice]:
    """Cuts the rows of x (or n rows like them) into pieces whose temporary copies are small."""
    step = max(2**20 // max(math.prod(x.shape[1:]), 1), 1)
    return [slice(start, start + step) for start in range(0, len(x) if n is None else n, step)]


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX's CPU backend uses in place instead of copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def hash_arrays(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for key in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[key]).reshape(-1).view(np.uint8))
    return digest.hexdigest()


def combined_hash(hashes: list[str]) -> str:
    """Covers files' contents and their order, but not their names."""
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()

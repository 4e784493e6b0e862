"""Gives an observation one form, whether it comes from a file, a simulator or the caller of a policy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl.errors import InputError, did_you_mean

type Keys = Sequence[str] | None


def parts_of(value: Any, keys: Keys = None, sort: bool = True) -> dict[str, Any]:
    """The leaves of nested dictionaries and tuples by path, such as goal/x: those under `keys`, or else all."""
    if not isinstance(value, Mapping | tuple | gym.spaces.Tuple):
        if keys:
            raise InputError("observation_keys is for observations that are dictionaries, and these are arrays.")
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    parts: dict[str, Any] = {}
    for name, part in sorted(items, key=lambda item: item[0]) if sort else items:
        inner = parts_of(part, sort=sort)
        parts |= {f"{name}/{path}": leaf for path, leaf in inner.items()} if inner else {str(name): part}
    if not keys:
        return parts
    chosen: dict[str, Any] = {}
    for key in keys:
        found = {path: leaf for path, leaf in parts.items() if f"{path}/".startswith(f"{key}/")}
        if not found:
            raise InputError(f"The observation has no {key}, only {', '.join(parts)}.{did_you_mean(key, parts)}")
        chosen |= found
    return chosen


def as_array(observation: Any, keys: Keys = None, rows: int | None = None) -> np.ndarray:
    """One observation, or `rows` of them, as a new array. Dictionaries, tuples and numbers become vectors."""
    lead = () if rows is None else (rows,)
    if parts := parts_of(observation, keys):
        return np.concatenate([np.reshape(part, (*lead, -1)) for part in parts.values()], axis=-1, dtype=np.float64)
    array = np.array(observation)
    return array[..., None] if array.ndim == len(lead) else array


def as_batch(observation: Any, shape: tuple[int, ...], keys: Keys, images: bool) -> tuple[np.ndarray, bool]:
    """What a policy is given, as (B, *shape). Also says whether it was one observation and not a batch."""
    if isinstance(observation, Mapping | tuple):
        parts = [np.asarray(part) for part in parts_of(observation, keys).values()]
        if sum(part.size for part in parts) == math.prod(shape) and min(part.ndim for part in parts) < 2:
            observation = as_array(observation, keys).reshape(shape)
        elif isinstance(observation, Mapping):
            observation = as_array(observation, keys, rows=len(np.atleast_1d(parts[0])))
    array = np.atleast_1d(observation)
    if images and len(shape) == 3 and array.shape[-3:] != shape:
        array = channels_last(array, array.shape[-3:])
    if shape not in (array.shape, array.shape[1:]):
        raise InputError(f"The policy takes observations of shape {shape}, not {np.shape(observation)}.")
    batch = array.reshape(-1, *shape)
    return stored_type(batch, True, "The observation") if images else batch, array.shape == shape


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's first axis is its shortest, and its last cannot be a few stacked frames' colours."""
    if len(shape) != 3 or shape[0] >= min(shape[1:]):
        return False
    return shape[1] == shape[2] or shape[0] <= 4 < shape[2] or shape[2] > 32


def channels_last(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Images of `shape`, or a batch of them, as (height, width, channels)."""
    return np.moveaxis(images, -3, -1) if has_channels_first(shape) else images


def check_images(images: bool, shape: tuple[int, ...]) -> None:
    if not images and len(shape) > 2:
        raise InputError(f"Observations of shape {shape} are images: choose an encoder, such as encoder=impala_small.")
    if images and len(shape) not in (2, 3):
        raise InputError(f"encoder needs images of shape (height, width, channels), not observations of shape {shape}.")


def stored_type(observations: np.ndarray, images: bool, what: str) -> np.ndarray:
    """Bytes for images, and float32 for anything else."""
    if not images or observations.dtype == np.uint8:
        return observations.astype(np.uint8 if images else np.float32, copy=False)
    pixels = observations.astype(np.uint8)
    if not np.array_equal(pixels, observations) or pixels.max() == 1:
        raise InputError(f"{what}: an encoder takes images of whole numbers from 0 to 255, not from 0 to 1.")
    return pixels


def choose_origin(sample: np.ndarray) -> np.ndarray:
    """What to subtract from each feature before it is rounded to float32, which a large offset would leave no digits.

    It is 0 where rounding costs nothing.
    """
    if sample.dtype.itemsize <= 4 and sample.dtype.kind == "f" or not len(sample):
        return np.zeros(sample.shape[1:])
    low, middle, high = np.quantile(np.nan_to_num(sample.astype(np.float64)), [0.25, 0.5, 0.75], axis=0)
    return np.where(np.abs(middle) / 1000 > high - low, middle, 0.0)

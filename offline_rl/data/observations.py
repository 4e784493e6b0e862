"""Gives an observation one form, whether it comes from a file, a simulator or the caller of a policy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from offline_rl.data.frames import as_bytes, has_channels_first, looks_like_an_image, resized
from offline_rl.data.named import VECTORS, Keys, Layout, Named, each, parts_of
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping


class View(NamedTuple):
    """How a run takes observations."""

    keys: Keys = None  # the parts of a dictionary to use, in order
    images: bool = False  # whether it has an encoder
    size: int | None = None  # of a frame's sides
    literal: bool = False  # Leave an image's axes as they are, and join all of a dictionary's parts.

    @staticmethod
    def of(options: Housekeeping, images: bool) -> View:
        return View(options.observation_keys, images, options.image_size, options.literal_data)

    def frame_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = (*shape[1:], shape[0]) if has_channels_first(shape) and not self.literal else shape
        return (self.size, self.size, *shape[2:]) if self.size else shape

    def frames(self, images: np.ndarray, rank: int, what: str) -> np.ndarray:
        """Images that have `rank` axes each, in their `frame_shape`."""
        if has_channels_first(images.shape[-rank:]) and not self.literal:
            images = np.moveaxis(images, -3, -1)
        images = as_bytes(images, what)
        return resized(images, rank, self.size) if self.size else images

    def layout(self, parts: Mapping[str, Any], rows: bool = False) -> Layout:
        """Of arrays, or of anything with their shape and dtype. With `rows`, each has an axis of steps."""
        shapes = {name: tuple(x.shape[1:] if rows else x.shape) for name, x in parts.items()}
        cameras = [name for name, x in parts.items() if looks_like_an_image(shapes[name], x.dtype) and not self.literal]
        if cameras and not self.images:
            raise InputError(
                f"{cameras[0]} holds images: choose an encoder, as in encoder=impala_small, or other observation_keys."
            )
        if parts and self.images and not cameras:
            raise InputError(f"encoder needs images, and there are none among {', '.join(parts)}.")
        if VECTORS in cameras:
            raise InputError(f"A camera cannot be called {VECTORS}.")
        shapes |= {name: self.frame_shape(shapes[name]) for name in cameras}
        return Layout(tuple(shapes.items()), tuple(cameras))

    def assemble(self, raw: Any, rows: int | None = None) -> tuple[Any, Layout]:
        """One observation, or `rows` of them. Dictionaries, tuples and numbers become vectors, beside any cameras."""
        lead = () if rows is None else (rows,)
        if parts := {name: np.array(part) for name, part in parts_of(raw, self.keys).items()}:
            layout = self.layout(parts, rows is not None)
            return self.joined(parts, layout, lead), layout
        array = np.array(raw)
        if self.images and (rank := array.ndim - len(lead)) in (2, 3):
            array = self.frames(array, rank, "The observation")
        return array[..., None] if array.ndim == len(lead) else array, Layout()

    def joined(self, parts: dict[str, np.ndarray], layout: Layout, lead: tuple[int, ...]) -> Any:
        frames = {name: self.frames(parts[name], parts[name].ndim - len(lead), name) for name in layout.cameras}
        vectors = [np.empty((*lead, 0)), *(parts[name].reshape(*lead, -1) for name in layout.widths)]
        return layout.join(frames, np.concatenate(vectors, axis=-1, dtype=np.float64))

    def batch(self, observation: Any, shape: tuple[int, ...], layout: Layout) -> tuple[Any, bool]:
        """What a policy is given, with an axis of rows. Also says whether it was one observation and not a batch."""
        if layout and (isinstance(observation, Mapping) or (isinstance(observation, tuple) and layout.names[0] == "0")):
            observation = self.by_name(observation, layout)
        elif isinstance(observation, Mapping | tuple):  # The data did not name its parts.
            parts = [np.asarray(part) for part in parts_of(observation, self.keys).values()]
            if sum(part.size for part in parts) == math.prod(shape) and min(part.ndim for part in parts) < 2:
                observation = np.concatenate(parts, axis=None).reshape(shape)
            elif isinstance(observation, Mapping):
                observation = self.assemble(observation, rows=len(np.atleast_1d(parts[0])))[0]
        if isinstance(observation, Named):
            single = observation[VECTORS].ndim == 1
            return each(lambda x: x[None], observation) if single else observation, single
        if layout.is_split:
            raise InputError(f"The policy takes a dictionary of {layout}.")
        array = np.atleast_1d(observation)
        if self.images and array.ndim >= len(shape) and array.shape[-len(shape) :] != shape:
            array = self._replace(literal=False).frames(array, len(shape), "The observation")
        if shape not in (array.shape, array.shape[1:]):
            raise InputError(f"The policy takes observations of shape {shape}, not {np.shape(observation)}.")
        batch = array.reshape(-1, *shape)
        return as_bytes(batch, "The observation") if self.images else batch, array.shape == shape

    def by_name(self, observation: Any, layout: Layout) -> Any:
        """Checks each part that the networks take. Others are ignored."""
        parts, leads = {name: np.asarray(x) for name, x in parts_of(observation, layout.names).items()}, {}
        for name, shape in layout.shapes:
            x = parts[name]
            if name in layout.cameras:
                lead = x.shape[: -len(shape)]
                fits = x.ndim - len(shape) in (0, 1) and self.frame_shape(x.shape[len(lead) :]) == shape
            else:
                lead = x.shape[:1] if x.ndim > max(len(shape), 1) or (x.size > 1 and not shape) else ()
                fits = x.size == math.prod(lead + shape)
            if not fits:
                raise InputError(f"The policy takes {name} in the shape {shape}, not {x.shape}.")
            leads[name] = lead
        if len(set(leads.values())) > 1:
            found = ", ".join(f"{name} {parts[name].shape}" for name in leads)
            raise InputError(f"The parts of a batch must have equally many rows, unlike {found}.")
        return self.joined(parts, layout, lead)


def choose_origin(sample: np.ndarray) -> np.ndarray:
    """What to subtract from each feature before it is rounded to float32, which a large offset would leave no digits.

    It is 0 where rounding costs nothing.
    """
    if sample.dtype.itemsize <= 4 and sample.dtype.kind == "f" or not len(sample):
        return np.zeros(sample.shape[1:])
    low, middle, high = np.quantile(np.nan_to_num(sample.astype(np.float64)), [0.25, 0.5, 0.75], axis=0)
    return np.where(np.abs(middle) / 1000 > high - low, middle, 0.0)

"""Observations that have named parts: cameras, and vectors beside them."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from offline_rl.errors import InputError, did_you_mean

type Keys = Sequence[str] | None

VECTORS = "vectors"


class Named:
    """Each camera's frames by name, and last, under "vectors", all other parts joined. It is indexed like one array."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts[VECTORS])

    def __getitem__(self, index: Any) -> Any:
        return self.parts[index] if isinstance(index, str) else each(lambda x: x[index], self)

    def __setitem__(self, index: Any, value: Named) -> None:
        for name, x in self.parts.items():
            x[index] = value.parts[name]


def each(function: Callable, first: Any, *others: Any) -> Any:
    """Applies a function to arrays, or to each part of Named ones."""
    if not isinstance(first, Named):
        return function(first, *others)
    return Named({name: function(x, *(other.parts[name] for other in others)) for name, x in first.parts.items()})


def leaves(observations: Any) -> list[Any]:
    return list(observations.parts.values()) if isinstance(observations, Named) else [observations]


def vectors_of(observations: Any) -> Any:
    """What has a mean, an origin and the task's `observation_shape`: the joined vectors, or a plain array itself."""
    return leaves(observations)[-1]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names and shapes of an observation's parts, in order. That of a plain array is empty."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    cameras: tuple[str, ...] = ()

    @staticmethod
    def read(saved: Mapping[str, Any]) -> Layout:
        shapes = tuple((name, tuple(shape)) for name, shape in saved.get("shapes", ()))
        return Layout(shapes, tuple(saved.get("cameras", ())))

    def __bool__(self) -> bool:
        return bool(self.shapes)

    def __str__(self) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shapes)

    @property
    def widths(self) -> dict[str, int]:
        """Of the parts that are joined into one vector."""
        return {name: math.prod(shape) for name, shape in self.shapes if name not in self.cameras}

    @property
    def is_split(self) -> bool:
        """Whether it makes a Named. Vectors alone, or one camera alone, are a plain array."""
        return bool(self.cameras) and len(self.shapes) > 1

    def fits(self, other: Layout) -> bool:
        ours, theirs = ([*(dict(x.shapes) | x.widths).items()] for x in (self, other))
        return ours == theirs

    def join(self, frames: dict[str, Any], vectors: Any) -> Any:
        if self.is_split:
            return Named({name: frames[name] for name in self.cameras} | {VECTORS: vectors})
        return frames[self.cameras[0]] if self.cameras else vectors


def short(name: object) -> str:
    """LeRobot's observation.images.wrist is also wrist, and its observation.state is state."""
    return re.sub(r"^observation\.(images\.)?", "", str(name))


def parts_of(value: Any, keys: Keys = None, sort: bool = True) -> dict[str, Any]:
    """The leaves of nested dictionaries and tuples by path, such as goal/x: those under `keys`, or else all."""
    if not isinstance(value, Mapping | tuple | gym.spaces.Tuple):
        if keys:
            raise InputError("observation_keys is for observations that are dictionaries, and these are arrays.")
        return {}
    if isinstance(value, Mapping):
        items = [(short(name), part) for name, part in value.items()]
        items = sorted(items, key=lambda item: item[0].split("/")) if sort else items
    else:
        items = [(str(place), part) for place, part in enumerate(value)]
    parts: dict[str, Any] = {}
    for name, part in items:
        inner = parts_of(part, sort=sort)
        parts |= {f"{name}/{path}": leaf for path, leaf in inner.items()} if inner else {name: part}
    chosen: dict[str, Any] = {}
    for key in map(short, keys or ()):
        found = {path: leaf for path, leaf in parts.items() if f"{path}/".startswith(f"{key}/")}
        if not found:
            raise InputError(f"The observation has no {key}, only {', '.join(parts)}.{did_you_mean(key, parts)}")
        chosen |= found
    return chosen or parts

"""What every format is opened as: named columns, which are read in slices, straight into float32 or bytes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

from offline_rl.compute.memory import require_memory
from offline_rl.data.arrays import Arrays, aligned, slices
from offline_rl.data.checks import check_column, check_length, checked, require_rows
from offline_rl.data.named import Layout, parts_of
from offline_rl.data.observations import View, choose_origin
from offline_rl.errors import InputError, did_you_mean
from offline_rl.system import hash_file

type Source = str | dict[str, str]  # a column, or those of several named parts

OBSERVATIONS = ("observations", "next_observations")
GYMNASIUM_NAMES = {"terminals": ["terminations"], "timeouts": ["truncations"]}
BYTES_PER_ROW = 48  # of the flags, indices and returns that are derived from a file
PLAIN = View()
SAY_WHICH = "dones_are=terminals or timeouts says which they are; with dones_are=both, the longest episodes were cut."


def unreadable(message: str) -> Callable[[], NoReturn]:
    """An entry that is refused only if the run needs it."""

    def refuse() -> NoReturn:
        raise InputError(message)

    return refuse


def columns_of(source: Source) -> list[str]:
    return [source] if isinstance(source, str) else list(source.values())


class ArrayFile:
    """An entry has a shape, a dtype and slices of rows, or is a function that returns such. a/b is in group a."""

    marks_all_ends = False  # If so, an episode may go on after a terminal row.
    validation: ArrayFile | None = None  # the episodes that the file itself holds out
    seams: Any = [-1]  # once it is read: the last row of each part

    def __init__(self, path: Path | str, entries: Mapping[str, Any], sha256: Callable[[], str] | None = None) -> None:
        self.path, self.entries, self.sha256 = path, entries, sha256 or partial(hash_file, Path(path))

    def each[T](self, function: Callable[[ArrayFile], T]) -> Iterator[T]:
        """Calls it on each of the parts that this is joined from, while that is open."""
        yield function(self)

    def find(
        self, required: Sequence[str], optional: Sequence[str], spellings: Mapping[str, list[str]] = GYMNASIUM_NAMES
    ) -> dict[str, Any]:
        """The file's own name for each key that it has, as a column or a group, in any letter case."""
        known = {*self.entries, *(name.partition("/")[0] for name in self.entries)}
        stored = {name.lower(): name for name in sorted(known)}  # An exact match comes last, and wins.
        names = {}
        for key in (*required, *optional):
            matches = [stored[name.lower()] for name in (key, *spellings.get(key, ())) if name.lower() in stored]
            if matches:
                names[key] = matches[0]
            elif key in required:
                raise self.missing(key)
        return names

    def source(self, name: str, keys: Sequence[str] | None = None, sort: bool = True) -> Source:
        """A column itself, or the columns of a group: those under `keys`, or else all."""
        if name in self.entries:
            return name
        members = {entry.removeprefix(f"{name}/"): entry for entry in self.entries if entry.startswith(f"{name}/")}
        return parts_of(members, keys, sort)

    def missing(self, key: str) -> InputError:
        keys = sorted(self.entries)
        listed = ", ".join(keys[:40]) + (", ..." if len(keys) > 40 else "")
        return InputError(f"{self.path} has no {key}. Its keys are {listed or 'none'}.{did_you_mean(key, keys)}")

    def column(self, name: str, kinds: str = "biuf") -> Any:
        if name not in self.entries:
            raise self.missing(name)
        column = entry() if callable(entry := self.entries[name]) else entry
        if getattr(column, "dtype", np.dtype(object)).kind not in kinds or not column.shape:
            raise InputError(f"{self.path}: {name} is not a plain array of numbers with one row per step.")
        return column

    def length(self, source: Source) -> int:
        return self.column(columns_of(source)[0]).shape[0]

    def whole(self, name: str, kinds: str = "biuf") -> np.ndarray:
        """A small array, in its stored type."""
        column = self.column(name, kinds)
        if (size := math.prod(column.shape) * column.dtype.itemsize) > 2**24:
            require_memory(f"{name} in {self.path}", on_host=size)
        return column[:].T if getattr(column, "fortran_order", False) else column[:]

    def head(self, name: str, n: int) -> np.ndarray:
        column = self.column(name)
        return self.whole(name)[:n] if getattr(column, "fortran_order", False) else column[:n]

    def layout(self, source: Source, view: View) -> Layout:
        if isinstance(source, str):
            return Layout()
        return view.layout({part: self.column(name) for part, name in source.items()}, rows=True)

    def origin_of(self, source: Source, view: View) -> np.ndarray:
        """What to measure these observations' vectors from, judged by their first rows."""
        if isinstance(source, dict):
            origins = [self.origin_of(source[part], PLAIN) for part in self.layout(source, view).widths]
            return np.concatenate([[], *origins], axis=None) if origins else np.zeros(())
        column = self.column(source)
        if view.images:
            return np.zeros(())
        if column.dtype.kind == "f" and column.dtype.itemsize <= 4:
            return np.zeros(column.shape[1:])
        return choose_origin(self.head(source, 1000))

    def read(
        self, names: dict[str, Source], extra_keys: Sequence[str], origin: Any = 0.0, view: View = PLAIN
    ) -> tuple[Arrays, Arrays]:
        """The checked arrays that `find` named, and the extra ones."""
        n, views = self.length(names["actions"]), {key: view if key in OBSERVATIONS else PLAIN for key in names}
        require_rows(n, str(self.path))
        sizes = {key: self.size_in_memory(source, views[key]) for key, source in names.items()}
        size = sum(sizes.values()) + sum(self.size_in_memory(key, PLAIN) for key in extra_keys) + BYTES_PER_ROW * n
        on_device = size - sum(sizes.get(key, 0) for key in ("next_observations", "qpos"))
        require_memory(str(self.path), size, on_device, way_out=ways_to_shrink(names["observations"], view))

        arrays = {}
        for key, source in names.items():
            for name in columns_of(source):
                check_length(name, self.column(name).shape, n, str(self.path))
            arrays[key] = self.read_source(source, origin if key in OBSERVATIONS else 0.0, views[key])
        return checked(arrays, str(self.path)), {key: self.read_extra(key, n) for key in extra_keys}

    def stored_as(self, name: str, view: View) -> tuple[tuple[int, ...], type]:
        (n, *shape), dtype = self.column(name).shape, self.column(name).dtype
        if view.images and len(shape) in (2, 3):
            return (n, *view.frame_shape(tuple(shape))), np.uint8
        return (n, *shape), np.uint8 if dtype == np.uint8 and len(shape) > 1 else np.float32

    def size_in_memory(self, source: Source, view: View) -> int:
        if isinstance(source, dict):
            cameras = self.layout(source, view).cameras
            return sum(self.size_in_memory(name, view if part in cameras else PLAIN) for part, name in source.items())
        shape, dtype = self.stored_as(source, view)
        return math.prod(shape) * np.dtype(dtype).itemsize

    def read_source(self, source: Source, origin: Any, view: View) -> Any:
        if isinstance(source, str):
            target = aligned(*self.stored_as(source, view))
            if view.images and target.dtype == np.uint8:
                self.fill(source, target, 0.0, view)
            else:  # An origin for other observations is left out. The comparison of shapes will report them.
                self.fill(source, target, origin if np.size(origin) in (1, math.prod(target.shape[1:])) else 0.0)
            return target
        layout, start = self.layout(source, view), 0
        vectors = aligned((self.length(source), sum(layout.widths.values())), np.float32)
        for part, width in layout.widths.items():
            span, start = slice(start, start + width), start + width
            target = vectors[:, span].reshape(self.column(source[part]).shape, copy=False)
            self.fill(source[part], target, np.ravel(origin)[span] if np.ndim(origin) else origin)
            check_column(source[part], target, len(target), str(self.path))
        return layout.join({part: self.read_source(source[part], 0.0, view) for part in layout.cameras}, vectors)

    def fill(self, name: str, target: np.ndarray, origin: Any, view: View | None = None) -> None:
        """With a `view`, the column holds frames. One of encoded frames fills `target` by itself."""
        column, shifted = self.column(name), np.any(origin)
        if hasattr(column, "decode_into"):
            column.decode_into(target, view or PLAIN)
            return
        origins = np.broadcast_to(np.resize(origin, column.shape[1:]) if shifted else 0.0, column.shape)
        if getattr(column, "fortran_order", False) and view:
            column = self.whole(name)
        elif getattr(column, "fortran_order", False):
            target, origins = target.T, origins.T
        pieces = slices(origins)
        for rows in tqdm(pieces, f"Reading {name}", delay=2, leave=False) if len(pieces) > 1 else pieces:
            with np.errstate(over="ignore"):  # `checked` reports it, with the row
                values = column[rows] - origins[rows] if shifted else column[rows]
                target[rows] = view.frames(values, values.ndim - 1, f"{self.path}: {name}") if view else values

    def read_extra(self, key: str, n: int) -> np.ndarray:
        """Whole numbers and flags keep their kind, since they may serve as indices."""
        if self.column(key).dtype.kind == "f":
            values = self.read_source(key, 0.0, PLAIN)
        else:
            stored = self.whole(key)
            values = stored.astype(stored.dtype if stored.dtype.itemsize == 1 else np.int32)
            if not np.array_equal(values, stored):
                raise InputError(f"{self.path}: {key} has whole numbers that do not fit in 32 bits.")
        check_column(key, values, n, str(self.path))
        return values


def ways_to_shrink(observations: Source, view: View) -> str:
    ways = ["a smaller image_size"] if view.images else []
    if len(columns_of(observations)) > 1:
        ways.append("fewer observation_keys")
    return f"Try {', or '.join([*ways, 'a folder of smaller files with shard_interval'])}."

"""Reads the arrays of an .npz or HDF5 file in slices, straight into float32 or bytes. Nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.compute.memory import require_memory
from offline_rl.data.arrays import Arrays, aligned, slices
from offline_rl.data.checks import check_column, checked
from offline_rl.data.observations import choose_origin, has_channels_first
from offline_rl.errors import InputError, as_input_error, did_you_mean

OBSERVATIONS = ("observations", "next_observations")
GYMNASIUM_NAMES = {"terminals": ["terminations"], "timeouts": ["truncations"]}
SUFFIXES = (".npz", ".hdf5", ".h5")
BYTES_PER_ROW = 48  # of the flags, indices and returns that are derived from a file


@contextmanager
def open_file(path: Path) -> Iterator[ArrayFile]:
    import h5py

    if not path.is_file():
        raise InputError(f"There is no file {path}.{did_you_mean(str(path), map(str, path.parent.glob('*')))}")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not an .npz, .hdf5 or .h5 file.")
    with as_input_error(f"{path} is empty, cut short or damaged."):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                yield ArrayFile(path, {name.removesuffix(".npy"): name for name in archive.namelist()}, archive)
        else:
            with h5py.File(path, "r") as file:
                yield ArrayFile(path, file)


class NpyColumn:
    """An array in an .npz file, whose shape is known before it is read."""

    def __init__(self, stream: Any) -> None:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self.fortran_order, self.dtype = read_header(stream)
        self.stream, self.start = stream, stream.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Rows in the order of storage: in a Fortran array, those of its transpose. Going forwards is quick."""
        length, *shape = self.shape[::-1] if self.fortran_order else self.shape
        first, end, _ = rows.indices(length)
        row_bytes = math.prod(shape) * self.dtype.itemsize
        self.stream.seek(self.start + first * row_bytes)
        return np.frombuffer(self.stream.read((end - first) * row_bytes), self.dtype).reshape(end - first, *shape)


class ArrayFile:
    def __init__(self, path: Path, entries: Mapping[str, Any], archive: zipfile.ZipFile | None = None) -> None:
        self.path, self.entries, self.archive = path, entries, archive
        self.seams: Any = [-1]  # once it is read: the last row of each part

    def each(self) -> Iterator[ArrayFile]:
        """The parts that it is joined from."""
        yield self

    def find(
        self, required: Sequence[str], optional: Sequence[str], spellings: Mapping[str, list[str]] = GYMNASIUM_NAMES
    ) -> dict[str, str]:
        """The file's own name for each key that it has, in any letter case."""
        stored = {name.lower(): name for name in sorted(self.entries)}  # An exact match comes last, and wins.
        names = {}
        for key in (*required, *optional):
            matches = [stored[name] for name in (key, *spellings.get(key, ())) if name in stored]
            if matches:
                names[key] = matches[0]
            elif key in required:
                raise self.missing(key)
        return names

    def missing(self, key: str) -> InputError:
        keys = sorted(self.entries)
        return InputError(
            f"{self.path} has no {key}. Its keys are {', '.join(keys) or 'none'}.{did_you_mean(key, keys)}"
        )

    def column(self, name: str, kinds: str = "biuf") -> Any:
        if name not in self.entries:
            raise self.missing(name)
        column = NpyColumn(self.archive.open(self.entries[name])) if self.archive else self.entries[name]
        if getattr(column, "dtype", np.dtype(object)).kind not in kinds or not column.shape:
            raise InputError(f"{self.path}: {name} is not a plain array of numbers with one row per step.")
        return column

    def whole(self, name: str, kinds: str = "biuf") -> np.ndarray:
        """A small array, in its stored type."""
        column = self.column(name, kinds)
        require_memory(f"{name} in {self.path}", on_host=math.prod(column.shape) * column.dtype.itemsize)
        return column[:].T if getattr(column, "fortran_order", False) else column[:]

    def head(self, name: str, n: int) -> np.ndarray:
        column = self.column(name)
        return self.whole(name)[:n] if getattr(column, "fortran_order", False) else column[:n]

    def origin_of(self, name: str) -> np.ndarray:
        """What to measure these observations from, judged by their first rows."""
        column = self.column(name)
        if column.dtype.kind == "f" and column.dtype.itemsize <= 4:
            return np.zeros(column.shape[1:])
        return choose_origin(self.head(name, 1000))

    def read(
        self, names: dict[str, str], extra_keys: Sequence[str], origin: Any = 0.0, turn_images: bool = False
    ) -> tuple[Arrays, Arrays]:
        """The checked arrays that `find` named, and the extra ones. `turn_images` puts channels last."""
        columns = {key: self.column(name) for key, name in names.items()}
        sizes = {key: math.prod(x.shape) * np.dtype(stored_dtype(x)).itemsize for key, x in columns.items()}
        size = sum(sizes.values()) + sum(4 * math.prod(self.column(key).shape) for key in extra_keys)
        size += BYTES_PER_ROW * columns["actions"].shape[0]
        on_device = size - sum(sizes.get(key, 0) for key in ("next_observations", "qpos"))
        require_memory(str(self.path), on_host=size, on_device=on_device)

        arrays = {}
        for key, column in columns.items():
            observed = key in OBSERVATIONS and column.shape[1:] == columns["observations"].shape[1:]
            arrays[key] = self.read_column(names[key], origin if observed else 0.0, observed and turn_images)
        arrays = checked(arrays, str(self.path))
        return arrays, {key: self.read_extra(key, len(arrays["actions"])) for key in extra_keys}

    def read_extra(self, key: str, n: int) -> np.ndarray:
        """Whole numbers and flags keep their kind, since they may serve as indices."""
        column = self.column(key)
        if column.dtype.kind == "f":
            values = self.read_column(key, 0.0, False)
        else:
            stored = self.whole(key)
            values = stored.astype(stored.dtype if stored.dtype.itemsize == 1 else np.int32)
            if not np.array_equal(values, stored):
                raise InputError(f"{self.path}: {key} has whole numbers that do not fit in 32 bits.")
        check_column(key, values, n, str(self.path))
        return values

    def read_column(self, name: str, origin: Any, turn_images: bool) -> np.ndarray:
        column = self.column(name)
        n, *shape = column.shape
        if turn_images and has_channels_first(tuple(shape)):
            result = aligned((n, *shape[1:], shape[0]), stored_dtype(column))
            target = np.moveaxis(result, -1, 1)
        else:
            result = target = aligned(column.shape, stored_dtype(column))
        self.fill(name, target, origin)
        return result

    def fill(self, name: str, target: np.ndarray, origin: Any) -> None:
        column, shifted = self.column(name), np.any(origin)
        origins = np.broadcast_to(np.reshape(origin, column.shape[1:]) if shifted else 0.0, column.shape)
        if getattr(column, "fortran_order", False):
            target, origins = target.T, origins.T
        for rows in slices(target):
            with np.errstate(over="ignore"):  # `checked` reports it, with the row
                target[rows] = column[rows] - origins[rows] if shifted else column[rows]


def stored_dtype(column: Any) -> type:
    return np.uint8 if column.dtype == np.uint8 and len(column.shape) > 2 else np.float32

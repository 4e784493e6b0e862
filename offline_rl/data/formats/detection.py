"""Tells formats apart by their content."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from offline_rl.data.files import ArrayFile
from offline_rl.data.formats import d3rlpy, hdf5, memory, npz, robomimic
from offline_rl.errors import InputError, as_input_error, did_you_mean

BINARY = (".npz", ".h5", ".hdf5", ".parquet")


def is_one_dataset(path: Path) -> bool:
    return path.is_file() or (path / "meta/info.json").is_file() or str(path) == memory.NAME


@contextmanager
def open_file(path: Path, mask: str | None = None) -> Iterator[ArrayFile]:
    if not is_one_dataset(path):
        raise InputError(f"There is no file {path}.{did_you_mean(str(path), map(str, path.parent.glob('*')))}")
    with as_input_error(f"{path} is empty, cut short or damaged."), opened(path, mask) as file:
        if mask and not isinstance(file, robomimic.Demonstrations):
            raise InputError(f"robomimic_mask is for robomimic's files, and {path} is not one.")
        yield file


@contextmanager
def opened(path: Path, mask: str | None) -> Iterator[ArrayFile]:
    import h5py

    if str(path) == memory.NAME:
        yield memory.read()
    elif path.is_dir():
        from offline_rl.data.formats import lerobot

        yield lerobot.read(path)
    elif (start := first_bytes(path)).startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            yield npz.read(path, archive)
    elif h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if robomimic.matches(file):
                yield robomimic.read(path, file, mask)
            else:
                yield d3rlpy.read(path, file) if d3rlpy.matches(file) else ArrayFile(path, hdf5.columns(file))
    elif start.startswith(b"PAR1"):
        from offline_rl.data.formats import tables

        yield tables.read_parquet(path)
    elif start.startswith((b"\x80", b"\x93NUMPY")):
        raise InputError(f"{path} is a pickle or a single array. Pickles are never opened: save it with numpy.savez.")
    elif not start or path.suffix.lower() in BINARY:
        raise ValueError("it does not begin as such a file does")
    else:
        from offline_rl.data.formats import text

        yield text.read_csv(path)


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)

"""NumPy's .npz files."""

import math
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from offline_rl.data.files import ArrayFile
from offline_rl.errors import InputError


def read(path: Path, archive: zipfile.ZipFile) -> ArrayFile:
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise InputError(f"{path} is a zip file without NumPy arrays. Save a spreadsheet as CSV, and tensors as .npz.")
    return ArrayFile(path, {name.removesuffix(".npy"): partial(NpyColumn, archive, name) for name in names})


class NpyColumn:
    """An array whose shape is known before it is read."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        stream = archive.open(name)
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

"""A folder or glob of files, read as if they were one. Each file ends an episode."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from offline_rl.data.arrays import Arrays
from offline_rl.data.checks import check_column
from offline_rl.data.files import SUFFIXES, ArrayFile, open_file
from offline_rl.errors import InputError
from offline_rl.system import hash_file

type Opener = Callable[[], AbstractContextManager[ArrayFile]]


class Files(NamedTuple):
    """What `dataset` names."""

    path: Path
    members: tuple[Path, ...] = ()  # of a folder or glob, in order

    @staticmethod
    def at(path: str | Path) -> Files:
        path = Path(path)
        if path.is_file() or not (path.is_dir() or re.search(r"[*?[]", str(path))):
            return Files(path)
        found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
        members = [file for file in found if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
        if not members:
            raise InputError(f"There is no file in {path} that ends in {', '.join(SUFFIXES)}.")
        return Files(path, tuple(sorted(members, key=natural_order)))

    def one_by_one(self) -> list[Files]:
        return [Files(file, (file,)) for file in self.members] or [self]

    @contextmanager
    def open(self) -> Iterator[ArrayFile]:
        if self.members:
            yield JoinedFile(self.path, [partial(open_file, file) for file in self.members])
        else:
            with open_file(self.path) as file:
                yield file

    def sha256(self) -> str:
        return combined([hash_file(file) for file in self.members or [self.path]])


def natural_order(path: Path) -> tuple[list[Any], str]:
    """Puts episode_9 before episode_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path).lower()))], str(path)


def combined(hashes: Sequence[str]) -> str:
    """Covers the files' contents and their order, but not their names."""
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class JoinedFile(ArrayFile):
    """The rows of several parts, end to end. Only one part is open at a time."""

    def __init__(self, path: Path, parts: Sequence[Opener]) -> None:
        self.parts, self.headers = parts, dict[str, Header]()
        super().__init__(path, dict.fromkeys(name for part in self.each() for name in part.entries))

    def each(self) -> Iterator[ArrayFile]:
        for opener in tqdm(self.parts, "Reading", unit="part", delay=2, leave=False):
            with opener() as part:
                yield part

    def read(self, names: dict[str, str], *more: Any, **options: Any) -> tuple[Arrays, Arrays]:
        self.lengths = [part.column(names["actions"]).shape[0] for part in self.each()]
        self.seams = np.cumsum(self.lengths) - 1
        return super().read(names, *more, **options)

    def column(self, name: str, kinds: str = "biuf") -> Any:
        if name not in self.entries:
            raise self.missing(name)
        if name not in self.headers:
            self.headers[name] = self.joined_header(name, kinds)
        return self.headers[name]

    def joined_header(self, name: str, kinds: str) -> Header:
        rows, dtypes, first = 0, set(), None
        for part in self.each():
            column = part.column(name, kinds)
            shape = column.shape[1:]
            first = first or (shape, part.path)
            if shape != first[0]:
                raise InputError(f"{part.path}: a row of {name} has the shape {shape}, but {first[0]} in {first[1]}.")
            rows += column.shape[0]
            dtypes.add(column.dtype)
        return Header((rows, *shape), np.result_type(*dtypes))

    def whole(self, name: str, kinds: str = "biuf") -> np.ndarray:
        return np.concatenate([part.whole(name, kinds) for part in self.each()])

    def head(self, name: str, n: int) -> np.ndarray:
        pieces = []
        for part in self.each():
            pieces.append(part.head(name, n))
            if (n := n - len(pieces[-1])) == 0:
                break
        return np.concatenate(pieces, dtype=self.column(name).dtype)

    def fill(self, name: str, target: np.ndarray, origin: Any) -> None:
        for part, length, seam in zip(self.each(), self.lengths, self.seams, strict=True):
            if (shape := part.column(name).shape)[0] != length:
                raise InputError(f"{part.path}: {name} has the shape {shape}, but actions has {length} rows.")
            rows = target[seam + 1 - length : seam + 1]
            part.fill(name, rows, origin)
            check_column(name, rows, length, str(part.path))

"""What `dataset` names: a file, a folder or glob of them, or arrays in memory."""

import glob
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl.data.arrays import combined_hash
from offline_rl.data.files import ArrayFile
from offline_rl.data.formats.detection import is_one_dataset, open_file
from offline_rl.data.joined import JoinedFile, Opener
from offline_rl.errors import InputError
from offline_rl.system import hash_file

ARRAYS, TABLES = (".npz", ".hdf5", ".h5"), (".csv", ".parquet")


class Files(NamedTuple):
    path: Path
    members: tuple[Path, ...] = ()  # of a folder or glob, in order. Each ends an episode.

    @staticmethod
    def at(path: str | Path) -> Files:
        path = Path(path)
        if is_one_dataset(path) or not (path.is_dir() or re.search(r"[*?[]", str(path))):
            return Files(path)
        listed = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
        found = sorted((file for file in listed if not file.name.startswith(".")), key=natural_order)
        for suffixes in ARRAYS, TABLES:  # A table beside arrays is likely a summary of them.
            if members := tuple(file for file in found if file.suffix.lower() in suffixes):
                return Files(path, members)
        raise InputError(f"There is no file in {path} that ends in {', '.join(ARRAYS + TABLES)}.")

    def one_by_one(self) -> list[Files]:
        return [Files(file, (file,)) for file in self.members] or [self]

    @contextmanager
    def open(self, mask: str | None = None) -> Iterator[ArrayFile]:
        """`mask` chooses among a robomimic file's episodes."""
        with ExitStack() as stack:
            yield self.joined(stack, mask) if self.members else stack.enter_context(open_file(self.path, mask))

    def joined(self, stack: ExitStack, mask: str | None) -> JoinedFile:
        """Files of arrays are opened as they are needed, since there may be too many to hold open."""
        parts, held_out = list[Opener](), list[Opener]()
        for path in self.members:
            with ExitStack() as own:
                file = own.enter_context(open_file(path, mask))
                if isinstance(file, JoinedFile):
                    parts += file.parts
                    if isinstance(file.validation, JoinedFile):
                        held_out += file.validation.parts
                    stack.push(own.pop_all())
                elif path.suffix.lower() in TABLES:  # which are parsed only once
                    parts.append(partial(still_open, file))
                else:
                    parts.append(partial(open_file, path))
        whole = JoinedFile(self.path, parts, lambda: combined_hash([hash_file(path) for path in self.members]))
        whole.marks_all_ends = file.marks_all_ends
        whole.validation = JoinedFile(self.path, held_out) if held_out else None
        return whole


def still_open(file: ArrayFile) -> AbstractContextManager[ArrayFile]:
    return nullcontext(file)


def natural_order(path: Path | str) -> tuple[list[Any], str]:
    """Puts episode_9 before episode_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path).lower()))], str(path)

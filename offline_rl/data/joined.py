"""Several files, or the episodes in one, read as if their rows lay end to end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from offline_rl.data.arrays import Arrays
from offline_rl.data.checks import check_column, check_length
from offline_rl.data.files import ArrayFile, Source, columns_of, unreadable
from offline_rl.data.observations import View
from offline_rl.errors import InputError, as_input_error

type Opener = Callable[[], AbstractContextManager[ArrayFile]]


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class JoinedFile(ArrayFile):
    """Only one part is open at a time, and each ends an episode."""

    def __init__(self, path: Path | str, parts: Sequence[Opener], sha256: Callable[[], str] | None = None) -> None:
        super().__init__(path, {}, sha256)
        del self.entries  # found when they are first asked for
        self.parts, self.joined = parts, dict[str, Header]()

    def each[T](self, function: Callable[[ArrayFile], T]) -> Iterator[T]:
        for opener in tqdm(self.parts, "Reading", unit="part", delay=2, leave=False):
            with opener() as part, as_input_error(f"{part.path} is cut short or damaged."):
                result = function(part)
            yield result

    @cached_property
    def outlines(self) -> list[ArrayFile]:
        """Each part, with headers in place of its columns."""
        return [*self.each(lambda part: ArrayFile(part.path, {name: header_of(part, name) for name in part.entries}))]

    @cached_property
    def entries(self) -> dict[str, None]:  # type: ignore[override]
        return dict.fromkeys(name for part in self.outlines for name in part.entries)

    def column(self, name: str, kinds: str = "biuf") -> Header:
        if name not in self.entries:
            raise self.missing(name)
        if name not in self.joined:
            headers = [part.column(name, kinds) for part in self.outlines]
            for part, header in zip(self.outlines, headers, strict=True):
                if (shape := header.shape[1:]) != (usual := headers[0].shape[1:]):
                    first = self.outlines[0].path
                    raise InputError(f"{part.path}: a row of {name} has the shape {shape}, but {usual} in {first}.")
            rows = sum(header.shape[0] for header in headers)
            self.joined[name] = Header((rows, *usual), np.result_type(*{header.dtype for header in headers}))
        return self.joined[name]

    def whole(self, name: str, kinds: str = "biuf") -> np.ndarray:
        return np.concatenate([*self.each(lambda part: part.whole(name, kinds))])

    def head(self, name: str, n: int) -> np.ndarray:
        pieces = []
        for piece in self.each(lambda part: part.head(name, n)):
            pieces.append(piece)
            if sum(map(len, pieces)) >= n:
                break
        return np.concatenate(pieces, dtype=self.column(name).dtype)[:n]

    def read(self, names: dict[str, Source], extra_keys: Sequence[str], *more: Any) -> tuple[Arrays, Arrays]:  # type: ignore[override]
        lengths = [part.length(names["actions"]) for part in self.outlines]
        self.seams = np.cumsum(lengths) - 1
        for part, length in zip(self.outlines, lengths, strict=True):
            for name in [*(name for source in names.values() for name in columns_of(source)), *extra_keys]:
                check_length(name, part.column(name).shape, length, str(part.path))
        return super().read(names, extra_keys, *more)

    def fill(self, name: str, target: np.ndarray, origin: Any, view: View | None = None) -> None:
        places = iter(np.split(target, self.seams[:-1] + 1))

        def fill_next(part: ArrayFile) -> None:
            part.fill(name, rows := next(places), origin, view)
            check_column(name, rows, len(rows), str(part.path))

        list(self.each(fill_next))


def header_of(part: ArrayFile, name: str) -> Any:
    try:
        column = part.column(name, "biufSU")
    except InputError as error:
        return unreadable(str(error))
    return Header(column.shape, column.dtype)

"""train.csv and eval.csv, which a kill may have cut short, or a spreadsheet saved again."""

import csv
import io
import math
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.system import atomic_write

type Row = dict[str, Any]


def read_rows(path: Path, doubt_from: float = math.inf) -> list[Row]:
    """The rows in the order of their steps. Step and seed are numbers, and the other cells stay text.

    A last line with no line break may have been cut short. It is left out if it lacks cells or, unless a spreadsheet
    has saved the file, if its step is `doubt_from` or later.
    """
    content = path.read_bytes() if path.exists() else b""
    try:
        rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
        as_written = b"\r" not in content and content.startswith(b"step")
        if rows and not content.endswith((b"\n", b"\r")):
            last = rows[-1]
            if None in last.values() or (as_written and float(last["step"] or 0) >= doubt_from):
                rows.pop()
        rows = [{name: x for name, x in row.items() if name} for row in rows if row["step"] or row["seed"]]
        rows = [row | {"step": int(float(row["step"])), "seed": int(float(row["seed"]))} for row in rows]
    except KeyError, ValueError, TypeError, csv.Error:
        raise InputError(
            f"{path.name} is not a comma-separated table in UTF-8, with a number for step and seed in each row."
        ) from None
    return sorted(rows, key=lambda row: row["step"])


class LogFile:
    """A row for each seed and logged step."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self.path, self.rows = path, rows
        self.columns = dict.fromkeys(name for row in rows for name in row)

    def has(self, step: int) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == step

    def append(self, rows: list[Row]) -> None:
        """New columns, such as the online ones, rewrite the file."""
        known = len(self.columns)
        self.rows += rows
        self.columns |= dict.fromkeys(name for row in rows for name in row)
        if len(self.columns) > known:
            self.rewrite()
        elif rows:
            with self.path.open("ab") as file:
                file.write(self.encoded(rows))

    def rewrite(self) -> None:
        if not self.rows:
            self.path.unlink(missing_ok=True)
            return
        with atomic_write(self.path) as file:
            file.write(self.encoded([{name: name for name in self.columns}, *self.rows]))

    def encoded(self, rows: list[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self.columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

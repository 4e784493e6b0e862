"""CSV files as programs and spreadsheets save them."""

import csv
import itertools
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.compute.memory import require_memory
from offline_rl.data.files import ArrayFile
from offline_rl.data.formats.tables import as_file
from offline_rl.errors import InputError

NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
IDENTIFIER = re.compile(r"\s*episodes?([\s_-]*(ids?|idx|index|indices))?\s*", re.IGNORECASE)  # may be any text


class Header(NamedTuple):
    titles: list[str]
    lines: int  # before the data
    delimiter: str


def read_csv(path: Path) -> ArrayFile:
    require_memory(
        str(path), on_host=3 * path.stat().st_size, way_out="Try a folder of smaller files with shard_interval."
    )
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = list(itertools.islice(file, 50))
    header = max((find_header(start, delimiter) for delimiter in ",;\t|"), key=lambda header: len(header.titles))
    if not header.titles or "\0" in start[0]:
        raise InputError(
            f"{path} is not an .npz, HDF5 or Parquet file, nor a CSV in UTF-8 with names above its numbers."
        )

    def judge(row: Any) -> str:
        return "error" if row.text.strip(f"{header.delimiter} \t") else "skip"

    places = [str(place) for place in range(len(header.titles))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=header.lines, column_names=places),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, invalid_row_handler=judge),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} has a row with more or fewer cells than its columns' names. {error}") from None
    cells = [pc.ascii_trim_whitespace(column) for column in table.columns]
    filled = np.any([pc.not_equal(column, "").to_numpy() for column in cells], axis=0)
    if not filled.all():
        cells = [column.filter(filled) for column in cells]
    comma = header.delimiter != ","
    columns = zip(header.titles, cells, strict=True)
    return as_file(path, [(title, partial(values_of, x, path, title, comma)) for title, x in columns if title.strip()])


def find_header(lines: list[str], delimiter: str) -> Header:
    """The line with the most names before the first that has two numbers. A title may precede it, and units follow."""
    header, most, reader = Header([], 0, delimiter), 1, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        numbers = sum(bool(re.fullmatch(NUMBER, cell.strip())) for cell in cells)
        names = len({cell.strip() for cell in cells} - {""})
        if numbers >= 2 and header.titles and len(cells) >= most:
            return header
        if numbers < 2 and names > most and (numbers == 0 or not header.titles):
            header, most = Header(cells, reader.line_num, delimiter), names
        elif numbers == 0:
            header = header._replace(lines=reader.line_num)
    return Header([], 0, delimiter)


def values_of(cells: Any, path: Path, title: str, comma: bool) -> np.ndarray:
    """`comma`: whether one may be a decimal mark."""
    if IDENTIFIER.fullmatch(title):
        require_all(pc.not_equal(cells, ""), cells, path, title, "which names no episode")
        return pc.dictionary_encode(cells.combine_chunks()).indices.to_numpy()
    numbers = cells
    if comma and pc.any(pc.match_substring(cells, ",")).as_py():
        unclear = pc.match_substring_regex(cells, r"^[-+]?([1-9]\d{0,2},\d{3}|\d+)$")
        if pc.all(unclear).as_py() or pc.any(pc.match_substring(cells, ".")).as_py():
            with_comma = pc.match_substring(cells, ",")
            require_all(pc.invert(with_comma), cells, path, title, "where the comma may mark decimals or thousands")
        numbers = pc.replace_substring(cells, ",", ".")
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            numbers[:100].cast(kind)  # A failure over the whole column takes as long as a success.
            return numbers.cast(kind).to_numpy()
        except pa.ArrowInvalid:
            continue
    flags = pc.is_in(pc.ascii_lower(cells), pa.array(["true", "false"]))
    plain = pc.match_substring_regex(numbers, f"^{NUMBER.replace(',', '')}$")
    require_all(flags if flags[0].as_py() else plain, cells, path, title, "which is not a plain number, TRUE or FALSE")
    return np.array(numbers.to_pylist(), float)


def require_all(good: Any, cells: Any, path: Path, title: str, reason: str) -> None:
    if (row := pc.index(good, False).as_py()) >= 0:
        text = cells[row].as_buffer().to_pybytes().decode(errors="replace")
        raise InputError(f"{path}: {title} is {text!r} in row {row} of the data, counting from 0, {reason}.")

"""Tables with a row for each step: how their columns' names make vectors and groups. Also reads Parquet."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offline_rl.compute.memory import require_memory
from offline_rl.data.files import ArrayFile, unreadable
from offline_rl.errors import InputError

NUMBERED = re.compile(r"(.*?[^\d\W_])[_./\[(]?(\d+)[\])]?")  # obs_0, obs0, obs[0]
GROUPED = re.compile(r"((?:next_)?(?:observations?|obs|states?))[_./](?:images\.)?(.+)", re.IGNORECASE)
NEXT_AFTER = re.compile(r"^(observations?|obs|states?)_next(?![a-z])", re.IGNORECASE)
ACTION = re.compile(r"actions?(?:[_./\[(]?\d+[\])]?|[_./](.+))?", re.IGNORECASE)

type Column = Callable[[], np.ndarray]


def read_parquet(path: Path) -> ArrayFile:
    metadata = pq.read_metadata(path)
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    require_memory(str(path), on_host=2 * size, way_out="Try a folder of smaller files with shard_interval.")
    table = pq.read_table(path)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return as_file(path, [(name, partial(as_array, table[name], f"{path}: {name}")) for name in table.column_names])


def as_array(column: Any, where: str) -> np.ndarray:
    """Lists become further axes."""
    n, shape, values = len(column), list[int](), column.combine_chunks()
    while True:
        if values.null_count:
            row = pc.index(values.is_null(), True).as_py() * n // len(values)
            raise InputError(f"{where} is empty in row {row}, counting from 0.")
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if not hasattr(values, "value_lengths"):
            break
        lengths = values.value_lengths().to_numpy()
        if (other := lengths != lengths[:1]).any():
            raise InputError(
                f"{where} changes its length in row {other.argmax() * n // len(lengths)}, counting from 0."
            )
        shape, values = [*shape, lengths[0] if n else 0], values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    return (array.astype(str) if array.dtype == object else array).reshape(n, *shape)


def as_file(path: Path, columns: list[tuple[str, Column]]) -> ArrayFile:
    """obs_0, obs_1 and so on are also the vector obs. obs_x is also the part x of the group obs."""
    entries: dict[str, Any] = {}
    for title, column in columns:
        name = NEXT_AFTER.sub(r"next_\1", re.sub(r"[\s-]+", "_", title.strip()))
        twin = next((other for other in entries if other.lower() == name.lower()), None)
        entries[twin or name] = unreadable(f"{path} has two columns called {title}.") if twin else cache(column)
    stems, numbered = dict[str, str](), defaultdict[str, dict[int, Column]](dict)
    for name, column in entries.items():
        if match := NUMBERED.fullmatch(name):
            stem = stems.setdefault(match[1].lower(), match[1])
            numbered[stem][int(match[2])] = column
    vectors = {stem: cache(partial(stacked, path, stem, found)) for stem, found in numbered.items()}
    whole = vectors | {name: column for name, column in entries.items() if not NUMBERED.fullmatch(name)}

    groups: dict[str, dict[str, Column]] = defaultdict(dict)
    for name in whole:
        if match := GROUPED.fullmatch(name):
            groups[match[1].lower()][match[2]] = whole[name]
    entries = vectors | entries | named_actions(path, entries)
    for group, parts in groups.items():
        plain = next((name for name in whole if name.lower() == group), None)
        if plain:
            parts[group.removeprefix("next_")] = entries.pop(plain)
        entries |= {f"{group}/{part}": column for part, column in parts.items()}
    return ArrayFile(path, entries)


def named_actions(path: Path, columns: dict[str, Column]) -> dict[str, Any]:
    """action_x and action_y are parts of the actions. Beside action_0, action_gripper would be a guess."""
    matches = [match for name in columns if (match := ACTION.fullmatch(name))]
    if all(match[1] for match in matches):
        return {f"action/{match[1]}": columns[match[0]] for match in matches}
    if any(match[1] for match in matches):
        listed = ",".join(match[0] for match in matches)
        return {"actions": unreadable(f"{path} is ambiguous: list the actions' columns, as in action_key={listed}.")}
    return {}


def stacked(path: Path, stem: str, columns: dict[int, Column]) -> np.ndarray:
    numbers = range(min(*columns, 1), max(columns) + 1)
    for number in numbers:
        if number not in columns:
            raise InputError(f"{path} has the columns {stem} {numbers[0]} to {numbers[-1]}, but not number {number}.")
    parts = [columns[number]() for number in numbers]
    for number, part in zip(numbers, parts, strict=True):
        if part.dtype.kind not in "biuf":
            raise InputError(f"{path}: {stem} {number} does not hold numbers.")
    return np.column_stack(parts)

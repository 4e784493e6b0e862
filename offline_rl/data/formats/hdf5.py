"""Plain HDF5 files, with a dataset for each column."""

from collections.abc import Iterable, Mapping
from functools import partial
from operator import getitem
from typing import Any


def columns(group: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every array in or under a group, or a dictionary like one, by its path."""
    found: dict[str, Any] = {}
    for name, member in group.items():
        found |= columns(member, f"{prefix}{name}/") if isinstance(member, Mapping) else {f"{prefix}{name}": member}
    return found


def lazily(group: Any, names: Iterable[str]) -> dict[str, Any]:
    """Entries that open a dataset only while it is used. Thousands of open ones would each hold a cache."""
    return {name: partial(getitem, group, name) for name in names}

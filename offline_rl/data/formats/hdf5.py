"""Plain HDF5 files, with a dataset for each column."""

from collections.abc import Mapping
from typing import Any


def columns(group: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every array in or under a group, or a dictionary like one, by its path."""
    found: dict[str, Any] = {}
    for name, member in group.items():
        found |= columns(member, f"{prefix}{name}/") if isinstance(member, Mapping) else {f"{prefix}{name}": member}
    return found

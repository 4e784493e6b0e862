"""Plain HDF5 files, with a dataset for each column."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def columns(group: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every array in or under a group, or a dictionary like one, by its path."""
    found: dict[str, Any] = {}
    for name, member in group.items():
        found |= columns(member, f"{prefix}{name}/") if isinstance(member, Mapping) else {f"{prefix}{name}": member}
    return found


class Closed:
    """A dataset that is open only while it is read. Thousands of open ones would each hold a cache."""

    def __init__(self, group: Any, name: str, member: Any) -> None:
        self.group, self.name = group, name
        self.shape, self.dtype = getattr(member, "shape", ()), getattr(member, "dtype", np.dtype(object))

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.group[self.name][rows]

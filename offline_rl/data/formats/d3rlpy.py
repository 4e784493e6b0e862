"""What d3rlpy's ReplayBuffer.dump writes. Its files of version 1 are flat, and need no reader of their own."""

import re
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.data.files import ArrayFile
from offline_rl.data.formats import hdf5
from offline_rl.data.joined import JoinedFile
from offline_rl.errors import InputError


def matches(file: Any) -> bool:
    return "num_episodes" in file and "columns" in file


def read(path: Path, file: Any) -> JoinedFile:
    places = sorted(int(match[1]) for name in file if (match := re.fullmatch(r"observations_0_(\d+)", name)))
    parts = [cache(partial(episode, path, file, k, places)) for k in range(int(file["num_episodes"][()]))]
    if not parts:
        raise InputError(f"{path} is empty.")
    return JoinedFile(path, parts)


def episode(path: Path, file: Any, k: int, places: list[int]) -> Any:
    """`places` number the parts of a tuple observation. No episode stores the observation that it ended in."""
    names = {f"observations/{j}": f"observations_{k}_{j}" for j in places} or {"observations": f"observations_{k}"}
    names |= {key: f"{key}_{k}" for key in ("actions", "rewards", "terminated")}
    entries: dict[str, Any] = {}
    for key, name in names.items():
        if (member := file.get(name)) is None:
            raise InputError(f"{path}, episode {k}: {name} is missing.")
        entries[key] = member[()] if key == "terminated" else hdf5.Closed(file, name, member)
    n, terminated = entries["actions"].shape[0], bool(entries.pop("terminated"))
    return nullcontext(ArrayFile(f"{path}, episode {k}", entries | {"terminals": terminated & (np.arange(n) == n - 1)}))

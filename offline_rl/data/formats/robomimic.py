"""robomimic's HDF5 files: a group for each episode under data/, and lists of episodes under mask/."""

import re
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.data.files import ArrayFile
from offline_rl.data.formats import hdf5
from offline_rl.data.joined import JoinedFile
from offline_rl.errors import InputError, did_you_mean


class Demonstrations(JoinedFile):
    marks_all_ends = True  # Success may hold for many rows.


def matches(file: Any) -> bool:
    return hasattr(file.get("data"), "keys") and any(name.startswith("demo") for name in file["data"])


def read(path: Path, file: Any, mask: str | None) -> Demonstrations:
    masks = {name: [word.decode() for word in listed[:]] for name, listed in file.get("mask", {}).items()}
    if mask and mask not in masks:
        raise InputError(f"{path} has no mask {mask}, only {', '.join(masks) or 'none'}.{did_you_mean(mask, masks)}")
    prefix = f"{mask}_" if mask else ""
    held_out = [] if mask == "valid" else masks.get(f"{prefix}valid", [])
    everything = masks[mask] if mask else list(file["data"])
    train = masks.get(f"{prefix}train", set(everything) - set(held_out))

    @cache
    def reward_of_success() -> float | None:
        """None where every 1 in `dones` is a success, which shows in an episode that ends without one."""
        episodes = [demo for demo in file["data"].values() if "dones" in demo and "rewards" in demo]
        if not all(np.any(demo["dones"][-1:]) for demo in episodes):
            return None
        return max((float(np.max(demo["rewards"])) for demo in episodes), default=None)

    def terminals(demo: Any) -> np.ndarray:
        """The last 1 may only mark the last row. It is a true end if that row, or the one before it, succeeds."""
        dones = np.ravel(demo["dones"]) != 0
        if "rewards" in demo and (best := reward_of_success()) is not None and len(dones):
            dones[-1] = (best > 0 and np.ravel(demo["rewards"][-1])[0] >= best) or dones[-2:-1].any()
        return dones

    def episode(name: str) -> Any:
        if name not in file["data"]:
            raise InputError(f"{path}: a mask lists the episode {name}, which is missing.")
        demo = file["data"][name]
        if "obs" not in demo:
            raise InputError(f"{path}, {name} has no obs. Extract them with robomimic's dataset_states_to_obs.py.")
        entries = hdf5.columns(demo) | ({"terminals": partial(terminals, demo)} if "dones" in demo else {})
        return nullcontext(ArrayFile(f"{path}, {name}", entries))

    def joined(names: Any) -> Demonstrations:
        in_order = sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return Demonstrations(path, [partial(episode, name) for name in in_order])

    if not train:
        raise InputError(f"{path} has no episode to train on.")
    result = joined(train)
    result.validation = joined(held_out) if held_out else None
    return result

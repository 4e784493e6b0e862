"""robomimic's HDF5 files: a group for each episode under data/, and lists of episodes under mask/."""

import re
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from offline_rl.data.files import SAY_WHICH, ArrayFile
from offline_rl.data.formats import hdf5
from offline_rl.data.joined import JoinedFile
from offline_rl.errors import InputError, did_you_mean

ENDS = {"dones", "rewards"}  # the columns that say how an episode ended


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
    demos = file["data"]
    everything = masks[mask] if mask else list(demos)
    train = masks.get(f"{prefix}train", set(everything) - set(held_out))

    @cache
    def entries_of(name: str) -> dict[str, Any]:
        """Opening a dataset costs more than reading a short one, so those that show the ends are read at once."""
        demo = demos[name]
        return {
            key: member[()] if key in ENDS else hdf5.Closed(demo, key, member)
            for key, member in hdf5.columns(demo).items()
        }

    @cache
    def all_rewards() -> np.ndarray | None:
        """None where every 1 in `dones` is a success, which shows in an episode that ends without one."""
        episodes = [x for x in map(entries_of, tqdm(demos, "Reading", delay=2, leave=False)) if x.keys() >= ENDS]
        if episodes and all(np.any(x["dones"][-1:]) for x in episodes):
            return np.sort(np.concatenate([np.ravel(x["rewards"]) for x in episodes]))
        return None

    def terminals(name: str) -> np.ndarray:
        """The last 1 may only mark the last row."""
        entries = entries_of(name)
        dones = np.ravel(entries["dones"]) != 0
        if "rewards" in entries and (rewards := all_rewards()) is not None and not dones[-2:-1].any():
            dones[-1] = is_success(np.ravel(entries["rewards"][-1])[0], rewards, f"{path}, {name}")
        return dones

    @cache
    def episode(name: str) -> Any:
        if name not in demos:
            raise InputError(f"{path}: a mask lists the episode {name}, which is missing.")
        entries = entries_of(name)
        if not any(key.partition("/")[0] == "obs" for key in entries):
            raise InputError(f"{path}, {name} has no obs. Extract them with robomimic's dataset_states_to_obs.py.")
        ends = {"terminals": cache(partial(terminals, name))} if "dones" in entries else {}
        return nullcontext(ArrayFile(f"{path}, {name}", entries | ends))

    def joined(names: Any) -> Demonstrations:
        in_order = sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        return Demonstrations(path, [partial(episode, name) for name in in_order])

    if not train:
        raise InputError(f"{path} has no episode to train on.")
    result = joined(train)
    result.validation = joined(held_out) if held_out else None
    return result


def is_success(reward: float, ordered: np.ndarray, where: str) -> bool:
    """Whether a last row's reward, among all the file's, shows a success. Sparse ones are mostly the least."""
    least, most = ordered[0], ordered[-1]
    two_values = ordered[np.searchsorted(ordered, most) - 1] == least
    if least < most and (two_values or ordered[len(ordered) // 2] == least):
        return bool(reward > least)
    if reward == 0 or reward == most > max(least, 0):
        return bool(reward)
    raise InputError(f"{where} is ambiguous: its last row's done may be a true end or a cut. {SAY_WHICH}")

"""Reads D4RL's files, and finds where their trajectories end."""

import os
from collections.abc import Mapping

import numpy as np

from d4rl_gymnasium.download import REQUIRED_KEYS, dataset_path
from d4rl_gymnasium.tasks import find_task

BLOCK = 16_384  # rows compared at a time, to keep temporaries small
ANT_STATE_SIZE = 27  # the other 84 columns are contact forces, which D4RL's simulator leaves at zero


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> dict[str, np.ndarray]:
    """Every row of `observations`, `actions`, `rewards`, `terminals` and, if stored, `timeouts`, `next_observations`.

    Flags are boolean and the rest is float32. Rewards and flags are vectors.
    """
    import h5py

    arrays = {}
    with h5py.File(dataset_path(name, data_dir), "r") as file:
        for key in (*REQUIRED_KEYS, "timeouts", "next_observations"):
            if key in file:
                is_flag = key in ("terminals", "timeouts")
                array = file[key][()].astype(bool if is_flag else np.float32, copy=False)
                arrays[key] = array.reshape(-1) if is_flag or key == "rewards" else array
    return arrays


def episode_ends(name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """True on the last stored row of each trajectory. Raises ValueError if the arrays are not from this task."""
    _check_fit(name, arrays)
    observations = arrays["observations"]
    ends = np.zeros(len(observations), bool)
    if find_task(name).family != "antmaze":  # there, a terminal row is one near the goal, and the ant walks on
        ends |= arrays["terminals"]
    if "timeouts" in arrays:
        ends |= arrays["timeouts"]
    if "next_observations" in arrays:
        for start in range(0, len(ends) - 1, BLOCK):
            stop = min(start + BLOCK, len(ends) - 1)
            jump = arrays["next_observations"][start:stop] - observations[start + 1 : stop + 1]
            ends[start:stop] |= np.linalg.norm(jump, axis=1) > 1e-6
    ends[-1:] = True
    return ends


def _check_fit(name: str, arrays: Mapping[str, np.ndarray]) -> None:
    task = find_task(name)
    rows = len(arrays["observations"])
    shapes = {
        "observations": (rows, task.observation_size),
        "next_observations": (rows, task.observation_size),
        "actions": (rows, task.action_size),
        "terminals": (rows,),
        "timeouts": (rows,),
    }
    for key, shape in shapes.items():
        if key in arrays and arrays[key].shape != shape:
            raise ValueError(f"{name} needs {key} of shape {shape}, but the data has {arrays[key].shape}.")
    if task.env_class == "Ant":
        in_contact = arrays["observations"][:, ANT_STATE_SIZE:].any(axis=1)
        if in_contact.any():
            raise ValueError(
                f"Row {in_contact.argmax()} of observations has contact forces (columns {ANT_STATE_SIZE} and up), "
                f"which are always zero in {name}. The data comes from another simulator."
            )

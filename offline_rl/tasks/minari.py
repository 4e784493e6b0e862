"""Minari's datasets, with the environments and reference scores that they name."""

import dataclasses
import json
import math
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from tqdm import tqdm

from offline_rl.compute.memory import require_memory
from offline_rl.data.arrays import hash_arrays
from offline_rl.data.checks import check_column, checked
from offline_rl.data.frames import looks_like_an_image
from offline_rl.data.named import Keys, each, leaves, parts_of, vectors_of
from offline_rl.data.observations import View, choose_origin
from offline_rl.data.plausibility import require_plausible
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError, as_input_error, did_you_mean
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.making import make_env
from offline_rl.system import environment
from offline_rl.tasks.task import Task, continuous, with_simulator

HOST = "https://huggingface.co/farama-minari"
PUBLISHED = ("mujoco/", "D4RL/")  # Farama's own sets, which were recorded on MuJoCo 3.2 or earlier


def is_hosted(name: str) -> bool:
    return "/" in name  # Every hosted dataset has a namespace.


def local_id(name: str) -> str:
    """hf://account/group/set-v0 is kept as group/set-v0."""
    return re.sub(r"^\w+://[^/]+/", "", name)


def cache_folder(options: Housekeeping) -> Path:
    return Path(options.data_dir or os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def local_names(options: Housekeeping) -> list[str]:
    root = cache_folder(options)
    return [file.parent.parent.relative_to(root).as_posix() for file in root.glob("**/data/metadata.json")]


def data_folder(path: str | Path) -> Path | None:
    """Where a dataset's files lie, if `path` is one or its data folder."""
    return next((folder for folder in (Path(path, "data"), Path(path)) if is_data_folder(folder)), None)


def is_data_folder(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and b'"total_episodes"' in (folder / "metadata.json").read_bytes()


def opened(folder: Path) -> Any:
    import minari

    with as_input_error(f"Cannot open the Minari dataset in {folder}. If a download left it, delete it."):
        return minari.MinariDataset(folder)


def holds_images(folder: Path, keys: Keys) -> bool:
    space = opened(folder).observation_space
    if parts := parts_of(space, keys):
        return any(looks_like_an_image(part.shape or (), part.dtype) for part in parts.values())
    return len(space.shape) == 3


def open_folder(folder: Path, options: Housekeeping, images: bool) -> Task:
    """The data alone."""
    dataset, name, view = opened(folder), options.env_name or "", View.of(options, images)
    box = continuous(dataset.action_space, options.dataset or name)
    layout = view.layout(parts_of(dataset.observation_space, view.keys))
    return Task(name, view, partial(load, dataset, options, view), action_box=box, layout=layout)


def open_dataset(options: Housekeeping, images: bool) -> Task:
    name = options.env_name or ""
    folder = cache_folder(options) / local_id(name) / "data"
    if not folder.exists():
        source = name if "://" in name else f"{name} from {HOST}"
        with as_input_error(f"Cannot download {source} to {folder}.{did_you_mean(name, local_names(options))}"):
            download(name, cache_folder(options))
    task, metadata = open_folder(folder, options, images), opened(folder).storage.metadata
    task = dataclasses.replace(task, score=partial(score, metadata.get("ref_min_score"), metadata.get("ref_max_score")))

    specs = [metadata[key] for key in ("env_spec", "eval_env_spec") if metadata.get(key)]
    if not specs and (options.online_steps or options.video_episodes):
        raise InputError(f"{name} names no environment, which online_steps and video_episodes need.")
    if not specs or not options.uses_simulator:
        return task
    if walls(specs[0]) and walls(specs[-1]) and walls(specs[0]) != walls(specs[-1]):
        raise InputError(f"The evaluation maze of {name} has other walls. Train offline, with eval_episodes=0.")
    with as_input_error(f"Cannot make the environment of {name}. To train without it, set eval_episodes=0."):
        make = partial(make_env, EnvSpec.from_json(specs[-1]), old_physics=local_id(name).startswith(PUBLISHED))
        return with_simulator(task, options, make)


def download(name: str, root: Path) -> None:
    """Minari writes straight to the final name. Here a dataset gets it only once it has been read to its end."""
    import minari

    target = root / local_id(name)
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{target}.lock"), tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
        if (target / "data").exists():  # Another job just got it.
            return
        with environment(MINARI_DATASETS_PATH=scratch):
            minari.download_dataset(name)
        fetched = Path(scratch, local_id(name), "data")
        dataset = minari.MinariDataset(fetched)
        dataset[dataset.total_episodes - 1]
        target.mkdir(exist_ok=True)
        fetched.replace(target / "data")


def walls(spec: str) -> list[list[bool]]:
    return [[cell == 1 for cell in row] for row in json.loads(spec)["kwargs"].get("maze_map") or []]


def score(low: float | None, high: float | None, episode: dict[str, float]) -> float | None:
    return None if low is None or high is None else 100 * (episode["return"] - low) / (high - low)


def load(dataset: Any, options: Housekeeping, view: View, origin: Origin) -> Recording:
    name, spaces = options.dataset or options.env_name or "", parts_of(dataset.observation_space, view.keys)
    layout, size = view.layout(spaces), 4 * gym.spaces.flatdim(dataset.observation_space)
    if view.images:
        shapes = dict(layout.shapes) or {"": view.frame_shape(dataset.observation_space.shape)}
        size = sum(math.prod(shape) * (4 if part in layout.widths else 1) for part, shape in shapes.items())
    size *= dataset.total_steps  # The host holds successors, and each array twice.
    require_memory(name, 4 * size, size, way_out="Try a smaller image_size." if view.images else "")

    episodes, unshifted, offset = [], [], origin
    with as_input_error(f"Cannot read the Minari dataset {name}. If a download left it, delete it."):
        for episode in tqdm(dataset.iterate_episodes(), "Reading", len(dataset), unit="episode", delay=2, leave=False):
            n, source = len(episode.actions), f"{name}, episode {episode.id}"
            if any(len(part) != n + 1 for part in parts_of(episode.observations).values()):
                raise InputError(f"{name}: episode {episode.id} has {n} actions but not {n + 1} observations.")
            frames, layout = view.assemble(episode.observations, rows=n + 1)
            if (vectors := vectors_of(frames)).dtype != np.uint8:
                if offset is None or (np.ndim(offset) and np.size(offset) != vectors[0].size):
                    offset = choose_origin(vectors)
                if np.any(offset):
                    unshifted.append(vectors.astype(np.float32))
                frames = each(lambda x, by=offset: x if x.dtype == np.uint8 else (x - by).astype(np.float32), frames)
                if layout.is_split and vectors.size:
                    check_column("observations", vectors_of(frames), n + 1, source)
            columns = dict(observations=frames[:-1], next_observations=frames[1:], actions=episode.actions)
            columns |= dict(rewards=episode.rewards, terminals=episode.terminations, timeouts=np.arange(n) == n - 1)
            episodes.append(checked(columns, source) | extras_of(episode, options.extra_keys, source))
        arrays = {key: each(lambda *x: np.concatenate(x), *(x[key] for x in episodes)) for key in episodes[0]}
    extras = {key: arrays.pop(f"infos/{key}") for key in options.extra_keys}
    steps = Steps.of(
        arrays, arrays["timeouts"], extras, origin=0.0 if vectors.dtype == np.uint8 else offset, layout=layout
    )
    if not local_id(name).startswith(PUBLISHED):
        require_plausible(steps, options, name, bounded=True)

    for key, rows in ("observations", slice(-1)), ("next_observations", slice(1, None)):
        *cameras, arrays[key] = leaves(arrays[key])
        arrays |= {f"{key}/{place}": frames for place, frames in enumerate(cameras)}
        if unshifted:  # The hash is that of the data, whatever its origin.
            arrays[key] = np.concatenate([vectors[rows] for vectors in unshifted])
    return Recording(steps, hash_arrays(arrays), source=name)


def extras_of(episode: Any, keys: tuple[str, ...], source: str) -> dict[str, np.ndarray]:
    """From the infos of each step. Minari stores the reset's before them."""
    infos, n = parts_of(episode.infos or {}), len(episode.actions)
    for key in keys:
        if key not in infos:
            raise InputError(f"{source} has no {key} in its infos.{did_you_mean(key, infos)}")
    return {f"infos/{key}": np.asarray(infos[key][-n:], np.float32) for key in keys}

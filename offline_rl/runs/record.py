"""run.json, which is also the header of each checkpoint: what was run, on what, and with which versions."""

import dataclasses
import importlib.metadata
import json
import platform
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offline_rl.data.named import Layout
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.system import hash_file
from offline_rl.tasks.names import identify

if TYPE_CHECKING:
    from offline_rl.tasks.task import Task

type Record = dict[str, Any]

FORMAT = 2  # of run directories and checkpoints
PACKAGES = [
    "distrax", "flax", "gymnasium", "gymnasium-robotics", "jax", "jaxlib", "minari", "mujoco", "numpy",
    "offline-rl-jax", "ogbench", "optax",
]  # fmt: skip
MAY_DIFFER = ("versions", "device", "script_sha256")  # between the parts of a run that was resumed


def new_record(
    options: Housekeeping, script: Path, folder: Path, task: Task, layout: Layout, dataset: Any, device: str
) -> Record:
    return dict(
        format=FORMAT,
        id=secrets.token_hex(8),
        script=script.stem,
        script_sha256=hash_file(script),
        settings=options._origin,
        config=json.loads(options.model_dump_json()) | {"save_dir": str(folder)},
        replaced=options._replaced,
        dataset=dataset,
        observation_keys=list(layout.names),
        layout=json.loads(json.dumps(dataclasses.asdict(layout))),
        caveat=task.caveat,
        device=device,
        versions=installed_versions() | task.versions,
        earlier=[],
    )


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def continued(record: Record, before: Record) -> Record:
    """The record of a run that goes on from the checkpoint header `before`. `earlier` keeps what was different then."""
    different = {name: before[name] for name in MAY_DIFFER if before.get(name, record[name]) != record[name]}
    for name in ("eval_episodes", "max_traj_length", "dataset"):
        if before["config"][name] != record["config"][name]:
            different.setdefault("config", {})[name] = before["config"][name]
    earlier = list(before["earlier"])
    if different and before["step"] > max((part["until_step"] for part in earlier), default=0):
        earlier.append({"until_step": before["step"], **different})
    return record | dict(id=before["id"], dataset=record["dataset"] or before["dataset"], earlier=earlier)


def migrate(record: Record) -> Record:
    """A record of any release, in today's format."""
    version = record.get("format", FORMAT)
    if version > FORMAT:
        raise InputError(f"The run has format {version}, and needs a newer release of offline-rl-jax.")
    if version == 1:  # Its readers inferred nothing, and its weights have learned the data as it was read then.
        config = record["config"]
        if identify(config["env_name"], config["dataset"]).benchmark in ("file", "minari", "gymnasium"):
            record = record | {"config": config | {"literal_data": True}}
        record = record | dict(format=2, earlier=[], observation_keys=[])
    return record

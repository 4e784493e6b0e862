"""The policies to rank: each seed of each run, at its last step and at every kept one."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from reporting.runs import natural, run_folders
from scripts import load_policy, script_of

from offline_rl.errors import InputError
from offline_rl.runs.checkpoints import Checkpoint
from offline_rl.tasks.minari import data_folder
from offline_rl.tasks.names import identify

# Runs that differ in these read other data from one file. Cloning may leave the last two unset.
MUST_AGREE, OF_REWARDS = ("image_size", "action_key", "robomimic_mask"), ("reward_key", "dones_are")


class Candidate(NamedTuple):
    run: Path
    step: int
    seed: int
    checkpoint: Path
    header: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.header["config"]

    @property
    def chunk_length(self) -> int:
        return self.config.get("horizon_length", 1) if self.config.get("action_chunking") else 1

    def fork(self, forks: list[str]) -> str | None:
        """`forks` are paths of scripts, of which the run may name one."""
        return next((path for path in forks if Path(path).stem == self.header["script"]), None)

    def require_script(self, forks: list[str]) -> None:
        script_of(self.checkpoint, self.header, self.fork(forks))

    def policy(self, forks: list[str]) -> Any:
        return load_policy(self.checkpoint, self.seed, self.fork(forks))[1]


def find_candidates(paths: list[Path], kept: bool) -> list[Candidate]:
    """A path is a run, a folder of runs, or one kept checkpoint."""
    files: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():
            files[path] = path.parent.parent if path.parent.name == "checkpoints" else path
        elif not (folders := run_folders(path).values()):
            raise InputError(f"There is no run in or under {path}.")
        else:
            for folder in sorted(folders, key=lambda folder: natural(str(folder))):
                run = path / folder.relative_to(os.path.abspath(path))
                files |= dict.fromkeys([run, *(run.glob("checkpoints/step_*.msgpack") if kept else [])], run)
    found = {}
    for file, run in files.items():
        saved = Checkpoint.read(file, arrays=False)
        for seed in saved.seeds:
            found[run.resolve(), saved.header["step"], seed] = Candidate(
                run, saved.header["step"], seed, file, saved.header
            )
    return [found[key] for key in sorted(found)]


def shared_data(candidates: list[Candidate]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that read their data, and what run.json says of it. A run that used none is ranked on the others'."""
    trained = [x for x in candidates if x.header["dataset"]]
    if not trained:
        raise InputError("None of these runs has a dataset, on which its policy could be evaluated.")
    first = max(trained, key=lambda x: sum(x.config.get(name) is not None for name in OF_REWARDS))
    for other in trained:
        if other.header["dataset"]["sha256"] != first.header["dataset"]["sha256"]:
            raise InputError(
                f"{first.run} and {other.run} were trained on different data. Rank each data's runs apart."
            )
    ours = reading_of(first)
    for other in candidates:
        for name, value in reading_of(other).items():
            if value != ours[name] and not (value is None and name in OF_REWARDS):
                raise InputError(f"{first.run} has {name}={ours[name]}, and {other.run} {value}. Rank them apart.")

    config = first.config
    if identify(config["env_name"], config["dataset"]).benchmark == "file" and not data_folder(config["dataset"]):
        # No simulator is needed: all that it gave was the bounds, and these must clip no candidate's actions.
        scales = [Checkpoint.read(file).scale for file in {x.run: x.checkpoint for x in candidates}.values()]
        low, high = ([np.ravel(scale[name]) for scale in scales] for name in ("low", "high"))
        if len(set(map(len, low))) > 1:
            raise InputError("These runs' actions differ in size. Rank them apart.")
        config = config | dict(env_name=None, action_low=np.min(low, axis=0), action_high=np.max(high, axis=0))
    return config, first.header["dataset"]


def reading_of(candidate: Candidate) -> dict[str, Any]:
    """OGBench's tasks share their files, and differ in their rewards."""
    config = candidate.config
    relabelled = identify(config["env_name"], config["dataset"]).benchmark == "ogbench"
    seen = dict(observation_keys=candidate.header["observation_keys"], images=bool(config.get("encoder")))
    return (
        {name: config.get(name) for name in MUST_AGREE + OF_REWARDS}
        | seen
        | dict(env_name=relabelled and config["env_name"])
    )

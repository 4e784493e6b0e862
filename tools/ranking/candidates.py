"""The policies to rank: each seed of each run, at its last step and at every kept one."""

from pathlib import Path
from typing import Any, NamedTuple

from reporting.runs import natural, run_folders
from scripts import load_policy

from offline_rl.errors import InputError
from offline_rl.runs.checkpoints import Checkpoint
from offline_rl.tasks.minari import data_folder
from offline_rl.tasks.names import identify

# Policies that differ in these see other observations or rewards, and so cannot share one evaluation.
MUST_AGREE = ("image_size", "reward_key", "dones_are", "robomimic_mask")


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

    def policy(self, forks: list[str]) -> Any:
        """`forks` are paths of scripts, of which the run may name one."""
        fork = next((path for path in forks if Path(path).stem == self.header["script"]), None)
        return load_policy(self.checkpoint, self.seed, fork)[1]


def find_candidates(paths: list[Path], kept: bool) -> list[Candidate]:
    """A path is a run, a folder of runs, or one kept checkpoint."""
    files: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():
            files[path] = path.parent.parent if path.parent.name == "checkpoints" else path.parent
        elif not (folders := run_folders(path).values()):
            raise InputError(f"There is no run in or under {path}.")
        else:
            for folder in sorted(folders, key=lambda folder: natural(str(folder))):
                run = path / folder.relative_to(path.absolute(), walk_up=True)
                files |= dict.fromkeys([run, *(run.glob("checkpoints/step_*.msgpack") if kept else [])], run)
    found = {}
    for file, run in files.items():
        saved = Checkpoint.read(file, arrays=False)
        for seed in saved.seeds:
            found[run.resolve(), saved.header["step"], seed] = Candidate(
                run, saved.header["step"], seed, file, saved.header
            )
    return [found[key] for key in sorted(found)]


def require_same_data(candidates: list[Candidate]) -> str:
    """Returns its hash. A run that used no data, such as plain SAC, can be ranked on the others'."""
    trained = [x for x in candidates if x.header["dataset"]]
    if not trained:
        raise InputError("None of these runs has a dataset, on which its policy could be evaluated.")
    first = trained[0]
    for other in trained:
        if other.header["dataset"]["sha256"] != first.header["dataset"]["sha256"]:
            raise InputError(
                f"{first.run} and {other.run} were trained on different data. Rank each data's runs apart."
            )
    for other in candidates:
        ours, theirs = ({name: x.config.get(name) for name in MUST_AGREE} | seen_by(x) for x in (first, other))
        for name in ours:
            if ours[name] != theirs[name]:
                raise InputError(
                    f"{first.run} has {name}={ours[name]}, and {other.run} {theirs[name]}. Rank them apart."
                )
    return first.header["dataset"]["sha256"]


def data_options(candidate: Candidate) -> dict[str, Any]:
    """Its run's options. For own data, the bounds that its simulator gave take that simulator's place."""
    config = candidate.config
    if identify(config["env_name"], config["dataset"]).benchmark != "file" or data_folder(config["dataset"]):
        return config
    scale = Checkpoint.read(candidate.checkpoint).scale
    return config | dict(env_name=None, action_low=scale["low"], action_high=scale["high"])


def seen_by(candidate: Candidate) -> dict[str, Any]:
    return dict(observation_keys=candidate.header["observation_keys"], images=bool(candidate.config.get("encoder")))

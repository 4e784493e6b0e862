"""What may change when a run resumes, and what would make it another run."""

from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.options.housekeeping import REPORTING, Housekeeping
from offline_rl.runs.checkpoints import Checkpoint
from offline_rl.runs.record import Record
from offline_rl.tasks.names import identify

WAY_OUT = "Choose another save_dir; restore_path starts a new run from these weights."


def require_same_run(saved: Checkpoint, new: Housekeeping, script: Path) -> None:
    folder, step = saved.path.parent, saved.header["step"]
    if saved.header["script"] != script.stem:
        raise InputError(f"{folder} was written by {saved.header['script']}.py, not {script.name}. {WAY_OUT}")
    old = saved.config(type(new))
    for option, length in old.schedules.items():
        started = step > (0 if length == "max_steps" else old.max_steps)
        if getattr(old, option) and started and getattr(old, length) != getattr(new, length):
            raise InputError(f"{length} cannot change: the schedule {option} depends on it. {WAY_OUT}")

    free = REPORTING | {"online_steps"}
    if identify(old.env_name, old.dataset) == identify(new.env_name, new.dataset):
        free.add("dataset")  # It may move, since it is compared by its hash.
    if step <= min(old.max_steps, new.max_steps):
        free |= {"max_steps", "max_traj_length"}  # So far, simulators have only evaluated.
    changed = [f"{name}={value}" for name, value in old if name not in free and getattr(new, name) != value]
    if changed:
        raise InputError(f"{folder} holds a run with {', '.join(changed)}, which cannot change. {WAY_OUT}")
    if step > new.total_steps:
        raise InputError(f"{folder} is already at step {step}, past max_steps + online_steps.")


def require_same_data(saved: Checkpoint, dataset: Record | None) -> None:
    before = saved.header["dataset"]
    if before and dataset and before["sha256"] != dataset["sha256"]:
        raise InputError(f"The dataset has changed since {saved.path.parent} began: its sha256 differs.")


def require_same_keys(saved: Checkpoint, keys: tuple[str, ...]) -> None:
    before = tuple(saved.header["observation_keys"])
    if before and keys and before != keys:
        raise InputError(f"{saved.path} was trained with observation_keys=[{','.join(before)}], in that order.")

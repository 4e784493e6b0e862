"""Runs scripts x tasks x seeds x options, on this machine or on Slurm. Repeat a command to finish what is left.

    python tools/sweep.py iql.py rebrac.py env_name=d4rl-locomotion seed={0..3} save_dir=runs/d4rl
    python tools/sweep.py fql.py env_name=ogbench n_seeds=4 slurm.time=8:00:00 slurm.gpus=1

arguments:
  iql.py  forks/mine.py        the scripts
  beta=1 beta=3                the scripts' options; repeat one to sweep it, or let the shell do so: beta={1,3}
  fql:alpha=10                 an option for one script only
  env_name=d4rl-antmaze        a task, or one of the task sets below
  env_name=Hopper-v5@my.npz    a task with its own dataset
  save_dir=runs/sweep          the folder that holds a directory for each run
  slurm.partition=gpu          any long option of sbatch; slurm.time is required, and without any the jobs run here
"""

import argparse
import itertools
import re
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import filelock
from sweeping.jobs import Job, read_json
from sweeping.local import run_here
from sweeping.planning import plan, read_arguments, refuse_all, sha256
from sweeping.slurm import follow, in_queue, sbatch_options, submit
from sweeping.task_sets import TASK_SETS

from offline_rl.errors import InputError, did_you_mean
from offline_rl.options.housekeeping import REPORTING
from offline_rl.system import environment


@contextmanager
def held(file: Path) -> Iterator[None]:
    lock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        print(f"Waiting for another process in {file.parent} to end.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def compare_with_earlier(jobs: list[Job], folder: Path, queued: dict[Path, str]) -> list[str]:
    """Refuses whatever would mix up runs. Returns warnings about the runs that this call cannot change."""
    problems: list[str] = []
    warnings: Counter[str] = Counter()
    for job in jobs:
        saved = read_json(job.path / "run.json").get("config", {})
        if not saved and job.path not in queued:
            continue
        changed = {name for name in saved.keys() & job.config.keys() if saved[name] != job.config[name]}
        changed -= {"save_dir", "dataset", "data_dir"}  # Files may move: the run's name holds the dataset's hash.
        notes = {name: f"{name}={saved[name]}, not {job.config[name]}" for name in sorted(changed)}
        if fixed := [note for name, note in notes.items() if name not in REPORTING]:
            problems.append(f"{job.path} holds a run with {'; '.join(fixed)}. Delete it, or change save_dir.")
        elif job.done or job.path in queued:
            warnings.update(f"ran with {note}" for note in notes.values())
        if job.record.get("script_sha256", job.script_sha256) != job.script_sha256:
            warnings[f"began with an earlier version of {job.script.name}"] += 1

    earlier = {Path(read_json(file)["script"]) for file in folder.glob("*/sweep.json")}
    for old, new in itertools.product(earlier, {job.script for job in jobs}):
        if old.name == new.name and old.is_file() and sha256(old) != sha256(new):
            problems.append(f"{folder} holds runs of {old}. Rename {new}, or change save_dir.")

    owners: dict[tuple[str, int], str] = {}
    for path in sorted({*(job.path for job in jobs), *queued, *(file.parent for file in folder.glob("*/run.json"))}):
        if match := re.fullmatch(r"(.+)_seed(\d+)(?:-(\d+))?", path.name):
            for seed in range(int(match[2]), int(match[3] or match[2]) + 1):
                if (owner := owners.setdefault((match[1], seed), path.name)) != path.name:
                    problems.append(f"{owner} and {path.name} would share seed {seed}. Change seed or n_seeds.")
                    break
    refuse_all(problems)
    return [f"Warning: {count} of the runs {what}. Delete a run to redo it." for what, count in warnings.items()]


def describe_failure(job: Job, folder: Path) -> str:
    record, log = job.record, job.path / "log.txt"
    if (status := record.get("status")) is None:
        slurm = f"\n    Slurm's logs: {folder / 'slurm' / record['slurm_name']}" if "slurm_name" in record else ""
        return f"{job.path.name}: cancelled or killed\n    {log}{slurm}"
    last = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
    cause = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
    return "\n    ".join([f"{job.path.name}: {cause}", *last, str(log)])


def sweep(arguments: list[str], limit: int | None, dry_run: bool, wait: bool) -> int:
    scripts, grid, slurm, folder = read_arguments(arguments)
    sbatch = sbatch_options(slurm, folder) if slurm else None
    with environment(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES=""):  # The GPUs are for the jobs.
        jobs = plan(scripts, grid, folder, download=not dry_run)

    if not dry_run:
        folder.mkdir(parents=True, exist_ok=True)
    with nullcontext() if dry_run else held(folder / ".sweep.lock"):  # One call at a time starts jobs in a folder.
        queued = in_queue(folder)  # first, since a job records its status before it leaves the queue
        warnings = compare_with_earlier(jobs, folder, queued)
        states = {job.path: "done" if job.done else "in Slurm" if job.path in queued else "to run" for job in jobs}
        to_run = [job for job in jobs if states[job.path] == "to run"]
        if dry_run:
            for job in jobs:
                print(f"{shlex.join(job.command)}  # {states[job.path]}")
        counts = ", ".join(f"{count} {state}" for state, count in sorted(Counter(states.values()).items()))
        print(f"Jobs in {folder}: {counts}.", *warnings, sep="\n")
        if dry_run:
            return 0
        for job in to_run:
            if (job.path / ".run.lock").exists():
                with held(job.path / ".run.lock"):  # The jobs of a killed sweep may still be saving.
                    pass
        if to_run and sbatch:
            submit(to_run, folder, sbatch, limit)
        elif to_run:
            run_here(to_run, limit)

    paths = {job.path for job in jobs}
    if ids := {number for path, number in in_queue(folder).items() if path in paths}:
        print(f"To cancel: scancel {' '.join(sorted(ids))}")
        if not wait:
            return 0
        follow(jobs, folder)
    failures = [describe_failure(job, folder) for job in jobs if not job.done]
    done = f"{len(jobs) - len(failures)} of {len(jobs)} done."
    print(f"{done} Failed:" if failures else done, *failures, sep="\n")
    return 1 if failures else 0


def main() -> int:
    sets = "".join(f"\n  {name:17} {len(tasks):2} tasks, such as {tasks[0]}" for name, tasks in TASK_SETS.items())
    parser = argparse.ArgumentParser(
        usage="%(prog)s SCRIPT... [name=value...] [--jobs N] [--dry-run] [--no-wait]",
        description=__doc__, epilog=f"task sets:{sets}", formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    parser.add_argument("--jobs", type=int, metavar="N", help="run at most N at once (default: one per GPU, or core)")
    parser.add_argument("--dry-run", action="store_true", help="check and list the jobs, and change nothing")
    parser.add_argument("--no-wait", action="store_true", help="return once Slurm has the jobs")
    flags, arguments = parser.parse_known_args()
    for argument in arguments:
        if argument.startswith("-"):
            hint = did_you_mean(argument, ["--jobs", "--dry-run", "--no-wait"]) or " Options are written name=value."
            parser.error(f"there is no {argument}.{hint}")
    if flags.jobs is not None and flags.jobs < 1:
        parser.error("--jobs must be at least 1.")
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return sweep(arguments, flags.jobs, flags.dry_run, not flags.no_wait)
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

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
import hashlib
import importlib.util
import itertools
import json
import os
import re
import shlex
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sweep_jobs import Job, SweepError, follow, in_queue, locked, nearest, read_json, run_here, sbatch_options, submit

Grid = dict[str, list[str]]

# ---- Task sets -------------------------------------------------------------------------------------------------------


def names(pattern: str, *parts: str) -> list[str]:
    return [pattern.format(*words) for words in itertools.product(*map(str.split, parts))]


D4RL = {
    "d4rl-locomotion": names("{}-{}-v2", "halfcheetah hopper walker2d", "medium medium-replay medium-expert"),
    "d4rl-antmaze": names("antmaze-{}-v2", "umaze umaze-diverse medium-play medium-diverse large-play large-diverse"),
    "d4rl-adroit": names("{}-{}-v1", "pen door hammer relocate", "human cloned expert"),
    "d4rl-maze2d": names("maze2d-{}-v1", "umaze medium large"),
    "d4rl-kitchen": names("kitchen-{}-v0", "complete partial mixed"),
}
OGBENCH = {  # the FQL paper's datasets, each with its default task
    "antmaze-large-navigate": 1, "antmaze-giant-navigate": 1, "humanoidmaze-medium-navigate": 1,
    "humanoidmaze-large-navigate": 1, "antsoccer-arena-navigate": 4, "cube-single-play": 2, "cube-double-play": 2,
    "scene-play": 2, "puzzle-3x3-play": 4, "puzzle-4x4-play": 4,
}  # fmt: skip
TASK_SETS = D4RL | {
    "d4rl": [task for tasks in D4RL.values() for task in tasks],
    "ogbench-default": [f"{data}-singletask-task{task}-v0" for data, task in OGBENCH.items()],
    "ogbench": names("{}-singletask-task{}-v0", " ".join(OGBENCH), "1 2 3 4 5"),
    "ogbench-visual": [f"visual-{data}-singletask-task1-v0" for data in OGBENCH if data.endswith("-play")],
}

# ---- From arguments to jobs ------------------------------------------------------------------------------------------


def read_arguments(arguments: list[str]) -> tuple[list[Path], Grid, dict[str, str], Path]:
    """The scripts, their options, sbatch's options and the sweep's folder. A value is never split."""
    scripts: dict[str, Path] = {}
    grid: Grid = {}
    for argument in arguments:
        if option := re.fullmatch(r"((?:[^=/]+:)?[\w.-]+)=(.*)", argument, re.DOTALL):
            grid.setdefault(option[1], []).append(option[2])
        elif scripts.setdefault((script := find_script(argument)).stem, script) != script:
            raise SweepError(f"Two scripts are called {script.name}, and runs are told apart by that name. Rename one.")
    if not scripts:
        raise SweepError("Name at least one script, such as iql.py.")
    for name, values in grid.items():
        scope, _, bare = name.rpartition(":")
        if scope and scope not in scripts:
            raise SweepError(f"{name}: {scope} is not a script of this sweep.{nearest(scope, scripts)}")
        if (bare == "save_dir" or bare.startswith("slurm.")) and (scope or len(values) > 1 or not values[0]):
            raise SweepError(f"{bare} takes one value for the whole sweep.")
    slurm = {name.removeprefix("slurm."): grid.pop(name)[0] for name in list(grid) if name.startswith("slurm.")}
    return list(scripts.values()), grid, slurm, absolute(grid.pop("save_dir", ["runs/sweep"])[0])


def absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_script(name: str) -> Path:
    path, root = Path(os.path.expanduser(name.removesuffix(".py") + ".py")), Path(__file__).resolve().parent.parent
    for candidate in (path, root / path):
        if candidate.is_file():
            return absolute(str(candidate))
    known = [*map(str, path.parent.glob("*.py")), *(file.name for file in root.glob("*.py"))]
    raise SweepError(f"{name} is neither a script nor name=value.{nearest(str(path), known)}")


def combinations(grid: Grid, script: str) -> Iterator[dict[str, str]]:
    own = {name: values for name, values in grid.items() if ":" not in name}
    own |= {name.rpartition(":")[2]: values for name, values in grid.items() if name.rpartition(":")[0] == script}
    if "env_name" in own:
        own["env_name"] = [task for name in own["env_name"] for task in TASK_SETS.get(name, [name])]
    for values in itertools.product(*own.values()):
        options = dict(zip(own, values, strict=True))
        if "@" in options.get("env_name", ""):
            if "dataset" in options:
                raise SweepError(f"env_name={options['env_name']} names its dataset, so it cannot go with dataset=.")
            task, _, options["dataset"] = options["env_name"].partition("@")
            options["env_name"] = task or "null"
        for name in options.keys() & {"dataset", "data_dir", "restore_path"}:
            if options[name] not in ("", "null", "None"):
                options[name] = str(absolute(options[name]))
        yield options


def load(path: Path) -> Any:
    """Imports a script, whose own parser and Config then check its options."""
    spec: Any = importlib.util.spec_from_file_location(f"swept_{path.stem}", path)
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it is run
    try:
        spec.loader.exec_module(script)
    except (Exception, SystemExit) as error:
        raise SweepError(f"Cannot import {path} ({type(error).__name__}: {error}).") from None
    for name in ("parse", "Config", "InputError", "REPORTING", "identify", "open_task"):
        if not hasattr(script, name):
            raise SweepError(f"{path} has no {name}. A fork must keep the scripts' shared half.")
    return script


@cache
def sha256(path: Path) -> str:
    if not path.is_file():
        hint = nearest(path.name, (file.name for file in path.parent.glob("*")))
        raise SweepError(f"There is no file {path}.{hint}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_task(script: Any, config: Any, download: bool) -> None:
    """Opens the task as far as a login node can: nothing is rendered, and no dataset is read."""
    name, benchmark = config.env_name or "", script.identify(config.env_name, config.dataset).benchmark
    renders = config.encoder and ("/" in name or ":" in name or name in script.gym.registry)
    hosted = benchmark == "minari" and "/" in name  # Opening it downloads it, which jobs must not do all at once.
    try:
        if benchmark == "ogbench":
            script.open_ogbench(config, name)
        elif benchmark != "d4rl" and not renders and (download or not hosted):  # identify knows every D4RL name
            script.open_task(config.model_copy(update={"video_episodes": 0}))
    except script.InputError:
        if hint := nearest(name, TASK_SETS, cutoff=0.8):
            raise SweepError(f"env_name={name} is neither a task nor a task set.{hint}") from None
        raise


def run_name(stem: str, script: Any, given: dict[str, Any]) -> str:
    """Depends only on the options that change this run, so neither the rest of the grid nor spelling can move it."""
    given = {name: value for name, value in given.items() if name not in script.REPORTING}
    config = script.Config(**given)
    resolved = config.model_dump(mode="json")
    for name in sorted(given):  # Leave out what the script would have chosen anyway.
        with suppress(script.InputError):
            if script.Config(**{k: v for k, v in given.items() if k != name}).model_dump(mode="json") == resolved:
                del given[name]
    options = {name: resolved[name] for name in sorted(given.keys() - {"env_name", "dataset", "seed", "n_seeds"})}
    data = Path(config.dataset) if config.dataset else None
    identity = json.dumps([stem, config.env_name, data and sha256(data), options])
    words = [stem, config.env_name, data.stem if data else None]
    words += [f"{name}={'x'.join(map(str, x)) if isinstance(x, list) else x}" for name, x in options.items()]
    label = re.sub(r"[^\w.=+-]+", "-", "_".join(filter(None, words)), flags=re.ASCII)[:120]
    seeds = f"{config.seed}" + (f"-{config.seed + config.n_seeds - 1}" if config.n_seeds > 1 else "")
    return f"{label}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}_seed{seeds}"


def plan(scripts: list[Path], grid: Grid, folder: Path, download: bool) -> list[Job]:
    jobs: dict[str, Job] = {}
    problems: dict[str, dict[str, None]] = defaultdict(dict)  # each message, and the scripts that gave it
    for path in scripts:
        script, opened = load(path), set()
        for options in combinations(grid, path.stem):
            arguments = [f"{name}={text}" for name, text in options.items()]
            try:
                config = script.Config(**(given := script.parse(arguments)))
                name = run_name(path.stem, script, given)
                if (task := (config.env_name, config.dataset, config.encoder)) not in opened:
                    opened.add(task)
                    check_task(script, config, download)
            except (script.InputError, SweepError) as error:
                for line in str(error).splitlines():
                    listed = re.match(r"\w+=[^\s[(]*(,|\.\.)", line)
                    problems[line + (" To sweep an option, repeat it: x=1 x=2." if listed else "")][path.name] = None
                continue
            job = Job(path, sha256(path), arguments, folder / name, config.model_dump(mode="json"), script.REPORTING)
            twin = jobs.setdefault(name, job)
            for option in job.reporting:
                if twin.config[option] != job.config[option]:
                    problems[f"{option} has no effect on training, so it takes one value."][path.name] = None
    refuse([f"{', '.join(where)}: {message}" for message, where in problems.items()])
    return sorted(jobs.values(), key=lambda job: job.config["seed"])  # a whole table for one seed comes first


def refuse(problems: list[str]) -> None:
    if problems:
        raise SweepError("\n".join(problems[:10] + [f"... and {len(problems) - 10} more."] * (len(problems) > 10)))


# ---- Earlier runs ----------------------------------------------------------------------------------------------------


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
        if fixed := [note for name, note in notes.items() if name not in job.reporting]:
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
    refuse(problems)
    return [f"Warning: {count} of the runs {what}. Delete a run to redo it." for what, count in warnings.items()]


def describe_failure(job: Job, folder: Path) -> str:
    record, log = job.record, job.path / "log.txt"
    if (status := record.get("status")) is None:
        slurm = f"\n    Slurm's logs: {folder / 'slurm' / record['slurm_name']}" if "slurm_name" in record else ""
        return f"{job.path.name}: cancelled or killed\n    {log}{slurm}"
    last = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
    cause = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
    return "\n    ".join([f"{job.path.name}: {cause}", *last, str(log)])


# ---- The command line ------------------------------------------------------------------------------------------------


def sweep(arguments: list[str], limit: int | None, dry_run: bool, wait: bool) -> int:
    scripts, grid, slurm, folder = read_arguments(arguments)
    sbatch = sbatch_options(slurm, folder) if slurm else None
    with patch.dict(os.environ, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES=""):  # The GPUs are for the jobs.
        jobs = plan(scripts, grid, folder, download=not dry_run)

    with nullcontext(0) if dry_run else locked(folder) as lock:
        queued = in_queue(folder)  # first, since a job records its status before it leaves the queue
        warnings = compare_with_earlier(jobs, folder, queued)
        states = {job.path: "done" if job.done else "in Slurm" if job.path in queued else "to run" for job in jobs}
        to_run = [job for job in jobs if states[job.path] == "to run"]
        for job in jobs if dry_run else ():
            print(f"{shlex.join(job.command)}  # {states[job.path]}")
        counts = ", ".join(f"{count} {state}" for state, count in sorted(Counter(states.values()).items()))
        print(f"Jobs in {folder}: {counts}.", *warnings, sep="\n")
        if dry_run:
            return 0
        if to_run and sbatch:
            submit(to_run, folder, sbatch, limit)
        elif to_run:
            run_here(to_run, limit, lock)

    paths = {job.path for job in jobs}
    if ids := {number for path, number in in_queue(folder).items() if path in paths}:
        print(f"To cancel: scancel {' '.join(sorted(ids))}")
        if not wait:
            return 0
        follow(jobs, folder)
    failures = [describe_failure(job, folder) for job in jobs if not job.done]
    print(f"{len(jobs) - len(failures)} of {len(jobs)} done." + " Failed:" * bool(failures), *failures, sep="\n")
    return int(bool(failures))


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
            hint = nearest(argument, ["--jobs", "--dry-run", "--no-wait"]) or " Options are written name=value."
            parser.error(f"there is no {argument}.{hint}")
    if flags.jobs is not None and flags.jobs < 1:
        parser.error("--jobs must be at least 1.")
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return sweep(arguments, flags.jobs, flags.dry_run, not flags.no_wait)
    except (SweepError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

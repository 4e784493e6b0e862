"""From a sweep's arguments to its jobs, each with checked options and a directory of its own."""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from scripts import absolute, find_script, load

from offline_rl.data.arrays import combined_hash
from offline_rl.data.folders import Files
from offline_rl.data.formats.detection import is_one_dataset
from offline_rl.errors import InputError, did_you_mean, refuse
from offline_rl.options.housekeeping import REPORTING, Housekeeping
from offline_rl.options.parsing import parse
from offline_rl.system import hash_file
from offline_rl.tasks.minari import data_folder, is_hosted
from offline_rl.tasks.names import identify
from offline_rl.tasks.opening import check_name, open_task
from sweeping.jobs import Job
from sweeping.task_sets import TASK_SETS

type Grid = dict[str, list[str]]


def read_arguments(arguments: list[str]) -> tuple[list[Path], Grid, dict[str, str], Path]:
    """The scripts, their options, sbatch's options and the sweep's folder. A value is never split."""
    scripts: dict[str, Path] = {}
    grid: Grid = {}
    for argument in arguments:
        if option := re.fullmatch(r"((?:[^=/]+:)?[\w.-]+)=(.*)", argument, re.DOTALL):
            grid.setdefault(option[1], []).append(option[2])
        elif scripts.setdefault((script := find_script(argument)).stem, script) != script:
            raise InputError(f"Two scripts are called {script.name}, and runs are told apart by that name. Rename one.")
    if not scripts:
        raise InputError("Name at least one script, such as iql.py.")
    for name, values in grid.items():
        scope, _, bare = name.rpartition(":")
        if scope and scope not in scripts:
            raise InputError(f"{name}: {scope} is not a script of this sweep.{did_you_mean(scope, scripts)}")
        if (bare == "save_dir" or bare.startswith("slurm.")) and (scope or len(values) > 1 or not values[0]):
            raise InputError(f"{bare} takes one value for the whole sweep.")
    slurm = {name.removeprefix("slurm."): grid.pop(name)[0] for name in list(grid) if name.startswith("slurm.")}
    return list(scripts.values()), grid, slurm, absolute(grid.pop("save_dir", ["runs/sweep"])[0])


def combinations(grid: Grid, script: str) -> Iterator[dict[str, str]]:
    own = {name: values for name, values in grid.items() if ":" not in name}
    own |= {name.rpartition(":")[2]: values for name, values in grid.items() if name.rpartition(":")[0] == script}
    if "env_name" in own:
        own["env_name"] = [task for name in own["env_name"] for task in TASK_SETS.get(name, [name])]
    for values in itertools.product(*own.values()):
        options = dict(zip(own, values, strict=True))
        if "@" in options.get("env_name", ""):
            if "dataset" in options:
                raise InputError(f"env_name={options['env_name']} names its dataset, so it cannot go with dataset=.")
            task, _, options["dataset"] = options["env_name"].partition("@")
            options["env_name"] = task or "null"
        for name in options.keys() & {"dataset", "data_dir", "restore_path", "config"}:
            if options[name] not in ("", "null", "None"):
                options[name] = str(absolute(options[name]))
        yield options


@cache
def sha256(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}.{did_you_mean(path.name, (x.name for x in path.parent.glob('*')))}")
    return hash_file(path)


def data_hash(path: Path) -> str:
    """Of a file, the files of a folder or glob, or all that a LeRobot or Minari folder holds."""
    if path.is_dir() and (is_one_dataset(path) or data_folder(path)):
        files = [file for file in sorted(path.rglob("*")) if file.is_file()]
        return combined_hash([sha256(file) for file in files if "/." not in f"/{file.relative_to(path)}"])
    return combined_hash([sha256(file) for file in Files.at(path).members or [path]])


def check_task(config: dict[str, Any], download: bool) -> None:
    """Opens the task as far as a login node can: nothing is rendered, and no dataset is read."""
    options, name = Housekeeping.among(config | {"video_episodes": 0}), config["env_name"] or ""
    benchmark, images = identify(options.env_name, options.dataset).benchmark, bool(config.get("encoder"))
    downloads = benchmark == "minari" and is_hosted(name)  # which jobs must not do all at once
    try:
        if benchmark in ("d4rl", "ogbench") or (images and benchmark != "minari") or (downloads and not download):
            check_name(options)
        else:
            open_task(options.model_copy(update={"eval_episodes": 0, "online_steps": 0}) if images else options, images)
    except InputError:
        if hint := did_you_mean(name, TASK_SETS, cutoff=0.8):
            raise InputError(f"env_name={name} is neither a task nor a task set.{hint}") from None
        raise


def run_name(stem: str, script: Any, given: dict[str, Any]) -> str:
    """Depends only on the options that change this run, so neither the rest of the grid nor spelling can move it."""
    given = {name: value for name, value in given.items() if name not in REPORTING}
    config = script.Config(**given)
    resolved = config.model_dump(mode="json")
    for name in sorted(given):  # Leave out what the script would have chosen anyway.
        with suppress(script.InputError):
            if script.Config(**{k: v for k, v in given.items() if k != name}).model_dump(mode="json") == resolved:
                del given[name]
    options = {name: resolved[name] for name in sorted(given.keys() - {"env_name", "dataset", "seed", "n_seeds"})}
    data = Path(config.dataset) if config.dataset else None
    identity = json.dumps([stem, config.env_name, data and data_hash(data), options])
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
                given = parse(arguments, script.Config)
                config = script.Config(**given)
                refuse(dict.fromkeys(getattr(config, "_unmet", ()), True))  # A fork from release 0.1 has none.
                name = run_name(path.stem, script, given)
                if (task := (config.env_name, config.dataset, config.model_dump().get("encoder"))) not in opened:
                    opened.add(task)
                    check_task(config.model_dump(), download)
            except (script.InputError, InputError) as error:
                for line in str(error).splitlines():
                    listed = re.match(r"\w+=[^\s[(]*(,|\.\.)", line)
                    problems[line + (" To sweep an option, repeat it: x=1 x=2." if listed else "")][path.name] = None
                continue
            job = Job(path, sha256(path), arguments, folder / name, config.model_dump(mode="json"))
            twin = jobs.setdefault(name, job)
            for option in REPORTING & job.config.keys():
                if twin.config[option] != job.config[option]:
                    problems[f"{option} has no effect on training, so it takes one value."][path.name] = None
    refuse_all([f"{', '.join(where)}: {message}" for message, where in problems.items()])
    return sorted(jobs.values(), key=lambda job: job.config["seed"])  # a whole table for one seed comes first


def refuse_all(problems: list[str]) -> None:
    if len(problems) > 10:
        problems = [*problems[:10], f"... and {len(problems) - 10} more."]
    if problems:
        raise InputError("\n".join(problems))

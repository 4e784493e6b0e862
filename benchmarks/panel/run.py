"""Trains each script's defaults on small problems, with no option but the file and a length, and prints a table.

    python benchmarks/panel/run.py data=FOLDER d3rlpy=PYTHON

FOLDER holds datasets/pendulum_expert.npz, datasets/halfcheetah_expert.npz, experts/hopper.npz and experts/walker2d.npz.
Without it, the problems that need them are left out. Repeat the command to finish what is left.
"""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from problems import PROBLEMS, Problem
from pydantic import BaseModel, DirectoryPath, Field, FilePath

from offline_rl.errors import DivergedError, InputError, did_you_mean
from offline_rl.options.cli import run_tool
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.options.parsing import parse_into
from offline_rl.runs.tables import read_rows
from offline_rl.simulators.evaluation import Evaluator
from offline_rl.tasks.opening import open_task

type Results = dict[tuple[str, str], dict[int, float]]  # by problem and contestant, each seed's mean return


class Options(BaseModel, use_attribute_docstrings=True, extra="forbid"):
    data: DirectoryPath | None = None
    """The folder of real data."""
    d3rlpy: FilePath | None = None
    """A Python interpreter that has d3rlpy. Its CQL, IQL and ReBRAC then join in."""
    half: Literal["held-out", "tuning", "both"] = "held-out"
    """The defaults were chosen on the tuning half, with seeds 0 and 1."""
    problems: list[str] = []
    """Only these. Unset: all of that half."""
    scripts: list[str] = ["iql", "rebrac", "fql", "ifql", "cql"]
    """Ours."""
    seeds: list[int] = [100]
    """Each is a run of each contestant on each problem."""
    episodes: int = Field(20, ge=1)
    """To score a run. Every contestant starts from the same states."""
    out: Path = Path("runs/panel")
    """Where the data, the runs, results.jsonl and table.md go."""


def ours(script: str, problem: Problem, dataset: Path, seed: int, options: Options) -> float:
    module = importlib.import_module(script)
    task = dict(dataset=dataset, env_name=problem.env_name, max_steps=problem.updates)
    output = dict(eval_episodes=options.episodes, save_dir=options.out / f"{problem.name}_{script}_seed{seed}")
    run = module.train(module.Config(**task, seed=seed, **output))
    return float(read_rows(run / "eval.csv")[-1]["return"])


def d3rlpy(algorithm: str, problem: Problem, dataset: Path, seed: int, options: Options) -> float:
    program = Path(__file__).with_name("d3rlpy_policy.py")
    command = [str(x) for x in (options.d3rlpy, program, algorithm, dataset, problem.updates, seed)]
    settings = Housekeeping.exactly(env_name=problem.env_name, dataset=str(dataset), eval_episodes=options.episodes)
    task = open_task(settings, images=np.load(dataset)["observations"].ndim == 4)
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
        Evaluator(settings, task) as evaluator,
        evaluator.playing(seed, problem.updates) as episodes,
    ):
        assert process.stdout
        while episodes.running:
            print(json.dumps(episodes.observations.tolist()), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise DivergedError("d3rlpy stopped with an error.")
            episodes.step(np.array(json.loads(reply)))
    return float(np.mean([episode["return"] for episode in episodes.results]))


def data_return(dataset: Path) -> float:
    data = np.load(dataset)
    ends = np.logical_or(data["terminals"], data["timeouts"])
    return data["rewards"].sum(dtype=float) / (1 + np.count_nonzero(ends[:-1]))


def read_results(file: Path) -> Results:
    results: Results = {}
    for row in map(json.loads, file.read_text().splitlines() if file.exists() else []):
        results.setdefault((row["problem"], row["contestant"]), {})[row["seed"]] = row["return"]
    return results


def table(datasets: dict[Problem, Path], results: Results) -> str:
    """Each seed's mean return."""
    names = list(dict.fromkeys(contestant for _, contestant in sorted(results, key=lambda key: " " in key[1])))
    lines = [["Problem", "Data", "Updates", "Data's return", *names], ["---"] * (4 + len(names))]
    for problem, dataset in datasets.items():
        cells = [", ".join(f"{x:.4g}" for x in results.get((problem.name, name), {}).values()) for name in names]
        lines.append([problem.name, problem.quality, f"{problem.updates:,}", f"{data_return(dataset):.4g}", *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chosen_problems(options: Options) -> list[Problem]:
    known = {problem.name: problem for problem in PROBLEMS}
    for name in set(options.problems) - known.keys():
        raise InputError(f"There is no problem {name}.{did_you_mean(name, known)}")
    chosen = [known[name] for name in options.problems] or [x for x in PROBLEMS if options.half in (x.half, "both")]
    return [problem for problem in chosen if options.data or not isinstance(problem.source, str)]


def run_panel(arguments: list[str]) -> None:
    options = parse_into(arguments, Options)
    problems, file = chosen_problems(options), options.out / "results.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    datasets = {problem: problem.dataset(options.data, options.out) for problem in problems}
    contestants: dict[str, Callable] = dict.fromkeys(options.scripts, ours)
    if options.d3rlpy:
        contestants |= {f"d3rlpy {name}": d3rlpy for name in ("iql", "rebrac", "cql")}
    for seed in options.seeds:
        for name, contestant in contestants.items():
            for problem, dataset in datasets.items():
                if seed in read_results(file).get((problem.name, name), {}):
                    continue
                try:
                    value = contestant(name.split()[-1], problem, dataset, seed, options)
                except DivergedError as error:
                    print(f"{name} on {problem.name}: {error}", file=sys.stderr)
                    value = np.nan
                with file.open("a") as stream:
                    row = {"problem": problem.name, "contestant": name, "seed": seed, "return": value}
                    print(json.dumps(row), file=stream)
    print(text := table(datasets, read_results(file)))
    (options.out / "table.md").write_text(text)


if __name__ == "__main__":
    sys.exit(run_tool(sys.argv[1:], run_panel, __doc__, Options))

"""Scores tools/rank.py against simulated returns, beside each run's own Q and d3rlpy's FQE.

    python benchmarks/panel/ranking_quality.py problems=car,detour,walker data=FOLDER d3rlpy=PYTHON
    python benchmarks/panel/ranking_quality.py runs=runs/cube episodes=30    # any runs that have a simulator

A panel problem gets 20 policies: IQL, ReBRAC, FQL, IFQL and CQL at 64 x 2, after 100, 300, 1,000 and 3,000 updates.
Whatever is in `out` already is not made again.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from problems import PROBLEMS
from pydantic import BaseModel, DirectoryPath, FilePath
from scipy.stats import spearmanr

from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into
from offline_rl.simulators.evaluation import Evaluator
from offline_rl.tasks.opening import open_task

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "tools"))
import export
import rank
from ranking.candidates import Candidate, find_candidates
from scripts import load_policy, loaded_once

SCRIPTS, KEPT = ("iql", "rebrac", "fql", "ifql", "cql"), (100, 300, 1000, 3000)
FILES = [str(HERE.parents[1] / f"{stem}.py") for stem in (*SCRIPTS, "sac", "bc")]


class Options(BaseModel, extra="forbid", use_attribute_docstrings=True):
    problems: list[str] = []
    """Of the panel."""
    runs: DirectoryPath | None = None
    """A folder of our scripts' runs on one task, with critics, and without chunks or frame stacks."""
    data: DirectoryPath | None = None
    """The panel's folder of real data."""
    episodes: int = 20
    """Simulated for each policy."""
    d3rlpy: FilePath | None = None
    """A Python interpreter that has d3rlpy and onnxruntime."""
    d3rlpy_steps: int = 10_000
    """Updates of its FQE for each policy."""
    rank: list[str] = []
    """Options for tools/rank.py."""
    out: Path = Path("runs/ranking")
    """Where the runs and the estimates go."""


def train(name: str, options: Options, folder: Path) -> Path:
    problem = next(problem for problem in PROBLEMS if problem.name == name)
    common = dict(dataset=problem.dataset(options.data, folder), env_name=problem.env_name, hidden_dims=(64, 64))
    common |= dict(batch_size=128, max_steps=KEPT[-1], keep_interval=KEPT[0], eval_episodes=0)
    for stem in SCRIPTS:
        script, run = loaded_once(HERE.parents[1] / f"{stem}.py"), folder / "runs" / stem
        if not run.exists():
            script.train(script.Config(**common, save_dir=run))
        for file in run.glob("checkpoints/*"):
            if int(file.stem.removeprefix("step_")) not in KEPT:
                file.unlink()
    return folder / "runs"


def simulated(candidates: list[Candidate], episodes: int, folder: Path) -> dict[str, list[float]]:
    """Each policy's mean return, and its own critics' value at the data's first states."""
    config = candidates[0].policy(FILES).config.model_copy(update=dict(eval_episodes=episodes))
    task = open_task(config, images=False)
    steps = task.read(0.0).steps
    columns = dict(
        observations=steps.observations, actions=steps.actions, rewards=steps.rewards, terminals=steps.terminals
    )
    np.savez(folder / "flat.npz", ends=steps.ends, **columns)  # type: ignore[arg-type]
    results: dict[str, list[float]] = {"return": [], "own Q": []}
    with Evaluator(config, task) as evaluator:
        for candidate in candidates:
            script, policy = load_policy(candidate.checkpoint, candidate.seed, candidate.fork(FILES))
            with evaluator.playing(0, 0) as playing:
                results["return"].append(np.mean([episode["return"] for episode in script.play(policy, playing)]))
            starts = steps.observations[steps.starts]
            results["own Q"].append(float(policy.q(starts, policy(starts)).mean()))
    return results


def ours(candidates: list[Candidate], runs: Path, options: Options, folder: Path) -> dict[str, Any]:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, rank.__file__, runs, f"out={folder}", f"script={','.join(FILES)}", *options.rank], check=True
    )
    seconds = time.perf_counter() - began
    with (folder / "ranking.csv").open() as file:
        values = {(row["run"], int(row["step"]), int(row["seed"])): float(row["value"]) for row in csv.DictReader(file)}
    return dict(values=[values[str(x.run), x.step, x.seed] for x in candidates], seconds=seconds)


def theirs(candidates: list[Candidate], options: Options, folder: Path) -> dict[str, Any]:
    files = [folder / f"policy_{i}.onnx" for i in range(len(candidates))]
    for candidate, file in zip(candidates, files, strict=True):
        if not file.exists():
            export.export(
                [str(candidate.checkpoint), f"seed={candidate.seed}", f"out={file}", f"script={candidate.fork(FILES)}"]
            )
    command = [options.d3rlpy, HERE / "d3rlpy_fqe.py", folder / "flat.npz", options.d3rlpy_steps, *files]
    began = time.perf_counter()
    output = subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL)
    return dict(values=json.loads(output.splitlines()[-1]), seconds=time.perf_counter() - began)


def kept(file: Path, make: Any) -> Any:
    if not file.exists():
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


def measure_task(name: str, options: Options) -> list[str]:
    (folder := options.out / name).mkdir(parents=True, exist_ok=True)
    runs = options.runs if options.runs and name not in options.problems else train(name, options, folder)
    candidates = find_candidates([runs], kept=True)
    truth = kept(folder / "simulated.json", lambda: simulated(candidates, options.episodes, folder))
    found = {
        "rank.py": kept(folder / f"ours{','.join(options.rank)}.json", lambda: ours(candidates, runs, options, folder))
    }
    if options.d3rlpy:
        found["d3rlpy's FQE"] = kept(folder / "d3rlpy.json", lambda: theirs(candidates, options, folder))
    found["own Q"] = dict(values=truth["own Q"], seconds=0)
    returns, lines = np.array(truth["return"]), []
    task = f"{name}: {len(returns)} policies, {returns.min():.4g} to {returns.max():.4g}"
    for method, x in found.items():
        regret = (returns.max() - returns[np.argmax(x["values"])]) / np.ptp(returns)
        correlation = spearmanr(returns, x["values"]).statistic
        lines.append(f"| {task} | {method} | {correlation:.2f} | {regret:.0%} | {x['seconds']:.0f} |")
    return lines


def measure(arguments: list[str]) -> None:
    options = parse_into(arguments, Options)
    names = options.problems + ([options.runs.name] if options.runs else [])
    lines = [line for name in names for line in measure_task(name, options)]
    print("| Task | Method | Spearman | Regret, of the range | Seconds |", "|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    sys.exit(run_tool(sys.argv[1:], measure, __doc__, Options))

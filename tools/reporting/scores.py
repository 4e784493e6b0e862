"""Final scores by each benchmark's protocol, their aggregate across tasks, and reasons to doubt them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.tasks.protocols import ONLINE_STEPS
from reporting.runs import Flag, Run, grouped

RESAMPLES = 5000
OFFLINE_PHASE = " (before fine-tuning)"
DIFFERENCES = ("Data differ", "Simulators differ")


class Trial(NamedTuple):
    """One seed of a run."""

    run: Run
    seed: int


class Result(NamedTuple):
    run: Run
    seed: int
    method: str  # the run's, or its offline phase
    metric: str  # score or, where the task has none, return
    value: float
    notes: tuple[str, ...]  # to be shown wherever the value is
    diverged: int = 0  # seeds of this method on this task


class Aggregate(NamedTuple):
    method: str
    iqm: float
    interval: tuple[float, float] | None
    results: list[Result]


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def some(names: list[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def choose_trials(runs: list[Run]) -> tuple[list[Trial], list[Flag]]:
    """Each seed of a method and task once: from the run that got furthest, and then from the latest started."""
    trials, repeats = [], []
    everything = [Trial(run, seed) for run in runs for seed in run.seeds]
    for copies in grouped(everything, lambda trial: (trial.run.method, trial.run.task, trial.seed)).values():
        kept = max(copies, key=lambda trial: (trial.run.finished, trial.run.step, trial.run.started))
        trials.append(kept)
        repeats += [(copy, kept.run) for copy in copies if copy is not kept]
    flags = []
    for (run, other), pairs in grouped(repeats, lambda pair: (pair[0].run, pair[1])).items():
        seeds = ", ".join(str(copy.seed) for copy, _ in pairs)
        flags.append(
            Flag("Repeated seed", run.name, f"Left out for seed {seeds}, which counts once, from {other.name}.")
        )
    return trials, flags


def run_flags(runs: list[Run]) -> Iterator[Flag]:
    for run in runs:
        if run.info.diverged and not run.finished:
            yield Flag("Diverged", run.name, f"{run.info.diverged} Not scored.")
        elif not run.finished:
            waiting = ", without its last evaluation" if run.evaluates and run.step == run.total_steps else ""
            yield Flag("Unfinished", run.name, f"At step {run.step:,} of {run.total_steps:,}{waiting}. Not scored.")
        elif run.evaluates and any(run.total_steps not in run.curve(metric_of(run), seed).index for seed in run.seeds):
            yield Flag("Not finite", run.name, "A seed's last evaluation is not a finite number, and is not scored.")
    for task, peers in grouped(runs, lambda run: run.task).items():
        hashes = grouped([run for run in peers if run.sha256], lambda run: f"sha256 {run.sha256[:12]}")
        simulators = grouped([run for run in peers if run.simulator], lambda run: run.simulator)
        for kind, variants in zip(DIFFERENCES, (hashes, simulators), strict=True):
            if len(variants) > 1:
                parts = [f"{name} in {some([run.name for run in found], 2)}" for name, found in variants.items()]
                yield Flag(kind, task, "; ".join(parts) + ".")
        for run in peers:
            if len(simulators) == 1 and " then " in run.simulator:
                yield Flag("Simulators differ", task, f"{run.simulator} within {run.name}.")
        for caveat in sorted({run.info.caveat for run in peers} - {""}):
            yield Flag("Caveat", task, caveat)


def metric_of(run: Run) -> str:
    return "score" if "score" in run.eval and run.eval["score"].notna().any() else "return"


def protocol(run: Run, evaluated: set[float]) -> tuple[list[int], list[str]]:
    """The steps whose evaluations make up a run's final score, and how that departs from its benchmark's protocol."""
    config, name, steps, notes = run.config, run.config.env_name or "", [run.total_steps], []
    if run.benchmark == "OGBench" and config.recipe in ONLINE_STEPS:  # These papers report each phase's end.
        published, episodes = [1_000_000], 50
        if config.online_steps not in (0, usual := ONLINE_STEPS[config.recipe]):
            notes.append(f"The protocol has {usual:,} online steps.")
    elif run.benchmark == "OGBench":
        published = [300_000, 400_000, 500_000] if name.startswith("visual-") else [800_000, 900_000, 1_000_000]
        episodes = 50
    elif run.benchmark == "D4RL" and config.recipe in ("fql", "rlpd_fql"):
        published, episodes = [500_000], 50
    else:
        published, episodes = [1_000_000], 100 if name.startswith("antmaze") else 10
    standard = run.benchmark in ("D4RL", "OGBench")
    if standard and config.eval_episodes < episodes:
        notes.append(f"{count(config.eval_episodes, 'episode')} per evaluation, where the protocol has {episodes}.")
    if run.benchmark and config.max_traj_length:
        notes.append(f"Episodes were cut at {count(config.max_traj_length, 'step')}, which is off the protocol.")

    if run.total_steps == 0:
        notes.append("One evaluation of restored weights.")
    elif config.online_steps:
        notes.append(f"The last evaluation, after {count(config.online_steps, 'online step')}.")
    elif standard and config.max_steps != published[-1]:
        notes.append(
            f"The last evaluation, at step {config.max_steps:,}, where the protocol runs to {published[-1]:,}."
        )
    elif standard and not evaluated >= set(published):
        notes.append("The last evaluation alone, since the protocol's other steps were not evaluated.")
    elif standard:
        steps = published
    return steps, notes


def divergence_mark(results: list[Result]) -> str:
    """Goes beside a number that rests on the seeds that survived."""
    return f", {diverged} diverged" if (diverged := sum({x.run.task: x.diverged for x in results}.values())) else ""


def has_diverged(trial: Trial) -> bool:
    """Its run stopped for that, or its last evaluation is not a number."""
    run = trial.run
    if run.finished:
        return run.evaluates and run.total_steps not in run.curve(metric_of(run), trial.seed).index
    return bool(run.info.diverged)


def missing_seeds(trials: list[Trial]) -> list[str]:
    """Notes on a method's seeds that have no score on a task. Leaving out those that failed flatters it."""
    diverged = sum(map(has_diverged, trials))
    unfinished = sum(not trial.run.finished and not has_diverged(trial) for trial in trials)
    notes = [f"Diverged, and left out: {diverged} of {count(len(trials), 'seed')}."] if diverged else []
    if unfinished:
        notes.append(f"Unfinished, and left out: {unfinished} of {count(len(trials), 'seed')}.")
    return notes


def final_results(trials: list[Trial], flags: list[Flag]) -> list[Result]:
    """A result for each finished and evaluated seed, and for a fine-tuned one, another for its offline phase."""
    doubts = grouped([flag for flag in flags if flag.kind in DIFFERENCES], lambda flag: flag.subject)
    peers = grouped(trials, lambda trial: (trial.run.method, trial.run.task))
    results = []
    for run, seed in trials:
        curve = run.curve(metric := metric_of(run), seed)
        if not run.finished or run.total_steps not in curve.index:
            continue
        warnings = [f"{flag.kind} between the runs on this task." for flag in doubts.get(run.task, [])]
        if run.info.caveat:
            warnings.append(run.info.caveat)
        warnings += missing_seeds(peers[run.method, run.task])
        diverged = sum(map(has_diverged, peers[run.method, run.task]))
        steps, notes = protocol(run, set(curve.index))
        if 0 < (switch := run.config.max_steps) < run.total_steps and switch in curve.index:
            before = (*notes[:-1], f"The last evaluation of the offline phase, at step {switch:,}.", *warnings)
            results.append(Result(run, seed, run.method + OFFLINE_PHASE, metric, curve.loc[switch], before, diverged))
        value = curve.loc[steps].mean()
        results.append(Result(run, seed, run.method, metric, value, (*notes, *warnings), diverged))
    return results


def iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the middle half of all scores, each task weighing the same however many seeds it has.

    With equally many seeds, this is scipy.stats.trim_mean(scores, 0.25), as in Agarwal et al. (2021).
    """
    scores = np.moveaxis(np.concatenate(tasks, axis=axis), axis, -1)
    weights = np.concatenate([np.full(x.shape[axis], 1 / x.shape[axis] / len(tasks)) for x in tasks])
    order, cut = scores.argsort(axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), axis=-1, prepend=cut)
    return np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=kept)


def interval_of(statistic: Callable, samples: list[np.ndarray]) -> tuple[float, float] | None:
    """Each sample is resampled apart from the others, which is the stratified bootstrap."""
    from scipy import stats  # slow to import, and of no use with one task

    if min(map(len, samples)) < 2:
        return None
    bounds = stats.bootstrap(samples, statistic, n_resamples=RESAMPLES, method="percentile", rng=0).confidence_interval
    return float(bounds.low), float(bounds.high)


def aggregate(method: str, results: list[Result]) -> Aggregate:
    results, tasks = sorted(results, key=lambda result: (result.run.task, result.seed)), by_task(results)
    return Aggregate(method, float(iqm(*tasks)), interval_of(iqm, tasks), results)


def by_task(results: list[Result]) -> list[np.ndarray]:
    results = sorted(results, key=lambda result: (result.run.task, result.seed))  # so that paths cannot move the draws
    return [np.array([x.value for x in found]) for found in grouped(results, lambda x: x.run.task).values()]


def improvement(ours: list[Result], theirs: list[Result]) -> tuple[float, tuple[float, float] | None]:
    """Agarwal et al.'s probability of improvement, between two methods' results on the same tasks."""

    def chance(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        pairs = zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True)
        return np.mean(
            [(np.sign(x[..., None] - y[..., None, :]).mean(axis=(-2, -1)) + 1) / 2 for x, y in pairs], axis=0
        )

    samples = by_task(ours) + by_task(theirs)
    return float(chance(*samples)), interval_of(chance, samples)


def profile(results: list[Result], thresholds: np.ndarray) -> np.ndarray:
    """The share of scores above each threshold, with every task weighing the same."""
    return np.mean([(scores[:, None] > thresholds).mean(axis=0) for scores in by_task(results)], axis=0)


def task_sets(results: list[Result]) -> dict[frozenset[str], list[str]]:
    """The tasks that all methods share, and those of each method, with the methods that have every one of them."""
    covered = {
        method: frozenset(x.run.task for x in found) for method, found in grouped(results, lambda x: x.method).items()
    }
    several = [tasks for tasks in covered.values() if len(tasks) > 1]
    candidates = [*several, frozenset.intersection(*several)] if several else []
    members = {tasks: [m for m in covered if covered[m] >= tasks] for tasks in candidates if len(tasks) > 1}
    compared = {method for found in members.values() if len(found) > 1 for method in found}
    return {tasks: found for tasks, found in members.items() if len(found) > 1 or found[0] not in compared}


def comparisons(results: list[Result]) -> list[list[Aggregate]]:
    """Methods ranked on the same tasks, across benchmarks and within each. The largest comparison comes first."""
    scored = [result for result in results if result.metric == "score"]
    scopes = [scored, *grouped(scored, lambda result: result.run.benchmark).values()]
    sets = {tasks: methods for scope in scopes for tasks, methods in task_sets(scope).items()}
    rankings = []
    for tasks in sorted(sets, key=lambda tasks: (-len(tasks) * len(sets[tasks]), sorted(tasks))):
        found = [aggregate(m, [x for x in scored if x.method == m and x.run.task in tasks]) for m in sets[tasks]]
        rankings.append(sorted(found, key=lambda aggregate: -aggregate.iqm))
    return rankings

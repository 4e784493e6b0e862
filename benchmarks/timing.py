"""Takes one measurement: starts fresh processes, follows the files that they write, and ends them."""

import csv
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from commands import Contestant, Plan, command
from rows import CUBE, Row

MIN_INTERVALS = 3  # so that their median ignores one in which something compiled
EVALUATION_EPISODES = 50
EXPERIMENT_SEEDS = 4


class RunFailed(RuntimeError):
    """A contestant's process ended, or ran out of time, before it could be measured."""


class Line(NamedTuple):
    """A row of train.csv or eval.csv."""

    step: int
    arrived: float  # seconds after the launch
    values: dict[str, str]


class Run(NamedTuple):
    process: subprocess.Popen
    folder: Path
    launched: float
    timeout: float

    def polls(self) -> Iterator[float]:
        """The time since the launch, again and again, with one last look after the process has ended."""
        while True:
            status, elapsed = self.process.poll(), time.perf_counter() - self.launched
            yield elapsed
            if status is not None or elapsed > self.timeout:
                reason = f"no result in {self.timeout:g} s" if status is None else f"exit status {status}"
                output = (self.folder.parent / "output").read_text(errors="replace")
                raise RunFailed(f"{reason}\n{output[-2000:].strip()}")
            time.sleep(0.02)

    def follow(self, name: str, seed: int) -> Iterator[Line]:
        file, size, seen = self.folder / name, 0, 0
        for elapsed in self.polls():
            if file.exists() and size != (size := file.stat().st_size):
                rows = list(csv.DictReader(file.read_text().rpartition("\n")[0].splitlines()))  # whole lines only
                yield from (Line(int(row["step"]), elapsed, row) for row in rows[seen:] if int(row["seed"]) == seed)
                seen = len(rows)


def steady_rates(lines: Iterable[Line], interval: int, seconds: float) -> list[float]:
    """Steps per second in each interval, until they cover `seconds`."""
    rates = []
    for line in lines:
        rates.append(float(line.values["steps_per_second"]))
        if len(rates) >= MIN_INTERVALS and len(rates) * interval / median(rates) >= seconds:
            break
    return rates


def experiment_plan(row: Row, steps: int) -> Plan:
    """The benchmark's usual evaluations. A short run has two smaller ones, with as many episodes per update."""
    usual_interval, usual_episodes = (100_000, 50) if row.task is CUBE else (5000, 10)
    interval = min(usual_interval, steps // 2)
    episodes = max(round(usual_episodes * interval / usual_interval), 1)
    return Plan(steps // interval * interval, eval_interval=interval, episodes=episodes)


class Timer(NamedTuple):
    """Each method returns a measurement's fields: its value, and perhaps what that was made from."""

    row: Row
    who: Contestant
    dataset: Path
    seconds: float
    timeout: float
    machine_flops: float
    on_cpu: bool = True

    @contextmanager
    def start(self, plan: Plan, cache: str | None = None) -> Iterator[Run]:
        """`cache` is the user's cache folder. Unless it is given, each process has an empty one."""
        with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "wb") as output:
            folder = Path(scratch, "run")
            environment = os.environ | dict(XDG_CACHE_HOME=cache or scratch, TORCHINDUCTOR_CACHE_DIR=scratch)
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Paused contestants share a GPU's memory.
            environment.pop("JAX_COMPILATION_CACHE_DIR", None)
            environment["JAX_ENABLE_COMPILATION_CACHE"] = str(cache is not None).lower()
            arguments, launched = command(self.row, self.who, plan, self.dataset, folder), time.perf_counter()
            process = subprocess.Popen(
                arguments, cwd=scratch, env=environment, stdout=output, stderr=output, start_new_session=True
            )
            try:
                yield Run(process, folder, launched, self.timeout)
            finally:
                with suppress(ProcessLookupError, PermissionError):  # already gone
                    os.killpg(process.pid, signal.SIGKILL)  # with any workers
                process.wait()

    def interval(self, n_seeds: int) -> int:
        """The steps in a third of the window, at a guess. It is even, since ReBRAC's updates come in pairs."""
        update = self.row.flops * n_seeds / (0.6 * self.machine_flops)
        if not self.on_cpu:  # where launches take most of the time
            update += sum(self.row.hidden) / 2048 * (2e-3 if self.row.kind == "online" else 1e-3)
        steps = self.seconds / MIN_INTERVALS / update
        unit = 100 if steps > 50 else 2  # whole blocks of ours, where there is time for them
        return min(max(round(steps / unit), 1) * unit, 500 if self.row.kind == "online" else 2500)

    def launch(self) -> dict[str, Any]:
        """Our first log row waits for the logging code to compile, so the signal is the first kept checkpoint.

        `repeated` is for the same command again. The peers keep no compiled code, so theirs takes as long.
        """
        if self.who.name != "ours":
            with self.start(Plan(rate_interval=2, launch=True)) as run:
                return dict(value=next(run.follow("train.csv", 0)).arrived)
        seconds = []
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                with self.start(Plan(launch=True), cache) as run:
                    kept = run.folder / "checkpoints/step_1.msgpack"
                    seconds.append(next(elapsed for elapsed in run.polls() if kept.exists()))
        return dict(value=seconds[0], repeated=seconds[1])

    def evaluation(self) -> dict[str, Any]:
        """The second one. Peers' are timed alone; ours, from outside, includes an update and a checkpoint."""
        with self.start(Plan(eval_interval=1, episodes=EVALUATION_EPISODES)) as run:
            lines = run.follow("eval.csv", 0)
            first, second = next(lines), next(lines)
        gap = second.arrived - first.arrived
        return dict(value=gap if self.who.name == "ours" else float(second.values["evaluation_seconds"]))

    def experiment(self, plan: Plan) -> dict[str, Any]:
        together, seconds = EXPERIMENT_SEEDS if self.who.name == "ours" else 1, []
        for seed in range(0, EXPERIMENT_SEEDS, together):
            with self.start(plan._replace(seed=seed, n_seeds=together)) as run:
                lines = run.follow("eval.csv", seed + together - 1)
                seconds.append(next(line.arrived for line in lines if line.step == plan.steps))
        return dict(value=sum(seconds), processes=seconds)


class Paused(ExitStack):
    """A contestant that has compiled, and trains only in its turns. So turns are short, and side by side in time."""

    def __init__(self, timer: Timer, n_seeds: int = 1) -> None:
        super().__init__()
        self.timer, self.n_seeds, self.interval = timer, n_seeds, timer.interval(n_seeds)

    def warm_up(self) -> None:
        self.run = self.enter_context(self.timer.start(Plan(rate_interval=self.interval, n_seeds=self.n_seeds)))
        next(line for line in self.run.follow("train.csv", 0) if line.step >= self.interval)
        os.killpg(self.run.process.pid, signal.SIGSTOP)

    def rate(self) -> dict[str, Any]:
        run = self.run._replace(launched=time.perf_counter())
        written = (run.folder / "train.csv").read_text().count("\n") - 1
        spoilt = -(-written // self.n_seeds) + 1  # The next interval holds the pause.
        os.killpg(run.process.pid, signal.SIGCONT)
        lines = islice(run.follow("train.csv", 0), spoilt, None)
        rates = steady_rates(lines, self.interval, self.timer.seconds)
        os.killpg(run.process.pid, signal.SIGSTOP)
        return dict(value=median(rates), rates=rates, interval=self.interval)

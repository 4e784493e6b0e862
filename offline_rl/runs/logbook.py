"""How far a run has come, and what it reports on the way: rows of the logs, the progress bar and W&B."""

import copy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from offline_rl.errors import require_finite
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.runs import schedule
from offline_rl.runs.record import Record
from offline_rl.runs.tables import LogFile, Row, read_rows
from offline_rl.runs.tracking import Tracker
from offline_rl.simulators.simulator import Episode, average
from offline_rl.tasks.task import Task


class Logbook:
    """Reads the logs of a run that resumes from the checkpoint header `resumed`. It writes nothing until `open`."""

    def __init__(self, options: Housekeeping, folder: Path, task: Task, resumed: Record | None) -> None:
        self.options, self.folder, self.task = options, folder, task
        progress: Record = resumed or dict(step=0, elapsed=0.0, episodes=[[] for _ in options.seeds])
        self.step, self.elapsed = progress["step"], progress["elapsed"]
        self.episodes: list[list[Episode]] = progress["episodes"]  # each seed's, explored since the last row
        self.logged_at = self.step, self.elapsed
        self.train = LogFile(folder / "train.csv", self.until_now(read_rows(folder / "train.csv")))
        self.eval = LogFile(folder / "eval.csv", self.until_now(read_rows(folder / "eval.csv", doubt_from=self.step)))

    def until_now(self, rows: list[Row]) -> list[Row]:
        """Rows after the checkpoint will be written again, as will its own step's if some seed's is missing."""
        complete = {row["seed"] for row in rows if row["step"] == self.step} >= set(self.options.seeds)
        return [row for row in rows if row["step"] < self.step or (row["step"] == self.step and complete)]

    def open(self, tracker: Tracker, bar: tqdm) -> None:
        self.tracker, self.bar = tracker, bar
        self.train.rewrite()
        self.eval.rewrite()

    def progress(self) -> Record:
        """What a checkpoint's header holds beside the run's record."""
        return dict(step=self.step, elapsed=self.elapsed, episodes=copy.deepcopy(self.episodes))

    def begin_block(self) -> None:
        self.began = time.monotonic()

    def reached(self, step: int) -> None:
        """Counts the block that has just been trained."""
        self.bar.update(step - self.step)
        self.step, self.elapsed = step, self.elapsed + time.monotonic() - self.began

    def explored(self, seed_index: int, episode: Episode) -> None:
        """Notes an online episode, for the next row of train.csv."""
        self.episodes[seed_index].append(episode)

    def training(self, metrics: Mapping[str, Any]) -> None:
        """Logs metrics that have a value for each seed."""
        metrics, seeds = jax.device_get(metrics), self.options.seeds
        require_finite(metrics.values(), seeds, "losses", f"at step {self.step}")
        steps, seconds = self.step - self.logged_at[0], self.elapsed - self.logged_at[1]
        speed = dict(steps_per_second=round(steps / max(seconds, 1e-9), 2), seconds=round(self.elapsed, 2))
        rows = []
        for index, seed in enumerate(seeds):
            values = {name: float(str(x[index])) for name, x in metrics.items()}  # as few digits as float32 needs
            explored = {f"exploration_{name}": x for name, x in average(self.episodes[index]).items()}
            rows.append({"step": self.step, "seed": seed} | values | speed | explored)
            self.episodes[index].clear()
        self.logged_at = self.step, self.elapsed
        self.train.append(rows)
        self.tracker.log("train", self.step, rows)

    def needs_evaluation(self) -> bool:
        """Whether one is due at this step, and not in eval.csv yet."""
        options = self.options
        wanted = self.task.blueprint is not None and options.eval_episodes + options.video_episodes > 0
        return wanted and schedule.is_due(options, self.step, options.eval_interval) and not self.eval.has(self.step)

    def evaluation(self, step: int, played: Mapping[int, list[Episode]]) -> None:
        """Logs each seed's episodes."""
        rows = []
        for seed, episodes in played.items():
            means, spread = average(episodes), float(np.std([episode["return"] for episode in episodes]))
            score = self.task.score(means)
            row = {"step": step, "seed": seed, "return": means["return"], "score": score, "return_std": spread}
            rows.append(row | means)
            scored = "" if score is None else f", score {score:.1f} {self.task.caveat}"
            tqdm.write(f"step {step}, seed {seed}: return {readable(means['return'])}{scored}".rstrip())
        self.eval.append(rows)
        self.tracker.log("eval", step, rows, sorted(self.folder.glob(f"videos/step_{step}_*.mp4")))


def readable(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"

"""Weights & Biases. Whatever goes wrong with it, training goes on."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from offline_rl.options.housekeeping import Housekeeping
from offline_rl.runs.record import Record
from offline_rl.runs.tables import Row


class Tracker:
    """Does nothing unless the wandb option asks for it."""

    def __init__(self, options: Housekeeping, record: Record, folder: Path) -> None:
        self.run: Any = None
        self.several_seeds = options.n_seeds > 1
        if options.wandb == "disabled":
            return
        with tolerated():
            import wandb

            self.run = wandb.init(
                mode=options.wandb,
                project=options.project,
                group=options.run_group or None,
                name=folder.name,
                dir=folder,
                id=record["id"],
                resume="allow",
                config=record["config"],
                settings=wandb.Settings(finish_timeout=300),  # or an outage would keep the process from ending
            )
            self.run.define_metric("*", step_metric="step")

    def log(self, kind: str, step: int, rows: list[Row], videos: Iterable[Path] = ()) -> None:
        if not self.run:
            return
        with tolerated():
            import wandb

            values: Row = {f"video/{i}": wandb.Video(str(file), format="mp4") for i, file in enumerate(videos)}
            for row in rows:
                suffix = f"/seed_{row['seed']}" if self.several_seeds else ""
                values |= {f"{kind}/{name}{suffix}": x for name, x in row.items() if name not in ("step", "seed")}
            self.run.log({"step": step} | {name: x for name, x in values.items() if x is not None})

    def finish(self, error_type: type | None, *_: object) -> None:
        if self.run:
            with tolerated():
                self.run.finish(exit_code=int(error_type is not None))


@contextmanager
def tolerated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        tqdm.write(f"W&B failed ({error}). Training goes on, and the CSV files are complete.", file=sys.stderr)

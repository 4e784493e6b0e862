"""A run's directory, which one process at a time writes: when it is claimed, and when a checkpoint is saved."""

import json
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import filelock
from tqdm import tqdm

from offline_rl.compute import devices
from offline_rl.compute.contract import FiniteWeights
from offline_rl.compute.memory import require_room_to_train
from offline_rl.data.arrays import Arrays
from offline_rl.errors import DivergedError, InputError, as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.runs import resuming, schedule
from offline_rl.runs.background import Background
from offline_rl.runs.checkpoints import FILE_NAME, Checkpoint, overwrite, snapshot, weights_on_host, write_checkpoint
from offline_rl.runs.logbook import Logbook
from offline_rl.runs.record import Record, continued, new_record
from offline_rl.runs.signals import HeldSignals
from offline_rl.runs.tracking import Tracker
from offline_rl.simulators.simulator import Episode, SimulatorError
from offline_rl.system import atomic_write
from offline_rl.tasks.task import Task

OWN_NAMES = (FILE_NAME, "run.json", "train.csv", "eval.csv", "checkpoints", "videos")
MOST_UNSAVED_SECONDS = 300


class RunDirectory(ExitStack):
    """A script enters it, calls `claim` once its input is checked, and `start` once its learners are made.

    `source` is the checkpoint that it resumes or restores, if there is one. Nothing is written before `start`.
    """

    def __init__(self, options: Housekeeping, script: Path) -> None:
        super().__init__()
        self.options, self.script = options, script
        self.path = Path(options.save_dir or new_name(options, script))
        self.lock = filelock.FileLock(self.path / ".run.lock", timeout=0)
        self.signals, self.weights = HeldSignals(), FiniteWeights(options.seeds)
        self.background = Background(enabled=not devices.on_cpu())
        self.source: Checkpoint | None = None
        self.resuming = False
        self.arrays: Arrays = {}
        self.log: Logbook

    def __enter__(self) -> Self:
        print(f"Settings: {self.options._origin}")
        self.callback(self.lock.release, force=True)
        self.callback(self.background.close)
        with ExitStack() as failure:
            failure.push(self)
            self.resuming = (self.path / FILE_NAME).exists()
            if self.resuming:
                self.acquire()
                self.source = Checkpoint.read(self.path)
                resuming.require_same_run(self.source, self.options, self.script)
            else:
                self.require_unused()
                self.source = Checkpoint.read(self.options.restore_path) if self.options.restore_path else None
            failure.pop_all()
        return self

    @property
    def step(self) -> int:
        if self.source and self.resuming:
            return self.source.header["step"]
        return self.log.step if hasattr(self, "log") else 0

    def acquire(self) -> None:
        with as_input_error(f"Cannot write to save_dir={self.path}."):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire()
            except filelock.Timeout:
                raise InputError(f"Another process is running in {self.path}.") from None

    def require_unused(self) -> None:
        for name in OWN_NAMES:
            if (self.path / name).exists():
                raise InputError(f"{self.path} holds {name}, but no run to resume. Choose another save_dir.")

    def claim(self, task: Task, data: Any, dataset: Record | None, shapes: Any) -> Any:
        """The last checks, after which the directory is this run's. `dataset` is what run.json says of `data`.

        Takes the shapes that the learners will have at the end, and returns those that they have at this step.
        """
        options, source = self.options, self.source
        require_room_to_train(shapes, data, options.n_seeds, held=2 if options.shard_interval else 1)
        if self.step <= options.max_steps:
            shapes = shapes._replace(ring=None)
        if source:
            resuming.require_same_keys(source, data.scale.layout.names)
        device = devices.describe_devices(options.n_seeds)
        self.record = new_record(options, self.script, self.path, task, data.scale.layout, dataset, device)
        if source and self.resuming:
            resuming.require_same_data(source, dataset)
            self.arrays, self.record = source.everything_for(shapes), continued(self.record, source.header)
        else:
            self.arrays = source.weights_for(shapes, options.seeds) if source else {}
            self.acquire()
            self.require_unused()
        self.log = Logbook(options, self.path, task, source.header if source and self.resuming else None)
        if len(joined := data.scale.layout.widths) > 1:
            print(f"Observations join {', '.join(joined)}, in this order.")
        return shapes

    def fill[Learners](self, learners: Learners) -> Learners:
        """Puts in whatever `source` holds for them: everything when resuming, or else the weights."""
        arrays, self.arrays = self.arrays, {}
        return overwrite(learners, arrays)

    def start(self, learners: Any, scale: Any) -> Logbook:
        before = self.source.header if self.source and self.resuming else {}
        self.source, self.scale, self.saved_at = None, scale, time.monotonic()
        if self.resuming and self.step == self.options.total_steps and not self.log.needs_evaluation():
            print(f"{self.path} is finished. To evaluate it again, give it as restore_path, with no steps.")
            return self.log
        if not self.record.items() <= before.items():
            self.save(learners)  # first of all files, so that whatever a kill leaves can be resumed
            self.background.wait()
        self.write_record(self.record)
        where = f"Resuming at step {self.step:,} in" if self.resuming else "Writing to"
        print(f"{where} {self.path}, on {self.record['device']}")

        tracker = Tracker(self.options, self.record, self.path)
        self.push(tracker.finish)
        self.push(self.note_divergence)
        self.callback(self.signals.restore_handlers)
        bar = tqdm(total=self.options.total_steps, initial=self.step, unit="step", mininterval=1)
        self.log.open(tracker, self.enter_context(bar))
        self.push(self.background.finish)
        return self.log

    def write_record(self, record: Record) -> None:
        with atomic_write(self.path / "run.json") as file:
            file.write(json.dumps(record, indent=2).encode())

    def note_divergence(self, error_type: type | None, error: BaseException | None, *_: object) -> None:
        if isinstance(error, DivergedError) and not isinstance(error, SimulatorError):
            with suppress(OSError):
                self.write_record(self.record | {"diverged": str(error)})

    def begin_block(self) -> tuple[int, int]:
        """The steps that the next block trains. A signal now waits for its end, and for a checkpoint."""
        self.signals.hold()
        self.log.begin_block()
        return self.step, schedule.block_end(self.options, self.step)

    def end_block(self, states: Any, end: int) -> None:
        """Counts the steps until `end`. It waits for the device to finish them only if something falls due."""
        self.background.poll()
        self.weights.add(states, self.step, end)
        if any(schedule.is_due(self.options, end, interval) for interval in schedule.intervals(self.options)):
            self.weights.check()
        self.log.reached(end)

    def is_due(self, interval: int) -> bool:
        return schedule.is_due(self.options, self.step, interval)

    def save_if_due(self, learners: Any) -> None:
        options = self.options
        if options.keep_interval and self.step % options.keep_interval == 0:
            self.save(learners, keep=True)
        overdue = time.monotonic() - self.saved_at > MOST_UNSAVED_SECONDS
        if self.is_due(options.save_interval) or self.is_due(options.eval_interval) or overdue or self.signals.received:
            self.save(learners)
            self.signals.restore_handlers()
            if self.signals.received:
                self.background.wait()
                self.signals.raise_received()

    def save(self, learners: Any, keep: bool = False) -> None:
        """`keep` writes the weights alone, to a file that no later checkpoint replaces."""
        self.weights.check()
        self.background.wait()  # A run resumes from its checkpoint, so no earlier evaluation may be missing by then.
        path = self.path / (f"checkpoints/step_{self.step}.msgpack" if keep else FILE_NAME)
        arrays = snapshot(learners, self.scale, weights_only=keep)
        self.background.start(partial(write_checkpoint, path, self.record | self.log.progress(), arrays))
        self.saved_at = self.saved_at if keep else time.monotonic()

    @contextmanager
    def saved_if_simulator_fails(self, learners: Any, step: int) -> Iterator[None]:
        """Nothing is then wrong with what was learned in the `step` steps before."""
        try:
            yield
        except SimulatorError:
            if step > self.step:
                self.end_block(learners.state, step)
            if step > self.options.max_steps:  # Before any online step, the last checkpoint has it all.
                self.save(learners)
            raise

    def evaluate(self, play: Callable[[Any, int], dict[int, list[Episode]]], states: Any, overlap: bool) -> None:
        """Logs play(weights, step). With `overlap`, an accelerator goes on training meanwhile."""
        step, weights = self.step, weights_on_host(states)
        if overlap:
            self.background.start(lambda: self.log.evaluation(step, play(weights, step)))
        else:
            self.log.evaluation(step, play(weights, step))


def new_name(options: Housekeeping, script: Path) -> str:
    task = re.sub(r"[^\w.-]+", "-", options.env_name or Path(options.dataset or "").stem)
    return f"runs/{script.stem}_{task}_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(2)}"

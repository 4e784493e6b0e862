"""Moves through a folder's files, with one on the device while the next loads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from offline_rl.compute import devices
from offline_rl.data.arrays import aligned
from offline_rl.data.steps import Origin, Recording
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.replay.table import Table
from offline_rl.tasks.task import Task


class Shards(ExitStack):
    """`build` makes a script's Data, with its `train` and `validation` tables, of one file."""

    def __init__(self, options: Housekeeping, task: Task, origin: Origin, build: Callable[[Recording], Any]) -> None:
        super().__init__()
        self.options, self.task, self.origin, self.build = options, task, origin, build
        self.thread = self.enter_context(ThreadPoolExecutor(1))
        self.loaders: list = []
        self.held: int | None = None
        self.coming: Future | None = None
        self.lengths: dict[str, int] = {}  # to which each column is padded

    def at(self, step: int, data: Any) -> Any:
        """The data for this step, which is `data` unless the next file is due. Steps must come in order."""
        if not (self.options.shard_interval and self.task.shards and data.train):
            return data
        self.loaders = self.loaders or self.task.shards()
        index = step // self.options.shard_interval % len(self.loaders)
        if index == self.held:
            return data
        for column in jax.tree.leaves((data.train, data.validation)):
            column.delete()  # now, though the caller still holds it, so that there are never three files
        self.held, data = index, self.coming.result() if self.coming else self.load(index)
        if len(self.loaders) > 1:
            self.coming = self.thread.submit(self.load, (index + 1) % len(self.loaders))
        return data

    def load(self, index: int) -> Any:
        data, done = self.build(self.task.read(self.origin, self.loaders[index])), dict[int, np.ndarray]()
        train = self.padded("train", data.train, done)
        validation = data.validation and self.padded("validation", data.validation, done)
        return devices.on_every_device(data._replace(train=train, validation=validation), self.options.n_seeds)

    def padded(self, kind: str, table: Table, done: dict[int, np.ndarray]) -> Table:
        """As long as any before it, since each new shape compiles the loop again. Two tables may share a column."""

        def pad(path: Any, column: np.ndarray) -> np.ndarray:
            name = kind + jax.tree_util.keystr(path)
            if len(column) > self.lengths.setdefault(name, len(column)):
                self.lengths[name] = len(column) * 9 // 8
            if len(column) < self.lengths[name] and id(column) not in done:
                done[id(column)] = longer = aligned((self.lengths[name], *column.shape[1:]), column.dtype)
                longer[: len(column)], longer[len(column) :] = column, 0
            return done.get(id(column), column)

        return jax.tree.map_with_path(pad, table)._replace(n_rows=np.int32(len(table.rows)))

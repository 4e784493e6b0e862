"""Counts what one update would ask of an H100, for our scripts and their peers. These are counts, and not speeds.

    pip install -e '.[benchmark,cuda]'
    python benchmarks/launches.py jax_corl=PATH unifloral=PATH fql=PATH
    python benchmarks/launches.py rows=iql options=n_seeds=8,precision=bfloat16

No GPU is needed or used: each program is compiled for that card, and never run.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import h100
import jax
import numpy as np
from commands import Contestant, Plan, command
from pydantic import BaseModel, DirectoryPath
from rows import ROWS, Row
from summary import NAMES

from offline_rl.compute import devices
from offline_rl.errors import InputError, did_you_mean
from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse, parse_into
from offline_rl.replay.ring import Outcome, pack
from offline_rl.tasks.opening import open_task


class Options(BaseModel, extra="forbid", use_attribute_docstrings=True):
    jax_corl: DirectoryPath | None = None
    """A checkout of nissymori/JAX-CORL."""
    unifloral: DirectoryPath | None = None
    """A checkout of EmptyJackson/unifloral."""
    fql: DirectoryPath | None = None
    """A checkout of seohongpark/fql."""
    qc: DirectoryPath | None = None
    """A checkout of ColinQiyangLi/qc."""
    rows: list[str] = []
    """Of the speed benchmark's update and online rows. Unset: all."""
    options: list[str] = []
    """Further options for our scripts."""


def ours(row: Row, dataset: Path, options: list[str]) -> dict[str, float]:
    script = importlib.import_module(row.algorithm)
    arguments = command(row, Contestant("ours"), Plan(steps=10**6), dataset, dataset.with_suffix(""))[2:]
    config = script.Config(**parse(arguments, script.Config) | parse(options, script.Config))
    data = script.load_data(config, open_task(config, config.encoder is not None), None)[0]
    # JAX has no way to pretend to be on another backend, so the two functions that the library asks are replaced.
    with mock.patch("jax.default_backend", lambda: "gpu"), mock.patch("jax.local_devices", lambda: [h100.card()]):
        learners = script.new_learners.eval_shape(config, data)
        if row.kind == "updates":
            shapes, length = h100.on_card((learners, data, 0)), devices.Static(config.n_jitted_updates)
            return h100.per_update(script.compiled(script.train_offline).lower(config, *shapes, length), length)
        learners = learners._replace(ring=script.new_rings.eval_shape(config, data.scale))
        outcomes = pack([Outcome(0, 0, 0, 0, data.scale.mean, data.scale.mean, {})] * config.n_seeds)
        chunks = np.zeros((config.n_seeds, config.chunk_length, row.task.action), np.float32)
        shapes, updates = h100.on_card((learners, data, outcomes, chunks, 0)), devices.Static(config.utd)
        return h100.per_update(script.compiled(script.online_step).lower(config, *shapes, updates), updates)


def peer(row: Row, who: Contestant, dataset: Path) -> dict[str, float]:
    """Its own main program runs until its first compiled update, which peer.py counts instead."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = command(row, who, Plan(rate_interval=100, counted=True), dataset, Path(scratch, "run"))
        result = subprocess.run(arguments, cwd=scratch, capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"{NAMES[who.name]} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def count_all(arguments: list[str]) -> None:
    options = parse_into(arguments, Options)
    known = {row.name: row for row in ROWS if row.kind in ("updates", "online")}
    for name in options.rows:
        if name not in known:
            raise InputError(f"There is no row {name}.{did_you_mean(name, known)}")
    lines = ["| Per update | Contestant | Launches | Longest chain | Waits |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        for row in (known[name] for name in options.rows or known):
            dataset = row.task.dataset(Path(scratch))
            counts: dict[str, Any] = {"ours": ours(row, dataset, options.options)}
            for name in row.peers.split():
                if row.kind == "updates" and (path := getattr(options, name, None)):
                    counts[name] = peer(row, Contestant(name, path.absolute()), dataset)
            title = row.title + (", online" if row.kind == "online" else "")
            for name, found in counts.items():
                cells = "{launches:.0f} | {chain:.0f} | {waits:g}".format(**found)
                lines.append(f"| {title} | {NAMES[name]} | {cells} |")
            jax.clear_caches()
            print(*lines[-len(counts) :], sep="\n", file=sys.stderr)
    print(*lines, sep="\n")


if __name__ == "__main__":
    sys.exit(run_tool(sys.argv[1:], count_all, __doc__, Options))

"""Times each reader on a small log and on one ten times as large, and a folder of shards against one file.

    python benchmarks/readers.py
    python benchmarks/readers.py only=shards

Each load is a fresh process with an empty cache, and includes the checks, the hash and the statistics. Memory is the
peak resident size, above that before loading.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from pydantic import BaseModel

from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into
from offline_rl.runs.tables import read_rows

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT), str(ROOT / "tests")]  # The tests have a writer for each format.
STEPS, SIDE = 200, 84


class Options(BaseModel, extra="forbid", use_attribute_docstrings=True):
    only: list[str] = ["readers", "shards"]
    """Which of the two."""
    shards: int = 20
    """Files in the folder, of 200 MB each."""


def make_log(episodes: int, camera: bool) -> list[dict[str, Any]]:
    rng, t = np.random.default_rng(0), np.arange(STEPS)
    waves = t[:, None, None, None] / 5 + np.arange(SIDE)[:, None, None] / 9 + np.arange(SIDE)[:, None] / 13 + [0, 1, 2]
    log = []
    for number in range(episodes):
        observations: dict = {"state": rng.standard_normal((STEPS, 17), np.float32)}
        observations |= {"top": np.uint8(127 + 120 * np.sin(waves + number))} if camera else {}
        success = (t == STEPS - 1) & (number % 2 == 0)
        actions = rng.uniform(-1, 1, (STEPS, 6)).astype(np.float32)
        log.append(dict(observations=observations, actions=actions, rewards=np.float32(success), terminals=success))
    return log


def load(dataset: str) -> None:
    import av  # noqa: F401 (Imports are not timed.)
    import h5py  # noqa: F401
    import jax
    import pyarrow.parquet  # noqa: F401

    import iql

    jax.devices()
    before, began = psutil.Process().memory_info().rss / 2**20, time.perf_counter()
    config = iql.Config(dataset=dataset)
    iql.load_data(config, iql.open_task(config, config.encoder is not None), None)
    status = Path("/proc/self/status").read_text()
    print(json.dumps([time.perf_counter() - began, int(status.split("VmHWM:")[1].split()[0]) / 1024 - before]))


def timed_load(dataset: str) -> str:
    command = [sys.executable, "-c", f"import readers; readers.load({dataset!r})"]
    environment = os.environ | dict(XDG_CACHE_HOME=os.path.abspath("cache"), PYTHONPATH=str(ROOT / "benchmarks"))
    output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    return "{:.2f} s, {:,.0f} MB".format(*json.loads(output.splitlines()[-1]))


def time_readers() -> None:
    import writers

    vectors = {".npz": writers.npz, "HDF5": writers.hdf5, "Folder of episodes": writers.folder, "CSV": writers.csv}
    vectors |= {"Parquet": writers.parquet, "robomimic": writers.robomimic, "d3rlpy": writers.d3rlpy}
    cameras = {"robomimic": writers.robomimic, "LeRobot v2.1": partial(writers.lerobot, version="v2.1")}
    for formats, episodes in (
        (vectors | {"LeRobot v3.0": writers.lerobot}, 200),
        (cameras | {"LeRobot v3.0": writers.lerobot}, 10),
    ):
        camera = formats.keys() >= cameras.keys()
        logs = [make_log(n, camera) for n in (episodes, 10 * episodes)]
        print(
            f"\n| {'A camera' if camera else 'Vectors'} | {episodes * STEPS:,} rows | {10 * episodes * STEPS:,} rows |"
        )
        for name, write in formats.items():
            cells = []
            for log in logs:
                with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                    cells.append(timed_load(dataset := write(log)))
                    cells[-1] += f"; again, {timed_load(dataset)}" if camera and "LeRobot" in name else ""
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def time_shards(n: int) -> None:
    """A row holds 100 numbers. The runs alternate, since the machine drifts."""
    rng, rows = np.random.default_rng(0), 500_000
    columns: dict = dict(
        observations=rng.standard_normal((rows, 92), np.float32), timeouts=np.arange(rows) % 1000 == 999
    )
    columns |= dict(actions=rng.uniform(-1, 1, (rows, 7)).astype(np.float32))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("folder").mkdir()
        for i in range(n):
            np.savez(f"folder/{i}.npz", **columns, rewards=rng.standard_normal(rows, np.float32))
        np.savez("tiny.npz", **{key: x[:2000] for key, x in columns.items()}, rewards=np.ones(2000))
        print("\n| Data | Updates per second | Peak memory, MB |")
        one, all_of_them = "dataset=folder/0.npz", "dataset=folder shard_interval=1000"
        for number, words in enumerate(["dataset=tiny.npz", one, all_of_them, all_of_them, one]):
            options = f"{words} max_steps=5000 log_interval=1000 save_dir=run{number}".split()
            process = psutil.Popen(
                [sys.executable, ROOT / "iql.py", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            most = 0
            while process.poll() is None:
                most = max(most, process.memory_info().rss)
                time.sleep(0.02)
            rate = median(float(row["steps_per_second"]) for row in read_rows(Path(f"run{number}/train.csv"))[1:])
            print(f"| `{words}` | {rate:.0f} | {most / 1e6:,.0f} |", flush=True)


def measure(arguments: list[str]) -> None:
    options = parse_into(arguments, Options)
    if "readers" in options.only:
        time_readers()
    if "shards" in options.only:
        time_shards(options.shards)


if __name__ == "__main__":
    sys.exit(run_tool(sys.argv[1:], measure, __doc__, Options))

"""Repeats the experiments of docs/results.md, and writes a report of each. Repeat the command to finish what is left.

    python benchmarks/results.py
    python benchmarks/results.py only=cube out=runs/results

All of them take about three hours on two cores. They need no download.
"""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from pydantic import BaseModel

from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into

ROOT = Path(__file__).resolve().parent.parent
SEEDS = "seed=0 seed=1 seed=2"
CUBE = "env_name=cube-single-play-singletask-v0 data_dir=rebuilt hidden_dims=[128,128,128,128]"
BEACON = "hidden_dims=[64,64] batch_size=64 max_steps=2000 eval_episodes=100"


class Options(BaseModel, extra="forbid", use_attribute_docstrings=True):
    only: list[Literal["cube", "chunks", "beacon", "builtin"]] = ["cube", "chunks", "beacon", "builtin"]
    """Which experiments."""
    out: Path = Path("runs/results")
    """Where the data, the runs and the reports go."""


def python(command: str) -> None:
    """Words that end in .py are files of this project."""
    words = [str(ROOT / word) if word.endswith(".py") else word for word in command.split()]
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # for the toy environments
    subprocess.run([sys.executable, *words], check=True, env=os.environ | {"PYTHONPATH": paths})


def rebuild_cube_data() -> None:
    if not Path("rebuilt/cube-single-play-v0-val.npz").exists():
        python("tools/collect.py cube-single-play-v0 episodes=300")


def cube() -> None:
    rebuild_cube_data()
    rates = [f"{name}:lr=1e-3" for name in ("fql", "ifql", "rebrac", "bc")]
    rates += [f"iql:{network}_lr=1e-3" for network in ("actor", "critic", "value")]
    rates += [f"{name}:tau=0.02" for name in ("fql", "ifql", "iql", "rebrac")]
    options = f"{CUBE} {' '.join(rates)} max_steps=40000 eval_interval=10000 eval_episodes=50"
    python(f"tools/sweep.py fql.py ifql.py iql.py rebrac.py bc.py {options} {SEEDS} save_dir=cube")


def chunks() -> None:
    rebuild_cube_data()
    options = f"{CUBE} recipe=qc alpha=300 lr=1e-3 tau=0.02 warmup_steps=999 max_steps=20000 eval_episodes=100"
    for variant in (
        "online_steps=5000 horizon_length=5 horizon_length=1",
        "online_steps=0 horizon_length=1 precision=bfloat16",
    ):
        python(f"tools/sweep.py fql.py {options} {variant} seed=0 seed=1 save_dir=chunks")


def record_beacon() -> None:
    """Clones a scripted controller, records the clone with noise, and saves that log as LeRobot and as robomimic."""
    sys.path.append(str(ROOT / "tests"))
    import writers

    env: Any = gym.make("toys:Beacon-v0").unwrapped
    rows = []
    for seed in range(4000):
        env.reset(seed=seed)
        if seed % 2:  # Episodes start far from the light, and spend most of their steps near it.
            env.position = env.light + np.random.default_rng(seed).normal(0, 0.2, 2)
        seen, action = env.observe(), np.clip(env.light - env.position, -0.4, 0.4)
        rows.append({"obs/top": seen["top"], "obs/state": seen["state"], "actions": action, "episode": seed})
    scripted: dict = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    np.savez("scripted.npz", **scripted)
    python(f"bc.py dataset=scripted.npz env_name=toys:Beacon-v0 encoder=impala_debug {BEACON} save_dir=teacher")
    if not Path("recorded.npz").exists():
        python("tools/collect.py teacher episodes=500 noise=0.6")

    episodes = {key: np.split(column, 500) for key, column in np.load("recorded.npz").items()}
    log = [
        dict(
            observations={part: episodes[f"observations/{part}"][k] for part in ("state", "top")},
            actions=np.float32(episodes["actions"][k]),
            rewards=np.float32(episodes["rewards"][k]),
            terminals=episodes["terminals"][k],
        )
        for k in range(500)
    ]
    writers.lerobot(log, "lerobot")
    writers.robomimic(log, "robomimic.hdf5", mode=0)


def beacon() -> None:
    if not Path("robomimic.hdf5").exists():
        record_beacon()
    lerobot, robomimic = (f"env_name=toys:Beacon-v0@{name}" for name in ("lerobot", "robomimic.hdf5"))
    for variant in (
        f"{lerobot} {robomimic} encoder=impala_debug",
        f"{lerobot} encoder=impala_debug observation_keys=top",
        f"{robomimic} observation_keys=state",
    ):
        python(f"tools/sweep.py bc.py fql.py {variant} {BEACON} discount=0.8 save_dir=beacon")


def builtin() -> None:
    python(f"tools/sweep.py bc.py cql.py fql.py ifql.py iql.py rebrac.py sac.py {SEEDS} save_dir=builtin")


def reproduce(arguments: list[str]) -> None:
    options = parse_into(arguments, Options)
    options.out.mkdir(parents=True, exist_ok=True)
    with chdir(options.out):
        for experiment in (cube, chunks, beacon, builtin):
            if (name := experiment.__name__) in options.only:
                experiment()
                python(f"tools/report.py {name} out=reports/{name} title={name}")


if __name__ == "__main__":
    sys.exit(run_tool(sys.argv[1:], reproduce, __doc__, Options))

"""What many tests need: small files, short runs and their logs."""

import csv
import importlib
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import toys  # noqa: F401 (registers the environments)

import iql
from offline_rl.options.parsing import parse
from offline_rl.replay.ring import Outcome
from offline_rl.runs.checkpoints import Checkpoint
from offline_rl.tasks.opening import open_task

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ["cql", "fql", "ifql", "iql", "rebrac", "sac"]
TINY = dict(hidden_dims=(8,), batch_size=8, eval_episodes=2)


def script(name):
    return importlib.import_module(name)


def save(path="data.npz", **arrays):
    np.savez(path, **arrays)
    return str(path)


def rollouts(env_name, episodes, seed=0):
    """Uniformly random episodes, in the own-file layout."""
    env, rows = gym.make(env_name), []
    env.action_space.seed(seed)
    for episode in range(episodes):
        observation, ended = env.reset(seed=seed + episode)[0], False
        while not ended:
            action = env.action_space.sample()
            successor, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, successor, terminated, truncated))
            observation, ended = successor, terminated or truncated
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = {}
    for key, column in zip(keys, zip(*rows, strict=True), strict=True):
        parts = column[0] if isinstance(column[0], dict) else {}
        arrays |= {f"{key}/{part}": np.array([x[part] for x in column]) for part in parts} or {key: np.array(column)}
    return arrays


def load(module=iql, **options):
    """The config, the data and what run.json would say of it, without training."""
    config = module.Config(**options)
    return config, *module.load_data(config, open_task(config, config.encoder is not None), None)


def transitions(config, scale, table, rows=None):
    """Every transition of a table, as the networks would get it."""
    batch = jax.jit(iql.gather, static_argnums=0)(config, scale, table, table.rows if rows is None else rows)
    return jax.tree.map(np.asarray, batch)


def read_log(run, kind="train", speed=False):
    with open(Path(run) / f"{kind}.csv") as file:
        rows = list(csv.DictReader(file))
    skipped = () if speed else ("steps_per_second", "seconds")
    return [{name: float(x) if x else None for name, x in row.items() if name not in skipped} for row in rows]


def columns(batch):
    """A row for each transition."""
    return np.column_stack([x.reshape(len(x), -1) for x in jax.tree.leaves(batch)])


def outcome(reward=0, ended=False, age=0, successor=(0,), observation=(0,)):
    """What a ring stores of one online step."""
    arrays = np.float32(successor), np.float32(observation)
    return Outcome(np.float32(reward), np.False_, np.bool_(ended), np.int32(age), *arrays, {})


def configured(module, *arguments):
    return module.Config(**parse(list(arguments), module.Config))


def arrays_of(run):
    return Checkpoint.read(run).arrays


def assert_same_arrays(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


def launch(*arguments, **variables):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | variables
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, stdout=pipe, stderr=pipe, text=True)


def words(options):
    return [f"{name}={value}" for name, value in options.items()]

"""Makes datasets: OGBench's cube data from its scripted oracles, or a trained policy's episodes.

    python tools/collect.py cube-single-play-v0                       # into rebuilt/, on all cores
    python tools/collect.py runs/mine out=mine.npz episodes=100 noise=0.1

docs/data.md gives the procedure and the layouts.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from scripts import load_policy
from tqdm import tqdm

from offline_rl.data.arrays import Arrays
from offline_rl.data.named import parts_of
from offline_rl.errors import InputError, did_you_mean
from offline_rl.options.cli import run_tool
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.options.parsing import parse_into
from offline_rl.simulators.making import make_env, prepare_rendering
from offline_rl.simulators.simulator import RECORDING, Simulator
from offline_rl.system import atomic_write
from offline_rl.tasks import ogbench
from offline_rl.tasks.opening import open_task


class Options(BaseModel, use_attribute_docstrings=True, extra="forbid", allow_inf_nan=False):
    out: str | None = Field(None, min_length=1)
    """For OGBench a folder (rebuilt), and for a run an .npz file (recorded.npz). Nothing is overwritten."""
    episodes: int | None = Field(None, ge=1)
    """Unset: as many as OGBench published, or 100 of a run. OGBench's validation file gets a tenth more."""
    seed: int = Field(0, ge=0)
    """Decides the data, whatever the number of cores."""
    noise: float = Field(0.0, ge=0)
    """For a run: σ of Gaussian noise on the actions, in units where the action box is ±1."""
    policy_seed: int | None = Field(None, ge=0)
    """For a run with several seeds: whose policy acts. Unset: the first."""
    script: str | None = None
    """For a run of a fork: the path of its script. Unset: the one that run.json names."""


# ---- OGBench's cube datasets -----------------------------------------------------------------------------------------

CUBES = {  # the published number of episodes, and the range of an episode's chance of stacking a cube on another
    "single": (1000, (0, 0)),
    "double": (1000, (0, 0.25)),
    "triple": (3000, (0.05, 0.35)),
    "quadruple": (5000, (0.1, 0.5)),
}
DATASETS = {
    f"{visual}cube-{size}-{kind}-v0": (f"{visual}cube-{size}-v0", size, kind)
    for visual in ("", "visual-")
    for size in CUBES
    for kind in ("play", "noisy")
}
LENGTH = 1001  # rows an episode: the last only holds the final observation


@cache
def cube_env(env_id: str) -> Any:
    """One for each worker process."""
    return make_env(f"ogbench:{env_id}", mode="data_collection", terminate_at_goal=False, max_episode_steps=-1)


def oracle_episode(name: str, seed: int, index: int) -> Arrays:
    """The oracle moves one cube after another to random places. It plans a path (play), or is disturbed (noisy)."""
    from ogbench.manipspace.oracles.markov.cube_markov import CubeMarkovOracle
    from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle

    env_id, size, kind = DATASETS[name]
    env, rng = cube_env(env_id), np.random.default_rng([seed, index])
    np.random.seed(rng.integers(2**32))  # The oracles draw from the global generator.
    observation, info = env.reset(seed=int(rng.integers(2**32)))
    p_stack, sigma = rng.uniform(*CUBES[size][1]), rng.uniform(0, 0.1) * np.array([1, 1, 1, 3, 10])
    play = kind == "play"
    oracle = (
        CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5) if play else CubeMarkovOracle(env=env, min_norm=0.4)
    )
    oracle.reset(observation, info)

    rows = []
    for _ in range(LENGTH):
        if play or rng.random() >= 0.1:
            action = np.clip(oracle.select_action(observation, info) + (0 if play else rng.normal(0, sigma)), -1, 1)
        else:
            action = rng.uniform(-1, 1, len(sigma))
        successor, *_, info = env.step(action)
        rows.append((observation, action, info["prev_qpos"], info["prev_qvel"]))
        observation = successor
        if oracle.done:
            oracle.reset(*env.unwrapped.set_new_target(p_stack=p_stack))
    arrays = columns(rows, "observations", "actions", "qpos", "qvel")
    arrays = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in arrays.items()}  # as published
    return arrays | {"terminals": np.arange(LENGTH) == LENGTH - 1}


def rebuild(name: str, options: Options) -> None:
    n, folder = options.episodes or CUBES[DATASETS[name][1]][0], Path(options.out or "rebuilt").expanduser()
    parts = {folder / f"{name}.npz": range(n), folder / f"{name}-val.npz": range(n, n + max(n // 10, 1))}
    ogbench.require_package()
    prepare(*parts)
    if name.startswith("visual"):
        prepare_rendering()
    files: dict[Path, Arrays] = {path: {} for path in parts}
    with ProcessPoolExecutor() as pool:
        for path, indices in parts.items():
            episodes = pool.map(partial(oracle_episode, name, options.seed), indices)
            for i, episode in enumerate(tqdm(episodes, path.name, len(indices), unit="episode", mininterval=1)):
                for key, x in episode.items():  # filled in place, so that images are held once
                    if i == 0:
                        files[path][key] = np.empty((len(indices) * LENGTH, *x.shape[1:]), x.dtype)
                    files[path][key][i * LENGTH : (i + 1) * LENGTH] = x
    for path, arrays in files.items():
        save(path, arrays)
    print(f"Train on it with env_name={name.replace('-v0', '-singletask-v0')} data_dir={folder}")


# ---- A trained policy's episodes -------------------------------------------------------------------------------------


def record(run: Path, options: Options) -> None:
    path, n = Path(options.out or "recorded.npz").expanduser(), options.episodes or 100
    if path.suffix.lower() != ".npz":
        raise InputError(f"out={path} must end in .npz.")
    _, policy = load_policy(run, options.policy_seed, options.script)
    config = Housekeeping.among(dict(policy.config) | dict(eval_episodes=n, video_episodes=0, online_steps=0))
    task = open_task(config, images=policy.config.encoder is not None)
    if task.blueprint is None:
        raise InputError(f"{run} was trained without a simulator, so there is nothing to record in.")
    prepare(path)

    rows, returns, simulator = [], [], Simulator(task.blueprint)
    box = simulator.box
    with simulator:
        for episode in tqdm(range(n), unit="episode", mininterval=1):
            rng = np.random.default_rng([options.seed, episode])
            observation, ended = simulator.reset(options.seed, RECORDING, episode), False
            policy.reset()
            while not ended:
                action = policy(observation).reshape(box.shape)
                if options.noise:
                    width = np.where(box.is_bounded(), box.high - box.low, 2)
                    action = (action + rng.normal(0, options.noise * width / 2)).clip(box.low, box.high)
                before = recorded(simulator, observation)
                observation, reward, terminated, ended = simulator.step(action)
                rows.append(
                    (before, action, reward, recorded(simulator, observation), terminated, ended and not terminated)
                )
            returns.append(sum(simulator.rewards))
    save(path, columns(rows, "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"))
    if simulator.layout.names != tuple(sorted(simulator.layout.names)):
        print(f"Train on it with observation_keys=[{','.join(simulator.layout.names)}]")
    print(f"Return in {config.env_name}: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {n} episodes.")


def recorded(simulator: Simulator, observation: Any) -> Any:
    """A dictionary's parts stay apart, as the environment gave them."""
    if not simulator.layout:
        return observation
    return {name: np.array(part) for name, part in parts_of(simulator.raw, simulator.layout.names).items()}


# ---- Files and the command line --------------------------------------------------------------------------------------


def columns(rows: list[tuple], *names: str) -> Arrays:
    arrays: Arrays = {}
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        if isinstance(values[0], dict):
            arrays |= {f"{name}/{part}": np.array([value[part] for value in values]) for part in values[0]}
        else:
            arrays[name] = np.array(values)
    return arrays


def prepare(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists. Choose another place with out=.")
        path.parent.mkdir(parents=True, exist_ok=True)


def save(path: Path, arrays: Any) -> None:
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)
    print(f"Wrote {len(arrays['actions']):,} rows to {path}")


def collect(arguments: list[str]) -> None:
    source, *words = arguments
    options = parse_into(words, Options)
    name, run = ogbench.dataset_name(source), Path(source).expanduser()
    if name in DATASETS:
        if unused := options.model_fields_set & {"noise", "policy_seed", "script"}:
            raise InputError(f"{min(unused)} is only for recording a run.")
        rebuild(name, options)
    elif run.exists():
        record(run, options)
    else:
        raise InputError(f"{source} is neither a run nor one of OGBench's cube datasets.{did_you_mean(name, DATASETS)}")


def main(arguments: list[str]) -> int:
    return run_tool(arguments or ["--help"], collect, __doc__, Options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

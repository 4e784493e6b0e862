"""Makes datasets: OGBench's cube data from its scripted oracles, or a trained policy's episodes.

    python tools/collect.py cube-single-play-v0                       # into rebuilt/, on all cores
    python tools/collect.py runs/mine out=mine.npz episodes=100 noise=0.1

docs/data.md gives the procedure and the layouts.
"""

import json
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from sweep import find_script, load
from sweep_jobs import SweepError, nearest
from tqdm import tqdm

from offline_rl.simulators.making import make_env

Arrays = dict[str, np.ndarray]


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
    return columns(rows, "observations", "actions", "qpos", "qvel") | {"terminals": np.arange(LENGTH) == LENGTH - 1}


def rebuild(name: str, options: Options) -> None:
    n, folder = options.episodes or CUBES[DATASETS[name][1]][0], Path(options.out or "rebuilt").expanduser()
    parts = {folder / f"{name}.npz": range(n), folder / f"{name}-val.npz": range(n, n + max(n // 10, 1))}
    prepare(*parts)
    if name.startswith("visual") and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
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
        raise SweepError(f"out={path} must end in .npz.")
    info = (run if run.is_dir() else run.parent.parent) / "run.json"  # a kept checkpoint lies in checkpoints/
    if not options.script and not info.is_file():
        raise SweepError(f"There is no {info} to name the script. Give script=.")
    script = load(find_script(options.script or json.loads(info.read_text())["script"]))
    try:
        policy = script.load_policy(run, options.policy_seed)
        config = policy.config.model_copy(update=dict(eval_episodes=n, video_episodes=0))
        task = script.open_task(config)
    except script.InputError as error:
        raise SweepError(str(error)) from None
    if task.make_env is None:
        raise SweepError(f"{run} was trained without a simulator, so there is nothing to record in.")
    prepare(path)

    rows, returns, simulator = [], [], script.Simulator(config, task)
    box = simulator.box
    with simulator.env:
        for episode in tqdm(range(n), unit="episode", mininterval=1):
            rng = np.random.default_rng([options.seed, episode])
            observation, ended = simulator.reset(options.seed, 2, episode), False  # 0 and 1 are a run's own streams
            policy.reset()
            while not ended:
                action = policy(observation).reshape(box.shape)
                if options.noise:
                    width = np.where(box.is_bounded(), box.high - box.low, 2)
                    action = (action + rng.normal(0, options.noise * width / 2)).clip(box.low, box.high)
                successor, terminated, ended = simulator.step(action)
                rows.append((observation, action, simulator.rewards[-1], successor, terminated, ended > terminated))
                observation = successor
            returns.append(sum(simulator.rewards))
    save(path, columns(rows, "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"))
    print(f"Return in {config.env_name}: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {n} episodes.")


# ---- Files and the command line --------------------------------------------------------------------------------------


def columns(rows: list[tuple], *names: str) -> Arrays:
    arrays = zip(names, map(np.array, zip(*rows, strict=True)), strict=True)
    return {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in arrays}


def prepare(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise SweepError(f"{path} exists. Choose another place with out=.")
        path.parent.mkdir(parents=True, exist_ok=True)


def save(path: Path, arrays: Any) -> None:
    with (unfinished := path.with_name(f".{path.name}.partial")).open("wb") as file:
        np.savez_compressed(file, **arrays)
    unfinished.replace(path)
    print(f"Wrote {len(arrays['actions']):,} rows to {path}")


def collect(arguments: list[str]) -> None:
    given = dict(x.split("=", 1) for x in arguments[1:] if "=" in x)
    if len(given) != len(arguments) - 1:
        raise SweepError("Give one dataset's name or one run, then options as name=value. --help lists them.")
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        name, message = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        hint = "" if name in Options.model_fields else nearest(name, Options.model_fields)
        raise SweepError(f"{name}={given[name]}: {message}.{hint}") from None
    name, run = re.sub(r"-singletask(-task\d)?", "", arguments[0]), Path(arguments[0]).expanduser()
    if name not in DATASETS and not run.exists():
        raise SweepError(
            f"{arguments[0]} is neither a run nor one of OGBench's cube datasets.{nearest(name, DATASETS)}"
        )
    if name in DATASETS and (unused := given.keys() & {"noise", "policy_seed", "script"}):
        raise SweepError(f"{min(unused)} is only for recording a run.")
    rebuild(name, options) if name in DATASETS else record(run, options)


def main(arguments: list[str]) -> int:
    if not arguments or {"-h", "--help"} & {*arguments}:
        print(__doc__, *(f"  {name}\n      {x.description}" for name, x in Options.model_fields.items()), sep="\n")
        return 0
    try:
        collect(arguments)
    except (SweepError, OSError, ImportError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

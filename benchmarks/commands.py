"""The command that makes each contestant run a row."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from rows import FRAME_STACK, PIXELS, Row

HERE = Path(__file__).resolve().parent
NEVER = 10**9
P_AUG = 0.5


class Contestant(NamedTuple):
    name: str  # "ours", or a peer
    path: Path = HERE.parent  # a checkout or, for d3rlpy, an interpreter
    precision: str = "float32"


class Plan(NamedTuple):
    """One process's work. Most are ended as soon as they have shown what is wanted of them."""

    steps: int = 10**8
    rate_interval: int = NEVER  # steps between rows of train.csv
    eval_interval: int = NEVER
    episodes: int = 0
    seed: int = 0
    n_seeds: int = 1
    launch: bool = False  # only the first update is wanted
    counted: bool = False  # A peer's first update is counted for an H100, and not run.


def command(row: Row, who: Contestant, plan: Plan, dataset: Path, folder: Path) -> list[str]:
    if who.name == "ours":
        return [sys.executable, str(who.path / f"{row.algorithm}.py"), *ours(row, who, plan, dataset, folder)]
    job = dict(peer=who.name, folder=str(folder), dataset=str(dataset), env_name=row.task.env_name, **plan._asdict())
    if who.name == "d3rlpy":
        job |= dict(algorithm=row.algorithm, hidden=list(row.hidden), batch=row.batch)  # type: ignore[arg-type]
        return [str(who.path), str(HERE / "peer.py"), json.dumps(job)]
    program = {"jax_corl": jax_corl, "unifloral": unifloral, "fql": fql, "qc": qc}[who.name]
    block, arguments = program(row, who.path, plan)
    return [sys.executable, str(HERE / "peer.py"), json.dumps(job | dict(block=block)), *arguments]


def ours(row: Row, who: Contestant, plan: Plan, dataset: Path, folder: Path) -> list[str]:
    offline, online = (0, plan.steps) if row.kind == "online" else (plan.steps, 0)
    options = dict(dataset=dataset, env_name=row.task.env_name, save_dir=folder, precision=who.precision)
    options |= dict(hidden_dims=str(list(row.hidden)), normalize_state="false", standardize_reward="false")
    if "recipe=" not in row.options:  # the published one, and not the one for own data
        options["recipe"] = {"cql": "jaxcql", "fql": "fql", "ifql": "fql"}.get(row.algorithm, "original")
    numbers = dict(max_steps=offline, online_steps=online, batch_size=row.batch, seed=plan.seed, n_seeds=plan.n_seeds)
    numbers |= dict(eval_interval=plan.eval_interval, eval_episodes=plan.episodes)
    if row.kind != "experiment":  # which logs and saves as usual
        numbers |= dict(log_interval=plan.rate_interval, save_interval=NEVER)
    if row.chunk > 1:
        numbers |= dict(horizon_length=row.chunk)
    if row.best_of:
        options |= dict(actor_type="best_of_n", num_samples=str(row.best_of))
    if plan.launch:
        numbers |= dict(keep_interval=1)
    pixels = f"encoder=impala_small frame_stack={FRAME_STACK} p_aug={P_AUG}" if row.task is PIXELS else ""
    given = [f"{name}={value}" for name, value in (options | numbers).items() if value is not None]
    return [*given, *pixels.split(), *row.options.split()]


# Each of these returns the updates in one pass of the peer's main loop, and its program with arguments.


def jax_corl(row: Row, path: Path, plan: Plan) -> tuple[int, list[str]]:
    block = 8  # its default
    options = f"seed={plan.seed} batch_size={row.batch} max_steps={plan.steps} n_jitted_updates={block}"
    options += f" eval_interval={max(plan.eval_interval, block)} eval_episodes={plan.episodes}"
    if row.algorithm == "iql":  # The other contestants have neither.
        options += " layer_norm=false normalize_reward=false"
    return block, [str(path / "algos" / f"{row.algorithm}.py"), *options.split()]


def unifloral(row: Row, path: Path, plan: Plan) -> tuple[int, list[str]]:
    updates = 2 if row.algorithm == "rebrac" else 1  # of the critics, in each of its steps
    # It scans from one evaluation to the next: by default 2500 steps, which is minutes on a CPU.
    length = plan.eval_interval if plan.episodes else min(plan.rate_interval // updates, 2500)
    options = f"--log --seed {plan.seed} --batch-size {row.batch} --num-updates {plan.steps} --eval-interval {length}"
    options += f" --eval-workers {plan.episodes or 1} --eval-final-episodes 0"
    return length * updates, [str(path / "algorithms" / f"{row.algorithm}.py"), *options.split()]


def fql(row: Row, path: Path, plan: Plan) -> tuple[int, list[str]]:
    offline, online = (0, plan.steps) if row.kind == "online" else (plan.steps, 0)
    options = f"--seed={plan.seed} --agent.batch_size={row.batch} --offline_steps={offline} --online_steps={online}"
    options += f" --env_name={row.task.env_name or 'random-singletask'} --eval_episodes={plan.episodes}"
    options += f" --eval_interval={plan.eval_interval if plan.episodes else 0}"
    if row.kind != "experiment":
        options += f" --log_interval={NEVER} --save_interval={NEVER}"
    if row.kind == "online" and row.algorithm == "sac":
        options += " --balanced_sampling=1"
    if row.task is PIXELS:
        options += f" --agent.encoder=impala_small --frame_stack={FRAME_STACK} --p_aug={P_AUG} --buffer_size=1"
    return 1, [str(path / "main.py"), f"--agent={path / 'agents' / row.algorithm}.py", *options.split()]


def qc(row: Row, path: Path, plan: Plan) -> tuple[int, list[str]]:
    """It grew out of the FQL repository, and takes the same options."""
    _, (program, _, *shared) = fql(row, path, plan)
    options = f"--horizon_length={row.chunk} --start_training={row.chunk}"
    if row.best_of:
        options += f" --agent.actor_type=best-of-n --agent.actor_num_samples={row.best_of}"
    return 1, [program, f"--agent={path / 'agents/acfql.py'}", *shared, *options.split()]

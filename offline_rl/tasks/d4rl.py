"""D4RL's tasks, from `d4rl_gymnasium`."""

from functools import partial
from pathlib import Path

import numpy as np

import d4rl_gymnasium
from offline_rl.data.files import open_file
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.system import hash_file
from offline_rl.tasks.task import Task, as_paid, with_simulator


def open_benchmark(options: Housekeeping, images: bool) -> Task:
    name = options.env_name or ""
    facts = d4rl_gymnasium.TASKS[name]
    task = Task(
        name,
        images,
        partial(load, name, options),
        score=lambda episode: d4rl_gymnasium.normalized_score(name, episode["return"]),
        training_reward=partial(kitchen_reward, name) if facts.family == "kitchen" else as_paid,
        caveat="" if options.legacy_simulator else facts.caveat or "",
    )
    return with_simulator(task, options, partial(d4rl_gymnasium.make, name, legacy=options.legacy_simulator))


def load(name: str, options: Housekeeping, origin: Origin) -> Recording:
    with as_input_error(f"Cannot load the data of {name}."):
        path = Path(options.dataset or d4rl_gymnasium.dataset_path(name, options.data_dir))
        with open_file(path) as file:
            required = ("observations", "actions", "rewards", "terminals")
            arrays, extras = file.read(file.find(required, ("timeouts", "next_observations")), options.extra_keys)
        ends = d4rl_gymnasium.episode_ends(name, arrays)
    return Recording(Steps.of(arrays, ends, extras), hash_file(path))


def kitchen_reward(name: str, reward: float, observation: np.ndarray) -> float:
    """The environment pays each subtask once, but the data pays on every step for each that is done."""
    from d4rl_gymnasium.kitchen import subtasks_done

    return float(len(subtasks_done(d4rl_gymnasium.TASKS[name].env_kwargs["subtasks"], observation)))

"""D4RL's tasks, from `d4rl_gymnasium`."""

from functools import partial

import numpy as np

import d4rl_gymnasium
from offline_rl.data.folders import Files
from offline_rl.data.observations import View
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.tasks.task import Task, as_paid, with_simulator


def open_benchmark(options: Housekeeping, images: bool) -> Task:
    name = options.env_name or ""
    facts = d4rl_gymnasium.TASKS[name]
    task = Task(
        name,
        View.of(options, images),
        score=lambda episode: d4rl_gymnasium.normalized_score(name, episode["return"]),
        training_reward=partial(kitchen_reward, name) if facts.family == "kitchen" else as_paid,
        caveat="" if options.legacy_simulator else facts.caveat or "",
    ).with_files(partial(find, name, options), partial(load, name, options))
    return with_simulator(task, options, partial(d4rl_gymnasium.make, name, legacy=options.legacy_simulator))


def find(name: str, options: Housekeeping) -> Files:
    with as_input_error(f"Cannot load the data of {name}."):
        return Files.at(options.dataset or d4rl_gymnasium.dataset_path(name, options.data_dir))


def load(name: str, options: Housekeeping, files: Files, origin: Origin) -> Recording:
    with as_input_error(f"Cannot load the data of {name}."), files.open() as file:
        required = ("observations", "actions", "rewards", "terminals")
        arrays, extras = file.read(file.find(required, ("timeouts", "next_observations")), options.extra_keys)
        ends = d4rl_gymnasium.episode_ends(name, arrays)
    ends[file.seams] = True
    return Recording(Steps.of(arrays, ends, extras), file.sha256(), source=str(files.path))


def kitchen_reward(name: str, reward: float, observation: np.ndarray) -> float:
    """The environment pays each subtask once, but the data pays on every step for each that is done."""
    from d4rl_gymnasium.kitchen import subtasks_done

    return float(len(subtasks_done(d4rl_gymnasium.TASKS[name].env_kwargs["subtasks"], observation)))

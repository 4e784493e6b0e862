"""The D4RL benchmark on today's MuJoCo: environments, datasets and reference scores.

Importing this package registers every name in `TASKS` with Gymnasium.
"""

from typing import Any

import gymnasium

from d4rl_gymnasium.datasets import episode_ends, load_dataset
from d4rl_gymnasium.download import DatasetError, dataset_path
from d4rl_gymnasium.legacy import LegacyEnv
from d4rl_gymnasium.tasks import TASKS, Task, find_task, normalized_score

__all__ = ["TASKS", "DatasetError", "Task", "dataset_path", "episode_ends", "load_dataset", "make", "normalized_score"]


def make(name: str, legacy: bool = False, **kwargs: Any) -> gymnasium.Env:
    """The task's environment, with its time limit. `legacy` runs the original `d4rl` and `gym`, in $D4RL_PYTHON."""
    task = find_task(name)
    if legacy:
        return gymnasium.wrappers.TimeLimit(LegacyEnv(name, **kwargs), task.horizon)
    return gymnasium.make(name, **kwargs)


for _name, _task in TASKS.items():
    gymnasium.register(
        _name,
        entry_point=f"d4rl_gymnasium.{_task.family}:{_task.env_class}",
        max_episode_steps=_task.horizon,
        kwargs=_task.env_kwargs,
    )

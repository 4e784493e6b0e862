"""Names that stand for the tasks of a published table."""

import itertools

from offline_rl.tasks.protocols import DOMAINS


def names(pattern: str, *parts: str) -> list[str]:
    return [pattern.format(*words) for words in itertools.product(*map(str.split, parts))]


D4RL = {
    "d4rl-locomotion": names("{}-{}-v2", "halfcheetah hopper walker2d", "medium medium-replay medium-expert"),
    "d4rl-antmaze": names("antmaze-{}-v2", "umaze umaze-diverse medium-play medium-diverse large-play large-diverse"),
    "d4rl-adroit": names("{}-{}-v1", "pen door hammer relocate", "human cloned expert"),
    "d4rl-maze2d": names("maze2d-{}-v1", "umaze medium large"),
    "d4rl-kitchen": names("kitchen-{}-v0", "complete partial mixed"),
}
OGBENCH = {  # the FQL paper's datasets, each with its default task
    "antmaze-large-navigate": 1, "antmaze-giant-navigate": 1, "humanoidmaze-medium-navigate": 1,
    "humanoidmaze-large-navigate": 1, "antsoccer-arena-navigate": 4, "cube-single-play": 2, "cube-double-play": 2,
    "scene-play": 2, "puzzle-3x3-play": 4, "puzzle-4x4-play": 4,
}  # fmt: skip
TASK_SETS = D4RL | {
    "d4rl": [task for tasks in D4RL.values() for task in tasks],
    "ogbench-default": [f"{data}-singletask-task{task}-v0" for data, task in OGBENCH.items()],
    "ogbench": names("{}-singletask-task{}-v0", " ".join(OGBENCH), "1 2 3 4 5"),
    "ogbench-visual": [f"visual-{data}-singletask-task1-v0" for data in OGBENCH if data.endswith("-play")],
    **{
        f"ogbench-{paper}": names("{}-singletask-task{}-v0", " ".join(DOMAINS[paper]), "1 2 3 4 5") for paper in DOMAINS
    },
}

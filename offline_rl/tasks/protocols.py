"""What two papers ask of every algorithm on OGBench: Q-chunking (qc), and Q-learning with adjoint matching (qam)."""

from typing import NamedTuple

from offline_rl.options.housekeeping import Settings
from offline_rl.tasks.names import TaskName, Verdict, borrowed

SOURCES = {"qc": "the Q-chunking paper (arXiv 2507.07969)", "qam": "ColinQiyangLi/qam"}
MANIPULATION = ["scene-play", "puzzle-3x3-play", "cube-double-play", "cube-triple-play", "cube-quadruple-play"]
MAZES = ["antmaze-large", "antmaze-giant", "humanoidmaze-medium", "humanoidmaze-large"]
DOMAINS = {"qc": MANIPULATION, "qam": [*MANIPULATION, "puzzle-4x4-play", *(f"{maze}-navigate" for maze in MAZES)]}
ONLINE_STEPS = {"qc": 1_000_000, "qam": 500_000}
NEAREST = {"cube-single": "cube-double", "antsoccer-arena": "antmaze-large"}


class Protocol(NamedTuple):
    settings: Settings
    row: str  # the environment, or the nearest that the paper has
    source: str | None


def protocol(recipe: str, task: TaskName) -> Protocol:
    """The schedule, the rewards and the data of a task. Outside the paper's kind of task there are none."""
    if task.benchmark != "ogbench" or (recipe == "qc" and task.family == "navigation"):
        return Protocol(dict(reward_bias=-1) if task.family == "antmaze" else {}, "cube-double", None)
    rows = [domain.rpartition("-")[0] for domain in DOMAINS[recipe]]
    row = task.domain.rpartition("-")[0]
    row = row if row in rows else NEAREST.get(task.row, task.row)
    row = row if row in rows else "puzzle-3x3"
    exact = task.domain in DOMAINS[recipe] and not task.visual

    settings: Settings = dict(online_steps=ONLINE_STEPS[recipe], warmup_steps=4999, discount=0.99)
    if row.startswith(("scene", "puzzle")):
        settings["sparse_reward"] = True
    if exact and row in ("cube-quadruple", "puzzle-4x4"):  # the 100M sets
        settings["shard_interval"] = 1000
    if recipe == "qam":
        settings["eval_interval"] = 50_000
        if task.family == "navigation":
            settings |= dict(horizon_length=1, discount=0.99 if row == "antmaze-large" else 0.995)
        if row.startswith("humanoid"):
            settings["q_pessimism"] = 0
    return Protocol(settings, row, Verdict(SOURCES[recipe]) if exact else borrowed(row, SOURCES[recipe]))

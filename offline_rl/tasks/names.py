"""Tells what kind of task a name stands for, without opening it."""

import re
from typing import Literal, NamedTuple

import gymnasium as gym

import d4rl_gymnasium

OGBENCH_NAME = r"(visual-)?(.+)-(navigate|stitch|explore|play|noisy)-singletask(-task\d)?-v0"
OGBENCH_ROWS = {  # the environments that papers tune on, and the environments that each stands for
    "antmaze-giant": "(ant|point)maze-giant", "antmaze-large": "(ant|point)maze-.+",
    "humanoidmaze-medium": "humanoidmaze-medium", "humanoidmaze-large": "humanoidmaze-.+",
    "antsoccer-arena": "antsoccer-.+", "scene": "scene",
    "cube-single": "cube-single", "cube-double": "cube-double", "cube-triple": "cube-.+",
    "puzzle-3x3": "puzzle-3x3", "puzzle-4x4": "puzzle-.+",
}  # fmt: skip


class TaskName(NamedTuple):
    """What a script needs to know to choose a task's settings."""

    benchmark: Literal["builtin", "d4rl", "ogbench", "minari", "gymnasium", "file"]
    family: str = ""  # D4RL: locomotion, antmaze, adroit, maze2d or kitchen. OGBench: navigation or manipulation.
    row: str = ""  # its name in the tables of settings; in OGBench, that of the nearest environment that has any
    visual: bool = False
    exact: bool = True  # whether `row` is this very dataset
    domain: str = ""  # OGBench's environment and kind of data, such as cube-quadruple-play

    @property
    def own_data(self) -> bool:
        """Whether it has data in unknown units, for which no settings are published."""
        return self.benchmark in ("file", "minari")


def identify(env_name: str | None, dataset: str | None) -> TaskName:
    """The kind of task that these two options stand for."""
    if dataset is None and env_name in (None, "Pendulum-v1"):
        return TaskName("builtin")
    name = env_name or ""
    if name in d4rl_gymnasium.TASKS:
        return TaskName("d4rl", d4rl_gymnasium.TASKS[name].family, name.rpartition("-")[0])
    if match := re.fullmatch(OGBENCH_NAME, name):
        visual, env, kind, _ = match.groups()
        for row, pattern in OGBENCH_ROWS.items():
            if re.fullmatch(pattern, env):
                family = "manipulation" if kind in ("play", "noisy") else "navigation"
                tuned_on_pixels = family == "manipulation" and row != "cube-triple"
                exact = env == row and kind in ("navigate", "play") and (tuned_on_pixels or not visual)
                return TaskName("ogbench", family, row, bool(visual), exact, f"{env}-{kind}")
    if dataset is not None:
        return TaskName("file")
    return TaskName("gymnasium" if is_environment(name) else "minari")


def is_environment(name: str) -> bool:
    """Gymnasium's own, or `module:Name-v0`. With :// it is the address of a Minari dataset."""
    return name in gym.registry or (":" in name and "://" not in name)


class Verdict(str):
    """A source of settings that already says whether they were published for this very task."""


def borrowed(row: str, source: str) -> Verdict:
    """For `published` to return as its source, when it takes the settings of `row` for another task."""
    return Verdict(f"none are published for this task; the nearest are those of {row}, from {source}")


FQL_PAPER = "the FQL paper (arXiv 2502.02538)"


def tuned_by(task: TaskName) -> str:
    """Who published the usual baselines' settings for an OGBench environment."""
    return "chongyi-zheng/value-flows" if task.row == "cube-triple" else FQL_PAPER

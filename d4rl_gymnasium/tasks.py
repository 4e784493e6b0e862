"""The D4RL names, with each one's file, horizon and reference returns."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

KITCHEN_CAVEAT = (
    "Kitchen is approximate: about 1% of steps against the furniture differ from D4RL's simulator, by up to 0.01, "
    "and no trained policy has been compared in both."
)


@dataclass(frozen=True)
class Task:
    family: str
    """locomotion, antmaze, maze2d, adroit or kitchen; also the module that holds the environment."""
    env_class: str
    file: str
    """The dataset's path on D4RL's host."""
    horizon: int
    reference_returns: tuple[float, float]
    """The returns that score 0 and 100."""
    observation_size: int
    action_size: int
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    caveat: str | None = None
    """What remains approximate, to be shown beside the score."""


def _locomotion() -> Iterator[tuple[str, Task]]:
    for robot, returns, sizes in [
        ("HalfCheetah", (-280.178953, 12135.0), (17, 6)),
        ("Hopper", (-20.272305, 3234.3), (11, 3)),
        ("Walker2d", (1.629008, 4592.3), (17, 6)),
        ("Ant", (-325.6, 3879.7), (111, 8)),
    ]:
        for data in ["random", "medium", "expert", "medium-replay", "full-replay", "medium-expert"]:
            file = f"gym_mujoco_v2/{robot.lower()}_{data.replace('-', '_')}-v2.hdf5"
            yield f"{robot.lower()}-{data}-v2", Task("locomotion", robot, file, 1000, returns, *sizes)


def _antmaze() -> Iterator[tuple[str, Task]]:
    for maze, data, stem, multistart, multigoal, horizon in [
        ("umaze", "", "u-maze", False, False, 700),
        ("umaze", "-diverse", "u-maze", True, True, 700),
        ("medium", "-play", "big-maze", True, False, 1000),
        ("medium", "-diverse", "big-maze", True, True, 1000),
        ("large", "-play", "hardest-maze", True, False, 1000),
        ("large", "-diverse", "hardest-maze", True, True, 1000),
    ]:
        file = f"ant_maze_v2/Ant_maze_{stem}_noisy_multistart_{multistart}_multigoal_{multigoal}_sparse_fixed.hdf5"
        yield f"antmaze-{maze}{data}-v2", Task("antmaze", "AntMaze", file, horizon, (0.0, 1.0), 29, 8, {"maze": maze})


def _maze2d() -> Iterator[tuple[str, Task]]:
    for maze, dense, horizon, returns in [
        ("umaze", False, 300, (23.85, 161.86)),
        ("medium", False, 600, (13.13, 277.39)),
        ("large", False, 800, (6.7, 273.99)),
        ("umaze", True, 300, (68.537689, 193.66285642381482)),
        ("medium", True, 600, (44.264742, 297.4552547777125)),
        ("large", True, 800, (30.569041, 303.4857382709002)),
    ]:
        name = f"maze2d-{maze}{'-dense' if dense else ''}-v1"
        file = f"maze2d/maze2d-{maze}-{'dense' if dense else 'sparse'}-v1.hdf5"
        yield name, Task("maze2d", "Maze2d", file, horizon, returns, 4, 2, {"maze": maze, "dense": dense})


def _adroit() -> Iterator[tuple[str, Task]]:
    for scene, horizon, returns, sizes in [
        ("Pen", 100, (96.262799, 3076.8331017826877), (45, 24)),
        ("Door", 200, (-56.512833, 2880.5693087298737), (39, 28)),
        ("Hammer", 200, (-274.856578, 12794.134825156867), (46, 26)),
        ("Relocate", 200, (-6.425911, 4233.877797728884), (39, 30)),
    ]:
        for data in ["human", "cloned", "expert"]:
            name = f"{scene.lower()}-{data}-v1"
            yield name, Task("adroit", scene, f"hand_dapg_v1/{name}.hdf5", horizon, returns, *sizes)


def _kitchen() -> Iterator[tuple[str, Task]]:
    for data, stem, fourth in [
        ("complete", "mini_kitchen_microwave_kettle_light_slider", "slide cabinet"),
        ("partial", "kitchen_microwave_kettle_light_slider", "slide cabinet"),
        ("mixed", "kitchen_microwave_kettle_bottomburner_light", "bottom burner"),
    ]:
        kwargs = {"subtasks": ("microwave", "kettle", "light switch", fourth)}
        task = Task("kitchen", "Kitchen", f"kitchen/{stem}-v0.hdf5", 280, (0.0, 4.0), 60, 9, kwargs, KITCHEN_CAVEAT)
        yield f"kitchen-{data}-v0", task


TASKS: dict[str, Task] = dict([*_locomotion(), *_antmaze(), *_maze2d(), *_adroit(), *_kitchen()])


def find_task(name: str) -> Task:
    if name not in TASKS:
        nearest = difflib.get_close_matches(name, TASKS, n=1, cutoff=0)[0]
        raise ValueError(f"Unknown D4RL task {name!r}. The nearest name is {nearest!r}.")
    return TASKS[name]


def normalized_score(name: str, episode_return: float) -> float:
    """The score that papers report: 0 for D4RL's random policy, 100 for its expert."""
    low, high = find_task(name).reference_returns
    return 100 * (float(episode_return) - low) / (high - low)

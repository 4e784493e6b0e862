"""The three layouts that antmaze and maze2d share."""

from typing import Any

import mujoco
import numpy as np

LAYOUTS = {
    "umaze": """
        #####
        #...#
        ###.#
        #...#
        #####""",
    "medium": """
        ########
        #..##..#
        #..#...#
        ##...###
        #..#...#
        #.#..#.#
        #...#..#
        ########""",
    "large": """
        ############
        #....#.....#
        #.##.#.#.#.#
        #......#...#
        #.####.###.#
        #..#.#.....#
        ##.#.#.#.###
        #..#...#...#
        ############""",
}


def cells(maze: str, kind: str) -> np.ndarray:
    """The (row, column) of each wall ("#") or free cell (".")."""
    return np.argwhere(np.array([list(row) for row in LAYOUTS[maze].split()]) == kind)


def add_walls(spec: mujoco.MjSpec, centers: np.ndarray, z: float, half_size: list[float]) -> None:
    for x, y in centers:
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX, pos=[x, y, z], size=half_size, conaffinity=1, rgba=[0.7, 0.5, 0.3, 1]
        )


def add_goal_marker(spec: mujoco.MjSpec, position: list[float], radius: float) -> None:
    spec.worldbody.add_site(name="goal", pos=position, size=[radius] * 3, rgba=[0.9, 0.1, 0.1, 1])


def overhead_camera(walls: np.ndarray) -> dict[str, Any]:
    low, high = walls.min(axis=0), walls.max(axis=0)
    lookat = np.append((low + high) / 2, 0)
    return {"lookat": lookat, "distance": 1.7 * (high - low).max(), "elevation": -90.0, "azimuth": 90.0}

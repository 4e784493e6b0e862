"""Films episodes as MP4 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.errors import as_input_error
from offline_rl.simulators.making import RENDERING_HELP
from offline_rl.simulators.simulator import Blueprint, Simulator
from offline_rl.simulators.workers import Group, Outcome
from offline_rl.system import environment


class Camera(Group):
    """One simulator, which renders every `frame_skip`-th step and the last."""

    def __init__(self, blueprint: Blueprint, frame_skip: int) -> None:
        super().__init__(blueprint)
        self.frame_skip = frame_skip
        with as_input_error(f"{blueprint.name} cannot be filmed. {RENDERING_HELP}"):
            self.simulator = self.simulators[0] = Simulator(blueprint, render_mode="rgb_array")
            self.simulator.reset(0)
            if np.asarray(self.simulator.env.render()).ndim != 3:
                raise ValueError("it renders no image")

    @contextmanager
    def recording(self, file: Path) -> Iterator[None]:
        import imageio.v2 as imageio

        file.parent.mkdir(exist_ok=True)
        fps = max((self.simulator.env.metadata.get("render_fps") or 30) / self.frame_skip, 1)
        # Without this variable imageio forks Python, which JAX's threads make unsafe.
        with (
            environment(IMAGEIO_FFMPEG_NO_PREVENT_SIGINT="1"),
            imageio.get_writer(file.absolute(), fps=fps, macro_block_size=2) as writer,
        ):
            self.writer: Any = writer
            yield

    def step(self, number: int, action: np.ndarray) -> Outcome:
        observation, episode = super().step(number, action)
        if episode or (len(self.simulator.rewards) - 1) % self.frame_skip == 0:
            self.writer.append_data(self.simulator.env.render())
        return observation, episode

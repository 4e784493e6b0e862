"""A task as a script sees it, whatever benchmark or file it comes from."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from offline_rl.data.folders import Files
from offline_rl.data.frames import check_images
from offline_rl.data.named import Layout, parts_of, vectors_of
from offline_rl.data.observations import View
from offline_rl.data.plausibility import require_a_reward
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.simulator import Blueprint, Simulator

type Loader = Callable[[Origin], Recording]

PROBE_STEPS = 10_000  # for an environment that declares no time limit to end an episode by itself


def no_score(episode: dict[str, float]) -> None:
    return None


def as_paid(reward: float, observation: np.ndarray) -> float:
    return reward


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    view: View
    load: Loader | None = None  # None: there is no data
    blueprint: Blueprint | None = None  # None: there is no simulator
    score: Callable[[dict[str, float]], float | None] = no_score  # the benchmark's 0-100 figure for the mean episode
    training_reward: Callable[[float, np.ndarray], float] = as_paid  # what the data would say of a simulated step
    caveat: str = ""  # to be shown beside the score
    width: int = 100  # how many copies of the environment an evaluation may hold
    shards: Callable[[], list[Loader]] | None = None  # a loader for each file, if the data is in files

    given_bounds: tuple[Sequence[float], Sequence[float]] = (), ()  # action_low and action_high

    # These come from the simulator. Without one, they are as in the data.
    observation_shape: tuple[int, ...] | None = None
    action_box: gym.spaces.Box | None = None
    layout: Layout = Layout()
    own_orders: Sequence[tuple[str, ...]] = ()  # in which the environment lists a dictionary's parts
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # one step's, if the run goes online
    self_contained: bool = False  # whether copies of it may be stepped in other processes
    versions: dict[str, str] = dataclasses.field(default_factory=dict)  # of packages in another interpreter

    @property
    def images(self) -> bool:
        return self.view.images

    def with_files(self, find: Callable[[], Files], load: Callable[[Files, Origin], Recording]) -> Task:
        """`find` may download them, so it is called only if they are needed."""
        return dataclasses.replace(
            self,
            load=lambda origin: load(find(), origin),
            shards=lambda: [partial(load, file) for file in find().one_by_one()],
        )

    def recordings(self, options: Housekeeping, origin: Origin) -> Iterator[Recording]:
        """All the data at once or, with shard_interval, each file in turn, from the same origin."""
        if not (options.shard_interval and self.shards):
            yield self.read(origin)
            return
        rewarded = False
        for load in tqdm(self.shards(), "Checking and measuring", unit="file", delay=2, leave=False):
            recording = self.read(origin, load)
            origin, rewarded = recording.steps.origin, rewarded or bool(recording.steps.rewards.any())
            yield recording
        require_a_reward(rewarded, options, options.dataset or self.name)

    def read(self, origin: Origin, load: Loader | None = None) -> Recording:
        """The data, or one of `shards`, checked against the simulator, with its observations measured from `origin`."""
        load = load or self.load
        assert load
        recording = load(origin)
        for steps in filter(None, (recording.steps, recording.validation)):
            self.require_same_parts(steps, recording.source)
            shape, action_size = vectors_of(steps.observations).shape[1:], steps.actions.shape[1]
            expected = self.observation_shape or shape
            if shape not in (expected, (np.prod(expected),)):
                raise InputError(f"The data's observations have the shape {shape}, but {self.name}'s have {expected}.")
            if self.action_box is not None and action_size != self.action_box.low.size:
                raise InputError(
                    f"The data's actions have {action_size} numbers, but {self.name}'s have {self.action_box.low.size}."
                )
            if not steps.layout.is_split:
                check_images(self.images, expected)
            # A checkpoint's origin may be for other observations, which the survey will report.
            fits = np.shape(0 if origin is None else origin) in ((), expected)
            steps.convert_observations(expected, self.images, origin if fits else None)
        return recording

    def require_same_parts(self, steps: Steps, source: str) -> None:
        """Where only one of the data and the simulator names its parts, their order must be beyond doubt."""
        ours, theirs, chosen = steps.layout, self.layout, self.view.keys or self.view.literal
        if self.observation_shape is None:
            return
        if ((ours and theirs) or ours.is_split or theirs.is_split) and not ours.fits(theirs):
            raise InputError(
                f"The data has {ours or 'one array'}, but {self.name} has {theirs or 'one array'}. "
                "observation_keys chooses among named parts, and image_size makes frames equal."
            )
        if self.view.keys and not (ours or theirs):
            raise InputError("observation_keys is for observations that have named parts, and these are arrays.")
        if len(ours.names) > 1 and not theirs and not chosen:
            raise InputError(
                f"{self.name} gives one array, and {source} has the parts {', '.join(ours.names)}. "
                "Give their order in that array, with observation_keys."
            )
        if ours or chosen:
            return
        for order in self.own_orders:
            if order != theirs.names:
                raise InputError(
                    f"{source} is ambiguous: {self.name} gives a dictionary, whose parts the file may join in the "
                    f"environment's order, observation_keys=[{','.join(order)}], or by name, "
                    f"observation_keys=[{','.join(theirs.names)}]. Give the one that is true."
                )


def with_simulator(task: Task, options: Housekeeping, make: Callable[..., gym.Env]) -> Task:
    """Makes and tries the environment, so that what is wrong with it shows before training."""
    blueprint = Blueprint(task.name, make, options.max_traj_length, task.view)
    with Simulator(blueprint) as simulator:
        box, observation = continuous(simulator.box, task.name), simulator.reset(0)
        if not simulator.layout.is_split:
            check_images(task.images, observation.shape)
        if not (simulator.layout or options.dataset):
            parts_of(observation, options.observation_keys)
        ended = simulator.step(np.zeros(box.shape)).ended
        extras = simulator.extras(options.extra_keys) if options.online_steps else {}
        if not ended and not simulator.has_time_limit and options.eval_episodes + options.video_episodes:
            require_an_end(simulator)
        versions = simulator.env.get_wrapper_attr("versions")() if options.legacy_simulator else {}
    return dataclasses.replace(
        task,
        blueprint=blueprint,
        observation_shape=vectors_of(observation).shape,
        action_box=box,
        layout=simulator.layout,
        own_orders=simulator.own_orders,
        self_contained=simulator.is_self_contained,
        extras={key: np.zeros_like(x) for key, x in extras.items()},
        versions=versions,
    )


def continuous(space: Any, name: str) -> gym.spaces.Box:
    if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise InputError(f"{name} has the actions {space}. Only continuous (Box) actions are supported, not discrete.")
    return space


def require_an_end(simulator: Simulator) -> None:
    for _ in range(PROBE_STEPS):
        if simulator.step(simulator.box.sample()).ended:
            return
    raise InputError(
        f"{simulator.blueprint.name} has no time limit, and did not end an episode in {PROBE_STEPS:,} random steps. "
        "Set max_traj_length, so that evaluations end."
    )

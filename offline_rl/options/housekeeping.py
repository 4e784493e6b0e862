"""The options that say what a run trains on, for how long, and what it reports."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from offline_rl.options.parsing import explained

type Settings = dict[str, Any]

PathText = Annotated[str, Field(min_length=1), BeforeValidator(lambda x: x and os.path.expanduser(str(x)))]
Bounds = Annotated[tuple[float, ...], BeforeValidator(lambda x: () if x is None else np.ravel(x).tolist())]

# What a run reports, and where, has no effect on its weights. So these may change when it resumes.
REPORTING = {
    "n_jitted_updates", "data_dir", "debug", "allow_outliers", "eval_interval", "eval_episodes", "video_episodes",
    "video_frame_skip", "save_dir", "log_interval", "save_interval", "keep_interval", "wandb", "project", "run_group",
}  # fmt: skip


class Housekeeping(BaseModel, use_attribute_docstrings=True):
    """The base of a script's Config. The library reads only these options."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="strings")

    env_name: str | None = Field(None, min_length=1)
    """A D4RL, OGBench, Minari or Gymnasium name. With no dataset either: the built-in pendulum task."""
    dataset: PathText | None = None
    """Your own data: .npz, HDF5, robomimic, LeRobot, d3rlpy, Minari, CSV or Parquet, or a folder or glob of files."""
    shard_interval: PositiveInt | None = None
    """Hold one file of a folder on the device, and move to the next every this many updates (online: steps)."""
    data_dir: PathText | None = None
    """Where benchmark data is kept. Unset: the benchmark's own cache."""
    observation_keys: tuple[str, ...] | None = Field(None, min_length=1)
    """Which parts of a dictionary observation to use, and their order. Unset: all, by sorted name."""
    action_key: str | None = Field(None, min_length=1)
    """The data's column of actions, or several with commas. Unset: found by its name."""
    reward_key: str | None = Field(None, min_length=1)
    """The data's column of rewards. Unset: found by its name."""
    dones_are: Literal["terminals", "timeouts", "both"] | None = None
    """What the data's dones mean, where nothing else tells. With both, they are time limits in the longest episodes."""
    robomimic_mask: str | None = Field(None, min_length=1)
    """Train on the episodes under this mask, such as better. Unset: all. Its _valid mask is held out."""
    image_size: int | None = Field(None, ge=1, le=4096)
    """Resize frames to this many pixels a side, in the data, the simulator and the policy alike."""
    action_low: Bounds = ()
    """The actions' lower bound, where no environment gives one: a number, or one for each. Unset: the data's least."""
    action_high: Bounds = ()
    """The same for the upper bound."""
    extra_keys: tuple[str, ...] = ()
    """Further arrays with a row per step, which reach the losses as batch.extras[name]."""
    allow_outliers: bool = False
    """Accept a file whose values look like glitches or padding."""
    literal_data: bool = False
    """Read only a file's standard keys, as they are stored, and infer nothing. Runs begun by release 0.1 have this."""
    max_traj_length: PositiveInt | None = None
    """Cut simulated episodes at this many steps. Unset: only the environment ends them."""
    legacy_simulator: bool = False
    """Run a D4RL task in the original d4rl and gym packages, in the interpreter that D4RL_PYTHON names."""

    max_steps: int = Field(1_000_000, ge=0, le=10**9)
    """Offline updates."""
    online_steps: int = Field(0, ge=0, le=10**9)
    """Environment steps after the offline updates."""
    n_jitted_updates: PositiveInt = 100
    """Offline updates per compiled call. It never changes a result."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the weights, the batches and the environments, but not the choice of data."""
    n_seeds: PositiveInt = 1
    """Train seed, seed + 1, ... together."""
    debug: bool = False
    """Train one seed with nothing compiled, so that print, float(x) and breakpoint() work inside a loss."""

    eval_interval: PositiveInt = 10_000
    """Steps between evaluations. The last step of each phase is always logged, saved and evaluated."""
    eval_episodes: int = Field(10, ge=0)
    """Episodes per evaluation and seed. 0: none."""
    video_episodes: int = Field(0, ge=0)
    """Further episodes per evaluation, recorded as MP4 files and not scored."""
    video_frame_skip: PositiveInt = 3
    """Record every this many steps."""

    save_dir: PathText | None = None
    """The run's directory. Repeat a command to resume it. Unset: a new one under runs/."""
    log_interval: PositiveInt = 5000
    """Steps between rows of train.csv."""
    save_interval: PositiveInt = 100_000
    """Steps between checkpoints. One is also written before each evaluation, and every five minutes."""
    keep_interval: PositiveInt | None = None
    """Also keep the weights of every this many steps, in checkpoints/."""
    restore_path: PathText | None = None
    """Start from the weights and options of this run directory or kept checkpoint."""
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    """Weights & Biases logging. Only online uploads anything."""
    project: str = "offline-rl-jax"
    """The W&B project."""
    run_group: str = ""
    """A label for related runs, and their W&B group."""

    schedules: ClassVar[dict[str, str]] = {}
    """Options that stretch over a phase, each with that phase's length: max_steps or online_steps."""
    fixed_by_weights: ClassVar[set[str]] = set()
    """Options that trained weights depend on, though their shapes do not show it."""
    learns_values: ClassVar[bool] = True
    """Whether the algorithm needs rewards, and true ends told from time limits."""

    _given: Settings = {}  # what the user set
    _unmet: tuple[str, ...] = ()  # what is wrong with them, unless `train` is handed arrays
    _origin: str = ""  # where the settings come from, in words
    _replaced: Settings = {}  # for each option that the user chose, the value that the task would have had

    @classmethod
    def exactly(cls, **values: Any) -> Self:
        """These values and the plain defaults, with no recipe or task's settings in between."""
        config = cls.__new__(cls)
        with explained(cls, values):
            BaseModel.__init__(config, **values)
        return config

    @staticmethod
    def among(options: Mapping[str, Any]) -> Housekeeping:
        """The housekeeping among any script's options."""
        return Housekeeping.exactly(**{name: x for name, x in options.items() if name in Housekeeping.model_fields})

    def with_options(self, **changes: Any) -> Self:
        """As if these had been given too."""
        return type(self)(**self._given | changes)

    def conflicts(self) -> dict[str, Any]:
        """An algorithm's contradictory options: each message, and whether it applies."""
        return {}

    @property
    def total_steps(self) -> int:
        return self.max_steps + self.online_steps

    @property
    def seeds(self) -> list[int]:
        return [(self.seed + i) % 2**32 for i in range(self.n_seeds)]

    @property
    def uses_simulator(self) -> bool:
        return bool(self.eval_episodes or self.video_episodes or self.online_steps)

"""Decides each option's value: the defaults < the task's settings < an earlier run's < those that the user gave."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from offline_rl.errors import InputError, refuse
from offline_rl.options.housekeeping import REPORTING, Housekeeping, Settings
from offline_rl.runs.checkpoints import FILE_NAME, Checkpoint
from offline_rl.tasks.names import TaskName, Verdict, borrowed, identify


class Sourced(NamedTuple):
    """Settings, and a sentence on where they come from."""

    settings: Settings
    origin: str


type Lookup = Callable[[Settings], Sourced]  # a task's settings, given the options that the user set


def describe(task: TaskName, recipe: str, source: str | None, taken: Settings, given: Settings, tune_first: str) -> str:
    """The sentence that a run prints on its settings. `source` is what the script's `published` says of `taken`."""
    if recipe == "tuned":
        source = source or f"the script's defaults for own data. To do better, tune {tune_first} first"
    elif source is None:
        source = f"none are published for this task and recipe, so tune {tune_first} first"
    elif not task.exact and not isinstance(source, Verdict):
        source = borrowed(task.row, source)
    listed = ", ".join(f"{name}={value}" for name, value in taken.items() if name not in {*given, "recipe"})
    return f"recipe {recipe}; {source}" + (f" ({listed})" if listed else "")


def resolve(config: Housekeeping, given: Settings, lookup: Lookup) -> None:
    """Fills in a new `config`, or raises an InputError that names the options at fault."""
    model = type(config)
    given = model.exactly(**given).model_dump(exclude_unset=True)
    typed = dict(given)
    if given.get("debug"):
        given["n_seeds"] = 1
    resumed = None
    if given.get("save_dir") and Path(given["save_dir"], FILE_NAME).exists():
        resumed = Checkpoint.read(given["save_dir"], arrays=False)

    if not given.get("restore_path"):
        settings, origin = resumed_settings(model, given, lookup, resumed) if resumed else lookup(given)
        if stray := settings.keys() - model.model_fields.keys():
            raise InputError(f"The script's RECIPES or `published` sets {min(stray)}, which is not one of its options.")
        usual = model.exactly(**settings)
    else:
        if resumed:  # It needs its source no longer.
            settings, origin = resumed.config(model).model_dump(), resumed.header["settings"]
        else:
            settings, origin = restored_settings(model, given, lookup)
        usual = model.exactly(**lookup(settings | given).settings)

    BaseModel.__init__(config, **settings | given)
    chosen = {name for name, value in usual if name in given or getattr(config, name) != value}
    config._origin, config._replaced = origin, json.loads(usual.model_dump_json(include=chosen))
    config._given = typed
    refuse(config.conflicts() | contradictions(config))
    config._unmet = tuple(message for message, applies in needs_data(config, given).items() if applies)


def resumed_settings(model: type[Housekeeping], given: Settings, lookup: Lookup, run: Checkpoint) -> Sourced:
    """The task's settings, but with those that the run began with wherever this release would choose others."""
    saved = run.config(model).model_dump()
    chosen = {name: saved[name] for name in run.header["replaced"]}
    today = model.exactly(**lookup(chosen).settings | chosen)
    earlier = {name: saved[name] for name, value in today if name not in REPORTING and saved[name] != value}
    if not earlier and run.header["step"] <= saved["max_steps"]:  # Going online may yet bring its own settings.
        return lookup(given)
    recipe = {name: saved[name] for name in saved.keys() & {"recipe"}}
    kept = {name: value for name, value in saved.items() if name not in chosen and name not in REPORTING}
    return Sourced(lookup(recipe | given).settings | kept, run.header["settings"])


def restored_settings(model: type[Housekeeping], given: Settings, lookup: Lookup) -> Sourced:
    """A restored run's options, except for its length and its output."""
    saved = Checkpoint.read(given["restore_path"], arrays=False).config(model).model_dump()
    fixed = model.fixed_by_weights & saved.keys()
    for name in sorted(fixed & given.keys()):
        if given[name] != saved[name]:
            raise InputError(f"restore_path was trained with {name}={saved[name]}, and its weights depend on that.")
    task = {"env_name": saved["env_name"], "dataset": saved["dataset"]}
    if saved["env_name"] and given.get("env_name", saved["env_name"]) != saved["env_name"]:
        task["dataset"] = None  # another task brings its own data
    given = task | {"recipe": saved["recipe"]} | given
    settings, offline = lookup(given).settings, lookup(given | {"online_steps": 0}).settings

    # Published fine-tuning values replace published offline ones, but never a value that the user chose.
    untouched = {name for name, value in model.exactly(**offline) if saved[name] == value} - fixed - given.keys()
    online = {name: settings[name] for name in sorted(untouched & settings.keys())}
    online = {name: value for name, value in online.items() if value != offline.get(name)}
    dropped = REPORTING - {"data_dir", "eval_episodes", "allow_outliers"} | {"max_steps", "online_steps"}
    if any(given[name] != saved[name] for name in task):
        dropped |= {"literal_data", "robomimic_mask", "shard_interval"}  # They were for the data that it began with.
    kept = {name: value for name, value in saved.items() if name not in dropped}
    origin = ", ".join([f"those of {given['restore_path']}", *(f"{name}={value}" for name, value in online.items())])
    return Sourced(settings | kept | task | online, origin)


def needs_data(config: Housekeeping, given: Settings) -> dict[str, object]:
    benchmark, name = identify(config.env_name, config.dataset).benchmark, config.env_name
    found: dict[str, object] = {}
    if benchmark == "gymnasium":
        found[f"{name} has no data: give dataset=, or max_steps=0 with online_steps."] = config.max_steps
        for option in ("offline_fraction", "normalize_state", "normalize_reward", "standardize_reward", "data_size"):
            found[f"{option} needs data, and {name} has none: give dataset=."] = given.get(option)
    if benchmark != "file":
        for option in ("action_key", "reward_key", "dones_are", "robomimic_mask"):
            found[f"{option} is for your own data: give dataset=."] = given.get(option)
    return found


def contradictions(config: Housekeeping) -> dict[str, object]:
    benchmark = identify(config.env_name, config.dataset).benchmark
    found: dict[str, object] = {
        "Nothing to do: max_steps and online_steps are 0, and there is no restore_path to evaluate.": (
            not config.total_steps and not config.restore_path
        ),
        "shard_interval needs a folder or glob in dataset=, or an OGBench task.": (
            config.shard_interval and not (config.dataset or benchmark == "ogbench")
        ),
        "legacy_simulator is only for D4RL tasks.": config.legacy_simulator and benchmark != "d4rl",
    }
    for name in ("online_steps", "video_episodes"):
        message = f"{name} needs a simulator: give env_name=, or max_steps= to train offline."
        found[message] = config.env_name is None and getattr(config, name)
    for name, length in config.schedules.items():
        message = f"{name} runs out at max_steps, so it cannot go with online_steps."
        found[message] = length == "max_steps" and config.online_steps and getattr(config, name)
    return found

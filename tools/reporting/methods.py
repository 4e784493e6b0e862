"""Decides which runs are the same method.

A method is a script and the choices that the user compared. Runs on one task share a method only if their options
agree. Runs on different tasks share it even though each task has settings of its own. So an option names methods only
if it differs within some task, and then only where it departs from that task's own setting.
"""

import json
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from reporting.runs import Run, grouped

# Seeds, the scripts' REPORTING options, and what the task already says.
INCIDENTAL = {"seed", "n_seeds", "env_name", "dataset"}
INCIDENTAL |= {"n_jitted_updates", "data_dir", "eval_interval", "eval_episodes", "video_episodes", "video_frame_skip"}
INCIDENTAL |= {"save_dir", "log_interval", "save_interval", "keep_interval", "wandb", "project", "run_group"}
UNSET = {"restore_path": "null", "online_steps": "0", "actor_hidden_dims": "null", "legacy_simulator": "false"}

Values = dict[Run, str]


def spelled(value: Any) -> str:
    """As on a command line."""
    return value if isinstance(value, str) else re.sub(r"\.0$", "", json.dumps(value, separators=(",", ":")))


def options_of(run: Run) -> dict[str, str]:
    options = {name: spelled(value) for name, value in run.config if name not in INCIDENTAL}
    if path := run.config.restore_path:  # Each task and seed restores from a directory of its own.
        options["restore_path"] = Path(path).stem if re.fullmatch(r"step_\d+\.msgpack", Path(path).name) else "run"
    return options


def published_names(run: Run) -> set[str]:
    """The options that the run took from its task, which run.json's `settings` sentence lists as name=value."""
    return set(re.findall(r"(?:\(|, )(\w+)=", run.info.settings))


def situation(run: Run) -> Hashable:
    """What published settings depend on, besides the recipe."""
    return run.task, run.config.online_steps > 0


def differs(values: Values, groups: Iterable[list[Run]]) -> bool:
    return any(len({values[run] for run in group}) > 1 for group in groups)


def choices(values: Values, published: set[Run]) -> Values:
    """Of one option's values, those that name a method. The `published` runs took theirs from the task."""
    others = [run for run in values if run not in published]
    peers = grouped(values, situation)
    if not differs(values, [*peers.values(), *grouped(others, lambda run: run.task).values()]):
        return {}
    if not published:
        return values

    # Beside a published value, any other was typed. On a task with none, the one value not typed is the default.
    own = {situation(run): values[run] for run in published}
    typed = {values[run] for run in others if situation(run) in own}
    untyped = {key: {values[run] for run in runs} - typed for key, runs in peers.items() if key not in own}
    defaults = {value for found in untyped.values() if len(found) == 1 for value in found}
    own |= {key: min(found & defaults) for key, found in untyped.items() if len(found & defaults) == 1}
    # Typing out a task's own value changes nothing, unless that value is a point of a grid over the tasks.
    grid = {values[run] for run in others if values[run] != own.get(situation(run))} & typed
    return {run: values[run] for run in others if values[run] != own.get(situation(run)) or values[run] in grid}


def name_methods(runs: list[Run], by: Iterable[str] = (), ignore: Iterable[str] = ()) -> None:
    """Sets each run's `method`. Options in `by` always name it, and those in `ignore` never do."""
    options = {run: {k: x for k, x in options_of(run).items() if k not in {*by, *ignore}} for run in runs}
    labels: dict[Run, dict[str, str]] = {run: {} for run in runs}
    for run in runs:
        config = dict(run.config) | {"save_dir": run.name}
        labels[run] = {name: spelled(config[name]) for name in by if name in config}

    def values_of(name: str, family: list[Run]) -> Values:
        return {run: options[run].get(name, "null") for run in family}

    def names_in(family: list[Run]) -> dict[str, None]:
        return dict.fromkeys(name for run in family for name in options[run])

    def label(name: str, values: Values) -> None:
        for run, value in values.items():
            labels[run][name] = value

    # A recipe stands for all the options that it sets, so each is considered apart.
    for family in grouped(runs, lambda run: run.info.script).values():
        if differs(recipes := values_of("recipe", family), grouped(family, lambda run: run.task).values()):
            label("recipe", recipes)
    listed = {run: published_names(run) for run in runs}
    for family in grouped(runs, lambda run: (run.info.script, labels[run].get("recipe"))).values():
        for name in names_in(family):
            values = values_of(name, family)
            known = {(run.task, values[run]) for run in family if name in listed[run]}
            published = {  # A restored run lists nothing, but inherits its source's settings.
                run
                for run in family
                if name in listed[run] or (run.config.restore_path and (run.task, values[run]) in known)
            }
            label(name, {run: x for run, x in choices(values, published).items() if x != UNSET.get(name)})

    # Whatever was inferred above, runs with different options are never averaged.
    for peers in grouped(runs, lambda run: (run.info.script, run.task, *labels[run].items())).values():
        for name in names_in(peers):
            if differs(values := values_of(name, peers), [peers]):
                label(name, values)
    for run in runs:
        run.method = " ".join([run.info.script, *(f"{name}={value}" for name, value in labels[run].items())])

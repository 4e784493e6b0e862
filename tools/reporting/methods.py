"""Decides which runs are the same method.

A method is a script and the choices that the user compared. Runs on one task share a method only if their options
agree. Runs on different tasks share it even though each task has settings of its own. So an option names methods only
if it differs within some task, and then only where it departs from that task's own setting.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from offline_rl.options.housekeeping import REPORTING
from reporting.runs import Run, grouped

INCIDENTAL = REPORTING | {"seed", "n_seeds", "env_name", "dataset"}  # The task already says the last two.
UNSET = {"restore_path": "null", "online_steps": "0", "actor_hidden_dims": "null", "legacy_simulator": "false"}
# What release 0.1 did, where that is not "off".
LACKED = dict(horizon_length="1", action_chunking="true", num_qs="2", actor_type="one_step", num_samples="32")

Values = dict[Run, str]


def spelled(value: Any) -> str:
    """As on a command line."""
    return value if isinstance(value, str) else re.sub(r"\.0$", "", json.dumps(value, separators=(",", ":")))


def options_of(run: Run) -> dict[str, str]:
    options = {name: spelled(value) for name, value in run.config if name not in INCIDENTAL}
    if path := run.config.restore_path:  # Each task and seed restores from a directory of its own.
        options["restore_path"] = Path(path).stem if re.fullmatch(r"step_\d+\.msgpack", Path(path).name) else "run"
    return options


def differs(values: Values, groups: Iterable[list[Run]]) -> bool:
    return any(len({values[run] for run in group}) > 1 for group in groups)


def choices(name: str, values: Values) -> Values:
    """Of one option's values, those that name a method."""
    chosen = {run: x for run, x in values.items() if name in run.info.replaced}
    if not differs(values, [runs for runs in grouped(values, lambda run: run.task).values() if chosen.keys() & runs]):
        return {}
    if len(chosen) == len(values):
        return values
    # Typing out a task's own value changes nothing, unless that value is a point of a grid over the tasks.
    grid = {x for run, x in chosen.items() if x != spelled(run.info.replaced[name])}
    return {run: x for run, x in chosen.items() if x in grid}


def name_methods(runs: list[Run], by: Iterable[str] = (), ignore: Iterable[str] = ()) -> None:
    """Sets each run's `method`. Options in `by` always name it, and those in `ignore` never do."""
    options = {run: {k: x for k, x in options_of(run).items() if k not in {*by, *ignore}} for run in runs}
    labels: dict[Run, dict[str, str]] = {run: {} for run in runs}
    for run in runs:
        config = dict(run.config) | {"save_dir": run.name}
        labels[run] = {name: spelled(config[name]) for name in by if name in config}

    def values_of(name: str, family: list[Run]) -> Values:
        """An option that a run's release lacked was off, however a later release spells that."""
        off = next((options[run][name] for run in family if options[run].get(name) in ("false", "0", "[]")), "null")
        return {run: options[run].get(name, LACKED.get(name, off)) for run in family}

    def names_in(family: list[Run]) -> dict[str, None]:
        return dict.fromkeys(name for run in family for name in options[run])

    def label(name: str, values: Values) -> None:
        for run, value in values.items():
            labels[run][name] = value

    # A recipe stands for all the options that it sets, so each is considered apart.
    for family in grouped(runs, lambda run: run.info.script).values():
        if differs(recipes := values_of("recipe", family), grouped(family, lambda run: run.task).values()):
            label("recipe", recipes)
    for family in grouped(runs, lambda run: (run.info.script, labels[run].get("recipe"))).values():
        for name in names_in(family):
            label(name, {run: x for run, x in choices(name, values_of(name, family)).items() if x != UNSET.get(name)})

    # Runs with different options are never averaged, even if both took them from the task (in other releases, say).
    for peers in grouped(runs, lambda run: (run.info.script, run.task, *labels[run].items())).values():
        for name in names_in(peers):
            if differs(values := values_of(name, peers), [peers]):
                label(name, values)
    for run in runs:
        run.method = " ".join([run.info.script, *(f"{name}={value}" for name, value in labels[run].items())])

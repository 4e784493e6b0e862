"""The names and the order that an author wants for methods and tasks."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, did_you_mean
from offline_rl.options.parsing import read_file
from reporting.runs import Run, natural
from reporting.scores import OFFLINE_PHASE

type Order = Callable[[str], Any]  # a sort key


def rename(runs: list[Run], file: Path | None) -> Order:
    """The file has a line `name: new name` for each. Those come first, in its order."""
    known = {name for run in runs for name in (run.method, run.task)}
    names = {old: old if new in ("", "null") else new for old, new in read_file(file)} if file else {}
    for old in names:
        if old not in known:
            raise InputError(f"{file} names {old}, which is no method or task of these runs.{did_you_mean(old, known)}")
    shown = [names.get(name, name) for name in known]
    for name in shown:
        if shown.count(name) > 1:
            raise InputError(f"{file} calls two things {name}. To average runs, give ignore=.")
    for run in runs:
        run.method, run.task = names.get(run.method, run.method), names.get(run.task, run.task)
    places = {name: place for place, name in enumerate(names.values())}

    def order(name: str) -> Any:
        plain = name.removesuffix(OFFLINE_PHASE)
        return places.get(plain, math.inf), natural(plain), name == plain

    return order

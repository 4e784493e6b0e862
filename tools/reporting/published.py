"""Other people's scores, to stand beside a report's own. None was reproduced here."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from sweeping.task_sets import OGBENCH

from offline_rl.errors import InputError, did_you_mean

SOURCES = {  # each with its file in quoted/
    "fql": (
        "FQL paper",
        "Park, Li and Levine (arXiv 2502.02538), Tables 2 and 3: 8 seeds (pixels: 4) and 50 episodes; on OGBench the "
        "mean of the last three evaluations, and on D4RL the last, at 500,000 updates. Read from a machine "
        "transcription: check them against the paper before quoting",
    ),
    "corl": ("CORL", "the README of tinkoff-ai/CORL: the last evaluation, after 1M updates"),
    "qc": (
        "Q-chunking",
        "Li, Zhou and Levine (arXiv 2507.07969), computed from the curves in ColinQiyangLi/qc: 4 seeds, after 1M "
        "offline and then 1M online steps, with sparse rewards in scene and puzzle",
    ),
    "qam": (
        "QAM",
        "the results in ColinQiyangLi/qam: means of five tasks and 12 seeds, after 1M offline and then 500,000 online "
        "steps, with ten critics",
    ),
}


class Column(NamedTuple):
    title: str
    note: str
    scores: dict[str, str]  # by task or, for the mean of its five tasks, by OGBench domain

    def of_task(self, env_name: str) -> str:
        domain, _, rest = env_name.partition("-singletask")
        if rest == "-v0" and domain in OGBENCH:
            env_name = f"{domain}-singletask-task{OGBENCH[domain]}-v0"
        return self.scores.get(env_name, "")

    def of_mean(self, env_names: list[str]) -> str:
        """Over exactly these tasks, or nothing."""
        cells = [self.of_task(name) for name in env_names]
        domains = [*{name.partition("-singletask")[0]: None for name in env_names}]
        whole = all(f"{domain}-singletask-task{k}-v0" in env_names for domain in domains for k in range(1, 6))
        if whole and len(env_names) == 5 * len(domains) and all(domain in self.scores for domain in domains):
            cells = [self.scores[domain] for domain in domains]
        if len(cells) == 1 or not all(cells):
            return cells[0] if len(cells) == 1 else ""
        phases = [[float(re.sub(" ±.*", "", phase)) for phase in cell.split(" → ")] for cell in cells]
        return " → ".join(f"{sum(values) / len(values):.1f}" for values in zip(*phases, strict=True))


def columns(names: list[str]) -> list[Column]:
    """A name is a source, or source:method."""
    found = []
    for source, _, only in (name.partition(":") for name in names):
        if source not in SOURCES:
            raise InputError(f"published takes {', '.join(SOURCES)}, and not {source}.{did_you_mean(source, SOURCES)}")
        with (Path(__file__).parent / "quoted" / f"{source}.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        methods, (short, protocol) = list(rows[0])[1:], SOURCES[source]
        if only and only not in methods:
            raise InputError(f"{source} has {', '.join(methods)}, and not {only}.{did_you_mean(only, methods)}")
        note = f"Columns marked ({short}) are their authors' results, and were not run here. Source: {protocol}."
        for method in [only] if only else methods:
            found.append(Column(f"{method} ({short})", note, {row["task"]: row[method] for row in rows if row[method]}))
    return found

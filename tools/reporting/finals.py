"""The tables of final scores, laid out as papers do: tasks by domain, with means, and each phase in one cell."""

from collections.abc import Sequence

import numpy as np

from offline_rl.tasks.names import identify
from offline_rl.tasks.protocols import ONLINE_STEPS
from reporting.naming import Order
from reporting.published import Column
from reporting.runs import Run, grouped
from reporting.scores import OFFLINE_PHASE, Result, divergence_mark
from reporting.tables import Cell, Footnotes, Table, notes_on

PROTOCOLS = {
    "D4RL": "Normalised return at the last evaluation: step 1,000,000, or 500,000 with the FQL paper's recipe.",
    "OGBench": "Success in %, averaged over the evaluations at steps 800,000, 900,000 and 1,000,000, "
    "or 300,000, 400,000 and 500,000 from pixels. With recipe qc or qam: at the last evaluation.",
    "Minari": "Return normalised by the dataset's reference scores, at the last evaluation.",
    "Other": "Score at the last evaluation.",
    "Returns": "Raw return at the last evaluation. These tasks define no 0-100 score, and are in no aggregate.",
}
NEAR_BEST = 0.05  # as in OGBench's tables


def score_tables(results: list[Result], runs: list[Run], order: Order, published: Sequence[Column]) -> list[Table]:
    sections = grouped(results, lambda x: "Returns" if x.metric == "return" else x.run.benchmark or "Other")
    return [score_table(title, sections[title], runs, order, published) for title in PROTOCOLS if title in sections]


def domain_of(run: Run) -> str:
    task = identify(run.config.env_name, run.config.dataset)
    if not task.domain:
        return task.family
    return f"visual-{task.domain}" if task.visual else task.domain


def phase(results: list[Result], tasks: list[str]) -> tuple[float, str]:
    """The mean over these tasks, each weighing the same, and its text. The spread is that of seeds that ran on all."""
    values = [{x.seed: x.value for x in results if x.run.task == task} for task in tasks]
    mean = float(np.mean([np.mean([*by_seed.values()]) for by_seed in values]))
    small = results[0].metric == "return" and 0 < (size := max(abs(x.value) for x in results)) < 10
    digits = min(2 - int(np.floor(np.log10(size))), 8) if small else 1
    text = f"{mean:z.{digits}f}"
    if len(values[0]) > 1 and all(by_seed.keys() == values[0].keys() for by_seed in values):
        seeds = [np.mean([by_seed[seed] for by_seed in values]) for seed in values[0]]
        text += f" ± {np.std(seeds, ddof=1):.{digits}f}"
    return mean, text


def score_table(title: str, results: list[Result], runs: list[Run], order: Order, quoted: Sequence[Column]) -> Table:
    examples = {x.run.task: x.run for x in sorted(results, key=lambda x: order(x.run.task))}
    pending = grouped([x for x in runs if not x.finished and x.task in examples], lambda x: (x.task, x.method))
    methods = sorted({x.run.method for x in results} | {method for _, method in pending}, key=order)
    by_method = grouped(results, lambda x: x.method)
    footnotes = Footnotes([x.notes for x in results if x.method == x.run.method])

    def cell(tasks: list[str], method: str) -> tuple[float, Cell]:
        last, first = (
            [x for x in by_method.get(name, []) if x.run.task in tasks] for name in (method, method + OFFLINE_PHASE)
        )
        if {x.run.task for x in last} != set(tasks):
            waiting = pending.get((tasks[0], method), []) if len(tasks) == 1 else []
            state = "diverged" if any(x.info.diverged for x in waiting) else "unfinished"
            return np.nan, Cell(state if waiting else "-")
        mean, text = phase(last, tasks)
        if {x.run.task for x in first} == set(tasks):
            text = f"{phase(first, tasks)[1]} → {text}"
        text += f" ({len(last)})" if len(tasks) == 1 else ""
        return mean, footnotes.cell(text + divergence_mark(last), notes_on(last))

    def row(name: str, tasks: list[str]) -> list[Cell]:
        means, cells = zip(*(cell(tasks, method) for method in methods), strict=True)
        if len(known := [mean for mean in means if not np.isnan(mean)]) > 1 and np.ptp(known):
            least = max(known) - NEAR_BEST * abs(max(known))
            cells = tuple(x._replace(bold=bool(mean >= least)) for mean, x in zip(means, cells, strict=True))
        env_names = [examples[task].config.env_name or "" for task in tasks]
        return [Cell(name), *cells, *(Cell(column.of_mean(env_names) or "-") for column in quoted)]

    domains, rows, rules = grouped(examples, lambda task: domain_of(examples[task])), list[list[Cell]](), []
    for domain, tasks in domains.items():
        rules.append(len(rows))
        rows += [row(task, [task]) for task in tasks]
        if domain and len(tasks) > 1:
            rows.append(row(f"{domain} mean", tasks))
    if len(domains) > 1:
        rules.append(len(rows))
        rows.append(row(f"mean of {len(examples)} tasks", list(examples)))

    grid = [[Cell("Task"), *map(Cell, methods), *(Cell(column.title) for column in quoted)], *rows]
    shown = [i for i in range(len(grid[0])) if i <= len(methods) or any(row[i].text != "-" for row in rows)]
    notes = footnotes.lines + [*dict.fromkeys(quoted[i - 1 - len(methods)].note for i in shown if i > len(methods))]
    grid = [[row[i] for i in shown] for row in grid]
    if len(shown) - 1 > max(len(rows), 6):  # A long table reads better than a wide one.
        grid, rules = [list(column) for column in zip(*grid, strict=True)], []
        grid[0][0] = Cell("Method")
    caption = caption_of(title, results, any(cell.bold for row in rows for cell in row))
    return Table(f"scores-{title.lower()}", title, caption, [x.text for x in grid[0]], grid[1:], notes, True, rules[1:])


def caption_of(title: str, results: list[Result], has_bold: bool) -> str:
    at_the_end = all(x.run.config.online_steps or x.run.config.recipe in ONLINE_STEPS for x in results)
    protocol = "Success in %, at the last evaluation." if title == "OGBench" and at_the_end else PROTOCOLS[title]
    caption = f"{protocol} Mean ± standard deviation over seeds (number of seeds)."
    if any(x.method != x.run.method for x in results):
        caption += " Before and after fine-tuning: offline → online."
    if has_bold:
        caption += f" Bold: within {NEAR_BEST:.0%} of the best mean that was run here."
    return caption

"""Learning curves, the aggregates' intervals, and performance profiles."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from reporting.naming import Order
from reporting.runs import grouped
from reporting.scores import Aggregate, Trial, divergence_mark, metric_of, profile
from reporting.tables import chunks

DPI = 150
STYLE = {
    "text.parse_math": False,  # Names are text, whatever dollar signs they hold.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Many conferences refuse Type 3 fonts.
}
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in two-column proceedings


class Look(NamedTuple):
    formats: Sequence[str]
    order: Order
    width: float | None  # None: whatever suits a screen

    @property
    def style(self) -> list:
        small = {"font.size": 7, "axes.titlesize": 7}  # at its printed size
        return ["default", STYLE, small if self.width else {}]


class Picture(NamedTuple):
    name: str
    width: int  # on the page, in CSS pixels
    files: dict[str, bytes]  # by format

    @property
    def uri(self) -> str:
        """For the page. With a palette of 256 colours, the PNG takes about a third of the space."""
        with io.BytesIO() as stream, Image.open(io.BytesIO(self.files["png"])) as image:
            image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(stream, "png")
            return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def picture(name: str, figure: Figure, formats: Iterable[str], caveats: Iterable[str]) -> Picture:
    if text := "\n".join(textwrap.fill(caveat, int(figure.get_figwidth() * 15)) for caveat in caveats):
        figure.set_figheight(figure.get_figheight() + 0.15 * (text.count("\n") + 1))
        figure.suptitle(text, x=0.01, ha="left", fontsize=8, color="#9a3412")
    files = {}
    for kind in sorted({"png", *formats}):
        with io.BytesIO() as stream, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A letter that the font lacks is drawn as a box.
            figure.savefig(stream, format=kind, dpi=DPI, metadata={"CreationDate": None} if kind == "pdf" else None)
            files[kind] = stream.getvalue()
    return Picture(name, round(figure.get_figwidth() * 100), files)


def caveats_of(trials: Iterable[Trial]) -> list[str]:
    found = grouped([run for run, _ in trials if run.info.caveat], lambda run: run.info.caveat)
    return [f"{', '.join(sorted({run.task for run in runs}))}: {caveat}" for caveat, runs in found.items()]


def draw_method(axes: Axes, curves: dict[Trial, pd.Series], color: str) -> None:
    """Finished seeds make the mean and its band, at the steps that they all logged. Each other seed is dashed."""
    if finished := [curve for trial, curve in curves.items() if trial.run.finished]:
        seeds = pd.concat(finished, axis=1, join="inner")
        mean, spread = seeds.mean(axis=1), seeds.std(axis=1)
        axes.plot(mean.index, mean, color=color, linewidth=1.4, marker="o" if len(mean) < 6 else "", markersize=3)
        axes.fill_between(mean.index, mean - spread, mean + spread, color=color, alpha=0.18, linewidth=0)
        if len(mean) == 1:
            axes.vlines(mean.index, mean - spread, mean + spread, color=color, alpha=0.4)
    for curve in (curve for trial, curve in curves.items() if not trial.run.finished):
        axes.plot(curve.index, curve, "--", color=color, linewidth=0.9, marker="o", markersize=2, markevery=[-1])
    for switch in {run.config.max_steps for run, _ in curves if 0 < run.config.max_steps < run.total_steps}:
        axes.axvline(switch, color="0.5", linestyle=":", linewidth=1)


def add_legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    """Below the panels, in as many columns as fit. The figure grows by its height."""
    width, points = figure.get_figwidth(), matplotlib.rcParams["font.size"]
    labels = [textwrap.fill(label, int(width * 108 / points)) for label in lines]
    across = max(1, min(len(labels), int(width * 120 / points / (9 + max(map(len, labels))))))
    height = -(-sum(label.count("\n") + 1 for label in labels) // across) * points / 45
    figure.set_figheight(figure.get_figheight() + height + 0.1)
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=across)


def curve_figure(metric: str, curves: dict[Trial, pd.Series], colors: dict[str, str], look: Look) -> Figure:
    panels = grouped(curves, lambda trial: trial.run.task)
    columns = len(chunks(list(panels), int(look.width / 1.6) if look.width else 4)[-1])
    rows, width = -(-len(panels) // columns), look.width or max(2.8 * columns, 5.4)
    figure = Figure((width, min(0.8 * width / columns, 2.1 if look.width else 2.9) * rows), layout="constrained")
    lines = {m: Line2D([], [], color=colors[m], linewidth=2) for m in colors if any(x.method == m for x, _ in curves)}
    for i, task in enumerate(sorted(panels, key=look.order)):
        axes, run = figure.add_subplot(rows, columns, i + 1), panels[task][0].run
        name = metric_of(run) if metric == "score" else metric
        for method, trials in grouped(panels[task], lambda trial: trial.run.method).items():
            draw_method(axes, {trial: curves[trial] for trial in trials}, colors[method])
        if (level := next((x for run, _ in panels[task] if (x := run.data_level(name)) is not None), None)) is not None:
            lines["the data"] = axes.axhline(level, color="0.3", linestyle="-.", linewidth=0.8)
        axes.set_title(textwrap.fill(task, int(100 / matplotlib.rcParams["font.size"] * width / columns)))
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set(
            major_locator=MaxNLocator(3 if look.width else 4, steps=[1, 2, 2.5, 5, 10], integer=True, min_n_ticks=1)
        )
        axes.xaxis.set(major_formatter=EngFormatter(sep=""))
        axes.yaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    add_legend(figure, lines)
    return figure


def curves_of(metric: str, trials: list[Trial]) -> dict[Trial, pd.Series]:
    """Tasks with no score show their return."""
    curves = {x: x.run.curve(metric_of(x.run) if metric == "score" else metric, x.seed) for x in trials}
    return {trial: curve for trial, curve in curves.items() if len(curve)}


def colours(methods: Iterable[str], order: Order) -> list[dict[str, str]]:
    """For as many figures as keep them apart. A method has the same one in every figure."""
    return [{method: f"C{i}" for i, method in enumerate(part)} for part in chunks(sorted(methods, key=order), 10)]


def curve_pictures(metric: str, curves: dict[Trial, pd.Series], palettes: list[dict], look: Look) -> Iterator[Picture]:
    """A panel per task."""
    name, sheets = "curve-" + re.sub(r"\W", "-", metric), []
    for colors in palettes:
        all_tasks = sorted({run.task for run, _ in curves if run.method in colors}, key=look.order)
        for tasks in chunks(all_tasks, 8 if look.width == WIDTHS["column"] else 16):
            sheets.append(({x: c for x, c in curves.items() if x.run.method in colors and x.run.task in tasks}, colors))
    for i, (shown, colors) in enumerate(sheets, 1):
        caveats = caveats_of(trial for trial in shown if metric in trial.run.eval)
        with matplotlib.style.context(look.style):
            figure = curve_figure(metric, shown, colors, look)
            done = picture(name + (f"-{i}" if len(sheets) > 1 else ""), figure, look.formats, caveats)
        yield done


def trials_of(ranking: list[Aggregate]) -> list[Trial]:
    return [Trial(x.run, x.seed) for aggregate in ranking for x in aggregate.results]


def aggregate_picture(name: str, ranking: list[Aggregate], look: Look) -> Picture:
    ranked, letters = ranking[::-1], int(8 * look.width) if look.width else 80
    labels = [textwrap.fill(aggregate.method + divergence_mark(aggregate.results), letters) for aggregate in ranked]
    height = 0.7 + len(ranked) * (0.08 + 0.14 * max(label.count("\n") + 1 for label in labels))
    with matplotlib.style.context(look.style):
        figure = Figure((look.width or 4 + 0.07 * min(max(map(len, labels)), 80), height), layout="constrained")
        axes = figure.add_subplot()
        for i, aggregate in enumerate(ranked):
            if aggregate.interval:
                axes.hlines(i, *aggregate.interval, color="C0", alpha=0.4, linewidth=6)
            axes.plot(aggregate.iqm, i, "o", color="C0", markersize=4)
        axes.set_yticks(range(len(ranked)), labels)
        axes.set(xlabel="IQM, with 95% interval", ylim=(-0.6, len(ranked) - 0.4))
        return picture(name, figure, look.formats, caveats_of(trials_of(ranked)))


def profile_picture(name: str, ranking: list[Aggregate], palettes: list[dict], look: Look) -> Picture:
    """Of the ten best methods."""
    ranked, scores = ranking[:10], [x.value for aggregate in ranking[:10] for x in aggregate.results]
    thresholds, lines = np.unique([min(*scores, 0) - 1e-9, *scores, 100]), {}
    with matplotlib.style.context(look.style):
        figure = Figure((look.width or 4.5, 2.1 if look.width else 2.6), layout="constrained")
        axes = figure.add_subplot()
        for i, (method, _, _, results) in enumerate(ranked):
            color = palettes[0][results[0].run.method] if len(palettes) == 1 else f"C{i}"
            style = "-" if method == results[0].run.method else "--"  # before fine-tuning
            (lines[method + divergence_mark(results)],) = axes.step(
                thresholds, profile(results, thresholds), style, color=color, where="post"
            )
        axes.set(xlabel="score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
        add_legend(figure, lines)
        return picture(name, figure, look.formats, caveats_of(trials_of(ranked)))

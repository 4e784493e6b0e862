"""Learning curves, and the aggregates' intervals."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from reporting.runs import grouped, natural
from reporting.scores import Aggregate, Trial, divergence_mark, metric_of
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


def curve_figure(metric: str, curves: dict[Trial, pd.Series], colors: dict[str, str]) -> Figure:
    panels = grouped(curves, lambda trial: trial.run.task)
    columns = len(chunks(list(panels), 4)[-1])
    rows, width = -(-len(panels) // columns), max(2.8 * columns, 5.4)
    labels = {m: textwrap.fill(m, int(width * 12)) for m in colors if any(run.method == m for run, _ in curves)}
    across = max(1, min(len(labels), int(width / (0.7 + 0.075 * max(map(len, labels.values()))))))
    legend_lines = -(-sum(label.count("\n") + 1 for label in labels.values()) // across)
    figure = Figure((width, (2.2 if columns > 1 else 2.9) * rows + 0.2 * legend_lines + 0.1), layout="constrained")
    for i, task in enumerate(sorted(panels, key=natural)):
        axes = figure.add_subplot(rows, columns, i + 1)
        for method, trials in grouped(panels[task], lambda trial: trial.run.method).items():
            draw_method(axes, {trial: curves[trial] for trial in trials}, colors[method])
        axes.set_title(textwrap.fill(task, int(11 * width / columns)))
        axes.set(xlabel="step", ylabel=metric_of(panels[task][0].run) if metric == "score" else metric)
        axes.xaxis.set(major_locator=MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True, min_n_ticks=1))
        axes.xaxis.set(major_formatter=EngFormatter(sep=""))
        axes.yaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    handles = [Line2D([], [], color=colors[method], linewidth=2) for method in labels]
    figure.legend(handles, labels.values(), loc="outside lower center", ncols=across)
    return figure


def curve_pictures(metric: str, name: str, trials: list[Trial], formats: Sequence[str]) -> Iterator[Picture]:
    """A panel per task, and as many figures as keep the colours apart. Tasks with no score show their return."""
    curves = {x: x.run.curve(metric_of(x.run) if metric == "score" else metric, x.seed) for x in trials}
    curves = {trial: curve for trial, curve in curves.items() if len(curve)}
    sheets = []
    for methods in chunks(sorted({run.method for run, _ in trials}, key=natural), 10):
        colors = {method: f"C{i}" for i, method in enumerate(methods)}
        for tasks in chunks(sorted({run.task for run, _ in curves if run.method in colors}, key=natural), 16):
            sheets.append(({x: c for x, c in curves.items() if x.run.method in colors and x.run.task in tasks}, colors))
    for i, (shown, colors) in enumerate(sheets, 1):
        caveats = caveats_of(trial for trial in shown if metric in trial.run.eval)
        with matplotlib.style.context(["default", STYLE]):
            figure = curve_figure(metric, shown, colors)
            done = picture(name + (f"-{i}" if len(sheets) > 1 else ""), figure, formats, caveats)
        yield done


def aggregate_picture(name: str, ranking: list[Aggregate], formats: Sequence[str]) -> Picture:
    ranked = ranking[::-1]
    labels = [textwrap.fill(aggregate.method + divergence_mark(aggregate.results), 80) for aggregate in ranked]
    height = 0.7 + len(ranked) * (0.08 + 0.14 * max(label.count("\n") + 1 for label in labels))
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure((4 + 0.07 * min(max(map(len, labels)), 80), height), layout="constrained")
        axes = figure.add_subplot()
        for i, aggregate in enumerate(ranked):
            if aggregate.interval:
                axes.hlines(i, *aggregate.interval, color="C0", alpha=0.4, linewidth=6)
            axes.plot(aggregate.iqm, i, "o", color="C0", markersize=4)
        axes.set_yticks(range(len(ranked)), labels)
        axes.set(xlabel="interquartile mean, with 95% interval", ylim=(-0.6, len(ranked) - 0.4))
        trials = [Trial(x.run, x.seed) for aggregate in ranked for x in aggregate.results]
        return picture(name, figure, formats, caveats_of(trials))

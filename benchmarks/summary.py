"""Turns the stored measurements into a Markdown table and a chart."""

from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rows import ROWS

Record = dict[str, Any]  # a line of measurements.jsonl

NAMES = {
    "ours": "ours",
    "jax_corl": "JAX-CORL",
    "unifloral": "Unifloral",
    "fql": "FQL repository",
    "qc": "qc",
    "d3rlpy": "d3rlpy",
}
SECTIONS = {
    "updates": "Updates per second",
    "launch": "Seconds from launch to the first update",
    "relaunch": "Seconds from launch to the first update, on a repeated command",
    "evaluation": "Seconds for an evaluation of 50 episodes",
    "online": "Online steps per second",
    "experiment": "Seconds for 4 seeds, from launch to the last evaluation",
    "seeds": "Time for 8 seeds, over the time for one",
}
RATES = {"updates", "online"}  # where more is better


class Cell(NamedTuple):
    """One contestant's repeats of one row, in one invocation."""

    records: list[Record]

    @property
    def last(self) -> Record:
        return self.records[-1]

    @property
    def values(self) -> list[float]:
        return [record["value"] for record in self.records if "value" in record]

    @property
    def label(self) -> str:
        return f"{NAMES[self.last['contestant']]}, {self.last['precision']}"


def collect(records: list[Record]) -> dict[tuple[str, str], list[Cell]]:
    """The cells of each (section, title). Measuring a cell again replaces its earlier results."""
    rows: dict[tuple[str, str], dict[tuple[str, str], Cell]] = {}
    places = {place: i for i, place in enumerate(product(SECTIONS, (row.name for row in ROWS)))}
    for record in sorted(records, key=lambda record: places.get((record["section"], record["row"]), len(places))):
        cells = rows.setdefault((record["section"], record["title"]), {})
        key = record["contestant"], record["precision"]
        if key not in cells or cells[key].last["began"] != record["began"]:
            cells[key] = Cell([])
        cells[key].records.append(record)
    return {key: list(cells.values()) for key, cells in rows.items()}


def speedups(cells: list[Cell]) -> list[tuple[Cell, Cell, list[float]]]:
    """Each of our cells, the fastest peer's, and how many times as fast ours is in each turn.

    The machine drifts, so a turn is compared with the peer's turn beside it.
    """

    def speeds(cell: Cell) -> list[float]:
        return [value if cell.last["section"] in RATES else 1 / value for value in cell.values]

    def ratios(ours: Cell, peer: Cell) -> list[float]:
        if ours.last["began"] != peer.last["began"]:
            return [median(speeds(ours)) / median(speeds(peer))]
        return [a / b for a, b in zip(speeds(ours), speeds(peer), strict=False)]

    ours = [cell for cell in cells if cell.values and cell.last["contestant"] == "ours"]
    peers = [cell for cell in cells if cell.values and cell.last["contestant"] != "ours"]
    best = max(peers, key=lambda cell: median(speeds(cell)), default=None)
    return [(cell, best, ratios(cell, best)) for cell in ours] if best else []


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table_line(title: str, cell: Cell, cells: list[Cell]) -> list[str]:
    if not cell.values:
        return [title, cell.label, "failed", "", "", ""]
    value, last, share, ratio = median(cell.values), cell.last, "", ""
    spread = f"{figure(min(cell.values))} to {figure(max(cell.values))} ({len(cell.values)})"
    if last["section"] == "updates":
        share = f"{value * last['update_flops'] / last['machine']['flops'][last['precision']]:.0%}"
    for ours, peer, turns in speedups(cells):
        if ours is cell:
            apart = "" if peer.last["began"] == last["began"] else ", measured apart"
            between = f" ({min(turns):.2f} to {max(turns):.2f})" if len(turns) > 1 else ""
            ratio = f"**{median(turns):.2f}x**{between} {NAMES[peer.last['contestant']]}{apart}"
    return [title, cell.label, figure(value), spread, share, ratio]


def markdown(records: list[Record]) -> str:
    rows = collect(records)
    shown = [record for cells in rows.values() for cell in cells for record in cell.records]
    machine = records[-1]["machine"]
    rates = {name: median(record["machine"]["flops"][name] for record in shown) for name in machine["flops"]}
    versions = dict.fromkeys(f"{NAMES[record['contestant']]} {record['version']}" for record in shown)
    lines = [
        f"- Hardware: {machine['hardware']}",
        "- Matrix products: " + ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates.items()),
        "- Libraries: " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "- Contestants: " + "; ".join(versions),
    ]
    for section, heading in SECTIONS.items():
        table = [["Row", "Contestant", "Median", "Range (runs)", "Share of product rate", "Against the fastest peer"]]
        for (kind, title), cells in rows.items():
            if kind == section:
                table += [table_line("" if i else title, cell, cells) for i, cell in enumerate(cells)]
        used = [i for i in range(len(table[0])) if any(line[i] for line in table[1:])]
        if used:
            table.insert(1, ["---"] * len(table[0]))
            lines += ["", f"### {heading}", "", *("| " + " | ".join(line[i] for i in used) + " |" for line in table)]

    if failed := [record for record in shown if "error" in record]:
        lines += ["", "### Failures", ""]
    for record in failed:
        reason = record["error"].splitlines()
        lines.append(f"- {record['row']}, {Cell([record]).label}: {': '.join(dict.fromkeys([reason[0], reason[-1]]))}")
    names = dict.fromkeys(record["row"] for record in shown)
    costs = {name: sum(record["cost"] for record in shown if record["row"] == name) / 60 for name in names}
    each = ", ".join(f"{name} {cost:.1f}" for name, cost in costs.items())
    return "\n".join(
        [*lines, "", f"Besides compiling for the rates, measuring took {sum(costs.values()):.1f} minutes: {each}.", ""]
    )


def draw(records: list[Record], path: Path) -> None:
    """A bar for each of our ratios, in a panel for each section. Without any peer there is nothing to draw."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colors = {"float32": "#2a6fb0", "bfloat16": "#e08a2e"}
    panels: dict[str, dict[str, list[tuple[Cell, Cell, list[float]]]]] = {}
    for (section, title), cells in collect(records).items():
        if ratios := speedups(cells):
            panels.setdefault(section, {})[title] = ratios
    if not panels:
        return
    heights = [len(panel) for panel in panels.values()]
    chart = Figure((9, 1.2 + 0.42 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    column = chart.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (section, panel) in zip(column, panels.items(), strict=True):
        for y, ratios in enumerate(panel.values()):
            for i, (cell, peer, turns) in enumerate(ratios):
                ratio, position = median(turns), y + 0.4 * (i - (len(ratios) - 1) / 2)
                bar = axes.barh(position, ratio, 0.38, color=colors[cell.last["precision"]])
                axes.bar_label(bar, [f"{ratio:.2f}x {NAMES[peer.last['contestant']]}"], padding=3, fontsize=8)
        axes.set_yticks(range(len(panel)), [title.replace("; ", "\n") for title in panel], fontsize=9)
        axes.set_ylim(len(panel) - 0.5, -0.5)
        axes.set_xmargin(0.25)
        axes.set_title(SECTIONS[section], loc="left", fontsize=10, fontweight="bold")
        axes.axvline(1, color="0.6", linewidth=1, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set_xlabel(f"Times as fast as the fastest peer\n{records[-1]['machine']['hardware']}")
    used = {record["precision"] for record in records}
    handles = [Patch(color=color, label=f"ours, {name}") for name, color in colors.items() if name in used]
    chart.legend(handles=handles, loc="outside upper right", ncols=2, frameon=False)
    chart.savefig(path, dpi=150)

"""Turns run directories into one HTML page, with Markdown and LaTeX tables and figures beside it.

    python tools/report.py runs                    # every run in or under runs/; open report/report.html
    python tools/report.py runs/a runs/b out=paper formats=pdf metrics=q_mean,critic_loss

docs/reports.md says how runs are grouped and scored.
"""

import os
import sys
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path
from typing import Literal

import jinja2
from pydantic import BaseModel, Field
from reporting import figures, finals, formats, published, scores, tables
from reporting.methods import name_methods
from reporting.naming import rename
from reporting.output import is_option, write
from reporting.runs import read_runs

from offline_rl.errors import InputError, did_you_mean
from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into


class Options(BaseModel, use_attribute_docstrings=True, extra="forbid"):
    out: str = Field("report", min_length=1)
    """The folder to write to. Only files that an earlier report wrote there, and nobody edited, are replaced."""
    metrics: list[str] = ["q_mean"]
    """Columns of train.csv or eval.csv to draw besides the score, or all."""
    formats: list[Literal["png", "pdf"]] = ["png"]
    """Of the figures' files: png, pdf or both."""
    by: list[str] = []
    """Options that always set methods apart, such as run_group. With save_dir, each run is its own."""
    ignore: list[str] = []
    """Options that never do: runs that differ only in these are averaged."""
    names: str | None = None
    """A YAML file with a line `name: new name` for methods and tasks, in the order in which they are to stand."""
    published: list[str] = []
    """Add their authors' scores as columns: fql, corl, qc or qam, or one method of those, as in qc:QC-FQL."""
    width: Literal["screen", "column", "page"] = "screen"
    """Of the figures. column and page are 3.25 and 6.75 inches, for one or both columns of a paper."""
    title: str = "Results"
    """The page's heading."""


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"There is no {what} {name}.{did_you_mean(name, known)}")


def build(paths: list[Path], options: Options) -> tuple[dict[str, bytes], str]:
    """The report's files by name, and a summary for the terminal."""
    runs, flags = read_runs(paths)
    require_known(options.by + options.ignore, {name for run in runs for name, _ in run.config}, "run option")
    logged = sorted({name for run in runs for log in (run.train, run.eval) for name in log} - {"seed", "score"})
    metrics = logged if "all" in options.metrics else options.metrics
    if "metrics" in options.model_fields_set:
        require_known(metrics, [*logged, "score"], "logged metric")

    name_methods(runs, options.by, options.ignore)
    order = rename(runs, Path(options.names).expanduser() if options.names else None)
    look = figures.Look(options.formats, order, figures.WIDTHS.get(options.width))
    trials, repeats = scores.choose_trials(runs)
    flags = sorted([*flags, *repeats, *scores.run_flags(runs)], key=lambda flag: flag.kind)
    results = scores.final_results(trials, flags)

    aggregates, methods = [], {run.method for run in runs}
    palettes = figures.colours(methods, order)
    for i, ranking in enumerate(scores.comparisons(results), 1):
        table = tables.aggregate_table(f"aggregate-{i}", ranking, methods)
        parts = [(table, figures.aggregate_picture(table.name, ranking, look))]
        if len(ranking) > 1:
            chances = tables.improvement_table(f"improvement-{i}", ranking)
            parts.append((chances, figures.profile_picture(f"profile-{i}", ranking, palettes, look)))
        aggregates.append(parts)
    series = {metric: figures.curves_of(metric, trials) for metric in dict.fromkeys(["score", *metrics])}
    curves = {metric: list(figures.curve_pictures(metric, found, palettes, look)) for metric, found in series.items()}
    final = finals.score_tables(results, runs, order, published.columns(options.published))
    flagged, settings, listing = tables.flag_table(flags), tables.settings_table(runs), tables.run_table(runs)
    counts = dict(run=runs, method=methods, task={run.task for run in runs})
    overview = "{} of {} on {}.".format(*(scores.count(len(found), noun) for noun, found in counts.items()))

    source = (Path(figures.__file__).parent / "page.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        title=options.title, overview=overview, flags=flagged, aggregates=aggregates, scores=final, curves=curves,
        undrawn=[name for name in logged if name not in curves], details=[settings, listing],
    )  # fmt: skip
    exported = [*([flagged] if flags else []), *(table for parts in aggregates for table, _ in parts), *final, listing]
    sections = [f"# {formats.markdown_text(options.title)}", overview, *map(formats.markdown, [*exported, settings])]
    texts = {
        "report.html": page,
        "report.md": "\n\n".join(sections) + "\n",
        "scores.csv": tables.scores_csv(results, trials),
        "curves.csv": tables.curves_csv(series),
    }
    texts |= {f"{table.name}.tex": formats.latex(table) for table in exported}

    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    pictures = [picture for parts in aggregates for _, picture in parts]
    for picture in chain(pictures, *curves.values()):
        files |= {f"{picture.name}.{kind}": picture.files[kind] for kind in options.formats}
    return files, overview + (f" Flags: {flagged.caption}" if flags else "")


def report(arguments: list[str]) -> None:
    options = parse_into([word for word in arguments if is_option(word, Options)], Options)
    paths = [Path(os.path.expanduser(word)) for word in arguments if not is_option(word, Options)]
    if not paths:
        raise InputError("Give run directories, or folders that hold them. --help lists the options.")
    files, summary = build(paths, options)
    folder = Path(os.path.expanduser(options.out))
    write(folder, files, "report")
    print(f"{summary}\nWrote {folder / 'report.html'}, with tables and figures beside it.")


def main(arguments: list[str]) -> int:
    about = f"{__doc__}\nOptions, with their defaults. Lists are written a,b or [a,b]."
    return run_tool(arguments, report, about, Options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Writes a table as Markdown or LaTeX. Users' text stays text."""

import itertools
import re
from collections.abc import Sequence

from reporting.tables import Cell, Table, chunks

LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    character: f"{{{character}}}" for character in "[]*"
}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
LATEX |= {"±": r"$\pm$", "→": r"$\to$", "\n": " "}


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def markdown_cell(cell: Cell) -> str:
    text = f"**{markdown_text(cell.text)}**" if cell.bold else markdown_text(cell.text)
    return text + markdown_text(f" [{cell.marks}]") if cell.marks else text


def markdown(table: Table) -> str:
    alignments = ["---"] + ["--:" if table.numeric else "---"] * (len(table.header) - 1)
    rows = [map(markdown_text, table.header), alignments, *(map(markdown_cell, row) for row in table.rows)]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([f"## {table.title}", markdown_text(table.caption), grid, *map(markdown_text, table.notes)])


def latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(LATEX)))


def latex_cell(cell: Cell) -> str:
    text = re.sub(r"(^|(?<=\$ ))-(?=\d)", "$-$", latex_text(cell.text))  # a minus sign
    text = rf"\textbf{{{text}}}" if cell.bold else text
    return rf"{text}\textsuperscript{{{cell.marks}}}" if cell.marks else text


def latex(table: Table) -> str:
    """One float, or several if the table would not fit a page."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    pieces = itertools.product(chunks(range(1, len(table.header)), 6), chunks(range(len(table.rows)), 32))
    for number, (columns, places) in enumerate(pieces, 1):
        lines += latex_float(table, columns, places, table.name + (f"-{number}" if number > 1 else ""))
    return "\n".join(lines) + "\n"


def latex_float(table: Table, columns: Sequence[int], places: Sequence[int], label: str) -> list[str]:
    """The first column and these others, of the rows in these places."""

    def line(row: Sequence[Cell]) -> str:
        return " & ".join(latex_cell(row[i]) for i in (0, *columns)) + r" \\"

    rows, body = [table.rows[place] for place in places], []
    for place in places:
        rule = r"\midrule " if place in table.rules and place != places[0] else ""
        body.append(rule + line(table.rows[place]))
    letters = sum(max(len(table.header[i]), *(len(row[i].text) for row in rows)) + 2 for i in (0, *columns))
    kind = "table*" if letters > 60 else "table"  # which spans both columns of a paper that has two
    prose = max(len(row[-1].text) for row in rows) > 60
    layout = "l" + "r" * len(columns) if table.numeric else "l" * len(columns) + ("p{9cm}" if prose else "l")
    return [
        rf"\begin{{{kind}}}[htbp]\centering",
        rf"\caption{{{latex_text(f'{table.title}. {table.caption}')}}}\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{layout}}}",
        *(r"\toprule", line([*map(Cell, table.header)]), r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}\par\smallskip\raggedright\footnotesize",
        *(latex_text(note) + r"\par" for note in table.notes),
        rf"\end{{{kind}}}",
    ]

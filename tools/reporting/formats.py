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


def markdown(table: Table) -> str:
    rows = [
        [*map(markdown_text, table.header)],
        ["---"] + ["--:" if table.numeric else "---"] * (len(table.header) - 1),
    ]
    rows += [[markdown_text(text + (marks and f" [{marks}]")) for text, marks, _ in row] for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([f"## {table.title}", markdown_text(table.caption), grid, *map(markdown_text, table.notes)])


def latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(LATEX)))


def latex(table: Table) -> str:
    """One float, or several if the table would not fit a page."""

    def line(cells: Sequence[Cell]) -> str:
        texts = []
        for text, marks, bold in cells:
            text = re.sub(r"(^|(?<=\$ ))-(?=\d)", "$-$", latex_text(text))
            texts.append((rf"\textbf{{{text}}}" if bold else text) + (marks and rf"\textsuperscript{{{marks}}}"))
        return " & ".join(texts) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    pieces = itertools.product(chunks(range(1, len(table.header)), 6), chunks(range(len(table.rows)), 32))
    for number, (columns, places) in enumerate(pieces, 1):
        rows, label = [table.rows[place] for place in places], table.name + (f"-{number}" if number > 1 else "")
        header, *body = (line([row[i] for i in (0, *columns)]) for row in ([*map(Cell, table.header)], *rows))
        body = [
            r"\midrule " * (i in table.rules and i != places[0]) + text for i, text in zip(places, body, strict=True)
        ]
        letters = sum(max(len(table.header[i]), *(len(row[i].text) for row in rows)) + 2 for i in (0, *columns))
        kind = "table*" if letters > 60 else "table"  # which spans both columns of a paper that has two
        prose = max(len(row[-1].text) for row in rows) > 60
        layout = "l" + "r" * len(columns) if table.numeric else "l" * len(columns) + ("p{9cm}" if prose else "l")
        lines += [
            rf"\begin{{{kind}}}[htbp]\centering",
            rf"\caption{{{latex_text(f'{table.title}. {table.caption}')}}}\label{{tab:{label}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{layout}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}\par\smallskip\raggedright\footnotesize",
            *(latex_text(note) + r"\par" for note in table.notes),
            rf"\end{{{kind}}}",
        ]
    return "\n".join(lines) + "\n"

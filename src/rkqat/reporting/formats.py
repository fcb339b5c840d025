"""Tables as Markdown, CSV and LaTeX. Users' text stays text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence

from rkqat.reporting.cells import Cell, Difference, Number, Table

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\, it would open an optional argument
    "]": "{]}",
    "*": "{*}",
}
LATEX_HEADER_WIDTH, LATEX_TEXT_WIDTH = 10, 32
"""Characters in a line of a cell. A wide table is shrunk to the page, so cells wrap instead."""


def markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def text(value: str) -> str:
        # An underscore inside a word is plain text already.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(value.split()))

    def line(cells: Sequence[Cell]) -> str:
        shown = [text(cell) if isinstance(cell, str) else _marked(cell, "**{}**") for cell in cells]
        return f"| {' | '.join(shown)} |"

    blocks = []
    for table in tables:
        rule = "".join("---|" if table.is_text(i) else "--:|" for i in range(len(table.header)))
        lines = [line(table.header), f"|{rule}", *map(line, table.rows)]
        blocks += [f"## {text(table.title)}", "\n".join(lines)]
    return "\n\n".join([*blocks, *map(text, notes)]) + "\n"


def latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def text(value: str) -> str:
        return " ".join(value.split()).translate(str.maketrans(LATEX_ESCAPES))

    def stacked(lines: Sequence[str], side: str) -> str:
        if len(lines) < 2:
            return "".join(lines)
        rows = r"\\".join(lines)
        return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{rows}\end{{tabular}}"

    def cell_lines(cell: Cell, width: int) -> list[str]:
        if isinstance(cell, Difference):
            value = f"{cell.value:+.2f}"
            value = value if cell.verdict == "noise" else rf"\mathbf{{{value}}}"
            return [f"${value}$", rf"\scriptsize $[{cell.low:+.2f}, {cell.high:+.2f}]$"]
        if isinstance(cell, Number):
            return [str(cell).replace("-", "--")]
        parts = textwrap.wrap(cell, width, break_long_words=False, break_on_hyphens=False)
        return list(map(text, parts))

    def line(cells: Sequence[Cell], alignment: str, width: int) -> str:
        shown = map(stacked, (cell_lines(cell, width) for cell in cells), alignment, strict=True)
        return " & ".join(shown) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% {text(note)}" for note in notes)]
    for table in tables:
        table, remarks = _without_notes(table)
        alignment = "".join("l" if table.is_text(i) else "r" for i in range(len(table.header)))
        has_intervals = any(isinstance(cell, Difference) for row in table.rows for cell in row)
        legend = ["Brackets: 95% paired bootstrap intervals; bold excludes zero"] * has_intervals
        lines += [
            "", r"\begin{table*}", r"\centering",
            rf"\caption{{{text('. '.join([table.title, *legend, *remarks]))}.}}",
            r"\setlength{\tabcolsep}{4pt}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}", r"\toprule",
            line(table.header, alignment, LATEX_HEADER_WIDTH), r"\midrule",
            *(line(row, alignment, LATEX_TEXT_WIDTH) for row in table.rows),
            r"\bottomrule", r"\end{tabular}}", r"\end{table*}",
        ]  # fmt: skip
    return "\n".join(lines) + "\n"


def spreadsheet(tables: Sequence[Table]) -> str:
    """Tables with the same columns as one CSV, with the parts of each interval in columns."""
    records = []
    for table in tables:
        for row in table.rows:
            record: dict[str, object] = {"Table": _inert(table.title)}
            for title, cell in zip(table.header, row, strict=True):
                if isinstance(cell, Difference):
                    ends = {"": cell.value, ", low": cell.low, ", high": cell.high}
                    record |= {title + end: round(value, 4) for end, value in ends.items()}
                    record[f"{title}, verdict"] = cell.verdict
                elif isinstance(cell, Number):
                    record[title] = None if cell.value is None else round(cell.value, 4)
                else:
                    record[title] = _inert(cell)
            records.append(record)
    widest_first = sorted(records, key=len, reverse=True)
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(k for each in widest_first for k in each)))
    writer.writeheader()
    writer.writerows(records)
    return output.getvalue()


def _inert(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _marked(cell: Number | Difference, emphasis: str) -> str:
    clear = isinstance(cell, Difference) and cell.verdict != "noise"
    return emphasis.format(cell) if clear else str(cell)


def _without_notes(table: Table) -> tuple[Table, list[str]]:
    """Sentences in a column would shrink the whole table, so they move to the caption."""
    if table.header[-1] != "Notes":
        return table, []
    remarks = [f"{row[0]}: {str(row[-1]).rstrip('.')}" for row in table.rows if row[-1]]
    return Table(table.title, table.header[:-1], [row[:-1] for row in table.rows]), remarks

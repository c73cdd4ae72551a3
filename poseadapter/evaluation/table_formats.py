"""LaTeX and CSV output of tables. Users' text is escaped, so that it is never interpreted."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from poseadapter.evaluation.tables import Cell, Table

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally on one line."""
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))  # "--" is a ligature


def format_latex(table: Table) -> str:
    """Format `table` as a `table*` float that needs the booktabs and graphicx packages. Wide tables are scaled down."""

    def format_row(label: str, cells: list[str]) -> str:
        return " & ".join([f"{{{escape_latex(label)}}}", *cells]) + r" \\"  # the braces protect a leading [ or *

    def format_rows(label: Cell, *cells: Cell) -> Iterator[str]:
        yield format_row(label.text, ["--" if cell.value is None else f"${cell.text}$" for cell in cells])
        if any(cell.interval for cell in cells):
            yield format_row("", [cell.interval and rf"{{\scriptsize${cell.interval}$}}" for cell in cells]) + "[2pt]"

    group_cells, rules, column = [], [], 2
    for name, span in table.group_spans[1:]:
        group_cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(name)}}}")
        rules.append(rf"\cmidrule(lr){{{column}-{column + span - 1}}}")
        column += span
    lines = [
        r"% Requires \usepackage{booktabs} and \usepackage{graphicx}.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escape_latex(' '.join([table.title.rstrip('.') + '.', *table.notes]))}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        r"\toprule",
        format_row("", group_cells),
        " ".join(rules),
        format_row(table.header[0], [escape_latex(name) for name in table.header[1:]]),
        r"\midrule",
        *(line for row in table.rows for line in format_rows(*row)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def format_csv_cell(value: Any) -> Any:
    """Round a numeric `value`, and quote text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return round(value, 4) if isinstance(value, int | float) else value


def format_csv(table: Table) -> str:
    """Format `table` as CSV, with three numeric columns for each metric: its value and the bounds of its interval."""
    label_name, *names = table.qualified_header
    rows: list[list[Any]] = [[label_name, *(f"{name}{suffix}" for name in names for suffix in ("", " low", " high"))]]
    for label, *cells in table.rows:
        rows.append([label.text, *(value for cell in cells for value in (cell.value, *(cell.bounds or (None, None))))])
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    writer.writerows(map(format_csv_cell, row) for row in rows)
    return file.getvalue()

"""Text tables of metric summaries, for the terminal and the HTML reports."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from poseadapter.evaluation.metrics import METRICS
from poseadapter.evaluation.scoring import Record

_MARKDOWN_SYNTAX = re.compile(r"[\\|*<>\[\]`&~$#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is literal


@dataclass(frozen=True)
class Cell:
    """A formatted value and its interval. `bar` is the length of the cell's background bar, in percent."""

    text: str
    interval: str = ""
    bar: float | None = None
    value: float | None = None
    bounds: Sequence[float] | None = None

    def __str__(self) -> str:
        return f"{self.text} {self.interval}".strip()


NOT_MEASURED = Cell("not measured")


@dataclass(frozen=True)
class Table:
    """A titled table. The first cell of each row is the row label. `groups` names each column's group, if any."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    groups: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def qualified_header(self) -> list[str]:
        """The column names, each prefixed with its group."""
        return [f"{group} {name}".strip() for group, name in zip_longest(self.groups, self.header, fillvalue="")]

    @property
    def group_spans(self) -> list[tuple[str, int]]:
        """The name and the column count of each group."""
        return [(name, len(list(members))) for name, members in groupby(self.groups)]

    def __str__(self) -> str:
        """Format the table as Markdown with aligned columns."""
        lines = [
            self.qualified_header,
            *([escape_markdown(label.text), *map(str, cells)] for label, *cells in self.rows),
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally on one line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def build_number_cell(
    value: float | None, bounds: Sequence[float] | None, format_spec: str, has_bar: bool = False
) -> Cell:
    """Format `value` and its interval `bounds` with `format_spec`. `has_bar` draws `value` as a percentage."""
    if value is None:
        return NOT_MEASURED
    interval = f"[{bounds[0]:{format_spec}}, {bounds[1]:{format_spec}}]" if bounds else ""
    return Cell(f"{value:{format_spec}}", interval, value if has_bar else None, value, bounds)


def build_metric_cell(summary: Record, name: str, signed: bool = False) -> Cell:
    """Format the metric `name` of `summary` with its interval."""
    metric = METRICS[name]
    format_spec, has_bar = f"{'+' if signed else ''}z.{metric.digits}f", metric.scale == 100 and not signed
    return build_number_cell(summary.get(name), summary["intervals"].get(name), format_spec, has_bar)


def build_summary_table(
    title: str, summaries: Mapping[str, Record], metric_names: Iterable[str], signed: bool = False
) -> Table:
    """Build a table with one row per summary and one column per measured metric in `metric_names`."""
    metric_names = [
        name for name in metric_names if any(summary.get(name) is not None for summary in summaries.values())
    ]
    rows = [
        [
            Cell(label),
            Cell(f"{summary['objects']:,}"),
            *(build_metric_cell(summary, name, signed) for name in metric_names),
        ]
        for label, summary in summaries.items()
    ]
    return Table(title, ["", "Objects", *(METRICS[name].title for name in metric_names)], rows)


def build_rating_table(results: Record) -> Table:
    """Build the table of human rating `results` for one task."""
    rows = [
        [
            Cell(f"{row['metric']}, {row['subset']}"),
            Cell(f"{row['items']:,}"),
            Cell(f"{row['answers']:,}"),
            build_number_cell(row["percent"], (row["low"], row["high"]), ".1f", has_bar=True),
            build_number_cell(row["agreement"], None, ".1f"),
            build_number_cell(row["alpha"], None, ".2f"),
        ]
        for row in results["rows"]
    ]
    header = ["", "Items", "Answers", "Yes", "Agreement", "Krippendorff's alpha"]
    origin = f", from {results['ratings']}" if results.get("ratings") else ""
    return Table(f"Human ratings: {results['task']} (raters: {results['raters']}){origin}", header, rows)

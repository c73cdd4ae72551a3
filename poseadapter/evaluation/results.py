"""The typed results of `poseadapter.evaluate` and `poseadapter.compare`, which display as tables in a notebook."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from poseadapter.evaluation.comparison import build_comparison_tables
from poseadapter.evaluation.metrics import METRICS, PRIMARY_METRICS
from poseadapter.evaluation.report import (
    build_metric_tables,
    build_notes,
    format_summary,
    iterate_object_rows,
    read_report,
    render_template,
)
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.table_formats import format_csv, format_latex
from poseadapter.evaluation.tables import Table, build_rating_table, escape_markdown


@dataclass(frozen=True)
class Scores:
    """The metrics of a group of images, or None where not measured. `intervals` has 95% intervals by metric name."""

    image_count: int
    object_count: int
    intervals: dict[str, tuple[float, float]]
    miou: float | None = None
    acc_ls: float | None = None
    acc_22_5: float | None = None
    found: float | None = None
    binding: float | None = None
    leakage: float | None = None
    polar_error: float | None = None
    rotation_error: float | None = None
    clip: float | None = None
    o_clip: float | None = None
    fid: float | None = None


def _parse_scores(summaries: Mapping[str, Record]) -> dict[str, Scores]:
    return {
        name: Scores(
            summary["pictures"],
            summary["objects"],
            {metric: (low, high) for metric, (low, high) in summary["intervals"].items()},
            **{metric: summary.get(metric) for metric in (*METRICS, "fid")},
        )
        for name, summary in summaries.items()
    }


@dataclass(frozen=True)
class Report:
    """One evaluation. `data` is the content of report.json, and `directory` is None if it was not saved."""

    data: Record = field(repr=False)
    directory: Path | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the report at `path`, which is report.json or its directory."""
        path = Path(path)
        return cls(read_report(path), path if path.is_dir() else path.parent)

    @property
    def overall(self) -> Scores:
        """The scores of all images."""
        return _parse_scores({"overall": self.data["overall"]})["overall"]

    @property
    def subsets(self) -> dict[str, Scores]:
        """The scores of "single-front", "single-back", "single" and "multi", where the benchmark has them."""
        return _parse_scores(self.data["subsets"])

    @property
    def breakdowns(self) -> dict[str, dict[str, Scores]]:
        """The scores by "view", "azimuth", "box_area" and "object_count", then by group."""
        return {name: _parse_scores(groups) for name, groups in self.data["breakdowns"].items()}

    @property
    def objects(self) -> list[dict[str, Any]]:
        """One dictionary for each object, with the columns of objects.csv."""
        header, *rows = iterate_object_rows(self.data["pictures"])
        return [dict(zip(header, row, strict=True)) for row in rows]

    def __str__(self) -> str:
        return format_summary(self.data)

    def _repr_html_(self) -> str:
        tables = [*build_metric_tables(self.data), *map(build_rating_table, self.data["human"])]
        return render_template("tables.html", tables=tables, notes=build_notes(self.data))


@dataclass(frozen=True)
class Comparison:
    """Evaluations of one benchmark. `data` is the content of comparison.json, and `table` is their Table 2."""

    data: Record = field(repr=False)
    table: Table = field(repr=False)

    @property
    def scores(self) -> dict[str, dict[str, Scores]]:
        """The scores by run name, then by subset. "overall" covers all images."""
        return {name: _parse_scores(summaries) for name, summaries in self.data["scores"].items()}

    @property
    def differences(self) -> dict[str, dict[str, Scores]]:
        """The paired differences from the first run, by run name, then by subset."""
        return {name: _parse_scores(summaries) for name, summaries in self.data["differences"].items()}

    def to_markdown(self) -> str:
        """Format Table 2, the overall scores and their paired differences as Markdown."""
        sections = (
            section
            for table in self._list_tables()
            for section in (escape_markdown(table.title), str(table), *table.notes)
        )
        return "\n\n".join(sections) + "\n"

    def to_latex(self) -> str:
        """Format Table 2 as a LaTeX float, which needs the booktabs and graphicx packages."""
        return format_latex(self.table)

    def to_csv(self) -> str:
        """Format Table 2 as CSV, with the bounds of each interval in separate columns."""
        return format_csv(self.table)

    def __str__(self) -> str:
        return self.to_markdown()

    def _list_tables(self) -> list[Table]:
        return [self.table, *build_comparison_tables(self.data, "overall", PRIMARY_METRICS)]

    def _repr_html_(self) -> str:
        return render_template("tables.html", tables=self._list_tables(), notes=[])

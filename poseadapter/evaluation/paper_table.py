"""A comparison in the layout of the paper's Table 2, and the paper's own rows."""

from poseadapter.evaluation.intervals import CONFIDENCE
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.tables import Cell, Table, build_metric_cell, build_number_cell

type Column = tuple[str, str]  # a subset and a metric

_GROUP_TITLES = {
    "overall": "Overall",
    "single-front": "Single-Front",
    "single-back": "Single-Back",
    "single": "Single",
    "multi": "Multi",
}
_QUALITY_TITLES = {"fid": "FID", "clip": "CLIP", "o_clip": "O-CLIP"}
_CONTROL_TITLES = {"acc_ls": "Acc_ls", "miou": "mIoU", "acc_22_5": "Acc22.5", "acc_bov": "Acc_BOV"}
_COLUMNS: dict[Column, str] = {
    (subset, metric): title
    for subset in _GROUP_TITLES
    for metric, title in (_QUALITY_TITLES if subset == "overall" else _CONTROL_TITLES).items()
}

# Table 2 as printed: quality, then Single-Front, Single-Back and Multi.
_PUBLISHED_ROWS = {
    "LOOSECONTROL": "36.78 0.287 0.232  34.72 32.94 10.18 12.28  35.23 34.87 6.47 8.82  24.20 29.45 2.43 6.40",
    "SceneDesigner": "25.10 0.347 0.288  75.79 69.79 73.68 86.67  74.71 66.45 62.35 80.58  47.48 46.38 56.00 80.00",
    "PoseAdapter": "24.60 0.344 0.310  97.84 87.96 87.02 95.44  99.40 88.89 71.76 88.82  91.67 81.72 72.70 93.22",
}
_PUBLISHED_LABEL = "{} (published, on another benchmark)"
_PUBLISHED_NOTE = (
    "Published rows are from the paper's Table 2. They were measured on its own OrientLayout benchmark, which is not "
    "released, so they are not comparable with the other rows."
)


def build_paper_table(comparison: Record, published: bool = False, caption: str | None = None) -> Table:
    """Build Table 2 from `comparison`, without the columns that no row has. `published` adds the paper's rows."""
    rows = {
        name: _build_measured_cells(summaries, comparison["human"].get(name, []))
        for name, summaries in comparison["scores"].items()
    }
    notes = [f"Brackets are {CONFIDENCE:.0%} bootstrap intervals over images."]
    if any(
        [results["task"] for results in ratings].count("orientation") > 1 for ratings in comparison["human"].values()
    ):
        notes.append("Acc_BOV is from the ratings that were added last.")
    if published:
        published_columns = [column for column in _COLUMNS if column[0] != "single"]
        for name, line in _PUBLISHED_ROWS.items():
            cells = [Cell(text, value=float(text)) for text in line.split()]
            rows[_PUBLISHED_LABEL.format(name)] = dict(zip(published_columns, cells, strict=True))
        notes.append(_PUBLISHED_NOTE)
    columns = [column for column in _COLUMNS if any(column in cells for cells in rows.values())]
    if any(len(cells) < len(columns) for cells in rows.values()):
        notes.append("A dash means not measured.")
    return Table(
        caption or f"Scores on {comparison['benchmark']['name']}, by subset",
        ["Method", *(_COLUMNS[column] for column in columns)],
        [[Cell(name), *(cells.get(column, Cell("-")) for column in columns)] for name, cells in rows.items()],
        ["", *(_GROUP_TITLES[subset] for subset, _ in columns)],
        notes,
    )


def _build_measured_cells(summaries: dict[str, Record], ratings: list[Record]) -> dict[Column, Cell]:
    cells = {
        (subset, metric): build_number_cell(value, None, ".2f")
        if metric == "fid"
        else build_metric_cell(summaries[subset], metric)
        for subset, metric in _COLUMNS
        if (value := summaries.get(subset, {}).get(metric)) is not None
    }
    for results in [results for results in ratings if results["task"] == "orientation"][-1:]:
        for row in results["rows"]:
            cells[row["subset"], row["metric"]] = build_number_cell(row["percent"], (row["low"], row["high"]), ".1f")
    # The paper has no Single group. It is shown only if some single objects are in neither view, as without azimuths.
    single_count, *view_counts = (
        summaries.get(subset, {}).get("pictures", 0) for subset in ("single", "single-front", "single-back")
    )
    return {column: cell for column, cell in cells.items() if column[0] != "single" or single_count > sum(view_counts)}

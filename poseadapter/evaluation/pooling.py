"""Pooling of the reports of several seeds into one report."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from poseadapter.evaluation.metrics import METRICS, PRIMARY_METRICS, summarise_by_subset
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.tables import NOT_MEASURED, Cell, Table


def pool_seeds(reports: Mapping[str, Record]) -> Record:
    """Return a report with each object's mean score over `reports`, which must be comparable."""
    first_report = next(iter(reports.values()))
    images = [
        {
            "subset": seed_records[0]["subset"],
            "objects": list(map(_average_scores, zip(*(image["objects"] for image in seed_records), strict=True))),
            **_average_scores(seed_records),
        }
        for seed_records in zip(*(report["pictures"] for report in reports.values()), strict=True)
    ]
    subsets, fids = summarise_by_subset(images), [report["overall"]["fid"] for report in reports.values()]
    return first_report | {
        "overall": subsets.pop("overall") | {"fid": None if None in fids else fmean(fids)},
        "subsets": subsets,
        "pictures": images,
        "human": [],  # ratings apply to the images of a single seed
        "source": {"pooled": {name: report["source"] for name, report in reports.items()}},
        "seeds": {name: {key: report["overall"][key] for key in METRICS} for name, report in reports.items()},
    }


def _average_scores(rows: Sequence[Record]) -> Record:
    values = {metric.field: [row[metric.field] for row in rows if metric.field in row] for metric in METRICS.values()}
    return {field: fmean(measured) for field, measured in values.items() if measured}


def build_seed_table(seeds: Mapping[str, Mapping[str, Record]]) -> Table:
    """Build the table of variation between `seeds`, which the bootstrap intervals over scenes exclude."""

    def format_range(values: list[float | None]) -> Cell:
        if not (measured := [value for value in values if value is not None]):
            return NOT_MEASURED
        return Cell(
            f"{min(measured):.1f} to {max(measured):.1f}", f"(SD {stdev(measured):.1f})" if len(measured) > 1 else ""
        )

    rows = [
        [
            Cell(name),
            Cell(str(len(runs))),
            *(format_range([run[key] for run in runs.values()]) for key in PRIMARY_METRICS),
        ]
        for name, runs in seeds.items()
    ]
    return Table("Between seeds", ["", "Seeds", *(METRICS[key].title for key in PRIMARY_METRICS)], rows)

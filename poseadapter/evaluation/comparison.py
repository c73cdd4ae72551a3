"""Comparison of evaluation reports, with paired intervals against the first report."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.metrics import METRICS, compute_paired_differences, summarise_by_subset
from poseadapter.evaluation.pooling import build_seed_table, pool_seeds
from poseadapter.evaluation.report import REPORT_NAME, VERSION, read_report, write_page
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.tables import Cell, Table, build_rating_table, build_summary_table
from poseadapter.io.files import read_json
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.migrations.evaluations import have_same_layouts

COMPARISON_NAME = "comparison.json"


def derive_run_names(paths: Sequence[Path]) -> list[str]:
    """Name each of the report `paths` after its directory. Duplicate names get a numeric suffix."""
    names = [(path.parent if path.is_file() else path).resolve().name for path in paths]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def read_pooled_report(directory: Path) -> Record:
    """Pool the reports in the subdirectories of `directory`, or its single report."""
    is_single_report = not directory.is_dir() or (directory / REPORT_NAME).is_file()
    seed_paths = [directory] if is_single_report else sorted(path for path in directory.glob("[!.]*") if path.is_dir())
    if not seed_paths:
        raise PoseAdapterError(f"{directory} contains no evaluations. Evaluate each seed into a subdirectory of it.")
    reports = dict(zip(derive_run_names(seed_paths), map(read_report, seed_paths), strict=True))
    _check_comparable({f"{directory.name}/{name}": report for name, report in reports.items()})
    return pool_seeds(reports)


def _check_comparable(reports: Mapping[str, Record]) -> None:
    (baseline, baseline_report), *other_reports = reports.items()
    for name, report in other_reports:
        if not have_same_layouts(report["benchmark"], baseline_report["benchmark"]):
            raise PoseAdapterError(f"{name} and {baseline} were scored on different layouts, so they cannot be paired.")
        for key, actual in report["judges"].items():
            expected = baseline_report["judges"][key]
            if None not in (actual, expected) and actual != expected:
                raise PoseAdapterError(
                    f"{name} and {baseline} differ in their {key}: {actual} and {expected}. Score both the same way."
                )


def compare_reports(reports: Mapping[str, Record]) -> Record:
    """Return the summaries of `reports` and of their per-object differences from the first report."""
    (baseline, baseline_report), *other_reports = reports.items()
    _check_comparable(reports)
    seeds = {name: report["seeds"] for name, report in reports.items() if "seeds" in report}
    return ({"seeds": seeds} if seeds else {}) | {
        "version": VERSION,
        "benchmark": baseline_report["benchmark"],
        "baseline": baseline,
        "sources": {
            name: report["source"] | {key: report["protocol"].get(key) for key in ("frame", "fid_reference")}
            for name, report in reports.items()
        },
        "scores": {name: {"overall": report["overall"], **report["subsets"]} for name, report in reports.items()},
        "human": {name: report["human"] for name, report in reports.items() if report["human"]},
        "differences": {
            name: summarise_by_subset(compute_paired_differences(report["pictures"], baseline_report["pictures"]))
            for name, report in other_reports
        },
    }


def build_comparison_tables(
    comparison: Record, subset: str, metric_names: Sequence[str] = tuple(METRICS)
) -> list[Table]:
    """Build the score and difference tables of `subset`, and the seed table if the reports are pooled."""
    scores, differences = (
        {name: row[subset] for name, row in comparison[key].items()} for key in ("scores", "differences")
    )
    title = subset.capitalize()
    tables = [build_summary_table(title, scores, metric_names)]
    if differences:
        tables.append(
            build_summary_table(f"{title}, less {comparison['baseline']}", differences, metric_names, signed=True)
        )
    if subset == "overall" and "seeds" in comparison:
        tables.append(build_seed_table(comparison["seeds"]))
    return tables


def lock_comparison_directory(directory: Path, comparison: Record) -> AbstractContextManager[Path]:
    """Lock `directory`. An earlier comparison in it may be replaced if `comparison` includes all of its runs."""
    previous_file = directory / COMPARISON_NAME
    is_refresh = (
        not previous_file.is_file() or read_json(previous_file).get("scores", {}).keys() <= comparison["scores"].keys()
    )
    return lock_output_directory(
        directory, "comparison", {"reports": list(comparison["scores"])}, may_change=is_refresh or ()
    )


def write_comparison(directory: Path, comparison: Record, paper_table: Table) -> None:
    """Write comparison.json to `directory`, and comparison.html, which starts with `paper_table`."""
    scores = comparison["scores"]
    tables = [paper_table] + [
        table for subset in scores[comparison["baseline"]] for table in build_comparison_tables(comparison, subset)
    ]
    fid_rows = [
        [Cell(name), Cell(f"{fid:.2f}"), Cell(comparison["sources"][name]["fid_reference"])]
        for name, row in scores.items()
        if (fid := row["overall"]["fid"]) is not None
    ]
    if fid_rows:
        tables.append(Table("FID", ["", "FID", "Against"], fid_rows))
    for name, ratings in comparison["human"].items():
        tables += [replace(table, title=f"{name}. {table.title}") for table in map(build_rating_table, ratings)]
    write_page(
        directory / "comparison.html",
        title=f"Comparison on {comparison['benchmark']['name']}",
        notes=["Differences are paired, object by object. One whose interval holds 0 may be chance."],
        tables=tables,
        cases=[],
        metadata={"benchmark": comparison["benchmark"], "sources": comparison["sources"]},
    )
    write_output(directory / COMPARISON_NAME, json.dumps(comparison, indent=1), "backup")

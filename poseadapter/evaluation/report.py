"""The output files of an evaluation: report.json, objects.csv and report.html."""

import base64
import csv
import heapq
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from poseadapter.drawing import draw_layout
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation import intervals
from poseadapter.evaluation.metrics import METRICS, PRIMARY_METRICS, compute_breakdowns, summarise_by_subset
from poseadapter.evaluation.scoring import ANGLE_TOLERANCE, IOU_THRESHOLD, Record
from poseadapter.evaluation.table_formats import format_csv_cell
from poseadapter.evaluation.tables import Table, build_rating_table, build_summary_table
from poseadapter.io.files import read_json
from poseadapter.io.images import open_image
from poseadapter.io.output_directory import stage_output_file, write_output
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.overlay import BOX_COLOURS

VERSION = 1
REPORT_NAME = "report.json"
WORST_CASE_COUNT = 12
CASE_IMAGE_SIDE = 768

PROTOCOL = {
    "iou_threshold": IOU_THRESHOLD,
    "angle_tolerance": ANGLE_TOLERANCE,
    "back": "an azimuth more than 90 degrees from the viewer",
    "matching": "one detection to one object of its label, for the largest total IoU",
    "missed_object": "scores 0 in mIoU, Acc_ls, Acc22.5 and O-CLIP; has no polar or rotation error",
    "bootstrap": {"confidence": intervals.CONFIDENCE, "resamples": intervals.RESAMPLE_COUNT, "seed": intervals.SEED},
}
_BOX_COLUMNS, _ANGLE_COLUMNS = ("x0", "y0", "x1", "y1"), ("azimuth", "polar", "rotation")
_SCORE_COLUMNS = ("found", "confidence", "iou", "in_box", "facing", *(f"{angle}_error" for angle in _ANGLE_COLUMNS))
_SCORE_COLUMNS += ("o_clip", "leaked", "bound", "seen")


def build_report(images: list[Record], metadata: Record, unavailable: Mapping[str, str], fid: float | None) -> Record:
    """Build the report of scored `images`.

    `metadata` describes the benchmark, source and protocol. `unavailable` maps each missing evaluator to the reason.
    """
    subsets = summarise_by_subset(images)
    overall = {**subsets.pop("overall"), "fid": fid}
    rendered = metadata["judges"]["judge"] == "rendered"
    required_roles = {name: () if rendered and name == "leakage" else metric.roles for name, metric in METRICS.items()}
    not_measured = {
        name: next((unavailable[role] for role in roles if role in unavailable), "it applies to no object here")
        for name, roles in (required_roles | {"fid": ("inception",)}).items()
        if overall[name] is None
    }
    return {
        "version": VERSION,
        "overall": overall,
        "subsets": subsets,
        "not_measured": not_measured,
        **metadata,
        "protocol": PROTOCOL | metadata["protocol"],
        "breakdowns": compute_breakdowns(images, rendered),
        "pictures": images,
    }


def read_report(path: Path) -> Record:
    """Read the report at `path`, which is report.json or its directory."""
    file = path / REPORT_NAME if path.is_dir() else path
    report = read_json(file) if file.is_file() else None
    if not isinstance(report, dict) or not {"version", "overall", "pictures"} <= report.keys():
        raise PoseAdapterError(f"{path} is not a finished evaluation. Expected an output of `poseadapter evaluate`.")
    if report["version"] != VERSION:
        raise PoseAdapterError(f"{file} was written by a newer PoseAdapter. Upgrade to read it.")
    return report


def write_report(directory: Path, report: Record, files: Sequence[Path]) -> None:
    """Write the three report files to `directory`. `files` are the image paths, in the order of `report`."""
    with (
        stage_output_file(directory / "objects.csv", "backup") as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        csv.writer(file).writerows(map(format_csv_cell, row) for row in iterate_object_rows(report["pictures"]))
    tables = build_metric_tables(report) + [
        build_summary_table(f"By {name.replace('_', ' ')}", groups, METRICS)
        for name, groups in report["breakdowns"].items()
        if groups
    ]
    worst_cases = heapq.nsmallest(
        WORST_CASE_COUNT, zip(report["pictures"], files, strict=True), key=lambda pair: _compute_ranking_score(pair[0])
    )
    write_page(
        directory / "report.html",
        title=f"Evaluation on {report['benchmark']['name']}",
        notes=build_notes(report),
        tables=tables + [build_rating_table(results) for results in report["human"]],
        cases=[_render_case(image, file) for image, file in worst_cases],
        metadata={key: report[key] for key in ("benchmark", "source", "judges", "protocol")},
    )
    with (
        stage_output_file(directory / REPORT_NAME, "backup") as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        json.dump(report, file, indent=1)


def write_page(path: Path, **context: Any) -> None:
    """Write a self-contained HTML page from `context` (title, notes, tables, cases, metadata). Text is escaped."""
    write_output(path, render_template("page.html", **context), "backup")


def render_template(name: str, **context: Any) -> str:
    """Render this package's HTML template `name` with `context`. Text is escaped."""
    loader = PackageLoader("poseadapter.evaluation", ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name).render(context)


def format_summary(report: Record) -> str:
    """Format the main tables and notes of `report` for a terminal."""
    groups = {"overall": report["overall"], **report["subsets"]}
    groups |= report["breakdowns"]["view"] | report["breakdowns"].get("pairs", {})
    secondary_metrics = [name for name in METRICS if name not in PRIMARY_METRICS]
    tables = [
        build_summary_table("", groups, PRIMARY_METRICS),
        build_summary_table("", {"overall": report["overall"]}, secondary_metrics),
    ]
    rating_sections = [f"{table.title}\n{table}" for table in map(build_rating_table, report["human"])]
    return "\n\n".join([*map(str, tables), *rating_sections, "\n".join(build_notes(report))])


def build_metric_tables(report: Record) -> list[Table]:
    """Build the pose and caption tables of `report`, with one row for each subset."""
    groups = {"overall": report["overall"], **report["subsets"]}
    tables = [
        build_summary_table(
            "Position and orientation", groups, (*PRIMARY_METRICS, "found", "polar_error", "rotation_error")
        ),
        build_summary_table("Captions", groups, ("clip", "o_clip", "binding", "leakage")),
    ]
    return [table for table in tables if len(table.header) > 2]


def build_notes(report: Record) -> list[str]:
    """List the sample sizes and the FID of `report`, and why any metric was not measured."""
    overall = report["overall"]
    notes = [
        f"{overall['pictures']:,} images, {overall['objects']:,} objects. Brackets are "
        f"{intervals.CONFIDENCE:.0%} bootstrap intervals over images. Errors are degrees."
    ]
    if overall["fid"] is not None:
        notes.append(f"FID {overall['fid']:.2f}, against {report['protocol']['fid_reference']}.")
    titles: dict[str, list[str]] = {}
    for name, reason in report["not_measured"].items():
        titles.setdefault(reason, []).append(METRICS[name].title if name in METRICS else name.upper())
    return notes + [f"{', '.join(names)}: not measured, as {reason}." for reason, names in titles.items()]


def iterate_object_rows(images: Sequence[Record]) -> Iterator[list[Any]]:
    """Yield the column names of objects.csv, then the values of each object in `images`."""
    pose_columns = [*_BOX_COLUMNS, *_ANGLE_COLUMNS]
    yield [
        "picture",
        "subset",
        "object",
        "caption",
        *pose_columns,
        *(f"found_{name}" for name in pose_columns),
        *_SCORE_COLUMNS,
    ]
    for image in images:
        for number, row in enumerate(image["objects"], 1):
            values = [image["name"], image["subset"], number, row["caption"]]
            for key, names in (
                ("box", _BOX_COLUMNS),
                ("angles", _ANGLE_COLUMNS),
                ("found_box", _BOX_COLUMNS),
                ("found_angles", _ANGLE_COLUMNS),
            ):
                values += row.get(key) or [None] * len(names)
            yield [*values, *map(row.get, _SCORE_COLUMNS)]


def _compute_ranking_score(image: Record) -> float:
    """Return the mean of the IoUs and orientation hits of `image`, or 2 (sorted last) if it has neither."""
    scores = [row[field] for row in image["objects"] for field in ("iou", "facing") if field in row]
    return sum(scores) / len(scores) if scores else 2.0


def _render_case(record: Record, file: Path) -> Record:
    """Return `record` with two copies of `file`, overlaid with the numbered requested and detected poses."""
    image = open_image(file)
    image.thumbnail((CASE_IMAGE_SIDE, CASE_IMAGE_SIDE))

    def render_overlay(box_key: str, angles_key: str) -> str:
        # Assign numbers and colours before filtering out undetected objects, so that both overlays agree.
        objects = [
            LayoutObject.model_construct(
                caption=str(number),
                box=row.get(box_key),
                **dict(zip(_ANGLE_COLUMNS, row.get(angles_key) or (), strict=False)),
            )
            for number, row in enumerate(record["objects"], 1)
        ]
        visible = [(item, colour) for item, colour in zip(objects, cycle(BOX_COLOURS)) if item.box or box_key == "box"]
        layout = Layout.model_construct(objects=[item for item, _ in visible])
        return _encode_data_url(draw_layout(layout, image, CASE_IMAGE_SIDE, [colour for _, colour in visible]))

    return {
        **record,
        "colours": BOX_COLOURS,
        "requested": render_overlay("box", "angles"),
        "detected": render_overlay("found_box", "found_angles"),
    }


def _encode_data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

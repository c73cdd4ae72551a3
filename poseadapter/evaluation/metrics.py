"""Aggregation of per-image scores into report metrics."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from poseadapter.data.subsets import SUBSETS
from poseadapter.data.synthetic import HELD_OUT, parse_caption
from poseadapter.evaluation.intervals import compute_bootstrap_interval
from poseadapter.evaluation.scoring import Record
from poseadapter.layout.geometry import DIRECTIONS, compute_box_area, get_direction_name, is_back_view


@dataclass(frozen=True)
class Metric:
    """The mean of `field` over the records that have it, times `scale`. It requires the evaluators in `roles`."""

    title: str
    field: str
    roles: tuple[str, ...]
    scale: float = 100
    digits: int = 1


METRICS = {
    "miou": Metric("mIoU", "iou", ("detector",)),
    "acc_ls": Metric("Acc_ls", "in_box", ("detector",)),
    "acc_22_5": Metric("Acc22.5", "facing", ("detector", "orientation")),
    "found": Metric("Found", "found", ("detector",)),
    "binding": Metric("Right object", "bound", ()),
    "leakage": Metric("Leakage", "leaked", ("clip",)),
    "polar_error": Metric("Polar error", "polar_error", ("detector", "orientation"), scale=1),
    "rotation_error": Metric("Rotation error", "rotation_error", ("detector", "orientation"), scale=1),
    "clip": Metric("CLIP", "clip", ("clip",), scale=1, digits=3),
    "o_clip": Metric("O-CLIP", "o_clip", ("detector", "clip"), scale=1, digits=3),
}
PRIMARY_METRICS = ("miou", "acc_ls", "acc_22_5")
AREA_BIN_LABELS = ("under 5%", "5 to 15%", "15 to 30%", "over 30%")
OBJECT_COUNT_LABELS = ("1", "2", "3", "4", "5 or more")

IMAGE_GROUPS: dict[str, Callable[[Record], bool]] = {
    "overall": lambda image: True,
    **{name: lambda image, name=name: image["subset"] == name for name in SUBSETS[:2]},  # type: ignore[misc]
    "single": lambda image: image["subset"] != "multi" and len(image["objects"]) > 0,
    "multi": lambda image: image["subset"] == "multi",
}


def summarise_metrics(images: Sequence[Record], metric_names: Sequence[str] = tuple(METRICS)) -> Record:
    """Return each metric's mean over `images` (None without samples), with sample counts and intervals."""
    summary: Record = {"pictures": len(images), "objects": sum(len(image["objects"]) for image in images)}
    intervals, sample_counts = {}, {}
    for name in metric_names:
        metric = METRICS[name]
        values = [[row[metric.field] for row in _get_score_records(image) if metric.field in row] for image in images]
        sums, counts = metric.scale * np.array([sum(group) for group in values]), [len(group) for group in values]
        sample_counts[name] = sum(counts)
        summary[name] = float(sums.sum() / sample_counts[name]) if sample_counts[name] else None
        if np.count_nonzero(counts) > 1:
            intervals[name] = compute_bootstrap_interval(sums, counts)
    return {**summary, "intervals": intervals, "n": sample_counts}


def summarise_by_subset(images: Sequence[Record], metric_names: Sequence[str] = tuple(METRICS)) -> dict[str, Record]:
    """Summarise all `images` under "overall", and each non-empty subset under its name."""
    groups = {group: list(filter(predicate, images)) for group, predicate in IMAGE_GROUPS.items()}
    return {group: summarise_metrics(members, metric_names) for group, members in groups.items() if members}


def compute_breakdowns(images: Sequence[Record], rendered: bool) -> dict[str, dict[str, Record]]:
    """Summarise the primary metrics by view, azimuth, box area, object count and, if `rendered`, held-out pair."""

    def summarise_groups(
        group_names: Sequence[str], get_group: Callable[[Record, Record], str | None]
    ) -> dict[str, Record]:
        groups: dict[str | None, list[Record]] = {name: [] for name in (*group_names, None)}
        for image in images:
            labels = [get_group(row, image) for row in image["objects"]]
            for name in set(labels):
                rows = [row for row, other in zip(image["objects"], labels, strict=True) if other == name]
                groups[name].append({"objects": rows})
        metric_names = (*PRIMARY_METRICS, "binding") if rendered else PRIMARY_METRICS
        return {name: summarise_metrics(groups[name], metric_names) for name in group_names if groups[name]}

    views, pairs = ("front views", "back views"), ("other pairs", "held-out pairs")
    tables = {
        "view": summarise_groups(views, lambda row, _: row["angles"] and views[is_back_view(row["angles"][0])]),
        "azimuth": summarise_groups(
            list(DIRECTIONS), lambda row, _: row["angles"] and get_direction_name(row["angles"][0])
        ),
        "box_area": summarise_groups(
            AREA_BIN_LABELS,
            lambda row, _: row["box"] and AREA_BIN_LABELS[bisect((0.05, 0.15, 0.3), compute_box_area(row["box"]))],
        ),
        "object_count": summarise_groups(
            OBJECT_COUNT_LABELS,
            lambda _, image: OBJECT_COUNT_LABELS[min(len(image["objects"]), len(OBJECT_COUNT_LABELS)) - 1],
        ),
    }
    if rendered:
        tables["pairs"] = summarise_groups(pairs, lambda row, _: pairs[parse_caption(row["caption"]) in HELD_OUT])
    return tables


def compute_paired_differences(images: Sequence[Record], baseline: Sequence[Record]) -> list[Record]:
    """Subtract the `baseline` scores from those of `images`, per object, for the fields that both have."""
    fields = [metric.field for metric in METRICS.values()]

    def subtract_scores(row: Record, baseline_row: Record) -> Record:
        return {field: row[field] - baseline_row[field] for field in fields if field in row and field in baseline_row}

    return [
        {
            "subset": image["subset"],
            "objects": list(map(subtract_scores, image["objects"], baseline_image["objects"], strict=True)),
            **subtract_scores(image, baseline_image),
        }
        for image, baseline_image in zip(images, baseline, strict=True)
    ]


def _get_score_records(image: Record) -> list[Record]:
    """Return the records that contain scores: `image` for CLIP, and its objects for the other metrics."""
    return [image, *image["objects"]]

"""Conversion of source labels to layouts, recording each label's origin and whether it is provisional."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from poseadapter.data.building import DatasetBuildStats
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import MAX_OBJECTS, Layout, LayoutObject
from poseadapter.layout.geometry import Angles, Box, compute_box_area, convert_pose_to_angles, intersect_boxes

NO_OBJECTS = "images skipped: no objects"
_PLURAL_CATEGORIES = ("scissors", "skis")
_MIN_NORM = 1e-6


def make_default_caption(category: str) -> str:
    """Return `category` with an article, as the caption of an object that has not been captioned."""
    if category in _PLURAL_CATEGORIES:
        return f"a pair of {category}"
    if category.lower().startswith(("a ", "an ", "the ")):
        return category
    return f"{'an' if category.lower().startswith(tuple('aeiou')) else 'a'} {category}"


def normalize_box(corners: Sequence[float], size: tuple[float, float] = (1, 1)) -> Box | None:
    """Convert pixel `corners` to fractions of `size` clipped to the image, or return None if the result is empty."""
    x0, y0, x1, y1 = [round(float(value) / side, 6) for value, side in zip(corners, size * 2, strict=True)]
    box = intersect_boxes((x0, y0, x1, y1), (0.0, 0.0, 1.0, 1.0))
    return box if compute_box_area(box) > 0 else None


def convert_xywh_to_corners(box: Sequence[float]) -> Box:
    """Convert `box` from (x, y, width, height) to (x_min, y_min, x_max, y_max)."""
    return box[0], box[1], box[0] + box[2], box[1] + box[3]


def compute_pose_angles(front: ArrayLike, up: ArrayLike, centre: ArrayLike, location: str) -> Angles:
    """Return the rounded `angles_from_pose`. A degenerate pose raises an error that names `location`."""
    front, up, centre = np.asarray([front, up, centre], dtype=float)
    norms = np.linalg.norm(np.cross(up, front)), np.linalg.norm(centre) + centre[2]
    if not all(_MIN_NORM < norm < np.inf for norm in norms):
        raise PoseAdapterError(f"{location} has a 3D box with zero size or a degenerate position {centre.tolist()}.")
    azimuth, polar, rotation = (round(angle, 3) for angle in convert_pose_to_angles(front, up, centre))
    return azimuth, polar, rotation


def compute_pose_depth(centre: ArrayLike) -> float:
    """Return an object's `depth`: the distance from the camera to `centre`, which is invariant to cropping."""
    return round(float(np.linalg.norm(np.asarray(centre))), 3)


def create_labelled_object(
    source: str,
    category: str,
    box: Box,
    angles: Sequence[Any] | None = None,
    *,
    projected: bool = False,
    caption: str | None = None,
    depth: float | None = None,
    **meta: Any,
) -> LayoutObject:
    """Create an object labelled by `source`. `projected` marks `box` as the loose hull of a projected 3D box."""
    caption = caption and caption.strip()
    data: dict[str, Any] = {"caption": caption or make_default_caption(category), "category": category, "box": box}
    data["depth"] = depth
    made_by = {"box": source, "caption": source}
    if angles:
        data["azimuth"], data["polar"], data["rotation"] = angles
        made_by["angles"] = source
    provenance = {"made_by": made_by, "provisional": ["box"] * projected + ["caption"] * (not caption)}
    data["meta"] = provenance | {key: value for key, value in meta.items() if value is not None}
    return LayoutObject.parse(data, f"a {source} label")


def create_labelled_row(objects: list[LayoutObject], stats: DatasetBuildStats, **fields: Any) -> Layout | None:
    """Create a dataset row from the largest `MAX_OBJECTS` of `objects`, or return None if there are none."""
    if not objects:
        stats.counts[NO_OBJECTS] += 1
        return None
    return Layout.parse({"objects": select_largest_objects(objects, stats), **fields}, fields["file_name"])


def select_largest_objects(objects: list[LayoutObject], stats: DatasetBuildStats) -> list[LayoutObject]:
    """Return `objects`, limited to the `MAX_OBJECTS` with the largest boxes."""
    if len(objects) <= MAX_OBJECTS:
        return objects
    stats.counts[f"objects dropped: over {MAX_OBJECTS} in one image"] += len(objects) - MAX_OBJECTS
    return sorted(objects, key=lambda item: -compute_box_area(item.box or (0, 0, 0, 0)))[:MAX_OBJECTS]

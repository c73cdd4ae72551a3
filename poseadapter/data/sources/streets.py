"""Optional square cropping of street images. Angles are relative to the viewing ray, so cropping preserves them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from poseadapter.data.building import DatasetBuildStats
from poseadapter.data.cuboid_labels import Intrinsics
from poseadapter.data.decisions import DecisionStore
from poseadapter.data.identity import build_crop_meta, with_ids
from poseadapter.data.image_files import copy_image, save_pixels
from poseadapter.data.sources.labels import NO_OBJECTS, normalize_box, select_largest_objects
from poseadapter.io.images import open_image
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box, compute_box_area, crop_box, intersect_boxes

MIN_VISIBLE_FRACTION = 0.5


def iter_street_rows(
    source: Path,
    target: Path,
    objects: list[LayoutObject],
    crops: int,
    meta: dict[str, Any],
    stats: DatasetBuildStats,
    decision_store: DecisionStore,
) -> Iterator[Layout]:
    """Yield one row for the image `source` if `crops` is 0, or else one per square crop that contains an object."""
    meta = meta | {"provisional": ["prompt"]}  # a background alone would count as a final prompt
    fields = {"file_name": target.name, "background": "on a street", "meta": meta}
    # Ids are assigned before cropping, so that an object has one id in every crop.
    full_row = with_ids(Layout.parse({"objects": select_largest_objects(objects, stats), **fields}), source)
    if not objects and not decision_store.has_added_object(full_row, source):
        stats.counts[NO_OBJECTS] += 1
        return
    if not crops:
        copy_image(source, target)
        yield full_row
        return
    image = open_image(source)
    for crop_index, (x0, y0, x1, y1) in enumerate(compute_square_windows(image.size, crops)):
        window = x0 / image.width, y0 / image.height, x1 / image.width, y1 / image.height
        visible_objects = [cropped for item in full_row.objects if (cropped := _crop_object(item, window))]
        crop = target.with_name(f"{target.stem}_{crop_index}.jpg")
        crop_meta = build_crop_meta(full_row, window) | {"crop": [x0, y0, x1, y1]}
        if intrinsics := Intrinsics.from_row(full_row):
            crop_meta["intrinsics"] = intrinsics.crop_to_window(window).to_dict()
        row = full_row.replace(file_name=crop.name, objects=visible_objects, meta=crop_meta)
        if not visible_objects and not decision_store.has_added_object(row, crop):
            stats.counts["crops skipped: no objects"] += 1
            continue
        save_pixels(image.crop((x0, y0, x1, y1)), crop)
        yield row


def compute_square_windows(size: tuple[int, int], count: int) -> list[tuple[int, int, int, int]]:
    """Return the pixel corners of up to `count` maximal squares, evenly spaced across an image of `size`."""
    side = min(size)
    offsets = [step / (count - 1) for step in range(count)] if count > 1 else [0.5]
    corners = dict.fromkeys((round(offset * (size[0] - side)), round(offset * (size[1] - side))) for offset in offsets)
    return [(x, y, x + side, y + side) for x, y in corners]


def _crop_object(item: LayoutObject, window: Box) -> LayoutObject | None:
    if item.box is None or (box := crop_box(item.box, window)) is None:
        return None
    visible_fraction = compute_box_area(intersect_boxes(item.box, window)) / compute_box_area(item.box)
    if visible_fraction < MIN_VISIBLE_FRACTION:
        return None
    meta: dict[str, Any] = item.meta
    truncation = round(1 - (1 - meta.get("truncation", 0)) * visible_fraction, 3)
    return item.replace(box=normalize_box(box), meta=meta | {"truncation": truncation})

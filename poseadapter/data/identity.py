"""The ids assigned to an image and its objects when they are added to a dataset.

Ids are content hashes of the image's bytes and of each object's original labels, so a rebuild gives the same ids under
any ordering or numbering. They are stored in `meta`, and persist when labels are corrected or the image is retouched.
"""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from poseadapter.data.annotation.labels import get_meta_list
from poseadapter.data.curation import get_meta_dict
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.output_directory import get_written_digest
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box

IMAGE_KEY, OBJECT_KEY, APPLIED_KEY = "identity", "uid", "decisions"
ID_LENGTH = 24
FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)


class ImageIdentity(NamedTuple):
    """Identifies the source image of a row, which may show only a crop of it."""

    id: str | None  # a prefix of the image's SHA-256, or None if the row has no ids yet
    name: str  # the image's name in its source
    window: Box  # the crop that the row shows, in fractions of the image


def get_image_identity(row: Layout) -> ImageIdentity:
    """Return the image identity stored in `row.meta`."""
    stored = get_meta_dict(row.meta, IMAGE_KEY)
    name = stored.get("name") or f"{row.meta.get('source', '')}/{str(row.file_name).rsplit('.', 1)[0]}"
    return ImageIdentity(stored.get("id"), name, tuple(stored.get("window", FULL_IMAGE_BOX)))


def get_object_id(item: LayoutObject) -> str:
    """Return the id of `item`, which is unique in its row. It is empty until `with_object_ids` assigns one."""
    return str(item.meta.get(OBJECT_KEY) or "")


def get_original_labels(row: Layout) -> dict[str, tuple[str | None, Box | None]]:
    """Map each object id to its original category and box, including objects that were dropped or cropped out."""
    stored = get_meta_dict(get_meta_dict(row.meta, IMAGE_KEY), "objects")
    return {key: (category, tuple(box) or None) for key, (category, *box) in stored.items()}


def list_all_objects(row: Layout) -> list[LayoutObject]:
    """Return `row.objects`, followed by the objects rejected in review."""
    if "rejected" not in row.meta:
        return list(row.objects)
    rejected = (entry for entry in get_meta_list(row.meta, "rejected") if isinstance(entry, dict))
    return [*row.objects, *map(LayoutObject.parse, rejected)]


def with_ids(row: Layout, image_path: Path) -> Layout:
    """Return `row` with ids assigned to the image at `image_path` and to each object, where they are missing."""
    if not (identity := get_image_identity(row)).id and image_path.is_file():
        stored = {"id": get_written_digest(image_path)[:ID_LENGTH], "name": identity.name}
        row = row.model_copy(update={"meta": _merge_identity_meta(row, **stored)})
    return with_object_ids(row)


def with_object_ids(row: Layout) -> Layout:
    """Return `row` with a new id for each object whose id is missing or duplicated."""
    objects, used_ids, label_digests = list_all_objects(row), set(), {}
    for index, item in enumerate(objects):
        if not (existing_id := get_object_id(item)) or existing_id in used_ids:
            label_digests[index] = hash_json([item.category, item.caption, item.box, item.angles])
        used_ids.add(existing_id)
    if not label_digests:
        return row
    # Identical objects differ only in order, so their ids are stable only while their count is unchanged.
    duplicate_counts, original_labels = (
        Counter(label_digests.values()),
        dict(get_meta_dict(get_meta_dict(row.meta, IMAGE_KEY), "objects")),
    )
    for index, label_digest in label_digests.items():
        occurrence = 0
        while (new_id := _compute_object_id(label_digest, duplicate_counts[label_digest], occurrence)) in used_ids:
            occurrence += 1
        used_ids.add(new_id)
        original_labels[new_id] = [objects[index].category, *(objects[index].box or ())]
        objects[index] = objects[index].model_copy(update={"meta": objects[index].meta | {OBJECT_KEY: new_id}})
    retained, rejected = objects[: len(row.objects)], [item.to_dict() for item in objects[len(row.objects) :]]
    meta = _merge_identity_meta(row, objects=original_labels) | ({"rejected": rejected} if rejected else {})
    return row.model_copy(update={"objects": retained, "meta": meta})


def _compute_object_id(label_digest: str, duplicate_count: int, occurrence: int) -> str:
    """Hash the arguments as a JSON array. Formatting it directly is faster than `hash_json`."""
    return hashlib.sha256(f'["{label_digest}", {duplicate_count}, {occurrence}]'.encode()).hexdigest()[:12]


def build_crop_meta(full_row: Layout, window: Box) -> dict[str, Any]:
    """Return the `meta` of a row that shows the crop `window` of `full_row`, which must have ids."""
    original_labels = {
        key: [category, *(reframe_box(box, FULL_IMAGE_BOX, window) or ())]
        for key, (category, box) in get_original_labels(full_row).items()
    }
    return _merge_identity_meta(full_row, window=list(window), objects=original_labels)


def reframe_box(box: Box | None, window: Box, new_window: Box) -> Box | None:
    """Convert `box` from fractions of `window` to fractions of `new_window`, without clipping."""

    def map_coordinate(value: float, axis: int) -> float:
        (start, end), (new_start, new_end) = window[axis::2], new_window[axis::2]
        return round((start + value * (end - start) - new_start) / (new_end - new_start), 6)

    return box and (
        map_coordinate(box[0], 0),
        map_coordinate(box[1], 1),
        map_coordinate(box[2], 0),
        map_coordinate(box[3], 1),
    )


def serialize_without_ids(row: Layout) -> dict[str, Any]:
    """Return `row.to_dict()` without ids, which equals that of a format 1 row with the same labels."""

    def remove_meta_keys(data: dict[str, Any], *keys: str) -> dict[str, Any]:
        meta = {key: value for key, value in data.pop("meta", {}).items() if key not in keys}
        if isinstance(meta.get("rejected"), list):
            meta["rejected"] = [
                remove_meta_keys({**entry}, OBJECT_KEY) if isinstance(entry, dict) else entry
                for entry in meta["rejected"]
            ]
        return data | {"meta": meta} if meta else data

    objects = [remove_meta_keys(item.to_dict(), OBJECT_KEY) for item in row.objects]
    return remove_meta_keys(row.to_dict(), IMAGE_KEY, APPLIED_KEY) | {"objects": objects}


def _merge_identity_meta(row: Layout, **entries: Any) -> dict[str, Any]:
    return row.meta | {IMAGE_KEY: get_meta_dict(row.meta, IMAGE_KEY) | entries}

"""The JSON view of one dataset image for the review page."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from poseadapter.data.curation import get_review_record
from poseadapter.data.identity import get_object_id
from poseadapter.data.review import DatasetReview
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.images import open_image
from poseadapter.layout import LayoutObject
from poseadapter.layout.geometry import get_direction_name

View = dict[str, Any]


def build_view(review: DatasetReview, index: int, selected_id: str | None = None, select_last: bool = False) -> View:
    """Return the view of row `index`. Without `selected_id`, select the first object, or the last if `select_last`."""
    if not 0 <= index < len(review):
        raise PoseAdapterError(f"Expected an image number from 1 to {len(review):,}, got {index + 1:,}.")
    row, objects = review.get_row(index), [_serialize_object(item) for item in review.get_objects(index)]
    size = _read_image_size(review, index)
    if selected_id not in (item["id"] for item in objects):
        selected_id = objects[-1 if select_last else 0]["id"] if objects else None
    return {
        "image": review.get_image_key(index),
        "index": index,
        "images": len(review),
        "bad_rows": len(review.dataset.problems),
        "decided": review.decision_count,
        "file_name": row.file_name,
        "prompt": row.full_prompt,
        "size": size or (640, 480),
        "problem": None if size else f"{row.file_name} is missing or cannot be read.",
        "unapplied": review.list_unapplied(index),
        "selected": selected_id,
        "objects": objects,
    }


def build_next_undecided_view(review: DatasetReview, start_index: int = 0) -> View:
    """Return the view of the first undecided object at or after row `start_index`, wrapping around.

    If there is none, the view has `finished` set, and `unreachable` counts the undecided objects in unreadable images.
    """
    unreachable_count = 0
    for index in (position % len(review) for position in range(start_index, start_index + len(review))):
        undecided = [item for item in review.get_objects(index) if not get_review_record(item).get("verdict")]
        if undecided and _read_image_size(review, index):
            return build_view(review, index, get_object_id(undecided[0]))
        unreachable_count += len(undecided)
    return build_view(review, start_index) | {"finished": True, "unreachable": unreachable_count}


def read_decoded_size(path: Path) -> tuple[int, int]:
    """Return the upright size of the image at `path`. Raise unless it decodes, since a truncated file has a header."""
    return _decode_size(path, path.stat().st_ctime_ns if path.is_file() else None)


def hash_labels(item: LayoutObject) -> str:
    """Return a digest of the labels and the verdict of `item`, with which a tab proves what it displayed."""
    return hash_json([item.caption, item.category, item.box, item.angles, get_review_record(item).get("verdict")])[:16]


@lru_cache(maxsize=64)
def _decode_size(path: Path, change_time: int | None) -> tuple[int, int]:
    return open_image(path).size


def _read_image_size(review: DatasetReview, index: int) -> tuple[int, int] | None:
    try:
        return read_decoded_size(review.get_image_path(index))
    except PoseAdapterError:
        return None


def _serialize_object(item: LayoutObject) -> View:
    return {
        "id": get_object_id(item),
        "digest": hash_labels(item),
        "caption": item.caption,
        "category": item.category,
        "box": item.box,
        "angles": item.angles,
        "direction": item.angles and get_direction_name(item.angles[0]),
        "verdict": get_review_record(item).get("verdict"),
    }

"""Read review decisions stored in format 1.

A format 1 record has no revision id, no image or object id, and no list of neighbouring objects. It identifies its
object by category, box and `source_id`, and the dataset rows that it was applied to do not list applied revisions.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from poseadapter.io.fingerprints import hash_json

MISSING_BOX = (0.0, 0.0, 1.0, 1.0)  # format 1 stored the full image for an object without a box
_SHIFTED_BOX_IOU = 0.9


def upgrade_decision_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with the fields of the current format. A format 1 record keeps `version` 1."""
    if record.get("version", 1) != 1:
        return record
    box = None if record.get("box") == list(MISSING_BOX) else record.get("box")
    return record | {"version": 1, "revision": hash_json(record)[:16], "box": box}


def has_source_id(object_meta: Mapping[str, Any], source_id: Any) -> bool:
    """Return whether `object_meta` has the `source_id` by which a format 1 decision identifies its object."""
    return source_id is not None and object_meta.get("id") == source_id


def list_split_decision_files(split_directory: Path) -> list[Path]:
    """Return the decisions file that format 1 stored in `split_directory`, beside `train/` and `test/`."""
    return [split_directory / "review.jsonl"]


def stores_original_caption(version: int) -> bool:
    """Return whether a decision in format `version` has its object's caption. Format 1 stored only a correction."""
    return version > 1


def select_source_id_iou(object_meta: Mapping[str, Any], source_id: Any, refitted_iou: float | None) -> float | None:
    """Return the IoU threshold for matching a format 1 decision, or None if it or the object has no source id.

    Source ids shift on a deletion, so the threshold is strict. `refitted_iou`, which is set if a detector replaces the
    source's box, applies only if the ids are equal.
    """
    if source_id is None or "id" not in object_meta:
        return None
    return refitted_iou if refitted_iou and has_source_id(object_meta, source_id) else _SHIFTED_BOX_IOU


def differs_from_applied_values(
    version: int, revisions: Sequence[Mapping[Any, Any]], label: str, is_current_value: Callable[[Any], bool]
) -> bool:
    """Return whether `label` was edited in a row to which a decision in format `version` had been applied.

    `revisions` holds the labels of each revision, oldest first. A format 1 row does not record which one was applied,
    so an edit is detectable only if the first revision that sets any label sets `label`.
    """
    revisions = [labels for labels in revisions if labels]
    if version != 1 or not revisions or label not in revisions[0]:
        return False
    return not any(is_current_value(labels[label]) for labels in revisions if label in labels)

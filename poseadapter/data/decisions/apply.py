"""Apply decisions to rows. A row lists its applied revisions, so none is reapplied over a later manual edit."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from poseadapter.data.annotation.labels import get_meta_list, is_provisional, with_label
from poseadapter.data.curation import get_meta_dict, get_review_record
from poseadapter.data.decisions.decision import Decision, Label
from poseadapter.data.decisions.matching import DROPPED, match_decisions
from poseadapter.data.identity import (
    APPLIED_KEY,
    FULL_IMAGE_BOX,
    OBJECT_KEY,
    get_object_id,
    list_all_objects,
    with_object_ids,
)
from poseadapter.data.subsets import infer_subset
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box, compute_box_area, intersect_boxes
from poseadapter.migrations.review_decisions import differs_from_applied_values

REVIEW_ORIGIN = "review"
_TOLERANCE = 1e-5


def apply_decisions_to_objects(
    row: Layout, decisions: Sequence[Decision], unapplied: list[str] | None = None
) -> tuple[list[LayoutObject], list[str]]:
    """Return all objects of `row` with `decisions` applied, and the ids of the newly applied revisions.

    Rejected and added objects are included. Decisions that match no object, or several, are described in `unapplied`.
    """
    row = with_object_ids(row)
    objects, stored_revisions = list_all_objects(row), get_meta_list(row.meta, APPLIED_KEY)
    matched, unmatched = match_decisions(row, decisions)
    applied = []
    for index, decision in matched.items():
        if decision.revision not in stored_revisions:
            objects[index] = _apply_decision(decision, objects[index])
            applied.append(decision.revision)
    # The detector may not have run on this row, and a decision from a later stage may be about one of its detections.
    is_unlabelled = all(get_review_record(item).get("added") for item in objects)
    for decision, reason in unmatched:
        if decision.revision in stored_revisions or not decision.is_visible:
            continue
        if decision.added:
            objects.append(_apply_decision(decision, _create_added_object(decision)))
            applied.append(decision.revision)
        elif unapplied is not None and (decision.is_from_own_dataset or not is_unlabelled) and reason != DROPPED:
            unapplied.append(describe_unapplied(row.file_name, decision, reason))
    return objects, applied


def apply_decisions_to_row(row: Layout, decisions: Sequence[Decision], unapplied: list[str] | None = None) -> Layout:
    """Return `row` with `decisions` applied. Rejected objects move to `meta["rejected"]`, and can be restored."""
    stored_revisions = get_meta_list(row.meta, APPLIED_KEY)
    if all(decision.revision in stored_revisions for decision in decisions):
        return row
    objects, applied = apply_decisions_to_objects(row_with_ids := with_object_ids(row), decisions, unapplied)
    if not applied:
        return row
    meta: dict[str, Any] = {key: value for key, value in row_with_ids.meta.items() if key != "rejected"}
    meta[APPLIED_KEY] = [*stored_revisions, *applied]
    if rejected := [item.to_dict() for item in objects if _is_rejected(item)]:
        meta["rejected"] = rejected
    row = row.replace(objects=[item for item in objects if not _is_rejected(item)], meta=meta)
    return row.replace(meta=meta | {"subset": infer_subset(row)}) if "subset" in meta and infer_subset(row) else row


def describe_unapplied(image_name: str | None, decision: Decision, reason: str) -> str:
    """Format a message that identifies `decision` and gives the `reason` why it is not applied."""
    object_name = decision.seen.get("caption") or decision.labels.get("caption") or decision.category or "an object"
    location = f" at [{', '.join(f'{value:.2f}' for value in decision.box)}]" if decision.box else ""
    subject = f'the review decision to {decision.verdict} "{object_name:.60}"{location}'
    return f"{image_name}: {subject} {reason} ({decision.id})."


def _is_rejected(item: LayoutObject) -> bool:
    return get_review_record(item).get("verdict") == "reject"


def _create_added_object(decision: Decision) -> LayoutObject:
    meta = {"made_by": {"box": REVIEW_ORIGIN}, "provisional": ["caption"], OBJECT_KEY: decision.object or decision.id}
    box = intersect_boxes(decision.final_box or FULL_IMAGE_BOX, FULL_IMAGE_BOX)
    return LayoutObject.parse({"caption": decision.category, "category": decision.category, "box": box, "meta": meta})


def _apply_decision(decision: Decision, item: LayoutObject) -> LayoutObject:
    for label, value in decision.labels.items():
        if label == "box" and decision.is_other_crop:
            value = _extend_cropped_box(value, decision.window, item.box)
        is_confirmed = value is not None and _is_close(getattr(item, label), value)
        if (not is_confirmed or is_provisional(item, label)) and not _is_edited_after_decision(decision, item, label):
            item = with_label(item, label, value, REVIEW_ORIGIN)
    # Angles confirmed in review no longer have a model confidence.
    meta = {key: value for key, value in item.meta.items() if key != "confidence" or "angles" not in decision.labels}
    return item.replace(meta={**meta, "review": decision.model_dump(include={"id", "verdict", "added"})})


def _is_edited_after_decision(decision: Decision, item: LayoutObject, label: Label) -> bool:
    """Return whether `label` of `item` was edited in `metadata.jsonl` after `decision` was made."""
    value = getattr(item, label)
    if decision.is_from_source_dataset and not decision.is_other_crop and label in decision.seen:
        return not _is_close(value, decision.seen[label])
    if decision.is_row_unedited:
        return False
    # In another dataset, a label that was only confirmed counts as edited if its value differs under the same origin.
    is_confirmed = value and decision.seen.get(label) and _is_close(decision.labels[label], decision.seen[label])
    if is_confirmed and get_object_id(item) == decision.object and not (label == "box" and decision.is_other_crop):
        origin = get_meta_dict(item.meta, "made_by").get(label)
        return origin == decision.made_by.get(label) != REVIEW_ORIGIN and not _is_close(value, decision.seen[label])
    return get_review_record(item).get("id") == decision.id and differs_from_applied_values(
        decision.version, [*decision.previous_labels, decision.labels], label, partial(_is_close, value)
    )


def _extend_cropped_box(box: Box, window: Box, object_box: Box | None) -> Box | None:
    """Extend `box`, which was set in the crop `window`, to `object_box` on each edge that the crop truncated."""
    x0, y0, x1, y1 = (
        (min if edge_index < 2 else max)(edge, object_box[edge_index])
        if object_box and abs(edge - window[edge_index]) < _TOLERANCE
        else edge
        for edge_index, edge in enumerate(box)
    )
    clipped = intersect_boxes((x0, y0, x1, y1), FULL_IMAGE_BOX)
    return clipped if compute_box_area(clipped) else object_box


def _is_close(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(math.isclose(x, y, abs_tol=_TOLERANCE) for x, y in zip(a, b, strict=True))
    return a == b

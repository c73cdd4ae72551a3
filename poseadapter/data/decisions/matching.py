"""Match decisions to objects. A decision that matches no object, or several, stays unmatched."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from poseadapter.data.annotation.labels import is_provisional
from poseadapter.data.curation import get_meta_dict, get_review_record
from poseadapter.data.decisions.decision import Decision
from poseadapter.data.identity import get_object_id, get_original_labels, list_all_objects
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box, compute_box_iou
from poseadapter.migrations.review_decisions import has_source_id, select_source_id_iou, stores_original_caption

SAME_OBJECT_IOU = 0.7
SAME_BOX_IOU = 0.999
# The hull of a projected 3D box can be three times the area of the object inside it.
MIN_HULL_IOU = 0.25
NO_OBJECT, SEVERAL_OBJECTS, DROPPED = "fits no object", "fits several objects", "is about an object that was dropped"


class _Candidate(NamedTuple):
    item: LayoutObject
    original_box: Box | None  # before any crop or correction

    def compute_max_iou(self, *boxes: Box | None) -> float:
        """Return the highest IoU between any of `boxes` and the object's current or original box."""
        return max(
            (compute_box_iou(a, b) for a in (self.item.box, self.original_box) for b in boxes if a and b), default=0.0
        )

    def compute_decision_iou(self, decision: Decision) -> float:
        """Return the IoU with the original box of `decision`, since its corrected box may overlap a neighbour."""
        return self.compute_max_iou(decision.box or decision.final_box)


def match_decisions(
    row: Layout, decisions: Sequence[Decision]
) -> tuple[dict[int, Decision], list[tuple[Decision, str]]]:
    """Return the matched decisions by index in `list_all_objects(row)`, and the unmatched ones with their reasons.

    The objects of `row` must have ids, and `decisions` must be ordered oldest first.
    """
    original_labels = get_original_labels(row)
    candidates = [
        _Candidate(item, original_labels.get(get_object_id(item), (None, None))[1]) for item in list_all_objects(row)
    ]
    matched: dict[int, Decision] = {}
    remaining = []
    for decision in decisions:
        if (index := _match_by_id(candidates, decision)) is None:
            remaining.append(decision)
        else:
            matched[index] = decision

    # The remaining decisions were made on labels that have since changed, so they can be matched only by similarity.
    available = {
        index: candidate
        for index, candidate in enumerate(candidates)
        if index not in matched and not get_review_record(candidate.item)
    }
    decisions_by_index, unmatched = defaultdict(list), []
    for decision in remaining:
        # If the id is in `original_labels`, curation or a crop dropped the object, and no other object can match.
        is_dropped = decision.added or original_labels.get(decision.object or "", (None, None))[1]
        indices = [] if is_dropped else _match_by_similarity(available, decision, row.meta.get("source"))
        if len(indices) == 1:
            decisions_by_index[indices[0]].append(decision)
        else:
            unmatched.append((decision, SEVERAL_OBJECTS if indices else DROPPED if is_dropped else NO_OBJECT))
    for index, competing in decisions_by_index.items():
        exact = [
            competitor for competitor in competing if candidates[index].compute_decision_iou(competitor) >= SAME_BOX_IOU
        ]
        if len(best_matches := exact or competing) == 1:
            matched[index] = best_matches[0]
        reason = "fits only an object that another decision fits too"
        unmatched += [(competitor, reason) for competitor in competing if competitor is not matched.get(index)]
    return matched, unmatched


def _match_by_id(candidates: Sequence[_Candidate], decision: Decision) -> int | None:
    reviewed_indices = [
        index
        for index, candidate in enumerate(candidates)
        if get_review_record(candidate.item).get("id") == decision.id
    ]
    for index, candidate in enumerate(candidates):
        # Two detectors may assign the id of one box-less label to different objects.
        if get_object_id(candidate.item) == decision.object and (
            index in reviewed_indices
            or not (candidate.item.box and decision.box)
            or candidate.compute_decision_iou(decision) > 0
        ):
            return index
    return max(reviewed_indices, key=lambda index: candidates[index].compute_decision_iou(decision), default=None)


def _match_by_similarity(available: dict[int, _Candidate], decision: Decision, source: object) -> list[int]:
    same_category = {
        index: candidate for index, candidate in available.items() if candidate.item.category == decision.category
    }
    neighbours = [box for category, box in decision.others if category == decision.category]
    if decision.box is None:
        caption = decision.seen.get("caption") or decision.labels.get("caption")
        boxless = [index for index, candidate in same_category.items() if candidate.item.box is None]
        same_caption = [index for index in boxless if same_category[index].item.caption == caption]
        if not stores_original_caption(decision.version):
            same_caption = same_caption or boxless
        if same_caption:
            return same_caption if len(same_caption) > 1 or None not in neighbours else []

    # The distance 1 - IoU to the decision's box must be less than half of that to any recorded neighbour.
    ious = {index: candidate.compute_decision_iou(decision) for index, candidate in same_category.items()}
    ious = {
        index: iou
        for index, iou in ious.items()
        if 2 * (1 - iou) < 1 - same_category[index].compute_max_iou(*neighbours)
    }
    if exact := [index for index, iou in ious.items() if iou >= SAME_BOX_IOU]:
        return [index for index in exact if has_source_id(same_category[index].item.meta, decision.source_id)] or exact
    return [index for index, iou in ious.items() if iou >= _get_min_iou(same_category[index].item, decision, source)]


def _get_min_iou(item: LayoutObject, decision: Decision, source: object) -> float:
    """Return the IoU threshold for matching `decision` to `item`, an object of a row from `source`."""
    is_refitted = is_provisional(item, "box") or get_meta_dict(item.meta, "made_by").get("box", source) != source
    return select_source_id_iou(item.meta, decision.source_id, MIN_HULL_IOU if is_refitted else None) or SAME_OBJECT_IOU

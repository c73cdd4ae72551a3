"""Filter objects and angles by quality (section 4 of the paper)."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from poseadapter.data.settings import CurationRules
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Angles, compute_box_area, compute_box_iou

# COCO's round and shapeless categories, model-labelled: the paper drops "isotropic objects" but gives no list.
NO_FRONT = {
    *("apple", "ball", "banana", "baseball bat", "bottle", "bowl", "broccoli", "cake", "carrot", "dining table"),
    *("donut", "frisbee", "hot dog", "orange", "pizza", "potted plant", "sandwich", "sports ball", "umbrella"),
    *("vase", "wine glass"),
}
USER_LABEL_ORIGIN = "csv"  # the `made_by` value of a label from the user's CSV file


def curate_row(row: Layout, rules: CurationRules, counts: Counter[str]) -> Layout | None:
    """Drop the objects and unset the angles that fail `rules`. Return None if no object remains.

    Each change increments `counts` under its reason. The function is idempotent, in `counts` too. Objects accepted in
    review are exempt.
    """
    retained: dict[int, LayoutObject] = {}
    for index, item in sorted(enumerate(row.objects), key=lambda pair: _compute_priority(pair[1]), reverse=True):
        if is_accepted(item):
            retained[index] = item
        elif drop_reason := _find_drop_reason(item, list(retained.values()), rules):
            counts[f"objects dropped: {drop_reason}"] += 1
        elif (unoriented_reason := _find_unoriented_reason(item, rules)) and rules.drop_unoriented:
            counts[f"objects dropped: {unoriented_reason}"] += 1
        elif unoriented_reason and (item.angles or "no_angles" not in item.meta):
            counts[f"angles unset: {unoriented_reason}"] += 1
            retained[index] = with_angles(item, None, reason=unoriented_reason)
        else:
            retained[index] = item
    if not retained:
        counts["images dropped: no object left"] += 1
        return None
    return row.replace(objects=[retained[index] for index in sorted(retained)])


def has_front(item: LayoutObject) -> bool:
    """Return whether the category of `item` has a defined front."""
    return re.sub(r"^(an?|the) ", "", (item.category or item.caption).lower().replace("_", " ")) not in NO_FRONT


def needs_angles(item: LayoutObject) -> bool:
    """Return whether `item` lacks angles that an orientation model can estimate."""
    return item.angles is None and "no_angles" not in item.meta and has_front(item)


def get_review_record(item: LayoutObject) -> dict[str, Any]:
    """Return the `id`, `verdict` and `added` of the decision applied to `item`, or an empty dict."""
    return get_meta_dict(item.meta, "review")


def is_accepted(item: LayoutObject) -> bool:
    """Return whether `item` was accepted or corrected in review."""
    return get_review_record(item).get("verdict") == "accept"


def has_user_angles(item: LayoutObject) -> bool:
    """Return whether the angles of `item` come from the user's CSV file."""
    return get_meta_dict(item.meta, "made_by").get("angles") == USER_LABEL_ORIGIN


def with_angles(
    item: LayoutObject, angles: Angles | None, made_by: str | None = None, reason: str = "unknown"
) -> LayoutObject:
    """Return a copy of `item` with `angles`. None unsets the orientation and records `reason` in `meta`."""
    origins = get_meta_dict(item.meta, "made_by")
    meta = {key: value for key, value in item.meta.items() if key != "no_angles"}
    meta["made_by"] = {**origins, "angles": made_by or origins.get("angles", "curation")}
    if angles is None:
        return item.replace(azimuth=None, polar=0, rotation=0, meta=meta | {"no_angles": reason})
    azimuth, polar, rotation = (round(angle, 3) for angle in angles)
    return item.replace(azimuth=azimuth, polar=polar, rotation=rotation, meta=meta)


def _compute_priority(item: LayoutObject) -> tuple[bool, float]:
    return is_accepted(item), compute_box_area(item.box) if item.box else 0.0


def _find_drop_reason(item: LayoutObject, retained: list[LayoutObject], rules: CurationRules) -> str | None:
    if item.box and compute_box_area(item.box) < rules.min_area:
        return "small"
    # COCO has no occlusion label, but a mask that covers a small fraction of its box indicates occlusion.
    if get_meta_number(item, "occlusion", 0) > rules.max_occlusion or get_meta_number(item, "fill", 1) < rules.min_fill:
        return "occluded"
    if get_meta_number(item, "truncation", 0) > rules.max_truncation:
        return "cut off by the edge"
    if item.box and any(other.box and compute_box_iou(item.box, other.box) > rules.duplicate_iou for other in retained):
        return "duplicate"
    return "crowded" if len(retained) >= rules.max_objects else None


def _find_unoriented_reason(item: LayoutObject, rules: CurationRules) -> str | None:
    """Return the reason to unset the angles of `item`, or None."""
    if item.angles is None and "no_angles" in item.meta:
        return str(item.meta["no_angles"])
    if not has_front(item) and not has_user_angles(item):
        return "no front"
    return "low confidence" if get_meta_number(item, "confidence", 1) < rules.min_confidence else None


def get_meta_number(item: LayoutObject, key: str, default: float) -> float:
    """Return the number at `item.meta[key]`, or `default` for any other value."""
    value = item.meta.get(key)
    return value if isinstance(value, int | float) else default


def get_meta_dict(meta: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the dict at `meta[key]`. `meta` is arbitrary JSON, so any other value gives an empty dict."""
    value = meta.get(key)
    return value if isinstance(value, dict) else {}

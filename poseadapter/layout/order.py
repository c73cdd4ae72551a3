"""The depth order of objects, which determines occlusion."""

from collections.abc import Sequence

from poseadapter.layout.geometry import Box, compute_box_area, intersect_boxes

# A box is enclosed if this fraction of it is inside another, and its area is at most that fraction of the other's.
_MIN_ENCLOSED_FRACTION, _MAX_ENCLOSED_AREA_RATIO = 0.9, 0.9


def sort_far_to_near(boxes: Sequence[Box | None], depths: Sequence[float | None]) -> list[int]:
    """Return the object indices, sorted from farthest to nearest.

    Of two objects with different depths, the smaller depth is nearer. Any other two follow `_sort_by_box`. If the two
    rules form a cycle, `depths` take precedence, and an object without a depth is inserted where it conflicts with the
    fewest overlapping `boxes`.
    """
    box_order = _sort_by_box(boxes)
    explicit_depths = {index: depth for index in box_order if (depth := depths[index]) is not None}
    if len(explicit_depths) < 2:
        return box_order
    box_rank = {index: position for position, index in enumerate(box_order)}
    order = sorted(explicit_depths, key=lambda index: -explicit_depths[index])
    for index in (index for index in box_order if index not in explicit_depths):
        costs = [0]  # per insertion index, relative to index 0
        for other in order:
            weight = len(boxes) if _has_overlap(boxes[index], boxes[other]) else 1
            costs.append(costs[-1] + (weight if box_rank[other] > box_rank[index] else -weight))
        order.insert(costs.index(min(costs)), index)
    return order


def find_unmatched_depths(boxes: Sequence[Box | None], depths: Sequence[float | None]) -> dict[int, list[int]]:
    """Map the index of each object with a depth to those of the objects without one that it cannot be ordered against.

    These are the objects that overlap it or, if it has the only depth, every other object with a box.
    """
    missing = [index for index, box in enumerate(boxes) if box and depths[index] is None]
    explicit = [index for index, depth in enumerate(depths) if depth is not None]
    unmatched = {
        index: [other for other in missing if _has_overlap(boxes[index], boxes[other])]
        or (missing if len(explicit) == 1 else [])
        for index in explicit
    }
    return {index: others for index, others in unmatched.items() if others}


def _sort_by_box(boxes: Sequence[Box | None]) -> list[int]:
    """Sort from far to near by y max, then by index, with each enclosed box directly after the one that encloses it.

    An object without a box is farthest.
    """
    by_area = sorted(((compute_box_area(box), index, box) for index, box in enumerate(boxes) if box), reverse=True)
    keys: list[tuple[float, ...]] = [(box[3] if box else -1.0, index) for index, box in enumerate(boxes)]
    for rank, (area, index, box) in enumerate(by_area):
        nested_keys = [
            (*keys[outer_index], box[3], index)
            for outer_area, outer_index, outer_box in by_area[:rank]
            if area <= _MAX_ENCLOSED_AREA_RATIO * outer_area
            and compute_box_area(intersect_boxes(box, outer_box)) >= _MIN_ENCLOSED_FRACTION * area
        ]
        keys[index] = max([keys[index], *nested_keys])
    return sorted(range(len(boxes)), key=keys.__getitem__)


def _has_overlap(a: Box | None, b: Box | None) -> bool:
    return a is not None and b is not None and compute_box_area(intersect_boxes(a, b)) > 0

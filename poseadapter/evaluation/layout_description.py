"""A description of a layout in words, which section 5.1 adds to the prompt of the SceneDesigner baseline."""

from itertools import pairwise

from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box, get_direction_name, intersect_boxes

_REGION_NAMES = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the centre", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_DIRECTION_NAMES = {"front": "the camera", "back": "away from the camera"}


def add_layout_description(layout: Layout) -> Layout:
    """Return `layout` with each object's region and direction, and the relations of neighbours, added to its prompt."""
    sentences = [
        f"{_get_subject(item)} is {', '.join(phrases)}" for item in layout.objects if (phrases := _describe_pose(item))
    ]
    boxes = {index: item.box for index, item in enumerate(layout.objects) if item.box}
    depth_order = layout.far_to_near()
    for first, second in pairwise(sorted(boxes, key=lambda index: _compute_centre(boxes[index]))):
        is_nearer = depth_order.index(first) > depth_order.index(second)
        relation = _describe_relation(boxes[first], boxes[second], is_nearer)
        sentences.append(f"{_get_subject(layout.objects[first])} is {relation} {_get_subject(layout.objects[second])}")
    if not sentences:
        return layout
    description = " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)
    return layout.replace(prompt=f"{layout.full_prompt.rstrip(' .,')}. {description}")


def _get_subject(item: LayoutObject) -> str:
    return item.caption.rstrip(" .,")


def _compute_centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _describe_pose(item: LayoutObject) -> list[str]:
    phrases = []
    if item.box:
        column, row = (int(3 * coordinate) for coordinate in _compute_centre(item.box))
        phrases.append(_REGION_NAMES[row][column])
    if item.azimuth is not None:
        direction = get_direction_name(item.azimuth)
        phrases.append(f"facing {_DIRECTION_NAMES.get(direction, direction)}")
    return phrases


def _describe_relation(left_box: Box, right_box: Box, is_nearer: bool) -> str:
    """Relate `left_box` to `right_box`: by depth if they overlap, otherwise along the axis of their larger offset."""
    x0, y0, x1, y1 = intersect_boxes(left_box, right_box)
    if x0 < x1 and y0 < y1:
        return "in front of" if is_nearer else "behind"
    (left_x, left_y), (right_x, right_y) = _compute_centre(left_box), _compute_centre(right_box)
    if right_x - left_x >= abs(right_y - left_y):
        return "to the left of"
    return "above" if left_y < right_y else "below"

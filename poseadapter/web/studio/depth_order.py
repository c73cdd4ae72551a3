"""The "Bring forward" and "Send back" operations."""

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_box_iou


def compute_reordered_depths(layout: Layout, index: int, nearer: bool) -> list[float | None]:
    """Return every object's depth after moving object `index` one step `nearer` or farther.

    It moves past the next overlapping object, or past the next object if none overlaps.
    """
    objects, order = layout.objects, layout.far_to_near()
    if index not in order:
        raise PoseAdapterError(f"There is no object at index {index}.")
    depths, position, box = [item.depth for item in objects], order.index(index), objects[index].box
    candidates = order[position + 1 :] if nearer else order[:position][::-1]
    if not candidates:
        return depths
    neighbor_index = next(
        (n for n in candidates if box and (other := objects[n].box) and compute_box_iou(box, other)), candidates[0]
    )
    order.remove(index)
    order.insert(order.index(neighbor_index) + nearer, index)
    # Reassign the existing depth values, since they may be metric distances.
    explicit_depths = sorted({depth for depth in depths if depth is not None})
    values = (
        explicit_depths if len(explicit_depths) == len(order) else [float(rank) for rank in range(1, len(order) + 1)]
    )
    return [values[-1 - order.index(n)] for n in range(len(order))]

"""Interpolate between two layouts: in the world if both are 3D, and otherwise in the image."""

from typing import Any

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import subtract_angles
from poseadapter.layout.objects import LayoutObject
from poseadapter.layout.projection import get_camera_target
from poseadapter.layout.schema import Layout


def interpolate_layouts(first: Layout, last: Layout, fraction: float) -> Layout:
    """Return the layout at `fraction` of the way from `first` to `last`, which have the same captions.

    Objects are paired by caption, and angles follow the shortest arc. A 3D object that is out of view is omitted.
    """
    if not all(
        layout.is_3d and all(item.position or not item.box for item in layout.objects) for layout in (first, last)
    ):
        first, last = first.to_projection(), last.to_projection()
    unpaired, objects = list(last.objects), []
    for item in first.objects:
        other = unpaired.pop([candidate.caption for candidate in unpaired].index(item.caption))
        objects.append(_interpolate_object(item, other, fraction))
    if not (first.is_3d and (a := first.camera) and (b := last.camera)):
        return first.replace(objects=objects)
    keys = "position", "up", "fov", "principal_point"
    camera = {key: _interpolate_values(getattr(a, key), getattr(b, key), fraction) for key in keys}
    target = _interpolate_values(get_camera_target(a, first.objects), get_camera_target(b, last.objects), fraction)
    return first.replace_keeping_visible(objects=objects, camera=camera | {"look_at": target})


def _interpolate_object(a: LayoutObject, b: LayoutObject, fraction: float) -> LayoutObject:
    if (a.box is None) != (b.box is None) or (a.angles is None) != (b.angles is None):
        raise PoseAdapterError(f'"{a.caption}" has a box or angles in only one of the layouts. Give both or neither.')
    if (a.depth is None) != (b.depth is None) or a.mesh != b.mesh:
        raise PoseAdapterError(f'"{a.caption}" needs the same mesh in both layouts, and a depth in both or neither.')
    changes = {}
    for key in ("position", "size") if a.position else ("box", "depth", "size", "polar"):
        if (start := getattr(a, key)) is not None and (end := getattr(b, key)) is not None:
            changes[key] = _interpolate_values(start, end, fraction)
    for key in ("heading", "pitch", "roll") if a.position else ("azimuth", "rotation") if a.angles else ():
        start, end = getattr(a, key) or 0.0, getattr(b, key) or 0.0
        changes[key] = start + fraction * subtract_angles(end, start)
    return a.replace(**changes)


def _interpolate_values(start: Any, end: Any, fraction: float) -> Any:
    """Interpolate numbers or vectors linearly. Rounding never takes the result outside the range."""
    values = (1 - fraction) * np.asarray(start) + fraction * np.asarray(end)
    return np.clip(values, np.minimum(start, end), np.maximum(start, end)).tolist()

"""Verification of the occlusion order of overlapping toys."""

import numpy as np
from PIL import Image

from poseadapter.layout import Layout
from poseadapter.rendering.renderer import render

MIN_PIXELS = 16


def matches_depth_order(image: Image.Image, layout: Layout) -> bool | None:
    """Return whether `image` is closer to the render of `layout` than to that of the reversed depth order.

    Only pixels where the renders differ count. Return None if no toys overlap. A missing occluded toy passes, so
    callers must also check that both toys are detected.
    """
    order = layout.far_to_near()
    reversed_layout = layout.replace(
        objects=[item.replace(depth=order.index(i)) for i, item in enumerate(layout.objects)]
    )
    actual, expected, reversed_render = (
        np.asarray(candidate.convert("RGB"), np.float32)
        for candidate in (image, render(layout, image.size), render(reversed_layout, image.size))
    )
    differing_mask = np.abs(expected - reversed_render).max(axis=2) > 48
    if differing_mask.sum() < MIN_PIXELS:
        return None
    errors = [
        np.linalg.norm(actual - candidate, axis=2)[differing_mask].mean() for candidate in (expected, reversed_render)
    ]
    return bool(errors[0] < errors[1])

"""Recover the instance masks of a rendered scene from its labels."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.data.identity import list_all_objects
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.rendering.palette import STYLES, parse_caption
from poseadapter.rendering.renderer import SUPERSAMPLING, ProxyView, render


def recover_instance_masks(row: Layout, image: Image.Image) -> list[NDArray[np.bool_]] | None:
    """Return the (H, W) mask of the visible pixels of each of `row.objects`. Rejected objects still occlude them.

    The result is None unless the labels render exactly `image`, which an edit to either one prevents.
    """
    with suppress(PoseAdapterError):
        scene = row.replace(objects=list_all_objects(row))
        if any(render(scene, image.size, style).tobytes() == image.tobytes() for style in STYLES):
            return _render_masks(scene, image.size)[: len(row.objects)]
    return None


def _render_masks(scene: Layout, size: tuple[int, int]) -> list[NDArray[np.bool_]]:
    """Assign each pixel to the object that covers most of its samples."""
    canvas = Image.new("L", (size[0] * SUPERSAMPLING, size[1] * SUPERSAMPLING))
    for index in scene.far_to_near():
        item = scene.objects[index]
        assert item.box and item.angles
        view = ProxyView(str(parse_caption(item.caption)[1]), item.angles)
        view.draw_faces(canvas, item.box, [index + 1] * len(view.order))
    samples = np.asarray(canvas).reshape(size[1], SUPERSAMPLING, size[0], SUPERSAMPLING)
    owners = np.argmax(
        [(samples == value).sum(axis=(1, 3), dtype=np.uint8) for value in range(len(scene.objects) + 1)], axis=0
    )
    return [owners == index + 1 for index in range(len(scene.objects))]

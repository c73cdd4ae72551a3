"""Low-resolution toy templates. Each covers a window: the toy's box plus a margin."""

from functools import cache
from itertools import product

import numpy as np
from PIL import Image

from poseadapter.evaluation.rendered.segmentation import Pixels
from poseadapter.layout.geometry import Angles
from poseadapter.rendering.palette import KINDS
from poseadapter.rendering.renderer import ProxyView

MARGIN = 1 / 6  # of the box, on each side
BOX_IN_WINDOW = (0.125, 0.125, 0.875, 0.875)
COARSE_SIZE, FINE_SIZE = 16, 32  # cells along a window's side
POSES: list[tuple[str, Angles]] = [
    (kind, (azimuth, polar, rotation))
    for kind, azimuth, polar, rotation in product(KINDS, range(0, 360, 15), (2, 18, 34), (-14, 0, 14))
]


def render_sprite(kind: str, colour: str, angles: Angles, background_colour: Pixels) -> Pixels:
    """Render a toy on `background_colour`, with shape (FINE_SIZE, FINE_SIZE, 3)."""
    view = ProxyView(kind, angles)
    canvas = Image.new("RGB", (3 * FINE_SIZE, 3 * FINE_SIZE), tuple(background_colour.astype(int).tolist()))
    view.draw_faces(canvas, BOX_IN_WINDOW, view.compute_face_colours(colour))
    return np.asarray(canvas.resize((FINE_SIZE, FINE_SIZE), Image.Resampling.BILINEAR), dtype=np.float32)


@cache
def render_templates(colour: str) -> Pixels:
    """Render a toy of `colour` in each of POSES as premultiplied RGBA, with shape (poses, 4, COARSE_SIZE²)."""
    cells = []
    for view, faces in _render_face_maps():
        image = faces.copy()
        image.putpalette(
            [0] * 4 + [value for rgb in view.compute_face_colours(colour) for value in (*rgb, 255)], "RGBA"
        )
        cells.append(
            image.convert("RGBA").convert("RGBa").resize((COARSE_SIZE, COARSE_SIZE), Image.Resampling.BILINEAR)
        )
    return np.array(cells).reshape(len(POSES), -1, 4).transpose(0, 2, 1).astype(np.float32, order="C")


@cache
def _render_face_maps() -> list[tuple[ProxyView, Image.Image]]:
    """Render the face index of each pixel, so that each pose is rasterised once for all colours."""
    maps = []
    for pose in POSES:
        view, faces = ProxyView(*pose), Image.new("P", (3 * COARSE_SIZE, 3 * COARSE_SIZE))
        view.draw_faces(faces, BOX_IN_WINDOW, range(1, len(view.order) + 1))
        maps.append((view, faces))
    return maps

"""Render the guide image, which shows each object's proxy at its angles in its box."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.layout import Layout, LayoutObject, MeshFile
from poseadapter.layout.geometry import get_direction_name
from poseadapter.layout.sizes import DEFAULT_SIZE
from poseadapter.rendering.perspective import rasterize_scene
from poseadapter.rendering.proxy_selection import select_proxy, select_proxy_colour
from poseadapter.rendering.renderer import SUPERSAMPLING, CuboidView, ProxyView
from poseadapter.rendering.scene import build_scene
from poseadapter.rendering.shading import shade_clay, shade_proxies
from poseadapter.rendering.triangles import TriangleView, to_pixel_box
lazy from poseadapter.rendering.mesh_files import load_mesh

GUIDE_BACKGROUND = (128, 128, 128)
MAX_SAMPLES = 6_000_000  # Large guides are supersampled less.

_DIRECTION_PHRASES = {
    "front": "seen from the front, facing the camera",
    "front-left": "in three-quarter front view, facing left",
    "left": "in side view, facing left",
    "back-left": "in three-quarter rear view, facing away to the left",
    "back": "seen from behind, facing away from the camera",
    "back-right": "in three-quarter rear view, facing away to the right",
    "right": "in side view, facing right",
    "front-right": "in three-quarter front view, facing right",
}


@dataclass(frozen=True)
class Guide:
    """The proxies rendered over `GUIDE_BACKGROUND`, and their per-pixel `coverage`: (H, W), from 0 to 1."""

    image: Image.Image
    coverage: NDArray[np.float32]


def create_proxy_view(
    item: LayoutObject, toys: bool = False, aspect: float | None = 1.0
) -> ProxyView | TriangleView | None:
    """Return the proxy of `item` projected at its angles, or None if it has no proxy."""
    proxy = select_proxy(item, toys, aspect)
    if proxy is None or item.angles is None:
        return None
    if isinstance(proxy, MeshFile):
        return TriangleView(load_mesh(proxy), item.angles)
    return ProxyView(proxy, item.angles)


def render_guide(layout: Layout, size: int | tuple[int, int], toys: bool = False, cuboids: bool = False) -> Guide:
    """Render the guide of `layout` at `size`, a side length or (width, height). `toys` is for toy models.

    A 3D layout is rendered in perspective. In a 2.5D layout, each proxy is an orthographic view that fills its box.
    An object without a proxy is removed from the coverage of farther proxies, which would overwrite it.
    With `cuboids`, one that has angles is drawn as its cuboid instead.
    """
    width, height = (size, size) if isinstance(size, int) else size
    scale = _compute_supersampling((width, height))
    draw_proxies = _draw_perspective_proxies if layout.is_3d else _draw_orthographic_proxies
    canvas = draw_proxies(layout, (width * scale, height * scale), toys, cuboids)
    coverage = np.asarray(canvas.getchannel("A").reduce(scale), np.float32) / np.float32(255)
    return Guide(canvas.convert("RGB").reduce(scale), coverage)


def render_clay(layout: Layout, size: tuple[int, int], toys: bool = False) -> Image.Image:
    """Render the whole frame at `size`, with a ground and each boxed object in grey: its proxy, or else its cuboid."""
    scale = _compute_supersampling(size)
    return shade_clay(rasterize_scene(build_scene(layout, size, toys), (size[0] * scale, size[1] * scale))).reduce(
        scale
    )


def _compute_supersampling(size: tuple[int, int]) -> int:
    return min(SUPERSAMPLING, max(1, math.isqrt(MAX_SAMPLES // (size[0] * size[1]))))


def _draw_perspective_proxies(layout: Layout, size: tuple[int, int], toys: bool, cuboids: bool) -> Image.Image:
    return shade_proxies(rasterize_scene(build_scene(layout, size, toys), size), GUIDE_BACKGROUND, toys, cuboids)


def _draw_orthographic_proxies(layout: Layout, size: tuple[int, int], toys: bool, cuboids: bool) -> Image.Image:
    canvas = Image.new("RGBA", size, (*GUIDE_BACKGROUND, 0))
    for item in (layout.objects[index] for index in layout.far_to_near()):
        if item.box is None:
            continue
        if view := create_proxy_view(item, toys, size[0] / size[1]):
            view.draw(
                canvas,
                item.box,
                select_proxy_colour(item.caption, view.kind if isinstance(view, ProxyView) else None, toys),
            )
        elif cuboids and item.angles:
            cuboid_view = CuboidView(item.size or item.category_size or DEFAULT_SIZE, item.angles)
            cuboid_view.draw(canvas, item.box, select_proxy_colour(item.caption, None, toys))
        else:
            alpha = canvas.getchannel("A")
            alpha.paste(0, to_pixel_box(item.box, canvas.size))
            canvas.putalpha(alpha)
    return canvas


def describe_orientation(item: LayoutObject) -> str:
    """Return a phrase that describes the angles of `item`, to append to its caption, or "" if it has none."""
    if item.azimuth is None:
        return ""
    phrases = [_DIRECTION_PHRASES[get_direction_name(item.azimuth)]]
    if item.polar >= 30 or item.polar <= -20:
        phrases.append("seen from above" if item.polar > 0 else "seen from below")
    if abs(item.rotation) >= 135:
        phrases.append("upside down")
    elif abs(item.rotation) >= 20:
        phrases.append("tilted to the left" if item.rotation > 0 else "tilted to the right")
    return ", ".join(phrases)

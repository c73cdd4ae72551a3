"""Render a layout as a depth map or an instance map, for tools that take conditioning images."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.cuboids import UNIT_CORNERS
from poseadapter.rendering.guide import create_proxy_view
from poseadapter.rendering.perspective import rasterize_scene
from poseadapter.rendering.renderer import ProxyView
from poseadapter.rendering.scene import build_scene
from poseadapter.rendering.shapes import triangulate_proxy
from poseadapter.rendering.solids import Array
from poseadapter.rendering.triangles import TriangleView, to_pixel_box

MIN_DEPTH_VALUE = 64  # Pixel value of the farthest point of the farthest object. The background is 0.
# LooseControl's editor has its far plane at 50 units, new boxes at about 13.6 and a backdrop at about 43.
_FAR_TO_OBJECT_RATIO, _BACKDROP_TO_FAR_RATIO = 50 / 13.6, 43 / 50


def render_depth_map(layout: Layout, size: tuple[int, int], toys: bool = False) -> Image.Image:
    """Render `layout` at `size`, with nearer points brighter.

    A 3D layout gives inverse depth, with the ground, and an object without a proxy is its cuboid. In a 2.5D layout,
    each object has a separate range of pixel values, and one without a proxy is a dome that fills its box.
    """
    if layout.is_3d:
        inverse_depth = rasterize_scene(build_scene(layout, size, toys), size).compute_inverse_depth()
        return Image.fromarray((inverse_depth * (255 / (inverse_depth.max() or 1)) + 0.5).astype(np.uint8))
    pixels = np.zeros(size[::-1], np.uint8)
    boxed_objects = [(item, item.box) for index in layout.far_to_near() if (item := layout.objects[index]).box]
    bands = np.linspace(MIN_DEPTH_VALUE, 256, len(boxed_objects) + 1).astype(int)
    for rank, (item, box) in enumerate(boxed_objects):
        left, top, right, bottom = to_pixel_box(box, size)
        if (depth := _render_object_depth(item, right - left, bottom - top, toys, size[0] / size[1])) is None:
            depth = _render_dome_depth(right - left, bottom - top)
        is_covered = ~np.isnan(depth)
        if is_covered.any():
            values = depth[is_covered]
            values = (values - values.min()) / (np.ptp(values) or 1) * (bands[rank + 1] - 1 - bands[rank])
            pixels[top:bottom, left:right][is_covered] = bands[rank] + values
    return Image.fromarray(pixels)


def render_cuboid_depth_map(layout: Layout, size: tuple[int, int], toys: bool = False) -> Image.Image:
    """Render each object's cuboid and the ground as LooseControl's 3D editor does: RGB, with the value 1 - z / far."""
    scene = build_scene(layout, size, toys, cuboids_only=True)
    cuboids = [item.cuboid for item in scene.objects]
    max_depth = max((cuboid.transform_points(UNIT_CORNERS)[:, 2].max() for cuboid in cuboids), default=1.0)
    median_depth = np.median([cuboid.centre[2] for cuboid in cuboids] or [1.0])
    far = float(max(_FAR_TO_OBJECT_RATIO * median_depth, 1.25 * max_depth / _BACKDROP_TO_FAR_RATIO))
    inverse_depth = rasterize_scene(scene, size).compute_inverse_depth()
    relative_depth = 1 / np.maximum(inverse_depth * far, 1 / _BACKDROP_TO_FAR_RATIO)
    return Image.fromarray((255.5 - 255 * relative_depth).astype(np.uint8)).convert("RGB")


def render_instance_map(layout: Layout, size: tuple[int, int], toys: bool = False) -> NDArray[np.int8]:
    """Return the index of the visible object at each pixel, or -1.

    An object without a proxy is its cuboid in a 3D layout, and fills its box in a 2.5D layout.
    """
    if layout.is_3d:
        return rasterize_scene(build_scene(layout, size, toys), size).object_indices
    indices = np.full(size[::-1], -1, np.int8)
    for index in layout.far_to_near():
        if box := layout.objects[index].box:
            left, top, right, bottom = to_pixel_box(box, size)
            depth = _render_object_depth(layout.objects[index], right - left, bottom - top, toys, size[0] / size[1])
            indices[top:bottom, left:right][... if depth is None else ~np.isnan(depth)] = index
    return indices


def _render_object_depth(item: LayoutObject, width: int, height: int, toys: bool, aspect: float) -> Array | None:
    view = create_proxy_view(item, toys, aspect)
    if view is None or item.angles is None:
        return None
    return (
        TriangleView(triangulate_proxy(view.kind).mesh, item.angles) if isinstance(view, ProxyView) else view
    ).render_depth(width, height)


def _render_dome_depth(width: int, height: int) -> Array:
    x, y = ((2 * np.arange(side) + 1) / side - 1 for side in (width, height))
    squared = 1 - x**2 - y[:, None] ** 2
    return np.sqrt(np.where(squared > 0, squared, np.nan))

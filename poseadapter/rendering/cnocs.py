"""CNOCS maps (cuboid normalized object coordinate space), the input of SceneDesigner's ControlNet.

A pixel holds the point at which its ray enters a cuboid, in that cuboid's normalized coordinates: front, left and up,
each in [-1, 1]. The background is 0.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout import Layout
from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import Cuboid
from poseadapter.rendering.cuboid_fitting import compute_object_cuboid, create_camera

_ROWS_PER_CHUNK = 32  # keeps the temporary arrays in the CPU cache
_RELATIVE_TOLERANCE = 3e-7  # covers the float32 rounding of a point on a face


def render_cnocs(
    layout: Layout, size: tuple[int, int], toys: bool = False, object_index: int | None = None
) -> NDArray[np.float32]:
    """Render the (H, W, 3) CNOCS map of `layout` at `size` (width, height), occluded in the layout's depth order.

    `toys` selects the toys' shapes, for toy models. `object_index` renders that object alone. An object with no box
    has no cuboid, and one with a box needs an azimuth: see `fill_missing_azimuths`.
    """
    camera = create_camera(layout, size)
    indices = layout.far_to_near() if object_index is None else [object_index]
    cuboids = (compute_object_cuboid(layout, layout.objects[index], camera, toys) for index in indices)
    return render_cuboids(filter(None, cuboids), camera, size)


def render_cuboids(cuboids: Iterable[Cuboid], camera: Camera, size: tuple[int, int]) -> NDArray[np.float32]:
    """Render the (H, W, 3) CNOCS map of `cuboids`, given farthest first, with one ray through each pixel's centre."""
    channels = np.zeros((3, size[1], size[0]), np.float32)
    top_left, top_right, bottom_left = camera.unproject_points([(0, 0), (1, 0), (0, 1)])
    for cuboid in cuboids:
        left, top, right, bottom = cuboid.compute_pixel_bounds(camera, size)
        u, v = (np.arange(left, right) + 0.5) / size[0], (np.arange(top, bottom) + 0.5) / size[1]
        # A ray's direction is affine in (u, v), so it is the sum of a term for its column and one for its row.
        to_normalized = (cuboid.rotation / cuboid.half_extents).T
        column_terms = (to_normalized @ (top_left[:, None] + np.outer(top_right - top_left, u))).astype(np.float32)
        row_terms = (to_normalized @ np.outer(bottom_left - top_left, v)).astype(np.float32)
        origin = (-to_normalized @ cuboid.centre).astype(np.float32)
        window = channels[:, top:bottom, left:right]
        for start in range(0, bottom - top, _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            points, is_hit = _intersect_unit_cube(origin, column_terms[:, None, :] + row_terms[:, rows, None])
            np.copyto(window[:, rows], points, where=is_hit)
    return np.moveaxis(channels, 0, -1)


def _intersect_unit_cube(
    origin: NDArray[np.float32], directions: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Intersect rays from `origin` along (3, H, W) `directions` with [-1, 1]^3. Return the entry points and a hit mask.

    A ray can enter only at the last plane that it crosses among those of the faces that are turned to `origin`.
    """
    inverse_distances = np.full(directions.shape[1:], np.inf, np.float32)
    for axis in np.flatnonzero(np.abs(origin) > 1):
        np.minimum(inverse_distances, directions[axis] / (np.sign(origin[axis]) - origin[axis]), out=inverse_distances)
    with np.errstate(divide="ignore", invalid="ignore"):  # a ray that is parallel to a plane never crosses it
        points = directions / inverse_distances + origin[:, None, None]
    limits = 1 + _RELATIVE_TOLERANCE * (1 + np.abs(origin[:, None, None]))
    return points.clip(-1, 1), (np.abs(points) <= limits).all(axis=0) & (inverse_distances > 0)

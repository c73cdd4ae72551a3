"""Rasterize a scene in perspective, to the object and the triangle that are visible at each pixel."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout.cuboids import clip_polygon
from poseadapter.rendering.scene import Scene, SceneObject
from poseadapter.rendering.shapes import Shape, load_shape
from poseadapter.rendering.solids import Array
from poseadapter.rendering.triangles import DEPTH_LEVELS, Rasterizer, compute_triangle_normals, evaluate_planes

_DECAL_BIAS = 3 / DEPTH_LEVELS  # Each face of a built-in shape is drawn over the earlier ones that are coplanar.


@dataclass(frozen=True, eq=False)
class Surface:
    """The F triangles of one object in the camera frame. In a `Raster`, their indices start at `first_face`."""

    source: SceneObject
    shape: Shape
    corners: Array  # (F, 3, 3)
    planes: NDArray[np.float32]  # (F, 3): each triangle's points p have `plane @ p == 1`
    first_face: int
    window: tuple[slice, slice]  # the rows and columns that contain its projection

    @property
    def normals(self) -> Array:
        """The (F, 3) unit normals, on the camera's side."""
        planes = self.planes.astype(np.float64)
        return -planes / (np.linalg.norm(planes, axis=1, keepdims=True) + 1e-300)


@dataclass(frozen=True, eq=False)
class Raster:
    """A rasterized scene. `faces` indexes the concatenated triangles of `surfaces`, and is -1 for the background."""

    scene: Scene
    surfaces: list[Surface]
    faces: NDArray[np.int32]  # (H, W)
    ray_x: NDArray[np.float32]  # (W,): each column's camera-frame x at z = 1
    ray_y: NDArray[np.float32]  # (H, 1)

    @property
    def object_indices(self) -> NDArray[np.int8]:
        """The (H, W) index in the layout of the visible object, or -1."""
        indices = [np.full(len(surface.corners), surface.source.index) for surface in self.surfaces]
        return np.concatenate([*indices, [-1]]).astype(np.int8)[self.faces]

    def compute_inverse_depth(self) -> NDArray[np.float32]:
        """Return the (H, W) reciprocal of z for the objects and the ground. It is 0 above the horizon."""
        planes = np.concatenate([*(surface.planes for surface in self.surfaces), [self.scene.ground]], dtype=np.float32)
        return np.maximum(evaluate_planes(planes, self.faces, self.ray_x, self.ray_y), 0)


def rasterize_scene(scene: Scene, size: tuple[int, int]) -> Raster:
    """Rasterize `scene` at `size`, from far to near.

    Two 3D objects with proxies are also depth-tested at each pixel, so a chair can be partly under a table. A plain
    cuboid only bounds its object, and a 2.5D object has no exact distance, so those follow the depth order alone.
    """
    u, v = ((np.arange(side) + 0.5) / side for side in size)
    ray_x, ray_y = (
        scene.camera.unproject_points(np.stack([values, values], axis=1))[:, axis].astype(np.float32)
        for axis, values in enumerate((u, v))
    )
    raster = Raster(scene, [], np.full(size[::-1], -1, np.int32), ray_x, ray_y[:, None])
    exact_inverse_depth, face_count = np.zeros(size[::-1], np.float32), 0
    for entry in scene.objects:
        surface = _create_surface(entry, face_count, entry.cuboid.compute_pixel_bounds(scene.camera, size))
        raster.surfaces.append(surface)
        face_count += len(surface.corners)
        if (faces := _rasterize_surface(surface, scene, size)) is None:
            continue
        rows, columns = window = surface.window
        is_visible, inverse_depth = faces >= 0, np.zeros((), np.float32)
        if entry.proxy and entry.item.position:
            inverse_depth = evaluate_planes(surface.planes, faces, ray_x[columns], raster.ray_y[rows])
            is_visible &= inverse_depth >= exact_inverse_depth[window]
        np.copyto(exact_inverse_depth[window], inverse_depth, where=is_visible)
        np.copyto(raster.faces[window], faces + surface.first_face, where=is_visible)
    return raster


def _create_surface(entry: SceneObject, first_face: int, bounds: tuple[int, int, int, int]) -> Surface:
    shape = load_shape(entry.proxy)
    corners = entry.cuboid.transform_points(shape.corners.reshape(-1, 3)).reshape(-1, 3, 3)
    normals = compute_triangle_normals(corners)
    offsets = np.vecdot(normals, corners[:, 0])[:, None]
    planes = np.divide(normals, offsets, out=np.zeros_like(normals), where=offsets != 0).clip(-1e30, 1e30)
    left, top, right, bottom = bounds
    return Surface(entry, shape, corners, planes.astype(np.float32), first_face, np.s_[top:bottom, left:right])


def _rasterize_surface(surface: Surface, scene: Scene, size: tuple[int, int]) -> NDArray[np.int32] | None:
    """Return the index of the visible triangle or -1 for each pixel of the window, or None if none is in the frame."""
    corners, faces = surface.corners, np.arange(len(surface.corners))
    if is_built_in := surface.shape.materials is not None:
        faces = faces[np.vecdot(compute_triangle_normals(corners), corners[:, 0]) < 0]  # back-face culling
    corners, faces = _clip_triangles(corners[faces], faces, scene.camera.frustum_planes)
    rows, columns = surface.window
    window_size = columns.stop - columns.start, rows.stop - rows.start
    if not len(faces) or not all(window_size):
        return None
    points = (scene.camera.project_points(corners) * size - (columns.start, rows.start)).clip(0, window_size)
    nearness = 1 / corners[..., 2]
    if is_built_in:
        nearness += faces[:, None] * _DECAL_BIAS * max(np.ptp(nearness), 1e-6 * nearness.max())
    triangle_indices = Rasterizer(points, nearness, window_size, surface.shape.mesh.name).compute_face_buffer()
    return np.append(faces, -1).astype(np.int32)[triangle_indices]


def _clip_triangles(corners: Array, faces: NDArray[np.int64], planes: Array) -> tuple[Array, NDArray[np.int64]]:
    """Clip the triangles `corners` to `planes`. Return the resulting triangles, and their entries of `faces`."""
    is_outside = corners @ planes[:, :3].T + planes[:, 3] < 0  # (F, corner, plane)
    is_complete = ~is_outside.any(axis=(1, 2))
    pieces, piece_faces = [corners[is_complete]], [faces[is_complete]]
    for index in np.flatnonzero(~is_complete & ~is_outside.all(axis=1).any(axis=1)):
        polygon = clip_polygon(corners[index], planes[is_outside[index].any(axis=0)])
        fan = np.array([(0, corner - 1, corner) for corner in range(2, len(polygon))], int).reshape(-1, 3)
        pieces.append(polygon[fan])
        piece_faces.append(np.full(len(fan), faces[index]))
    return np.concatenate(pieces), np.concatenate(piece_faces)

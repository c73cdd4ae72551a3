"""A layout as camera-frame geometry at one scale: each object's cuboid and proxy, and the ground plane."""

from dataclasses import dataclass, replace

import numpy as np

from poseadapter.layout import Layout, LayoutObject, MeshFile
from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import UNIT_CORNERS, Cuboid
from poseadapter.layout.geometry import compute_box_iou
from poseadapter.layout.meshes import NO_PROXY
from poseadapter.layout.projection import compute_camera_pose
from poseadapter.rendering.cuboid_fitting import compute_object_cuboid, create_camera
from poseadapter.rendering.proxy_selection import select_proxy
from poseadapter.rendering.solids import Array

_MAX_DISTANCE_RATIO = 5  # bounds the distance of a 2.5D object near the horizon, relative to the nearest one


@dataclass(frozen=True, eq=False)
class SceneObject:
    """The object at `index` in a layout. Its `proxy` is stretched to `cuboid`; with none, it is the cuboid itself."""

    index: int
    item: LayoutObject
    cuboid: Cuboid
    proxy: str | MeshFile | None


@dataclass(frozen=True, eq=False)
class Scene:
    """`objects` from far to near. The ground is the points p with `ground @ p == 1`; a zero vector means no ground."""

    camera: Camera
    objects: list[SceneObject]
    ground: Array


def build_scene(layout: Layout, size: tuple[int, int], toys: bool = False, cuboids_only: bool = False) -> Scene:
    """Build the scene of `layout` for an image of `size`. `cuboids_only` gives the cuboids of the CNOCS map.

    A 2.5D layout has no ground or scale, so the ground is perpendicular to the objects' mean up axis, and each object
    is scaled to touch it. An object with a box and no azimuth is a cuboid that faces the camera.
    """
    camera, objects = create_camera(layout, size), []
    for index in layout.far_to_near():
        item = layout.objects[index]
        proxy = None if cuboids_only else select_proxy(item, toys, camera.aspect)
        if item.angles is None:
            item = item.replace(azimuth=0, mesh=NO_PROXY)
        elif proxy is None and not cuboids_only and item.position is None:
            item = item.replace(mesh=NO_PROXY)  # fits the cuboid's own corners to the box
        if cuboid := compute_object_cuboid(layout, item, camera, toys):
            objects.append(SceneObject(index, item, cuboid, proxy))
    if layout.camera and layout.camera.position:
        pose = compute_camera_pose(layout.camera, layout.objects)
        ground = -pose.rotation[:, 2] / pose.position[2] if pose.position[2] > 0 else np.zeros(3)
    else:
        ground = _estimate_ground(objects)
    return Scene(camera, _scale_fitted_cuboids(objects, ground), ground)


def _estimate_ground(objects: list[SceneObject]) -> Array:
    """Return the downward unit normal: the objects' mean, weighted by size, or else the image's downward axis."""
    down = -sum((entry.cuboid.rotation[:, 2] * entry.cuboid.half_extents.max() for entry in objects), np.zeros(3))
    is_upright = down[1] > abs(down[0]) or down[2] > np.hypot(down[0], down[1])
    return down / np.linalg.norm(down) if is_upright else np.array([0.0, 1.0, 0.0])


def _scale_fitted_cuboids(objects: list[SceneObject], ground: Array) -> list[SceneObject]:
    """Scale each 2.5D object's cuboid about the camera until it touches `ground`, or is before those it occludes."""
    inverse_scales = [(entry.cuboid.transform_points(UNIT_CORNERS) @ ground).max() for entry in objects]
    fitted_maximum = max(
        (s for s, entry in zip(inverse_scales, objects, strict=True) if not entry.item.position), default=0
    )
    min_inverse_scale = fitted_maximum / _MAX_DISTANCE_RATIO if fitted_maximum > 0 else 0.1
    scaled: list[SceneObject] = []
    for entry, inverse_scale in zip(objects, inverse_scales, strict=True):
        if entry.item.position is None and (box := entry.item.box):
            scale = 1 / max(inverse_scale, min_inverse_scale)
            for other in scaled:
                if other.item.box and compute_box_iou(box, other.item.box) and scale >= other.cuboid.centre[2]:
                    scale = max(other.cuboid.transform_points(UNIT_CORNERS)[:, 2].min(), scale / _MAX_DISTANCE_RATIO)
            cuboid = entry.cuboid
            entry = replace(entry, cuboid=Cuboid(cuboid.centre * scale, cuboid.rotation, cuboid.half_extents * scale))
        scaled.append(entry)
    return scaled

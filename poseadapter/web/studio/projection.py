"""The projection of a 3D scene that is being edited, and conversion between 2.5D and 3D layouts."""

import math
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.camera import Camera
from poseadapter.layout.camera_spec import CameraSpec
from poseadapter.layout.cuboids import FACE_INDICES, UNIT_CORNERS, clip_polygon
from poseadapter.layout.geometry import convert_world_rotation_to_angles
from poseadapter.layout.problems import ObjectProblemsError
from poseadapter.layout.projection import compute_camera_pose, get_camera_target, project_objects, resolve_headings
from poseadapter.layout.sizes import DEFAULT_SIZE
from poseadapter.rendering.cuboid_fitting import fill_missing_azimuths, fit_object_cuboid

CAMERA_DISTANCE = 8.0  # metres from the camera of a converted layout to its target
MIN_ELEVATION, MAX_ELEVATION = 10.0, 60.0  # degrees
MAX_GROUND_DISTANCE = 4 * CAMERA_DISTANCE


def project_scene(camera: CameraSpec, objects: list[dict[str, Any]], aspect: float) -> dict[str, Any]:
    """Return what the page draws for the 3D `objects` and for `camera`.

    Unlike a `Layout`, this accepts an object that is not visible or has no size, so that the user can drag it back.
    `rays` maps homogeneous image coordinates to the direction of their viewing ray in the world.
    """
    items = [_parse_sized_object(data) for data in objects]
    if camera.position is None or not all(item.position for item in items):
        raise PoseAdapterError('Expected a "position" for the camera and for every object.')
    try:
        items = resolve_headings(items, camera.position)
        pose = compute_camera_pose(camera, items)
    except ValueError as error:
        raise PoseAdapterError(str(error)) from None
    intrinsics = Camera(aspect, camera.fov, camera.principal_point)
    target = get_camera_target(camera, items).tolist()
    fixed_camera = camera.replace(look_at=target)

    def project_object(item: LayoutObject) -> dict[str, Any]:
        corners = pose.transform_object(item).transform_points(UNIT_CORNERS)
        faces = [clip_polygon(face, intrinsics.frustum_planes) for face in corners[FACE_INDICES]]
        base_centre = corners[FACE_INDICES[-1]].mean(axis=0)
        result = {
            "size": item.size,
            "heading": item.heading or 0.0,
            "faces": [intrinsics.project_points(face).tolist() for face in faces],
            "base_point": intrinsics.project_points(base_centre).tolist() if base_centre[2] > 0 else None,
        }
        with suppress(ObjectProblemsError):  # /api/check reports an object that is not visible
            [visible] = project_objects([item.model_copy(update={"look_at": None})], fixed_camera, aspect)
            result |= visible.model_dump(include={"box", "azimuth", "polar", "rotation"})
        return result

    origin, right, down = intrinsics.unproject_points([(0, 0), (1, 0), (0, 1)]) @ pose.rotation
    rays = np.column_stack([right - origin, down - origin, origin]).tolist()
    return {"objects": list(map(project_object, items)), "camera": {"target": target, "rays": rays, "fov": camera.fov}}


def _parse_sized_object(data: dict[str, Any]) -> LayoutObject:
    item = LayoutObject.parse({"caption": data.get("caption") or "an object", "category": data.get("category")})
    size = data.get("size") or item.category_size or DEFAULT_SIZE
    return LayoutObject.parse(data | {"caption": item.caption, "size": size})


def convert_to_3d(layout: Layout, toys: bool) -> Layout:
    """Return `layout` with a camera, and each object that has a box as an upright cuboid on the ground behind that box.

    The camera looks down at the objects' mean polar angle. An object at or above the horizon is placed in the air.
    """
    layout = fill_missing_azimuths(layout.to_projection(), seed=0)
    polar_angles = [item.polar for item in layout.objects if item.box] or [MIN_ELEVATION]
    elevation = math.radians(np.clip(fmean(polar_angles), MIN_ELEVATION, MAX_ELEVATION))
    offset = CAMERA_DISTANCE * np.array([0, -math.cos(elevation), math.sin(elevation)])
    target = np.array([0, 0, 0.5])
    camera = (layout.camera or CameraSpec.parse({})).replace(
        position=(target + offset).round(2).tolist(), look_at=target.tolist()
    )
    pose, intrinsics = compute_camera_pose(camera, []), Camera(layout.image_aspect, camera.fov, camera.principal_point)

    def position_object(item: LayoutObject) -> LayoutObject:
        if (cuboid := fit_object_cuboid(item, intrinsics, toys)) is None:
            return item
        base_ray = cuboid.centre @ pose.rotation - (0, 0, cuboid.half_extents[2])
        reaches_ground = -base_ray[2] * MAX_GROUND_DISTANCE > pose.position[2]
        scale = pose.position[2] / -base_ray[2] if reaches_ground else CAMERA_DISTANCE
        return item.replace(
            position=((pose.position + scale * base_ray).round(2) + 0.0).tolist(),
            size=np.maximum(2 * scale * cuboid.half_extents, 0.01).round(2).tolist(),
            heading=round(convert_world_rotation_to_angles(pose.rotation.T @ cuboid.rotation)[0]),
        )

    return layout.replace(camera=camera, objects=[position_object(item) for item in layout.objects])

"""Project 3D objects through a layout's camera to boxes, angles and depths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout.camera import Camera
from poseadapter.layout.camera_spec import CameraSpec
from poseadapter.layout.cuboids import Cuboid
from poseadapter.layout.fields import CAMERA_NAME, Vector
from poseadapter.layout.geometry import (
    compute_world_rotation,
    convert_pose_to_angles,
    wrap_azimuth,
    wrap_rotation,
)
from poseadapter.layout.objects import LayoutObject
from poseadapter.layout.occlusion import compute_occlusion_depths
from poseadapter.layout.problems import ObjectProblemsError, OutOfViewProblem, Problem

_MIN_DISTANCE = 1e-6  # metres
_ANGLE_DIGITS = 4


@dataclass(frozen=True, eq=False)
class CameraPose:
    """The extrinsics of a camera. The rows of `rotation` are its right, down and forward axes in the world."""

    position: NDArray[np.float64]  # (3,)
    rotation: NDArray[np.float64]  # (3, 3)

    def transform_object(self, item: LayoutObject) -> Cuboid:
        """Return the camera-frame cuboid of the 3D object `item`, whose heading is resolved."""
        rotation = compute_world_rotation(item.heading or 0.0, item.pitch, item.roll)
        centre = self.rotation @ (np.array(item.centre) - self.position)
        return Cuboid(centre, self.rotation @ rotation, np.array(item.size or item.category_size) / 2)


def get_camera_target(camera: CameraSpec, objects: Sequence[LayoutObject]) -> NDArray[np.float64]:
    """Return the world point that `camera` looks at: its `look_at`, or the centre of the one of `objects` so named."""
    target = camera.look_at
    return np.array(_find_named_object(target, objects).centre if isinstance(target, str) else target)


def compute_camera_pose(camera: CameraSpec, objects: Sequence[LayoutObject]) -> CameraPose:
    """Compute the pose of `camera`, which has a position and may look at one of `objects` by name."""
    position = np.array(camera.position)
    forward = get_camera_target(camera, objects) - position
    if (distance := np.linalg.norm(forward)) < _MIN_DISTANCE:
        raise ValueError('"look_at" is the camera\'s own position. Use a point in front of it.')
    right = np.cross(forward := forward / distance, camera.up)
    if (right_length := np.linalg.norm(right)) <= _MIN_DISTANCE * np.linalg.norm(camera.up):
        raise ValueError('the view direction is parallel to "up". Set "up" to another direction, such as [0, 1, 0].')
    right /= right_length
    return CameraPose(position, np.stack([right, np.cross(forward, right), forward]))


def resolve_headings(objects: Sequence[LayoutObject], camera_position: Vector) -> list[LayoutObject]:
    """Return `objects` with the heading of each one that has a `look_at` set towards its target."""
    resolved, problems = list(objects), []
    for index, item in enumerate(objects):
        if item.position is None or (target := item.look_at) is None:
            continue
        try:
            if isinstance(target, str):
                target = camera_position if target == CAMERA_NAME else _find_named_object(target, objects).position
            dx, dy, _ = np.subtract(np.array(target), item.position).tolist()
            if math.hypot(dx, dy) < _MIN_DISTANCE:
                raise ValueError('"look_at" has the object\'s own x and y, so it gives no heading. Use "heading".')
            resolved[index] = item.model_copy(update={"heading": math.degrees(math.atan2(dy, dx))})
        except ValueError as error:
            problems.append(Problem(str(error), index, item.caption))
    if problems:
        raise ObjectProblemsError(problems)
    return resolved


def project_objects(objects: Sequence[LayoutObject], camera: CameraSpec | None, aspect: float) -> list[LayoutObject]:
    """Return `objects` with the box, angles and depth of each 3D one set. Raise if one is not visible."""
    if camera is None or camera.position is None:
        raise ValueError(
            'objects with a "position" need a camera. Add "camera": {"position": [0, 0, 1.6], "look_at": [0, 8, 0.8]}.'
        )
    objects = resolve_headings(objects, camera.position)
    try:
        pose = compute_camera_pose(camera, objects)
    except ValueError as error:
        raise ValueError(f"camera: {error}") from None
    intrinsics = Camera(aspect, camera.fov, camera.principal_point)
    cuboids = {index: pose.transform_object(item) for index, item in enumerate(objects) if item.position}
    boxes = {index: box for index, cuboid in cuboids.items() if (box := cuboid.compute_visible_box(intrinsics))}
    if problems := [
        OutOfViewProblem(_describe_invisibility(cuboid), index, objects[index].caption)
        for index, cuboid in cuboids.items()
        if index not in boxes
    ]:
        raise ObjectProblemsError(problems)
    depths = compute_occlusion_depths(list(cuboids.values()), list(boxes.values()))
    for (index, cuboid), depth in zip(cuboids.items(), depths, strict=True):
        angles = convert_pose_to_angles(cuboid.rotation[:, 0], cuboid.rotation[:, 2], cuboid.centre)
        azimuth, polar, rotation = (round(angle, _ANGLE_DIGITS) + 0.0 for angle in angles)
        projection = {"azimuth": wrap_azimuth(azimuth), "polar": polar, "rotation": wrap_rotation(rotation)}
        objects[index] = objects[index].model_copy(update={"box": boxes[index], "depth": depth, **projection})
    return objects


def _find_named_object(name: str, objects: Sequence[LayoutObject]) -> LayoutObject:
    candidates = {item.name: item for item in objects if item.name and item.position}
    if name not in candidates:
        names = ", ".join(f'"{candidate:.40}"' for candidate in candidates) or "none"
        raise ValueError(f'look_at: no object with a "position" has the name "{name:.40}". The names are: {names}.')
    return candidates[name]


def _describe_invisibility(cuboid: Cuboid) -> str:
    if cuboid.contains_points(np.zeros(3)):
        return "the camera is inside it. Move the object or the camera."
    if cuboid.centre[2] <= 0:
        return 'it is behind the camera. Change its "position", or the camera\'s "look_at".'
    return 'it is outside the frame. Change its "position", or the camera\'s "look_at" or "fov".'

"""Rigid motions in a layout: turning one object about its centre, and moving the camera round the scene."""

from itertools import combinations

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.camera import NEAR_DISTANCE, compute_view_matrix
from poseadapter.layout.cuboids import Cuboid
from poseadapter.layout.geometry import (
    Angles,
    compute_box_iou,
    compute_rotation_matrix,
    compute_world_rotation,
    convert_world_rotation_to_angles,
)
from poseadapter.layout.projection import CameraPose, compute_camera_pose, get_camera_target
from poseadapter.rendering.cuboid_fitting import create_camera, fit_object_cuboid, get_shape_points

_DIGITS = 4
_MIN_BOX_SIDE = 1e-3


def turn_object(layout: Layout, index: int, angles: Angles, toys: bool = False) -> Layout:
    """Return `layout` with the cuboid of object `index` rotated about its centre to `angles`, with a new box."""
    objects = list(layout.objects)
    if objects[index].angles == angles:
        return layout
    if objects[index].position and layout.camera:
        objects[index] = _turn_3d_object(objects[index], compute_camera_pose(layout.camera, objects), angles)
        return layout.replace_keeping_visible(objects=objects)
    objects[index] = _turn_boxed_object(layout, objects[index], angles, toys)
    return _preserve_depth_order(layout, layout.replace(objects=objects))


def orbit_camera(layout: Layout, degrees: float) -> Layout:
    """Return `layout` with its camera moved counter-clockwise by `degrees`, about a vertical axis amid the objects.

    Every object keeps its heading, including one that looked at the camera. Those that leave the frame are omitted.
    """
    if not (layout.is_3d and layout.camera) or any(item.box and not item.position for item in layout.objects):
        raise PoseAdapterError('An orbit needs a 3D layout: a "camera", and a "position" in place of every "box".')
    camera, rotation = layout.camera, compute_world_rotation(degrees)
    positions = np.array([item.position for item in layout.objects if item.position])
    pivot = (positions.min(axis=0) + positions.max(axis=0)) / 2
    position, target = (np.array([camera.position, get_camera_target(camera, layout.objects)]) - pivot) @ rotation.T
    return layout.replace_keeping_visible(
        camera=camera.replace(position=pivot + position, look_at=pivot + target, up=rotation @ camera.up),
        objects=[item.replace(look_at=None) if item.look_at else item for item in layout.objects],
    )


def _rotate_cuboid(cuboid: Cuboid, angles: Angles) -> Cuboid:
    rotation = compute_view_matrix(cuboid.centre).T @ compute_rotation_matrix(*angles)
    return Cuboid(cuboid.centre, rotation, cuboid.half_extents)


def _turn_3d_object(item: LayoutObject, pose: CameraPose, angles: Angles) -> LayoutObject:
    cuboid = _rotate_cuboid(pose.transform_object(item), angles)
    rotation = pose.rotation.T @ cuboid.rotation
    heading, pitch, roll = (round(angle, _DIGITS - 1) for angle in convert_world_rotation_to_angles(rotation))
    position = np.array(item.centre) - rotation[:, 2] * cuboid.half_extents[2]
    return item.replace(position=position.round(_DIGITS) + 0.0, heading=heading, pitch=pitch, roll=roll)


def _turn_boxed_object(layout: Layout, item: LayoutObject, angles: Angles, toys: bool) -> LayoutObject:
    """Turn the 2.5D `item`. Its `size` becomes the cuboid's proportions, so that a later fit recovers them."""
    start = item.replace(azimuth=item.azimuth or 0)
    turned = start.replace(azimuth=angles[0], polar=angles[1], rotation=angles[2])
    camera = create_camera(layout, layout.compute_size(1024, multiple=1))
    if start.angles == angles or (cuboid := fit_object_cuboid(start, camera, toys)) is None:
        return turned
    bounds = []
    for pose in cuboid, _rotate_cuboid(cuboid, angles):
        points = pose.transform_points(get_shape_points(start, toys))
        projected = camera.project_points(np.maximum(points, (-np.inf, -np.inf, NEAR_DISTANCE)))
        bounds.append(np.array([projected.min(axis=0), projected.max(axis=0)]))
    # The fit is inexact, so the change in its bounds is applied to the given box.
    lower, upper = (np.reshape(np.array(start.box), (2, 2)) + bounds[1] - bounds[0]).round(_DIGITS)
    lower = lower.clip(0, 1 - _MIN_BOX_SIDE)
    size = (cuboid.half_extents / cuboid.half_extents.max()).round(_DIGITS).clip(10**-_DIGITS)
    return turned.replace(box=[*lower, *upper.clip(lower + _MIN_BOX_SIDE, 1)], size=size)


def _preserve_depth_order(before: Layout, after: Layout) -> Layout:
    """Return `after`, with explicit depths if its boxes would swap two overlapping 2.5D objects of `before`."""
    order, new_order = before.far_to_near(), after.far_to_near()
    boxes = [item.box for item in after.objects]
    is_swapped = any(
        new_order.index(far) > new_order.index(near)
        and (a := boxes[far])
        and (b := boxes[near])
        and compute_box_iou(a, b)
        for far, near in combinations(order, 2)
    )
    if not is_swapped:
        return after
    objects = [item.replace(depth=len(order) - order.index(index)) for index, item in enumerate(after.objects)]
    return after.replace(objects=objects)

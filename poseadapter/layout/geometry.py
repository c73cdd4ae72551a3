"""Angles and boxes. Only this module defines the angle convention, which is Orient Anything's.

Angles are degrees. Azimuth 0 faces the viewer and 90 faces image-left. Positive polar means that the camera is above
the object. Positive rotation is counter-clockwise in the image.

The object frame is (front, left, up) and the view frame is (towards the viewer, image-right, image-up).
Boxes are (x min, y min, x max, y max), as fractions of the image from its top left.
"""

import math

lazy import numpy as np
lazy from numpy.typing import ArrayLike, NDArray

# numpy is imported lazily: layout validation imports this module and does not need numpy.
Angles = tuple[float, float, float]
Box = tuple[float, float, float, float]

DIRECTIONS = {
    "front": 0.0,
    "front-left": 45.0,
    "left": 90.0,
    "back-left": 135.0,
    "back": 180.0,
    "back-right": 225.0,
    "right": 270.0,
    "front-right": 315.0,
}


def wrap_azimuth(azimuth: float) -> float:
    """Wrap `azimuth` into [0, 360)."""
    # A tiny negative number wraps to exactly 360.0 in floating point, hence the second pass.
    return float(azimuth) % 360.0 % 360.0


def wrap_rotation(rotation: float) -> float:
    """Wrap `rotation` into (-180, 180]."""
    if -180.0 < rotation <= 180.0:
        return float(rotation) + 0.0
    return 180.0 - wrap_azimuth(180.0 - rotation)


def subtract_angles(a: float, b: float) -> float:
    """Return the shortest signed angle from `b` to `a`, in (-180, 180]."""
    return wrap_rotation(a - b)


def get_direction_name(azimuth: float) -> str:
    """Return the key of `DIRECTIONS` that is nearest to `azimuth`."""
    return list(DIRECTIONS)[int(wrap_azimuth(azimuth + 22.5) // 45)]


def is_back_view(azimuth: float) -> bool:
    """Return whether `azimuth` points away from the viewer. An exact side view counts as a front view."""
    return abs(wrap_rotation(azimuth)) > 90


def compute_rotation_matrix(azimuth: float, polar: float, rotation: float) -> NDArray:
    """Return the (3, 3) object-to-view matrix. Its columns are the object's front, left and up axes."""
    (ca, sa), (cp, sp), (cr, sr) = ((math.cos(x), math.sin(x)) for x in map(math.radians, (azimuth, polar, rotation)))
    yaw = np.array([[ca, sa, 0], [-sa, ca, 0], [0, 0, 1]])
    pitch = np.array([[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]])
    roll = np.array([[1, 0, 0], [0, cr, -sr], [0, sr, cr]])
    return roll @ pitch @ yaw


def convert_matrix_to_angles(matrix: NDArray) -> Angles:
    """Invert `compute_rotation_matrix`. At gimbal lock (polar = 90 or -90), the returned rotation is 0."""
    polar = math.degrees(math.asin(min(1.0, max(-1.0, matrix[0, 2]))))
    if math.hypot(matrix[0, 0], matrix[0, 1]) < 1e-9:
        return wrap_azimuth(math.degrees(math.atan2(-matrix[1, 0], matrix[1, 1]))), polar, 0.0
    azimuth = math.degrees(math.atan2(matrix[0, 1], matrix[0, 0]))
    rotation = math.degrees(math.atan2(-matrix[1, 2], matrix[2, 2]))
    return wrap_azimuth(azimuth), polar, wrap_rotation(rotation)


def convert_pose_to_angles(front: ArrayLike, up: ArrayLike, centre: ArrayLike) -> Angles:
    """Return the angles of a pose in OpenCV camera coordinates (x right, y down, z forward).

    The angles are relative to the viewing ray through `centre`, not to the optical axis, so cropping does not change
    them. `front` need not be orthogonal to `up`, because labelled boxes are sometimes sheared.
    """

    def normalize(vector: ArrayLike) -> NDArray:
        array = np.asarray(vector, dtype=float)
        return array / np.linalg.norm(array)

    up_axis = normalize(up)
    left = normalize(np.cross(up_axis, np.asarray(front, dtype=float)))
    x, y, z = ray = normalize(centre)
    right = np.array([1 - x * x / (1 + z), -x * y / (1 + z), -x])  # the camera's x axis, rotated onto the ray
    view = np.stack([-ray, right, np.cross(right, ray)])
    return convert_matrix_to_angles(view @ np.stack([np.cross(left, up_axis), left, up_axis], axis=1))


def project_axes(azimuth: float, polar: float, rotation: float) -> list[tuple[float, float]]:
    """Project the object's front, left and up unit axes onto the image plane (x right, y down)."""
    return [(float(axis[1]), float(-axis[2])) for axis in compute_rotation_matrix(azimuth, polar, rotation).T]


def flip_angles(angles: Angles) -> Angles:
    """Return `angles` after a horizontal flip of the image."""
    azimuth, polar, rotation = angles
    return wrap_azimuth(-azimuth), polar, wrap_rotation(-rotation)


def flip_box(box: Box) -> Box:
    """Return `box` after a horizontal flip of the image."""
    return 1.0 - box[2], box[1], 1.0 - box[0], box[3]


def compute_box_area(box: Box) -> float:
    """Return the area of `box`, or 0 if a maximum coordinate is below its minimum."""
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])


def intersect_boxes(a: Box, b: Box) -> Box:
    """Return the intersection of `a` and `b`. Its area is 0 if they do not overlap."""
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def compute_box_iou(a: Box, b: Box) -> float:
    """Return the intersection over union of `a` and `b`."""
    intersection = compute_box_area(intersect_boxes(a, b))
    return intersection / (compute_box_area(a) + compute_box_area(b) - intersection) if intersection else 0.0


def crop_box(box: Box, window: Box) -> Box | None:
    """Clip `box` to `window` and return it in fractions of `window`, or None if they do not overlap."""
    x0, y0, x1, y1 = clipped = intersect_boxes(box, window)
    if not compute_box_area(clipped):
        return None
    left, top, width, height = window[0], window[1], window[2] - window[0], window[3] - window[1]
    return (x0 - left) / width, (y0 - top) / height, (x1 - left) / width, (y1 - top) / height


def compute_world_rotation(heading: float, pitch: float = 0.0, roll: float = 0.0) -> NDArray:
    """Return the (3, 3) object-to-world matrix. Its columns are the object's front, left and up axes.

    `heading` is counter-clockwise from +x, positive `pitch` raises the front, and positive `roll` raises the left side.
    """
    return compute_rotation_matrix(heading, pitch, -roll).T


def convert_world_rotation_to_angles(matrix: NDArray) -> Angles:
    """Invert `compute_world_rotation`: return the heading, pitch and roll."""
    heading, pitch, roll = convert_matrix_to_angles(matrix.T)
    return wrap_rotation(heading), pitch, wrap_rotation(-roll)

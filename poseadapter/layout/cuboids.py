"""Oriented 3D bounding boxes, and fitting one to a 2D box and three angles."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout.camera import Camera, compute_view_matrix
from poseadapter.layout.geometry import Angles, Box, compute_rotation_matrix
from poseadapter.layout.sizes import Size

UNIT_CORNERS = np.array(list(product((-1.0, 1.0), repeat=3)))
# The indices in `UNIT_CORNERS` of the front, back, left, right, top and bottom faces, counter-clockwise from outside.
FACE_INDICES = np.array([(4, 6, 7, 5), (0, 1, 3, 2), (2, 3, 7, 6), (0, 4, 5, 1), (1, 5, 7, 3), (0, 2, 6, 4)])
_BOX_DIGITS = 6

# The fit's penalties on the logarithms of the scale factors for length, width and height. The height absorbs a mismatch
# between the box and the proportions. The footprint's ratio changes only where the height cannot, as in a top view.
_STRETCH_PENALTIES = np.array([[-0.025, -0.025, 0.05], [0.25, -0.25, 0.0]])
_MAX_ITERATIONS = 30
_STEP_TOLERANCE = 1e-3
_STEP_FRACTIONS = 0.5 ** np.arange(8)[:, None]
_FINITE_DIFFERENCE = 1e-6
_EPSILON = 1e-9


@dataclass(frozen=True, eq=False)
class Cuboid:
    """An oriented 3D box in the camera frame. The columns of `rotation` are the object's front, left and up."""

    centre: NDArray[np.float64]  # (3,)
    rotation: NDArray[np.float64]  # (3, 3)
    half_extents: NDArray[np.float64]  # (3,): half of the length, the width and the height

    def transform_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Transform (N, 3) `points` from the cuboid's normalized coordinates, in [-1, 1], to the camera frame."""
        return self.centre + (points * self.half_extents) @ self.rotation.T

    def contains_points(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return whether each of the (..., 3) camera-frame `points` is inside the cuboid."""
        return (np.abs((points - self.centre) @ self.rotation) < self.half_extents).all(axis=-1)

    def compute_visible_box(self, camera: Camera) -> Box | None:
        """Return the bounds of the part of the projection that is inside the frame, or None if no face is visible."""
        points = self.transform_points(UNIT_CORNERS)
        planes = camera.frustum_planes
        if (points @ planes[:, :3].T + planes[:, 3] < 0).any():
            if self.contains_points(np.zeros(3)):
                return None
            points = np.concatenate([clip_polygon(face, planes) for face in points[FACE_INDICES]])
        if not len(points):
            return None
        projected = camera.project_points(points).clip(0, 1).round(_BOX_DIGITS) + 0.0
        x0, y0, x1, y1 = np.concatenate([projected.min(axis=0), projected.max(axis=0)]).tolist()
        return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None

    def compute_pixel_bounds(self, camera: Camera, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of a pixel rectangle that contains the projection at `size`."""
        corners = self.transform_points(UNIT_CORNERS)
        if corners[:, 2].min() <= 0:
            return 0, 0, *size
        pixels = camera.project_points(corners).clip(0, 1) * size
        (left, top), (right, bottom) = np.floor(pixels.min(axis=0)), np.ceil(pixels.max(axis=0))
        return int(left), int(top), int(right), int(bottom)


def clip_polygon(points: NDArray[np.float64], planes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Clip the convex polygon with the (N, 3) `points` to where `plane @ (x, y, z, 1) >= 0` for each of `planes`."""
    for plane in planes:
        distances = points @ plane[:3] + plane[3]
        if (distances >= 0).all():
            continue
        clipped = []
        for index, (point, distance) in enumerate(zip(points, distances, strict=True)):
            if (distance >= 0) != (distances[index - 1] >= 0):
                clipped.append(point + (points[index - 1] - point) * distance / (distance - distances[index - 1]))
            if distance >= 0:
                clipped.append(point)
        points = np.reshape(clipped, (-1, 3))
    return points


def fit_cuboid(
    box: Box, angles: Angles, size: Size, camera: Camera, shape_points: NDArray[np.float64] = UNIT_CORNERS
) -> Cuboid:
    """Fit the cuboid that has the ray-relative `angles`, and whose `shape_points` project to fill `box`.

    `shape_points` are (N, 3) points of the object in the cuboid's normalized coordinates. `size` gives the proportions.
    An image does not determine the scale, so the centre is at z = 1. The solver is Gauss-Newton with a line search,
    over the centre's image coordinates and the logarithms of the half extents.
    """
    box_corners = np.reshape(box, (2, 2))
    box_centre, box_size = box_corners.mean(axis=0), box_corners[1] - box_corners[0]
    object_to_view = compute_rotation_matrix(*angles)
    # The orthographic solution that fits inside the box is the initial estimate.
    view_size = np.ptp((shape_points * size) @ object_to_view[1:].T, axis=0)
    initial_extents = np.multiply(size, np.min(box_size / camera.focal_lengths / np.maximum(view_size, _EPSILON)))
    initial_extents *= min(1.0, 0.5 / float(np.linalg.norm(initial_extents)))  # keeps it in front of the camera

    def decode_parameters(parameters: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
        centres = camera.unproject_points(box_centre + parameters[..., :2] * box_size)
        return centres, compute_view_matrix(centres).mT @ object_to_view, initial_extents * np.exp(parameters[..., 2:])

    def compute_residuals(parameters: NDArray[np.float64]) -> NDArray[np.float64]:
        centres, rotations, half_extents = decode_parameters(parameters)
        points = centres[:, None] + shape_points @ (rotations * half_extents[:, None]).mT
        points[..., 2] = np.maximum(points[..., 2], _EPSILON)
        projected = camera.project_points(points)
        lower, upper = projected.min(axis=1), projected.max(axis=1)
        centre_errors = ((lower + upper) / 2 - box_centre) / box_size
        size_errors = np.log(np.maximum(upper - lower, _EPSILON) / box_size)
        return np.concatenate([centre_errors, size_errors, parameters[:, 2:] @ _STRETCH_PENALTIES.T], axis=1)

    parameters = np.zeros(5)
    offsets = np.eye(6, 5, k=-1) * _FINITE_DIFFERENCE  # the first row is zero
    for _ in range(_MAX_ITERATIONS):
        residuals = compute_residuals(parameters + offsets)
        jacobian = (residuals[1:] - residuals[0]).T / _FINITE_DIFFERENCE
        step = np.linalg.lstsq(jacobian, -residuals[0])[0]
        steps = _STEP_FRACTIONS * step / max(1.0, np.abs(step).max())
        step = steps[np.square(compute_residuals(parameters + steps)).sum(axis=1).argmin()]
        parameters += step
        if np.abs(step).max() < _STEP_TOLERANCE:
            break
    return Cuboid(*decode_parameters(parameters))

"""Sample a camera, and positions on the ground at which objects of given sizes and azimuths are all visible."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout import LayoutObject
from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import UNIT_CORNERS

type Array = NDArray[np.float64]

MAX_OVERLAP = 0.15  # of the smaller box. More would hide an object's edge, and its detected box would be too small.
_FOV_RANGE = (40.0, 65.0)
_MAX_HORIZON_OFFSET = 0.5  # the horizon's distance above the centre of the image, in image heights
_MIN_BOX_AREA = 0.02  # Curation drops boxes below 0.01, and a detected box is tighter than a cuboid's projection.
_FRAME_MARGIN = 0.02
_FOOTPRINT_SCALE = 1.1  # leaves a gap between neighbours
_CANDIDATE_COUNT = 256
_MAX_DISTANCE_RATIO = 2.0  # between an object's distance and the nominal distance, in either direction


class _Placement(NamedTuple):
    """The pose of one object, or with a leading batch dimension, of several candidates."""

    position: Array  # (2,): x and y on the ground
    heading: Array  # radians
    axes: Array  # (2, 2): the front and left directions, as rows
    half_footprint: Array  # (2,)
    box: Array  # (4,)


def sample_ground_positions(objects: Sequence[LayoutObject], rng: np.random.Generator) -> dict[str, Any]:
    """Return the `camera` and `objects` of a square 3D layout. Each of `objects` has a `size`, and keeps its azimuth.

    The camera is level, and looks down by shifting its principal point, as a crop of a level photo does. Objects are
    therefore upright in the camera frame, which KITTI's format requires.
    """
    sizes = np.array([item.size for item in objects])
    azimuths = [rng.uniform(0, 360) if item.azimuth is None else item.azimuth for item in objects]
    diagonals = np.linalg.norm(sizes, axis=1)
    for attempt in count():
        crowding = min(1.0, attempt / 12)  # Each failure raises the camera, widens the view and allows smaller boxes.
        horizon_offset = _MAX_HORIZON_OFFSET * (crowding + (1 - crowding) * rng.triangular(0, 0.2, 1))
        camera = Camera(1.0, round(rng.uniform(*_FOV_RANGE), 1), (0.5, round(0.5 - horizon_offset, 3)))
        view_width = float(np.linalg.norm(diagonals)) * rng.uniform(0.9, 1.6 - 0.4 * crowding) * 1.005**attempt
        distance = view_width * camera.focal_lengths[0]
        camera_height = round(float(sizes[:, 2].mean() / 2 + (horizon_offset + 0.05) * view_width), 4)
        placements: dict[int, _Placement] = {}
        for index in np.argsort(-diagonals).tolist():
            candidates = _sample_candidates(sizes[index], azimuths[index], camera, camera_height, distance, rng)
            is_valid = _is_in_frame(candidates.box) & (_compute_area(candidates.box) >= _MIN_BOX_AREA * 0.96**attempt)
            for other in placements.values():
                is_valid &= _are_footprints_disjoint(candidates, other) & _are_boxes_separated(
                    candidates.box, other.box
                )
            if not is_valid.any():
                break
            placements[index] = _Placement(*(field[is_valid.argmax()] for field in candidates))
        else:
            break
    pose = {"position": [0, 0, camera_height], "look_at": [0, 1, camera_height]}
    return {
        "camera": pose | {"fov": camera.fov, "principal_point": camera.principal_point},
        "objects": [
            item.replace(
                position=[*placements[index].position.tolist(), 0], heading=math.degrees(placements[index].heading)
            )
            for index, item in enumerate(objects)
        ],
    }


def _sample_candidates(
    size: Array, azimuth: float, camera: Camera, camera_height: float, distance: float, rng: np.random.Generator
) -> _Placement:
    """Sample poses at about `distance` from a camera that is above the origin and looks along +y."""
    min_distance = max(distance / _MAX_DISTANCE_RATIO, float(np.linalg.norm(size[:2])))
    y = min_distance * max(1.0, distance * _MAX_DISTANCE_RATIO / min_distance) ** rng.random(_CANDIDATE_COUNT)
    x = y * rng.uniform(-0.5, 0.5, _CANDIDATE_COUNT) / camera.focal_lengths[0]
    positions = np.stack([x, y], axis=1).round(4)
    headings = np.arctan2(-positions[:, 1], -positions[:, 0]) - math.radians(azimuth)  # azimuth 0 faces the camera
    cosines, sines = np.cos(headings), np.sin(headings)
    axes = np.stack([cosines, sines, -sines, cosines], axis=1).reshape(-1, 2, 2)
    ground_points = positions[:, None] + (UNIT_CORNERS[:, :2] * size[:2] / 2) @ axes
    depths_below_camera = np.broadcast_to(camera_height - (UNIT_CORNERS[:, 2] + 1) * size[2] / 2, (len(axes), 8))
    corners = camera.project_points(
        np.stack([ground_points[..., 0], depths_below_camera, ground_points[..., 1]], axis=-1)
    )
    boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    return _Placement(positions, headings, axes, np.tile(_FOOTPRINT_SCALE * size[:2] / 2, (len(axes), 1)), boxes)


def _is_in_frame(boxes: Array) -> NDArray[np.bool_]:
    return np.all(np.abs(boxes - 0.5) <= 0.5 - _FRAME_MARGIN, axis=-1)


def _compute_area(boxes: Array) -> Array:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(axis=-1)


def _are_boxes_separated(boxes: Array, other: Array) -> NDArray[np.bool_]:
    intersections = np.concatenate([np.maximum(boxes[:, :2], other[:2]), np.minimum(boxes[:, 2:], other[2:])], axis=1)
    return _compute_area(intersections) <= MAX_OVERLAP * np.minimum(_compute_area(boxes), _compute_area(other))


def _are_footprints_disjoint(candidates: _Placement, other: _Placement) -> NDArray[np.bool_]:
    """Apply the separating axis theorem to each candidate's rectangle and that of `other`."""
    normals = np.concatenate([candidates.axes, np.broadcast_to(other.axes, candidates.axes.shape)], axis=1)
    radii = sum(
        (np.abs(normals @ placement.axes.mT) * placement.half_footprint[..., None, :]).sum(axis=-1)
        for placement in (candidates, other)
    )
    distances = np.abs((normals * (candidates.position - other.position)[:, None]).sum(axis=-1))
    return np.any(distances > radii, axis=1)

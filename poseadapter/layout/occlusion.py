"""Depth values for 3D cuboids that sort them by occlusion, which the distances of their centres do not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from poseadapter.layout.cuboids import Cuboid
from poseadapter.layout.geometry import Box

_DEPTH_DIGITS = 4
_DEPTH_STEP = 10.0**-_DEPTH_DIGITS
_TOLERANCE = 1e-7  # metres


def compute_occlusion_depths(cuboids: Sequence[Cuboid], boxes: Sequence[Box]) -> list[float]:
    """Return the distance to each cuboid's centre, reduced where needed to be less than that of each one it occludes.

    `boxes` are the projections of `cuboids`. A cycle of occlusions is broken at its farthest cuboid.
    """
    if not cuboids:
        return []
    occludes = _compute_occlusion_matrix(cuboids, np.array(boxes))
    depths = np.linalg.norm([cuboid.centre for cuboid in cuboids], axis=1).round(_DEPTH_DIGITS)
    is_pending = np.ones(len(cuboids), bool)
    while is_pending.any():
        is_ready = is_pending & ~occludes[:, is_pending].any(axis=1)
        index = np.where(is_ready if is_ready.any() else is_pending, depths, -np.inf).argmax()
        depths[index] = (depths[occludes[index] & ~is_pending] - _DEPTH_STEP).min(initial=depths[index])
        is_pending[index] = False
    return depths.round(_DEPTH_DIGITS).tolist()


def _compute_occlusion_matrix(cuboids: Sequence[Cuboid], boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether cuboid i can occlude cuboid j, as an (N, N) matrix.

    The face normal with the largest gap separates a pair, and the cuboid on the camera's side is in front. A cuboid
    whose centre is inside a larger one, like a cat on a sofa, is in front of it.
    """
    centres = np.array([cuboid.centre for cuboid in cuboids])
    rotations = np.array([cuboid.rotation for cuboid in cuboids])
    half_extents = np.array([cuboid.half_extents for cuboid in cuboids])
    # Each array is (i, j, axis of i), in the frame of cuboid i, signed so that the centre of j is positive.
    offsets = (centres - centres[:, None]) @ rotations
    camera_offsets = np.where(offsets < 0, -1, 1) * (-centres[:, None] @ rotations)
    radii = (np.abs(rotations.mT[:, None] @ rotations) * half_extents[:, None]).sum(axis=-1)
    near_sides = np.abs(offsets) - radii
    gaps = near_sides - half_extents[:, None]
    is_first_in_front = (camera_offsets < np.minimum(half_extents[:, None], near_sides + np.maximum(0, -gaps) / 2)) * 1
    verdicts = is_first_in_front - (camera_offsets > np.maximum(near_sides, half_extents[:, None] + gaps / 2))
    best_axes = (gaps / _TOLERANCE).round().argmax(axis=-1, keepdims=True)
    verdicts, gaps = (np.take_along_axis(values, best_axes, -1)[..., 0] for values in (verdicts, gaps))
    is_own_axis = np.where(np.abs(gaps - gaps.T) > _TOLERANCE, gaps > gaps.T, np.tri(len(cuboids), dtype=bool))
    occludes = np.where(is_own_axis, verdicts, -verdicts.T) > 0
    volumes = half_extents.prod(axis=1)
    encloses = (np.abs(offsets) < half_extents[:, None]).all(axis=-1) & (volumes[:, None] > volumes)
    occludes = (occludes & ~encloses) | encloses.T
    overlaps = (np.minimum(boxes[:, None, 2:], boxes[:, 2:]) > np.maximum(boxes[:, None, :2], boxes[:, :2])).all(
        axis=-1
    )
    return occludes & overlaps & ~np.eye(len(cuboids), dtype=bool)

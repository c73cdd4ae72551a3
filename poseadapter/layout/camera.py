"""A pinhole camera. The camera frame is OpenCV's: x right, y down and z forward."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from poseadapter.layout.camera_spec import DEFAULT_FOV

NEAR_DISTANCE = 1e-4


@dataclass(frozen=True)
class Camera:
    """Intrinsics that are independent of the resolution. Image coordinates are fractions, as in a layout's boxes.

    `aspect` is the image's width over its height, and `fov` is the horizontal field of view in degrees.
    """

    aspect: float = 1.0
    fov: float = DEFAULT_FOV
    principal_point: tuple[float, float] = (0.5, 0.5)

    @property
    def focal_lengths(self) -> NDArray[np.float64]:
        """The focal length in image widths and in image heights."""
        return np.array([1.0, self.aspect]) / (2 * math.tan(math.radians(self.fov) / 2))

    @property
    def frustum_planes(self) -> NDArray[np.float64]:
        """The (5, 4) near, left, right, top and bottom planes. `plane @ (x, y, z, 1)` is positive inside."""
        (left, top, _), (right, bottom, _) = self.unproject_points([(0, 0), (1, 1)])
        return np.array(
            [(0, 0, 1, -NEAR_DISTANCE), (1, 0, -left, 0), (-1, 0, right, 0), (0, 1, -top, 0), (0, -1, bottom, 0)]
        )

    def project_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Project (..., 3) camera-frame `points` with positive z to (..., 2) image coordinates."""
        return points[..., :2] / points[..., 2:] * self.focal_lengths + self.principal_point

    def unproject_points(self, image_points: ArrayLike) -> NDArray[np.float64]:
        """Unproject (..., 2) `image_points` to the (..., 3) camera-frame points at z = 1."""
        xy = (np.asarray(image_points) - self.principal_point) / self.focal_lengths
        return np.concatenate([xy, np.ones_like(xy[..., :1])], axis=-1)


def compute_view_matrix(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Compute the (..., 3, 3) camera-to-view rotation of the viewing ray through each of the (..., 3) `points`.

    Its rows are the view frame of `geometry`: towards the viewer, image-right and image-up.
    """
    ray = points / np.linalg.norm(points, axis=-1, keepdims=True)
    x, y, z = ray[..., 0], ray[..., 1], ray[..., 2]
    right = np.stack([1 - x * x / (1 + z), -x * y / (1 + z), -x], axis=-1)
    up = np.stack([x * y / (1 + z), y * y / (1 + z) - 1, y], axis=-1)
    return np.stack([-ray, right, up], axis=-2)

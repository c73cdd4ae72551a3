"""A row's 3D labels: `meta["intrinsics"]` of the row, and `meta["cuboid"]` of each object.

They supplement the boxes and angles, which remain the labels that training reads and review corrects. Lengths are
metres, in OpenCV's camera frame: x right, y down and z forward.
"""

import math
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.camera import Camera, compute_view_matrix
from poseadapter.layout.geometry import Angles, Box, compute_rotation_matrix
lazy from poseadapter.rendering.cuboid_fitting import fit_object_cuboid

type Positive = Annotated[float, Field(gt=0)]


class _MetaEntry(BaseModel, frozen=True, allow_inf_nan=False):
    @classmethod
    def _parse_entry(cls, meta: dict[str, Any], key: str) -> Self | None:
        try:
            return cls.model_validate(meta[key]) if key in meta else None
        except ValidationError as error:
            details = error.errors()[0]
            raise PoseAdapterError(f"meta.{'.'.join(map(str, [key, *details['loc']]))}: {details['msg']}.") from None

    def to_dict(self) -> dict[str, Any]:
        """Serialize the fields that differ from their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Intrinsics(_MetaEntry, frozen=True):
    """A pinhole camera, in fractions of the image's width and height, so that resizing the image preserves it."""

    focal_length: tuple[Positive, Positive]
    principal_point: tuple[float, float]
    reference_offset: tuple[float, float, float] = (0, 0, 0)  # the origin of the source's labels, in the camera frame

    @classmethod
    def from_row(cls, row: Layout) -> Self | None:
        """Return the intrinsics of `row`, or None if it has none."""
        return cls._parse_entry(row.meta, "intrinsics")

    @classmethod
    def from_camera(cls, camera: Camera) -> Self:
        """Return the intrinsics of `camera`."""
        return cls(focal_length=camera.focal_lengths.round(6).tolist(), principal_point=camera.principal_point)

    def to_camera(self) -> Camera:
        """Return the `Camera` with these intrinsics."""
        horizontal, vertical = self.focal_length
        return Camera(vertical / horizontal, math.degrees(2 * math.atan(0.5 / horizontal)), self.principal_point)

    def crop_to_window(self, window: Box) -> Self:
        """Return the intrinsics of the crop `window`, which is in fractions of the image."""
        origin, extent = np.array(window[:2]), np.subtract(window[2:], window[:2])
        changes = {
            "focal_length": self.focal_length / extent,
            "principal_point": (self.principal_point - origin) / extent,
        }
        return self.model_copy(update={name: tuple(values.tolist()) for name, values in changes.items()})

    def compute_projection_matrix(self, image_size: tuple[int, int]) -> NDArray[np.float64]:
        """Return the (3, 4) matrix from the source's reference frame to the pixels of an image of `image_size`."""
        (fx, fy), (cx, cy) = np.multiply([self.focal_length, self.principal_point], image_size)
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) @ np.column_stack([np.eye(3), self.reference_offset])


class CuboidLabel(_MetaEntry, frozen=True):
    """An object's 3D bounding box."""

    centre: tuple[float, float, float]
    size: tuple[Positive, Positive, Positive]  # length, width and height
    angles: Angles | None = None  # relative to the viewing ray through `centre`, as an object's are
    fitted_box: Box | None = None  # None if the cuboid was measured, in which case a corrected box does not move it

    @classmethod
    def from_object(cls, item: LayoutObject, intrinsics: Intrinsics) -> CuboidLabel | None:
        """Return the cuboid of `item` with later corrections of its angles and box applied, or None if it has none."""
        if (stored := cls._parse_entry(item.meta, "cuboid")) is None:
            return None
        angles = item.angles or stored.angles
        if stored.fitted_box and item.box and angles and (item.box, angles) != (stored.fitted_box, stored.angles):
            posed_item = item.replace(azimuth=angles[0], polar=angles[1], rotation=angles[2])
            return fit_cuboid_label(posed_item, stored.size, intrinsics)
        return stored.model_copy(update={"angles": angles})

    def compute_rotation(self) -> NDArray[np.float64] | None:
        """Return the (3, 3) matrix whose columns are the object's front, left and up, or None without `angles`."""
        if self.angles is None:
            return None
        return compute_view_matrix(np.array(self.centre)).T @ compute_rotation_matrix(*self.angles)


def fit_cuboid_label(item: LayoutObject, size: tuple[float, float, float], intrinsics: Intrinsics) -> CuboidLabel:
    """Fit a cuboid to the box and angles of `item`. It has the volume of `size`, which determines its distance."""
    cuboid = fit_object_cuboid(item, intrinsics.to_camera(), size=size)
    assert cuboid is not None
    scale = math.cbrt(math.prod(size) / (2 * cuboid.half_extents).prod())
    return CuboidLabel(
        centre=(scale * cuboid.centre).round(5).tolist(),
        size=(2 * scale * cuboid.half_extents).round(5).tolist(),
        angles=item.angles,
        fitted_box=item.box,
    )

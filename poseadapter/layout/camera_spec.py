"""The `camera` field of a layout."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from poseadapter.layout import fields
from poseadapter.layout.strict_model import StrictModel

DEFAULT_FOV = math.degrees(2 * math.atan(18 / 50))  # a 50 mm lens on a 36 mm sensor: 39.6 degrees
WORLD_UP = (0.0, 0.0, 1.0)


class CameraSpec(StrictModel):
    """A pinhole camera. World units are metres, z is up, and the ground is z = 0."""

    position: fields.VectorField | None = Field(None, description="x, y, z in metres.")
    look_at: fields.Target = Field(None, description="A point on the optical axis, or an object's name.")
    up: fields.VectorField = Field(WORLD_UP, description="The world direction that points up in the image.")
    fov: fields.Fov = Field(DEFAULT_FOV, description="The horizontal field of view, in degrees.")
    principal_point: fields.PrincipalPoint = Field(
        (0.5, 0.5), description="Where the optical axis meets the image, as fractions of its width and height."
    )

    @model_validator(mode="after")
    def _require_complete_pose(self) -> Self:
        if self.position is None and (self.look_at or self.up != WORLD_UP):
            raise ValueError('"look_at" and "up" need a "position", such as [0, 0, 1.6].')
        if self.position and self.look_at is None:
            raise ValueError('"position" needs a "look_at": a point such as [0, 8, 0.8], or an object\'s name.')
        return self

    def to_dict(self) -> dict[str, Any]:
        """Serialize the camera, omitting the fields that have their defaults."""
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in self.__dict__.items()
            if value != self.__pydantic_fields__[key].default
        }

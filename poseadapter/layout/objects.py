"""The schema of one layout object, in 2.5D (a box and angles) or in 3D (a position and a heading)."""

from typing import Any, ClassVar, Self

from pydantic import Field, JsonValue, model_validator

from poseadapter.layout import fields
from poseadapter.layout.files import ImageField, ImageFile
from poseadapter.layout.geometry import Angles, compute_world_rotation
from poseadapter.layout.meshes import MeshField, MeshFile
from poseadapter.layout.sizes import Size, find_category_size
from poseadapter.layout.strict_model import StrictModel

IMAGE_POSE_KEYS = ("box", "azimuth", "polar", "rotation", "depth")
WORLD_POSE_KEYS = ("position", "heading", "pitch", "roll", "look_at")
_APPEARANCE_KEYS = ("color", "colour", "material", "texture", "style")


class LayoutObject(StrictModel):
    """One object of a layout: its caption, and either its box and angles or its position and heading.

    The layout that contains an object with a position sets its box, angles and depth to its projection.
    """

    key_hints: ClassVar[dict[str, str]] = {
        **dict.fromkeys(_APPEARANCE_KEYS, 'Describe the appearance in "caption", as in "a red truck".'),
        "yaw": 'Use "azimuth" with a "box", or "heading" with a "position".',
    }

    name: fields.Name = Field(default=None, description='A unique identifier, for "look_at" and --object.')
    caption: fields.Caption = Field(description='What to generate, such as "a red truck".')
    box: fields.BoxField | None = Field(None, description="x min, y min, x max, y max. Left out, it means anywhere.")
    azimuth: fields.Azimuth | None = Field(
        None, description="Degrees: 0 faces the viewer and 90 faces image-left. Left out, it means any orientation."
    )
    polar: fields.Polar = Field(0.0, description="Degrees: positive means that the camera is above.")
    rotation: fields.Rotation = Field(0.0, description="Degrees: positive is counter-clockwise.")
    depth: fields.Depth | None = Field(
        default=None, description="Smaller is nearer. Left out, an enclosed box is nearer, then one that ends lower."
    )
    position: fields.VectorField | None = Field(
        default=None, description="x, y, z of the centre of the cuboid's base, in metres. It replaces box and angles."
    )
    size: fields.SizeField | None = Field(
        default=None, description="Length, width and height in metres. With a box, it gives only the proportions."
    )
    heading: fields.Rotation | None = Field(
        default=None, description="Degrees counter-clockwise from +x, seen from above. Left out, it is 0."
    )
    pitch: fields.Rotation = Field(default=0.0, description="Degrees: positive raises the front.")
    roll: fields.Rotation = Field(default=0.0, description="Degrees: positive raises the object's left side.")
    look_at: fields.Target = Field(
        default=None, description='Sets the heading towards a point, an object\'s name or "camera".'
    )
    mesh: MeshField | None = Field(
        default=None,
        description='A built-in proxy, "none", or a mesh file. Left out, the category or caption finds a proxy.',
    )
    image: ImageField | None = Field(default=None, description="The path of a reference photo of this object.")
    category: fields.Text = Field(None, description="A short noun for detectors.")
    meta: dict[str, JsonValue] = Field(default_factory=dict, description="Free data that the model ignores.")

    @model_validator(mode="before")
    @classmethod
    def _reject_mixed_pose(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("position") is not None:
            if keys := [f'"{key}"' for key in IMAGE_POSE_KEYS if data.get(key) is not None]:
                raise ValueError(f'it has both "position" and {", ".join(keys)}, which it determines. Keep one.')
            if data.get("heading") is not None and data.get("look_at") is not None:
                raise ValueError('"heading" and "look_at" both set the direction. Keep one.')
        return data

    @model_validator(mode="after")
    def _require_complete_pose(self) -> Self:
        if self.azimuth is None and (self.polar or self.rotation):
            raise ValueError('"polar" and "rotation" need an "azimuth". Add one, or remove them for any orientation.')
        if self.position is None:
            if self.heading is not None or self.pitch or self.roll or self.look_at:
                raise ValueError(
                    '"heading", "pitch", "roll" and "look_at" need a "position". '
                    'With a "box", use "azimuth", "polar" and "rotation".'
                )
        elif not (self.size or self.category_size):
            raise ValueError('its category has no default size. Add "size": [length, width, height], in metres.')
        return self

    @property
    def angles(self) -> Angles | None:
        """Azimuth, polar and rotation, or None for any orientation."""
        return None if self.azimuth is None else (self.azimuth, self.polar, self.rotation)

    @property
    def category_size(self) -> Size | None:
        """The typical size of the object's `category`, or else of its caption's head noun."""
        return find_category_size(self.category or "") or find_category_size(self.caption)

    @property
    def files(self) -> dict[str, MeshFile | ImageFile]:
        """The files that the object names, by key."""
        entries = ("mesh", self.mesh), ("image", self.image)
        return {key: value for key, value in entries if isinstance(value, MeshFile | ImageFile)}

    @property
    def _derived_keys(self) -> tuple[str, ...]:
        if self.position is None:
            return ()
        return (*IMAGE_POSE_KEYS, "heading") if self.look_at else IMAGE_POSE_KEYS

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied.

        Changing the box, an angle or the depth of a 3D object makes it 2.5D, and giving a `position` makes an object
        3D. `heading` replaces `look_at`. After a change to its 3D pose, an object has no box until it is in a layout.
        """
        if self.position is None and changes.get("position") is None:
            return super().replace(**changes)
        if changes.get("position") is None and not changes.keys().isdisjoint((*IMAGE_POSE_KEYS, "position")):
            return self.to_projection().replace(**changes)
        derived = {key: self.__dict__[key] for key in self._derived_keys or IMAGE_POSE_KEYS}
        source = {key: value for key, value in self.__dict__.items() if key not in derived}
        for key, alternative in ("heading", "look_at"), ("look_at", "heading"):
            if changes.get(key) is not None:
                source[alternative] = None
        if "look_at" in changes and changes["look_at"] is None:
            source["heading"] = self.heading
        item = self.parse(source | changes)
        is_same_size = (item.size or item.category_size) == (self.size or self.category_size)
        return item.model_copy(update=derived) if is_same_size and changes.keys().isdisjoint(WORLD_POSE_KEYS) else item

    def to_projection(self) -> Self:
        """Return the 2.5D object with the same box, angles, depth and proportions."""
        if self.position is None:
            return self
        return self.parse(self.__dict__ | dict.fromkeys(WORLD_POSE_KEYS) | {"size": self.size or self.category_size})

    def to_dict(self) -> dict[str, Any]:
        """Serialize the object, omitting unset fields and the projection of a 3D object."""
        omitted_keys = self._derived_keys + (("polar", "rotation") if self.azimuth is None else ())
        data = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in self.__dict__.items()
            if value is not None and key not in omitted_keys and (value or key not in ("pitch", "roll", "meta"))
        }
        return data | {key: file.to_json() for key, file in self.files.items()} if self.mesh or self.image else data

    @property
    def centre(self) -> fields.Vector | None:
        """The world coordinates of the centre of a 3D object's cuboid. For a tilted one, it must be in a layout."""
        size = self.size or self.category_size
        if self.position is None or size is None:
            return None
        up_axis = compute_world_rotation(self.heading or 0.0, self.pitch, self.roll)[:, 2]
        x, y, z = (self.position + up_axis * size[2] / 2).tolist()
        return x, y, z

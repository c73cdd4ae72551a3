"""The layout schema."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from poseadapter.io.files import write_atomic
from poseadapter.layout import fields, order
from poseadapter.layout.camera_spec import CameraSpec
from poseadapter.layout.files import ImageFile
from poseadapter.layout.meshes import MeshFile
from poseadapter.layout.objects import LayoutObject
from poseadapter.layout.problems import (
    DUPLICATE_KEY,
    LayoutError,
    ObjectProblemsError,
    OutOfViewProblem,
    Problem,
    decode_json,
)
from poseadapter.layout.strict_model import StrictModel
lazy from poseadapter.io.images import encode_png, read_png_record
lazy from poseadapter.layout.overlay import create_blank_canvas, draw_objects
lazy from poseadapter.layout.projection import project_objects

VERSION = 1
MAX_OBJECTS = 64
MAX_FILE_BYTES = 4 * 2**20
_TOO_LARGE_MESSAGE = "it is over 4 MB, too large for a layout. Use one file per layout, or pass a dataset's directory."


def _describe_consumed_keys(schema: dict[str, Any]) -> None:
    schema["properties"] |= {
        "canvas": {
            "description": "Width and height. With it, boxes are pixels of this canvas instead of fractions.",
            "type": "array",
            "items": {"type": "number", "minimum": 1},
            "minItems": 2,
            "maxItems": 2,
        },
        "version": {"const": VERSION},
        "$schema": {"type": "string"},
    }


class Layout(StrictModel):
    """A scene: its objects, prompt, background and output size."""

    model_config = ConfigDict(json_schema_extra=_describe_consumed_keys)
    consumed_keys = ("canvas", "version", "$schema")

    file_name: str | None = Field(None, description="In a dataset, the image that this row describes.")
    prompt: fields.Text = Field(None, description="The full prompt. By default, the captions and background joined.")
    background: fields.Text = Field(None, description='The setting, such as "on grass".')
    width: fields.Side | None = Field(None, description="Output width in pixels.")
    height: fields.Side | None = Field(None, description="Output height in pixels.")
    aspect: fields.Aspect = Field(None, description='Width over height, where a size is left out. "canvas" sets it.')
    camera: CameraSpec | None = Field(None, description='The camera. Objects with a "position" need one.')
    objects: list[LayoutObject] = Field(default_factory=list, json_schema_extra={"maxItems": MAX_OBJECTS})
    meta: dict[str, JsonValue] = Field(default_factory=dict, description="Free data that the model ignores.")

    @model_validator(mode="before")
    @classmethod
    def _preprocess(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        if isinstance(data, Mapping) and data.get("version") not in (None, VERSION, str(VERSION), DUPLICATE_KEY):
            raise ValueError(f"this release reads version {VERSION}, not {data['version']!r:.20}. Upgrade PoseAdapter.")
        data = cls._validate_keys(data)
        objects = data.get("objects", [])
        if not isinstance(objects, list | tuple):
            raise ValueError('"objects" is not a list. Put the objects in square brackets, even if there is only one.')
        if len(objects) > MAX_OBJECTS:
            raise ValueError(f"it has {len(objects):,} objects, and the limit is {MAX_OBJECTS}. Remove some.")
        if "canvas" in data:
            canvas = _parse_canvas(data)
            data |= {"aspect": canvas[0] / canvas[1], "objects": [_attach_canvas(item, canvas) for item in objects]}
        return {key: value for key, value in data.items() if key not in cls.consumed_keys}

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_scene(cls, data: Any, handler: Callable[[Any], Self]) -> Self:
        """Validate `data`, then give each 3D object its projection through this layout's camera."""
        layout = handler(data)
        if layout is data:
            return layout
        _check_unique_names(layout.objects)
        if any(item.position for item in layout.objects) or (layout.camera and layout.camera.position):
            layout.objects[:] = project_objects(layout.objects, layout.camera, layout.image_aspect)
        return layout

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied, in which the 3D objects are projected again.

        If `objects` drops the target of a `look_at`, the object or camera that named it keeps its direction.
        """
        objects = changes.get("objects")
        if isinstance(objects, list | tuple) and any(item.name for item in self.objects):
            names = [item.get("name") if isinstance(item, Mapping) else getattr(item, "name", None) for item in objects]
            dropped = {
                item.name: item for item in self.objects if item.name and item.position and item.name not in names
            }
            changes["objects"] = [
                item.replace(look_at=dropped[item.look_at].position)
                if isinstance(item, LayoutObject) and isinstance(item.look_at, str) and item.look_at in dropped
                else item
                for item in objects
            ]
            if self.camera and isinstance(self.camera.look_at, str) and self.camera.look_at in dropped:
                changes.setdefault("camera", self.camera.replace(look_at=dropped[self.camera.look_at].centre))
        return super().replace(**changes)

    def replace_keeping_visible(self, **changes: Any) -> Self:
        """Return `replace(**changes)` without the 3D objects that the changes move out of view."""
        try:
            return self.replace(**changes)
        except LayoutError as error:
            if not all(isinstance(problem, OutOfViewProblem) for problem in error.problems):
                raise
            hidden = {problem.object_index for problem in error.problems}
        objects = [item for index, item in enumerate(changes.get("objects", self.objects)) if index not in hidden]
        return self.replace(**changes | {"objects": objects})

    def select_objects(self, indices: Iterable[int]) -> Self:
        """Return a copy with only the objects at `indices`, each with the same box and angles."""
        return self.replace(objects=[self.objects[index] for index in indices])

    @property
    def is_3d(self) -> bool:
        """Whether any object has a `position`."""
        return any(item.position for item in self.objects)

    def to_projection(self) -> Self:
        """Return the 2.5D projection: the same boxes, angles and depths, with no world coordinates."""
        if not (self.camera and self.camera.position):
            return self
        camera = self.camera.replace(position=None, look_at=None, up=None).to_dict() or None
        return self.replace(camera=camera, objects=[item.to_projection() for item in self.objects])

    @property
    def image_aspect(self) -> float:
        """The image's width over its height, before the sides are rounded for a model."""
        return self.width / self.height if self.width and self.height else self.aspect or 1.0

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a layout file, or the layout in a PNG that PoseAdapter generated. Its file paths become absolute."""
        path = Path(path)
        if path.suffix.lower() == ".png":
            return cls.parse(read_png_record(path)["layout"], str(path)).with_files_near(path)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise LayoutError(str(path), [Problem(f"{error.strerror}. Give the path of a layout file.")]) from None
        if len(content) > MAX_FILE_BYTES:
            raise LayoutError(str(path), [Problem(_TOO_LARGE_MESSAGE)])
        return cls.from_json(content, str(path)).with_files_from(path.parent)

    @classmethod
    def from_json(cls, content: str | bytes, source: str = "layout") -> Self:
        """Parse and validate the JSON text `content`."""
        return cls.parse(decode_json(content, source), source)

    @classmethod
    def coerce(cls, value: LayoutLike, source: str = "layout") -> Self:
        """Convert `value`, a `Layout`, a dict or a path, to a `Layout`."""
        return cls.load(value) if isinstance(value, str | os.PathLike) else cls.parse(value, source)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the layout, with boxes as fractions, angles as floats and no `canvas`."""
        data = {**self.__dict__, "objects": [item.to_dict() for item in self.objects], "meta": self.meta or None}
        data["camera"] = self.camera and (self.camera.to_dict() or None)
        return {"version": VERSION} | {key: value for key, value in data.items() if value is not None}

    def to_json(self) -> str:
        """Serialize the layout as JSON, with one line per object."""

        def format_value(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n" + ",\n".join(f"    {format_value(item)}" for item in value) + "\n  ]"
            return json.dumps(value, ensure_ascii=False)

        return (
            "{\n" + ",\n".join(f'  "{key}": {format_value(value)}' for key, value in self.to_dict().items()) + "\n}\n"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the layout to `path`, with the paths of meshes and photos relative to its directory."""
        write_atomic(Path(path), self.with_files_relative_to(Path(path).parent).to_json())

    def map_mesh_files(self, transform: Callable[[MeshFile], MeshFile]) -> Self:
        """Return a copy with `transform` applied to each mesh file."""
        return self._map_files("mesh", transform)

    def map_image_files(self, transform: Callable[[ImageFile], ImageFile]) -> Self:
        """Return a copy with `transform` applied to each object's `image`."""
        return self._map_files("image", transform)

    def map_files(self, transform: Callable[[Any], Any]) -> Self:
        """Return a copy with `transform` applied to each `MeshFile` and `ImageFile`."""
        return self.map_mesh_files(transform).map_image_files(transform)

    def _map_files(self, key: str, transform: Callable[[Any], Any]) -> Self:
        if not any(key in item.files for item in self.objects):
            return self
        objects = [
            item.replace(**{key: transform(item.files[key])}) if key in item.files else item for item in self.objects
        ]
        return self.replace(objects=objects)

    def with_files_from(self, directory: str | os.PathLike[str]) -> Self:
        """Return a copy whose relative paths of meshes and photos are resolved against `directory`."""
        return self.map_files(lambda file: file.resolve_path(Path(directory)))

    def with_files_relative_to(self, directory: str | os.PathLike[str]) -> Self:
        """Return a copy whose paths of meshes and photos are relative to `directory`."""
        return self.map_files(lambda file: file.make_relative(Path(directory)))

    def with_files_near(self, png: str | os.PathLike[str]) -> Self:
        """Return a copy whose meshes and photos are looked up beside `png`, then in the working directory."""
        return self.map_files(lambda file: file.locate_near_png(Path(png)))

    @property
    def full_prompt(self) -> str:
        """`prompt`, or else the captions and the background joined (section 3.5)."""
        parts = [*(item.caption for item in self.objects), self.background]
        return self.prompt or ", ".join(part.rstrip(" .,") for part in parts if part)

    def far_to_near(self) -> list[int]:
        """Return the object indices from farthest to nearest: by `depth`, then by enclosure, then by y max."""
        return order.sort_far_to_near([item.box for item in self.objects], [item.depth for item in self.objects])

    def list_depth_notes(self) -> list[str]:
        """Describe each `depth` that has no effect against an object that lacks one."""
        boxes, depths = [item.box for item in self.objects], [item.depth for item in self.objects]
        notes = []
        for index, others in order.find_unmatched_depths(boxes, depths).items():
            item, numbers = self.objects[index], ", ".join(str(other + 1) for other in others)
            message = (
                f'its depth ({item.depth:g}) is not compared with object {numbers}, which has no "depth", '
                'so their boxes set the order. Give each a "depth".'
            )
            notes.append(str(Problem(message, index, item.caption)))
        return notes

    def compute_size(self, resolution: int, multiple: int = 16) -> tuple[int, int]:
        """Return the output width and height. By default their product is about `resolution` squared, at `aspect`."""

        def round_side(side: float) -> int:
            return max(1, round(side / multiple)) * multiple

        aspect = self.aspect or 1.0
        width = self.width or round_side(self.height * aspect if self.height else resolution * math.sqrt(aspect))
        height = self.height or round_side(self.width / aspect if self.width else resolution / math.sqrt(aspect))
        return width, height

    def _repr_png_(self) -> bytes:
        return encode_png(draw_objects(create_blank_canvas(self.compute_size(384, multiple=1), 384), self.objects))


type LayoutLike = Layout | Mapping[str, Any] | str | os.PathLike[str]


def _check_unique_names(objects: list[LayoutObject]) -> None:
    names = [item.name for item in objects]
    for index, name in enumerate(names):
        if name and (first_index := names.index(name)) < index:
            message = f'name: "{name:.40}" is also the name of object {first_index + 1}. Use unique names.'
            raise ObjectProblemsError([Problem(message, index, objects[index].caption)])


def _parse_canvas(data: dict[str, Any]) -> list[float]:
    try:
        canvas = fields.parse_numbers(data["canvas"], "width, height")
    except ValueError as error:
        raise ValueError(f"canvas: {error}") from None
    if min(canvas) < 1:
        raise ValueError("canvas: it has no area. Write [width, height] in pixels.")
    if "aspect" in data:
        raise ValueError('"canvas" and "aspect" both set the shape. Keep one.')
    return canvas


def _attach_canvas(item: Any, canvas: list[float]) -> Any:
    """Attach `canvas` to the box of `item`, so that a box error is reported for that object."""
    if isinstance(item, Mapping) and item.get("box") is not None and item["box"] is not DUPLICATE_KEY:
        return {**item, "box": fields.PixelBox(item["box"], canvas)}
    return item

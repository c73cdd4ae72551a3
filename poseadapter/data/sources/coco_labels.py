"""Parsing of COCO JSON files, including each labelling tool's conventions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from poseadapter.data.building import DatasetBuildStats
from poseadapter.data.sources.files import read_typed_json
from poseadapter.data.sources.labels import convert_xywh_to_corners
from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import Box

Id = int | str
_NULL = Raw(b"null")
_LABEL_STUDIO = "Label Studio"


class CocoImage(Struct, gc=False):
    """An entry of `images`. Label Studio omits the size of unreadable images. `dataset export` writes `group`."""

    id: Id
    file_name: str
    width: Annotated[int, Meta(ge=0)] | None = None
    height: Annotated[int, Meta(ge=0)] | None = None
    license: Id | None = None
    group: Any = None

    @property
    def size(self) -> tuple[int, int] | None:
        """The declared width and height, if any."""
        return (self.width, self.height) if self.width and self.height else None


class _CvatAttributes(Struct, gc=False):
    occluded: Any = None
    rotation: Any = None
    is_crowd: Any = None


class Instance(Struct, gc=False):
    """An entry of `annotations`. `dataset export` writes `caption`, `orientation` and `depth`."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    id: Id | None = None
    iscrowd: bool | float | None = False
    area: float | None = None
    segmentation: Raw = _NULL  # polygons are most of a file, and are parsed only where they are needed
    attributes: _CvatAttributes | list[Any] | None = None
    caption: Any = None
    orientation: Any = None
    depth: Any = None

    def __post_init__(self) -> None:
        if self.bbox and (len(self.bbox) != 4 or not all(map(math.isfinite, self.bbox))):
            raise ValueError(f"its bbox is not x, y, width and height: got {list(self.bbox)}")

    @property
    def is_crowd(self) -> bool:
        """Whether this is a crowd region. CVAT sets `iscrowd` on every mask, to indicate run-length encoding."""
        return bool(self.iscrowd) and (
            (cvat := self._cvat_attributes) is None or cvat.is_crowd in (True, "true", "True")
        )

    @property
    def outline(self) -> list[float]:
        """The interleaved x and y coordinates of its polygons' vertices, if any."""
        try:
            polygons = msgspec.json.decode(self.segmentation, type=list[list[float]])
        except msgspec.ValidationError:  # null, or a run-length mask
            return []
        return [value for polygon in polygons if len(polygon) % 2 == 0 for value in polygon]

    @property
    def corners(self) -> Box | None:
        """The bounding box in pixels, or None if it has neither a box nor a polygon."""
        if not self.bbox:
            xs, ys = (outline := self.outline)[::2], outline[1::2]
            return (min(xs), min(ys), max(xs), max(ys)) if outline else None
        # CVAT stores a rectangle before its rotation about the centre. A mask's box needs no rotation.
        degrees = cvat.rotation if (cvat := self._cvat_attributes) and not self.iscrowd else None
        if not (degrees and isinstance(degrees, int | float)):
            return convert_xywh_to_corners(self.bbox)
        x, y, width, height = self.bbox
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        hull_width, hull_height = width * cos + height * sin, width * sin + height * cos
        return convert_xywh_to_corners(
            (x + (width - hull_width) / 2, y + (height - hull_height) / 2, hull_width, hull_height)
        )

    @property
    def fill(self) -> float | None:
        """The ratio of the mask's area to the box's area."""
        box_area = self.bbox[2] * self.bbox[3] if self.bbox else 0
        return round(min(1.0, self.area / box_area), 3) if self.area and box_area > 0 else None

    @property
    def _cvat_attributes(self) -> _CvatAttributes | None:
        attributes = self.attributes
        return attributes if isinstance(attributes, _CvatAttributes) and attributes.occluded is not None else None


class _Category(Struct):
    id: Id | None = None
    name: str | int | None = None


class _InstancesFile(Struct):
    images: list[Raw]
    annotations: list[Raw]
    categories: list[_Category]
    licenses: Any = None
    info: Any = None


class _Caption(Struct, gc=False):
    image_id: Id
    caption: str | None


class _CaptionsFile(Struct):
    annotations: list[Raw]


@dataclass
class CocoLabels:
    """A parsed instances file. Ids are converted to strings, because tools mix numbers and strings."""

    images: list[CocoImage]
    instances: dict[str, list[Instance]]
    categories: dict[str, str]
    licences: dict[str, str]
    contributor: str

    @property
    def is_label_studio_export(self) -> bool:
        """Whether Label Studio exported the file."""
        return self.contributor == _LABEL_STUDIO


def read_instances(path: Path, stats: DatasetBuildStats) -> CocoLabels:
    """Read the instances file at `path`. An invalid entry is skipped and reported in `stats`."""
    file = read_typed_json(path, _InstancesFile, "a COCO instances file")
    contributor = str(file.info.get("contributor")) if isinstance(file.info, dict) else ""
    instances: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in _decode_entries(path, "annotations", file.annotations, Instance, stats):
        needs_polygons = contributor == _LABEL_STUDIO or not instance.bbox
        instance.segmentation = instance.segmentation.copy() if needs_polygons else _NULL  # a view retains the file
        instances[str(instance.image_id)].append(instance)
    boxes = (
        instance.bbox
        for image_instances in instances.values()
        for instance in image_instances
        if instance.bbox and any(instance.bbox)
    )
    if (first := next(boxes, None)) and max(first) <= 1 and all(max(box) <= 1 for box in boxes):
        raise PoseAdapterError(
            f"Every bbox in {path} looks like fractions. COCO's are pixels: export it again as COCO."
        )
    licences = [entry for entry in file.licenses if isinstance(entry, dict)] if isinstance(file.licenses, list) else []
    return CocoLabels(
        list(_decode_entries(path, "images", file.images, CocoImage, stats)),
        dict(instances),
        _get_category_names(path, file.categories),
        {str(entry["id"]): str(entry["name"]) for entry in licences if entry.get("name") and "id" in entry},
        contributor,
    )


def read_prompts(path: Path, stats: DatasetBuildStats) -> dict[str, str]:
    """Return each image's first caption in the captions file at `path`, keyed by image id."""
    entries = read_typed_json(path, _CaptionsFile, "a COCO captions file").annotations
    prompts: dict[str, str] = {}
    for entry in _decode_entries(path, "annotations", entries, _Caption, stats):
        if entry.caption and entry.caption.strip():
            prompts.setdefault(str(entry.image_id), entry.caption)
    return prompts


def _decode_entries[T](
    path: Path, section: str, entries: list[Raw], entry_type: type[T], stats: DatasetBuildStats
) -> Iterator[T]:
    decoder = msgspec.json.Decoder(entry_type, strict=False)
    for index, entry in enumerate(entries):
        try:
            yield decoder.decode(entry)
        except msgspec.DecodeError as error:
            stats.problems[f"{section} skipped: bad entry"].append(f"{path}, {section}[{index}]: {error}.")


def _get_category_names(path: Path, categories: list[_Category]) -> dict[str, str]:
    names: dict[str, str] = {}
    for entry in categories:
        name = str("" if entry.name is None else entry.name).replace("_", " ").strip() or "object"
        if (first := names.setdefault(str(entry.id), name)) != name:
            raise PoseAdapterError(f"{path} assigns the id {entry.id} to both {first} and {name}. Use unique ids.")
    return names

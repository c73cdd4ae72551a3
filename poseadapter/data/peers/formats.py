"""One parser for each peer format. Cases are validated lazily, so that an invalid case does not abort the others."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from msgspec import Struct

from poseadapter.data.sources.labels import convert_xywh_to_corners, make_default_caption, normalize_box
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_text
from poseadapter.layout.geometry import Box

SideLength = Annotated[float, msgspec.Meta(ge=1)]
# Published boxes exceed their canvas by a pixel or two. A larger excess indicates another box convention.
_EDGE_TOLERANCE = 0.05
_LEVEL_BIN = 90
_MIG_COLOUR = re.compile(r"^(an? )?(black|blue|brown|green|red|white|yellow) ")
_LAYOUTSAM_COLUMNS = (
    *("metadata", "file_name", "width", "height"),
    *("global_caption", "region_captions", "detail_region_captions", "bbox_list"),
)


@dataclass(frozen=True)
class PeerCase:
    """One image to generate. `read` returns its file stem and its layout as a dict."""

    location: str
    read: Callable[[], tuple[str, dict[str, Any]]]


def parse_coco_mig(path: Path) -> Iterator[PeerCase]:
    """Parse COCO-MIG's YAML (keyed by prompt) or its scorer's JSON (keyed by id). Boxes are fractions.

    The two editions have the same ids but different prompts.
    """

    class Segment(Struct):
        bbox: Box
        label: str

    class Scored(Struct):
        caption: str
        segment: list[Segment]

    def parse_case(key: str, entry: Any) -> tuple[str, dict[str, Any]]:
        if "segment" in (entry := _convert(entry, dict[str, Any])):
            scored = _convert(entry, Scored)
            number, prompt, labels = key, scored.caption, [(part.label, part.bbox) for part in scored.segment]
        elif "coco_id" in entry:
            phrases = _convert(
                {name: boxes for name, boxes in entry.items() if name != "coco_id"}, dict[str, list[Box]]
            )
            number, prompt = entry["coco_id"], key
            labels = [(name, box) for name, boxes in phrases.items() for box in boxes]
        else:
            raise PoseAdapterError('it has neither "coco_id" nor "segment".')
        objects = [
            {"caption": name, "category": _MIG_COLOUR.sub("", name), "box": _parse_box(box)} for name, box in labels
        ]
        edition = "json" if "segment" in entry else "yaml"
        return f"mig_{number}", {"prompt": prompt, "objects": objects, "meta": {"edition": edition}}

    cases = _load_file(path)
    if not isinstance(cases, dict):
        raise PoseAdapterError(f"{path} is not COCO-MIG, which maps each prompt or id to its boxes.")
    for number, (key, entry) in enumerate(cases.items(), 1):
        yield PeerCase(f"{path}, case {number}", partial(parse_case, str(key), entry))


def parse_layoutsam(path: Path) -> Iterator[PeerCase]:
    """Parse LayoutSAM or LayoutSAM-Eval from Parquet or JSON. Boxes are pixel corners."""

    class Region(Struct):
        bbox: Box
        description: str | None = None
        detail_description: str | None = None

    class Info(Struct):
        file_name: str
        width: SideLength
        height: SideLength

    class Training(Struct):
        global_caption: str
        image_info: Info
        bbox_info: list[Region]

    def from_eval(entry: dict[str, Any]) -> Training:
        keys = "bbox_list", "region_captions", "detail_region_captions"
        columns = [_convert(_parse_literal(entry.get(key), key), list[Any]) for key in keys]
        if len(set(map(len, columns))) > 1:
            raise PoseAdapterError(f"{', '.join(keys)} differ in length.")
        regions = [dict(zip(Region.__struct_fields__, values, strict=True)) for values in zip(*columns, strict=True)]
        return _convert({**entry, "image_info": entry, "bbox_info": regions}, Training)

    def parse_case(entry: Any, _: str) -> tuple[str, dict[str, Any]]:
        entry = _convert(entry, dict[str, Any])
        entry = entry.get("metadata") or entry
        case = _convert(entry, Training) if "bbox_info" in entry else from_eval(entry)
        size = case.image_info.width, case.image_info.height
        objects = [
            {
                "caption": region.detail_description or region.description,
                "category": region.description,
                "box": _parse_box(region.bbox, size),
            }
            for region in case.bbox_info
        ]
        layout = {"prompt": case.global_caption, "aspect": size[0] / size[1], "objects": objects}
        return PureWindowsPath(case.image_info.file_name).stem, layout

    return _iter_cases(path, parse_case)


def parse_oribench(path: Path) -> Iterator[PeerCase]:
    """Parse ORIGEN's cases, which have no boxes. Angles are Orient Anything's bin indices, where 90 is level."""

    class Entry(Struct):
        prompts: str
        phrases: list[str]
        orientations: tuple[list[list[tuple[float, float, float]]]]  # a batch of one, by phrase, by instance

    def parse_case(entry: Any, stem: str) -> tuple[str, dict[str, Any]]:
        case = _convert(entry, Entry)
        if len(case.phrases) != len(case.orientations[0]) or not all(case.orientations[0]):
            raise PoseAdapterError("it does not have an orientation for each phrase.")
        objects = [
            {"caption": make_default_caption(phrase), "category": phrase, "azimuth": azimuth}
            | {"polar": polar - _LEVEL_BIN, "rotation": rotation - _LEVEL_BIN}
            for phrase, instances in zip(case.phrases, case.orientations[0], strict=True)
            for azimuth, polar, rotation in instances
        ]
        return stem, {"prompt": case.prompts, "objects": objects}

    return _iter_cases(path, parse_case)


def parse_instancediffusion(path: Path) -> Iterator[PeerCase]:
    """Parse InstanceDiffusion's input. Boxes are x, y, width and height in pixels."""

    class Instance(Struct):
        bbox: Box | None = None
        caption: str | None = None
        category_name: str | None = None
        occludes: Any = msgspec.UNSET

    class Entry(Struct):
        caption: str
        width: SideLength
        height: SideLength
        annos: list[Instance]

    def parse_case(entry: Any, stem: str) -> tuple[str, dict[str, Any]]:
        case = _convert(entry, Entry)
        if any(item.occludes is not msgspec.UNSET for item in case.annos):
            raise PoseAdapterError('"occludes" marks an OcclusionFormer file, whose boxes are corners and not sizes.')
        if any(item.bbox is None for item in case.annos):
            raise PoseAdapterError('an object has no "bbox". Points, scribbles and masks are not supported.')
        size = case.width, case.height
        objects = [
            {
                "caption": instance.caption or instance.category_name,
                "category": instance.category_name,
                "box": _parse_box(convert_xywh_to_corners(instance.bbox), size),
            }
            for instance in case.annos
            if instance.bbox
        ]
        return stem, {"prompt": case.caption, "aspect": size[0] / size[1], "objects": objects}

    return _iter_cases(path, parse_case)


FORMATS = {
    "coco-mig": parse_coco_mig,
    "layoutsam": parse_layoutsam,
    "oribench": parse_oribench,
    "instancediffusion": parse_instancediffusion,
}


def _iter_cases(path: Path, parse_case: Callable[[Any, str], tuple[str, dict[str, Any]]]) -> Iterator[PeerCase]:
    """Yield the single case or the list of cases in `path`. `parse_case` receives each entry and a default stem."""
    entries = _load_file(path)
    if not isinstance(entries, list):
        yield PeerCase(str(path), partial(parse_case, entries, path.stem))
        return
    for index, entry in enumerate(entries):
        yield PeerCase(f"{path}, case {index + 1}", partial(parse_case, entry, f"{path.stem}_{index:04d}"))


def _load_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            file = pq.ParquetFile(path)  # the image column is not read
            return file.read([name for name in file.schema_arrow.names if name in _LAYOUTSAM_COLUMNS]).to_pylist()
        text = read_text(path)
        if suffix in (".yaml", ".yml"):
            return yaml.safe_load(text)
        if suffix == ".jsonl":
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        return json.loads(text)
    except (pa.ArrowInvalid, yaml.YAMLError, json.JSONDecodeError, RecursionError) as error:
        format_name = {".parquet": "Parquet", ".yaml": "YAML", ".yml": "YAML"}.get(suffix, "JSON")
        raise PoseAdapterError(f"{path} is not valid {format_name}, or is truncated: {error}") from None


def _convert[T](value: Any, target_type: type[T]) -> T:
    try:
        return msgspec.convert(value, target_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise PoseAdapterError(f"{error}.") from None


def _parse_literal(value: Any, key: str) -> Any:
    """Parse `value` of the column `key`. LayoutSAM-Eval stores lists as Python literals."""
    if value is None:
        raise PoseAdapterError(f'it has no "{key}".')
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        raise PoseAdapterError(f'"{key}" is not a list.') from None


def _parse_box(corners: Sequence[float], size: tuple[float, float] = (1, 1)) -> Box:
    description = f"the box with corners [{', '.join(f'{value:g}' for value in corners)}]"
    if not all(
        -_EDGE_TOLERANCE <= value / side <= 1 + _EDGE_TOLERANCE for value, side in zip(corners, size * 2, strict=True)
    ):
        raise PoseAdapterError(f"{description} leaves the {size[0]:g} x {size[1]:g} canvas.")
    if max(corners) <= 1 < max(size):
        raise PoseAdapterError(f"{description} looks like fractions, but this format's boxes are pixels.")
    if (box := normalize_box(corners, size)) is None:
        raise PoseAdapterError(f"{description} is empty.")
    return box

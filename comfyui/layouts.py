"""The layout that passes between the nodes. The server validates its content."""

import copy
import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .client import Client

ANGLE_KEYS = ("azimuth", "polar", "rotation")
ANY_ORIENTATION = "any"
ELEMENT_GRID_SIZE = 1000  # The box editor's `elements` are in thousandths of the canvas.


class Attachment(NamedTuple):
    """A file to upload as the `key` of the object at `object_index`."""

    object_index: int
    key: str
    name: str
    content: bytes


@dataclass(frozen=True)
class LayoutInput:
    """The `data` of a layout file, and its `attachments`. It is immutable, because ComfyUI caches node outputs."""

    data: dict[str, Any]
    attachments: tuple[Attachment, ...] = ()

    def attach_file(self, attachment: Attachment) -> "LayoutInput":
        """Return a copy with `attachment` added."""
        objects, index = self.data.get("objects"), attachment.object_index
        object_count = len(objects) if isinstance(objects, list) else 0
        if not (0 <= index < object_count and isinstance(objects[index], dict)):
            raise ValueError(f"The layout has no object {index + 1}. Its object count is {object_count}.")
        return replace(self, attachments=(*self.attachments, attachment))

    def upload_attachments(self, client: Client) -> dict[str, Any]:
        """Upload the attachments with `client`, and return the layout that refers to them."""
        data = copy.deepcopy(self.data)
        for index, key, name, content in self.attachments:
            item = data["objects"][index]
            existing_fields = item[key] if isinstance(item.get(key), dict) else {}  # a mesh's "front" and "up"
            item[key] = existing_fields | client.upload_file(name, content)
        return data


def parse_layout_json(text: str) -> LayoutInput:
    """Parse `text`, the content of a layout file."""
    try:
        data = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"The layout is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError('Expected a JSON object, such as {"objects": [{"caption": "a red truck"}]}.')
    return LayoutInput(data)


def convert_boxes(boxes: Any, canvas: tuple[int, int], background: str, angles: str, captions: str) -> LayoutInput:
    """Convert ComfyUI's `boxes` on `canvas`, from far to near. `angles` and `captions` have a line per box."""
    frame = _get_single_frame(boxes)
    rows = zip(
        frame, _split_lines(angles, "angles", len(frame)), _split_lines(captions, "captions", len(frame)), strict=True
    )
    objects = [
        {"caption": caption or _get_caption(box, index), "box": _get_corners(box, canvas), "depth": len(frame) - index}
        | _parse_angles(angle_line)
        for index, (box, angle_line, caption) in enumerate(rows)
    ]
    return LayoutInput({"canvas": list(canvas), "background": background, "objects": objects})


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'The layout has the duplicate key "{key}". Remove one occurrence.')
    return dict(pairs)


def _get_single_frame(boxes: Any) -> list[dict[str, Any]]:
    """Return the list in `boxes`, which is one box, a list of boxes, or one such list per image."""
    if isinstance(boxes, dict):
        return [boxes]
    if not boxes or isinstance(boxes[0], dict):
        return list(boxes)
    if len(boxes) > 1:
        raise ValueError(f"Expected the `boxes` of one image, got those of {len(boxes)} images.")
    return boxes[0]


def _split_lines(text: str, input_name: str, box_count: int) -> list[str]:
    """Return the `box_count` lines of `text`, or empty lines if it is blank."""
    lines = [line.strip() for line in text.rstrip().splitlines()] or [""] * box_count
    if len(lines) != box_count:
        raise ValueError(f"Expected one line of `{input_name}` for each of the {box_count} boxes, got {len(lines)}.")
    return lines


def _get_corners(box: dict[str, Any], canvas: tuple[int, int]) -> list[float]:
    """Return x min, y min, x max and y max of a bounding box or an editor's element, in pixels of `canvas`."""
    if "bbox" not in box:
        return [box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]]
    top, left, bottom, right = box["bbox"]
    return [
        value * side / ELEMENT_GRID_SIZE for value, side in zip((left, top, right, bottom), canvas * 2, strict=True)
    ]


def _get_caption(box: dict[str, Any], index: int) -> str:
    """Return the text and description that the box editor stores in `box`, or else a detector's label."""
    fields = box.get("metadata") or box
    text = fields.get("text") if fields.get("type") == "text" else None
    parts = [part for part in (text and f'the text "{text}"', fields.get("desc") or box.get("label")) if part]
    if not parts:
        raise ValueError(
            f"Box {index + 1} has no description. Fill in `captions`, or describe it in Create Bounding Boxes and "
            "connect that node's `elements` output: its `bboxes` output omits descriptions."
        )
    return ", ".join(parts)


def _parse_angles(line: str) -> dict[str, str]:
    """Split `line` into its angles, which stay strings for the server to parse."""
    if line.lower() in ("", ANY_ORIENTATION):
        return {}
    values = [value.strip() for value in line.split(",")]
    if len(values) > len(ANGLE_KEYS):
        raise ValueError(f'Expected "{", ".join(ANGLE_KEYS)}" on each line of `angles`, got "{line:.60}".')
    return dict(zip(ANGLE_KEYS, values, strict=False))

"""The JSON schema of a plan, and its conversion to a layout.

A box is specified by centre and size. JSON Schema cannot constrain corners to be ordered, whereas every centre and
size that the schema accepts is a valid box.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from poseadapter.layout import Layout
from poseadapter.layout.geometry import DIRECTIONS
lazy from poseadapter.data.synthetic import BACKGROUNDS, COLOURS, KINDS, scenes

NO_FRONT = "none"
# Printable text that needs no JSON escape, limited in length so that a small model terminates the string.
PHRASE_PATTERN = r'^[^\x00-\x20"\\{}\[\]][^\x00-\x1f"\\{}\[\]]{0,99}$'


@dataclass(frozen=True)
class Limits:
    """Constraints on what the image model can generate. Empty `captions` or `backgrounds` allow any text."""

    max_objects: int = 10
    captions: Sequence[str] = ()
    backgrounds: Sequence[str] = ()
    sides: tuple[int, int] = (4, 100)  # of a box, in percent
    camera: tuple[int, int] = (-30, 80)  # degrees above the objects

    @classmethod
    def from_demo(cls) -> Self:
        """Return the limits of the bundled demo's training scenes."""
        captions = [f"a {colour} {kind}" for kind in KINDS for colour in COLOURS]
        shortest, longest = (round(100 * side) for side in scenes.BOX_SIDE_RANGE)
        return cls(scenes.MAX_OBJECTS, captions, list(BACKGROUNDS), (shortest, longest), camera=(0, 40))


def build_plan_schema(limits: Limits) -> dict[str, Any]:
    """Build the JSON schema for `limits`, within the subset that strict structured-output servers accept."""
    object_schema = _build_object_schema(
        caption=_build_string_schema(limits.captions),
        x=_build_integer_schema(0, 100),
        y=_build_integer_schema(0, 100),
        width=_build_integer_schema(*limits.sides),
        height=_build_integer_schema(*limits.sides),
        facing={"type": "string", "enum": [*DIRECTIONS, NO_FRONT]},
    )
    return _build_object_schema(
        objects={"type": "array", "items": object_schema, "minItems": 1, "maxItems": limits.max_objects},
        background=_build_string_schema(limits.backgrounds),
        camera=_build_integer_schema(*limits.camera),
    )


def convert_plan_to_layout(plan: dict[str, Any], meta: dict[str, Any]) -> Layout:
    """Convert a schema-valid `plan` to a layout with `meta`."""
    objects = []
    for entry in plan["objects"]:
        left, right = _compute_span(entry["x"], entry["width"])
        top, bottom = _compute_span(entry["y"], entry["height"])
        item = {"caption": entry["caption"], "box": (left, top, right, bottom)}
        if entry["facing"] != NO_FRONT:
            item |= {"azimuth": entry["facing"], "polar": plan["camera"]}
        objects.append(item)
    return Layout.parse({"objects": objects, "background": plan["background"], "meta": meta})


def _compute_span(centre: int, size: int) -> tuple[float, float]:
    """Convert `centre` and `size` in percent to normalised bounds, shifted into the image with the size preserved."""
    start = min(max(centre - size / 2, 0), 100 - size)
    return start / 100, (start + size) / 100


def _build_object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _build_string_schema(choices: Sequence[str]) -> dict[str, Any]:
    return {"type": "string", "enum": list(choices)} if choices else {"type": "string", "pattern": PHRASE_PATTERN}


def _build_integer_schema(minimum: int, maximum: int) -> dict[str, Any]:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}

"""Pydantic field types of a layout, with the parsers that normalize and validate their input."""

import math
import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, WithJsonSchema

from poseadapter.layout.geometry import DIRECTIONS, Box, wrap_azimuth, wrap_rotation

MAX_TEXT_LENGTH = 10_000
MAX_SIDE = 16_384
_BOX_TOLERANCE = 1e-6
MIN_LENGTH, MAX_LENGTH = 1e-4, 1e7  # metres
MIN_FOV, MAX_FOV = 1, 170
CAMERA_NAME = "camera"

Vector = tuple[float, float, float]


def parse_number(value: Any) -> float:
    """Parse `value`, a number or a numeric string, as a finite float."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{value!r:.40} is not a finite number. Write one such as 45 or 0.25.")
    return result


def parse_numbers(value: Any, names: str) -> list[float]:
    """Parse the sequence `value` as one finite float for each of the comma-separated `names`."""
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple) or len(values) != names.count(",") + 1:
        raise ValueError(f"{value!r:.60} has the wrong form. Write [{names}].")
    return [parse_number(item) for item in values]


def _parse_degrees(value: Any) -> float:
    return parse_number(value.strip().removesuffix("°") if isinstance(value, str) else value)


def _parse_azimuth(value: Any) -> float:
    if not (isinstance(value, str) and value.strip()[:1].isalpha()):
        return wrap_azimuth(_parse_degrees(value))
    name = re.sub(r"[\W_]+", "-", value.strip().lower())
    if name not in DIRECTIONS:
        raise ValueError(f"{value!r:.40} is not a direction. Write degrees, or one of {', '.join(DIRECTIONS)}.")
    return DIRECTIONS[name]


def _parse_polar(value: Any) -> float:
    polar = _parse_degrees(value)
    if abs(polar) > 90:
        raise ValueError(f"{polar:g} is out of range. Write -90 to 90: 0 is level, and 90 is seen from straight above.")
    return polar


def _parse_rotation(value: Any) -> float:
    return wrap_rotation(_parse_degrees(value))


class PixelBox(NamedTuple):
    """An unparsed box in pixels, with the width and height of its canvas."""

    value: Any
    canvas: list[float]


def _parse_box(value: Any) -> Box:
    value, canvas = value if isinstance(value, PixelBox) else (value, None)
    x0, y0, x1, y1 = coordinates = parse_numbers(value, "x min, y min, x max, y max")
    box_text = f"[{', '.join(f'{v:g}' for v in coordinates)}]"
    if x1 < x0 or y1 < y0:
        raise ValueError(
            f"{box_text} has max < min. Write [x min, y min, x max, y max]; if this is x, y, width, height, "
            f"that is [{x0:g}, {y0:g}, {x0 + x1:g}, {y0 + y1:g}]."
        )
    if canvas and max(coordinates) <= 1 < max(canvas):
        raise ValueError(
            f'{box_text} looks like fractions, but "canvas" makes boxes pixels. Write pixels, or remove it.'
        )
    width, height = canvas or (1, 1)
    fractions = x0 / width, y0 / height, x1 / width, y1 / height
    if min(fractions) < -_BOX_TOLERANCE or max(fractions) > 1 + _BOX_TOLERANCE:
        if canvas:
            raise ValueError(f"{box_text} exceeds the {width:g} x {height:g} canvas. Keep the box inside it.")
        raise ValueError(
            f'{box_text} leaves the image. Write fractions from 0 to 1, or add "canvas": [width, height] to use pixels.'
        )
    x0, y0, x1, y1 = (min(1.0, max(0.0, v)) for v in fractions)
    if x0 == x1 or y0 == y1:
        raise ValueError(f"{box_text} is empty. Make x max larger than x min, and y max larger than y min.")
    return x0, y0, x1, y1


def _parse_text(value: Any) -> str | None:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.40} is not text. Expected a string in double quotes.")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(f"it has {len(value):,} characters. Shorten it to {MAX_TEXT_LENGTH:,} or fewer.")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError("it contains an unpaired surrogate (half of a character). Remove that escape.")
    return " ".join(value.split()) or None


def _parse_caption(value: Any) -> str:
    if (caption := _parse_text(value)) is None:
        raise ValueError('it is blank. Describe the object, as in "a red truck".')
    return caption


def _parse_side(value: Any) -> int:
    side = parse_number(value)
    if not side.is_integer() or not 1 <= side <= MAX_SIDE:
        raise ValueError(f"{side:g} is not a valid size. Expected an integer number of pixels from 1 to {MAX_SIDE:,}.")
    return int(side)


def _parse_aspect(value: Any) -> float | None:
    aspect = parse_number(value)
    if not 1 / MAX_SIDE <= aspect <= MAX_SIDE:
        raise ValueError(f"{aspect:g} is not a valid aspect ratio. Expected width / height, such as 1.5.")
    return None if aspect == 1 else aspect


def _parse_vector(value: Any, names: str = "x, y, z") -> Vector:
    x, y, z = values = parse_numbers(value, names)
    if max(map(abs, values)) > MAX_LENGTH:
        raise ValueError(f"{values} is out of range. Expected values within {MAX_LENGTH:,.0f} metres of 0.")
    return x, y, z


def _parse_size(value: Any) -> Vector:
    size = _parse_vector(value, "length, width, height")
    if min(size) < MIN_LENGTH:
        raise ValueError(f"{list(size)} has no volume. Expected a length, width and height of at least {MIN_LENGTH}.")
    return size


def _parse_name(value: Any) -> str | None:
    if (name := _parse_text(value)) == CAMERA_NAME:
        raise ValueError(f'"{CAMERA_NAME}" is reserved: in "look_at" it means the layout\'s camera. Use another name.')
    return name


def _parse_target(value: Any) -> str | Vector | None:
    return _parse_text(value) if isinstance(value, str) else _parse_vector(value)


def _parse_fov(value: Any) -> float:
    fov = _parse_degrees(value)
    if not MIN_FOV <= fov <= MAX_FOV:
        raise ValueError(f"{fov:g} is out of range. Expected a horizontal angle from {MIN_FOV} to {MAX_FOV} degrees.")
    return fov


def _parse_principal_point(value: Any) -> tuple[float, float]:
    x, y = parse_numbers(value, "x, y")
    if max(abs(x), abs(y)) > 10:
        raise ValueError(f"[{x:g}, {y:g}] looks like pixels. Write fractions of the image: its centre is [0.5, 0.5].")
    return x, y


_NUMBER = {"type": "number"}
BoxField = Annotated[
    Box,
    BeforeValidator(_parse_box),
    WithJsonSchema({"type": "array", "items": {**_NUMBER, "minimum": 0}, "minItems": 4, "maxItems": 4}),
]
Azimuth = Annotated[
    float, BeforeValidator(_parse_azimuth), WithJsonSchema({"anyOf": [_NUMBER, {"enum": [*DIRECTIONS]}]})
]
Polar = Annotated[float, BeforeValidator(_parse_polar), WithJsonSchema({**_NUMBER, "minimum": -90, "maximum": 90})]
Rotation = Annotated[float, BeforeValidator(_parse_rotation)]
Depth = Annotated[float, BeforeValidator(parse_number)]
Caption = Annotated[str, BeforeValidator(_parse_caption)]
Text = Annotated[str | None, BeforeValidator(_parse_text)]
Side = Annotated[int, BeforeValidator(_parse_side)]
Aspect = Annotated[float | None, BeforeValidator(_parse_aspect)]
_VECTOR = {"type": "array", "items": _NUMBER, "minItems": 3, "maxItems": 3}
VectorField = Annotated[Vector, BeforeValidator(lambda value: _parse_vector(value)), WithJsonSchema(_VECTOR)]
SizeField = Annotated[
    Vector, BeforeValidator(_parse_size), WithJsonSchema({**_VECTOR, "items": {**_NUMBER, "minimum": MIN_LENGTH}})
]
Name = Annotated[str | None, BeforeValidator(_parse_name)]
Target = Annotated[
    str | Vector | None, BeforeValidator(_parse_target), WithJsonSchema({"anyOf": [{"type": "string"}, _VECTOR]})
]
Fov = Annotated[float, BeforeValidator(_parse_fov), WithJsonSchema({**_NUMBER, "minimum": MIN_FOV, "maximum": MAX_FOV})]
PrincipalPoint = Annotated[
    tuple[float, float],
    BeforeValidator(_parse_principal_point),
    WithJsonSchema({**_VECTOR, "minItems": 2, "maxItems": 2}),
]

"""Parsing of a user's object table: a spreadsheet with one line per object."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from poseadapter.data.curation import USER_LABEL_ORIGIN
from poseadapter.data.sources.labels import make_default_caption
from poseadapter.data.sources.spreadsheets import Line, is_workbook, iter_candidate_tables
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.fields import parse_number

_CORNERS = ("x_min", "y_min", "x_max", "y_max")
_ANGLES = ("azimuth", "polar", "rotation")
_COLUMN_ALIASES = {
    "file_name": ("file", "image", "photo", "picture", "path"),
    "category": ("name", "label", "object", "class"),
    "caption": ("description",),
    "prompt": ("text",),
    "azimuth": ("direction", "facing"),
    "polar": ("elevation",),
    "rotation": ("roll",),
    **dict.fromkeys(_CORNERS, ()),
}
_COLUMNS = {word.replace("_", ""): column for column, others in _COLUMN_ALIASES.items() for word in (column, *others)}
_NULL_VALUES = ("", "-", "n/a", "#n/a", "na", "nan", "none", "null")
_UNITS = {
    "percent": r"%|pct|percent(?:age)?|0\W+100",
    "thousandths": r"‰|0\W+1000",
    "fractions": r"frac(?:tions?)?|norm(?:ali[sz]ed)?|rel(?:ative)?|0\W+1",
    "pixels": r"px|pixels?",
    "radians": r"rads?|radians?",
    "degrees": r"°|deg|degrees?",
    "another unit": r"[mc]?m|in|inch(?:es)?|pt|points?|grads?|gon|turns?|mrad",
}
_UNIT_SCALES = {"percent": 100, "thousandths": 1000, "fractions": 1}
_EDGE_TOLERANCE = 0.05  # fractional coordinates this far outside the image are clipped


class _Column(NamedTuple):
    name: str
    unit: str | None = None


@dataclass(frozen=True)
class TableEntry:
    """One table line. `corners` are in pixels if `in_pixels` is true, and otherwise fractions of the image."""

    location: str
    file_name: str
    prompt: str | None
    item: LayoutObject | None = None
    corners: list[float] | None = None
    in_pixels: bool = False

    def to_object(self, size: tuple[int, int]) -> LayoutObject | None:
        """Return this line's object with its box normalised for an image of `size`, or None if it has no object."""
        if self.item is None or self.corners is None:
            return self.item
        sides = size * 2 if self.in_pixels else (1,) * 4
        tolerance = 1 if self.in_pixels else _EDGE_TOLERANCE
        box = [
            min(max(x, 0), side) if -tolerance <= x <= side + tolerance else x
            for x, side in zip(self.corners, sides, strict=True)
        ]
        data = {"canvas": size if self.in_pixels else None, "objects": [self.item.to_dict() | {"box": box}]}
        return Layout.parse(data, self.location).objects[0]


def read_object_table(path: Path, notes: list[str]) -> list[TableEntry]:
    """Parse the table at `path`, raising on an invalid line. Unrecognised columns are reported in `notes`."""
    header, lines = find_table(path)
    columns = _parse_header(header)
    if unused := [cell for cell, column in zip(header.cells, columns, strict=True) if cell and not column]:
        notes.append(f"Ignored these columns of {path.name}: {', '.join(unused)}.")
    return [_parse_entry(line, columns) for line in lines]


def find_table(path: Path) -> tuple[Line, Iterator[Line]]:
    """Return the header line of the table at `path` and its data lines. Title lines above the header are skipped."""
    tables = (
        (header, lines) for lines in iter_candidate_tables(path) if (header := next(filter(_is_header, lines), None))
    )
    if (first := next(tables, None)) is None:
        raise PoseAdapterError(
            f"{path} has no header line. It needs the column file_name and any of {', '.join([*_COLUMN_ALIASES][1:])}."
        )
    if is_workbook(path) and (second := next(tables, None)):
        raise PoseAdapterError(
            f"{first[0].location} and {second[0].location} each start a table. Keep one, or hide a sheet."
        )
    return first[0], _iter_data_lines(*first)


def _is_header(line: Line) -> bool:
    names = {column.name for column in map(_parse_column, line.cells) if column}
    return "file_name" in names and len(names) > 1


def _iter_data_lines(header: Line, lines: Iterator[Line]) -> Iterator[Line]:
    if header.error:
        raise PoseAdapterError(f"{header.location} {header.error}")
    for line in lines:
        if line.error:
            raise PoseAdapterError(f"{line.location} {line.error}")
        if any(line.cells[len(header.cells) :]):
            raise PoseAdapterError(
                f"{line.location} has more cells than the header. Put quotes around text that has a comma."
            )
        if any(line.cells) and line.cells != header.cells:
            yield line


def _parse_column(title: str) -> _Column | None:
    """Parse the column name and unit from a `title` such as `X min (%)` or `azimuth_rad`."""
    if len(title) > 100:
        return None
    title = title.lower().strip()
    base_title = re.sub(r"[(\[].*[)\]]", "", title)
    name = _COLUMNS.get(re.sub(r"[\W_]", "", base_title))
    for unit, pattern in _UNITS.items():
        if name and re.search(rf"(?<![^\W_])(?:{pattern})(?![^\W_]| \w)|(?=[%‰°])(?:{pattern})", title):
            return _Column(name, unit)
        title_without_unit = re.sub(rf"(?:[\W_]+in)?[\W_]+(?:{pattern})$", "", base_title)
        if not name and (numeric_column := _COLUMNS.get(re.sub(r"[\W_]", "", title_without_unit))) in (
            *_CORNERS,
            *_ANGLES,
        ):
            return _Column(str(numeric_column), unit)
    return _Column(name) if name else None


def _parse_header(header: Line) -> list[_Column | None]:
    columns = [_parse_column(cell) for cell in header.cells]
    if any(cell.lower() == "prompt" for cell in header.cells):  # `text` is then not an alias of `prompt`
        columns = [
            None if cell.lower() == "text" else column for cell, column in zip(header.cells, columns, strict=True)
        ]
    names = [column.name for column in columns if column]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise PoseAdapterError(f"{header.location} has two columns for {repeated}. Keep one.")
    for cell, column in zip(header.cells, columns, strict=True):
        if column and column.unit and column.name in (*_ANGLES, *_CORNERS):
            units = ("degrees", "radians") if column.name in _ANGLES else ("pixels", *_UNIT_SCALES)
            if column.unit not in units:
                raise PoseAdapterError(
                    f'{header.location}: the unit of "{cell}" is not supported. Use {" or ".join(units)}.'
                )
    return columns


def _parse_entry(line: Line, columns: list[_Column | None]) -> TableEntry:
    location, units = line.location, {column.name: column.unit for column in columns if column}
    cells = zip(columns, line.cells, strict=False)
    cell_values = {column.name: cell for column, cell in cells if column and cell.lower() not in _NULL_VALUES}
    file_name, prompt = cell_values.pop("file_name", None), cell_values.pop("prompt", None)
    if file_name is None:
        raise PoseAdapterError(f"{location} has no file_name. Repeat the image's name on each of its lines.")
    if not cell_values:
        return TableEntry(location, file_name, prompt)
    if not cell_values.keys() & {"category", "caption"}:
        raise PoseAdapterError(f'{location} has no category or caption. Add a category, such as "chair".')
    corners, in_pixels = (
        _parse_corners(cell_values, units, location) if cell_values.keys() & _CORNERS else (None, False)
    )
    data: dict[str, Any] = {
        name: _parse_angle(cell_values[name], units[name], location) for name in _ANGLES if name in cell_values
    }
    made_by = {
        label: USER_LABEL_ORIGIN for label, is_set in (("caption", True), ("angles", data), ("box", corners)) if is_set
    }
    data |= {
        "category": cell_values.get("category"),
        "caption": cell_values.get("caption") or make_default_caption(cell_values["category"]),
        "meta": {"made_by": made_by, "provisional": [] if "caption" in cell_values else ["caption"]},
    }
    return TableEntry(location, file_name, prompt, LayoutObject.parse(data, location), corners, in_pixels)


def _parse_angle(cell: str, unit: str | None, location: str) -> str | float:
    """Convert `cell` to degrees if it is in radians. Otherwise return its text for the layout schema to parse."""
    if cell[0].isalpha() or cell.endswith("°") or not (unit == "radians" or cell.endswith("rad")):
        return _normalize_number(cell)
    # Pi / 2 rounded to four decimals slightly exceeds 90 degrees, the maximum polar angle.
    return round(math.degrees(_parse_number(cell.removesuffix("rad"), location)), 3)


def _parse_corners(
    cell_values: Mapping[str, str], units: Mapping[str, str | None], location: str
) -> tuple[list[float], bool]:
    """Return the four box coordinates in `cell_values`, and whether they are pixels instead of fractions."""
    if not cell_values.keys() >= {*_CORNERS}:
        raise PoseAdapterError(f"{location} has an incomplete box. Fill all of {', '.join(_CORNERS)}, or none.")
    cells = [cell_values[name] for name in _CORNERS]
    declared_units = {units[name] for name in _CORNERS} | {"percent" for cell in cells if "%" in cell}
    declared_units = (declared_units | {"pixels" for cell in cells if cell.endswith("px")}) - {None}
    if len(declared_units) > 1:
        raise PoseAdapterError(
            f"{location} mixes {' and '.join(sorted(map(str, declared_units)))} in one box. Use one unit."
        )
    unit = next(iter(declared_units), None)
    coordinates = [_parse_number(cell.strip("% ").removesuffix("px"), location) for cell in cells]
    if unit in _UNIT_SCALES:
        return [value / _UNIT_SCALES[unit] for value in coordinates], False
    for cell in cells:
        if (re.fullmatch(r"[1-9][.,]\d{3}", cell) and cell[2:] != "000") or re.fullmatch(r"[1-9],000", cell):
            raise PoseAdapterError(f"{location}: {cell} could be thousands or a decimal. Write it with no separator.")
    if unit is None and 1 + _EDGE_TOLERANCE < max(coordinates) <= 2:
        raise PoseAdapterError(
            f"{location}: {max(coordinates):g} is too large for a fraction and too small for pixels. "
            "Keep fractions within 1."
        )
    return coordinates, unit == "pixels" or max(coordinates) > 2


def _parse_number(cell: str, location: str) -> float:
    try:
        return parse_number(_normalize_number(cell))
    except ValueError as error:
        raise PoseAdapterError(f"{location}: {error}") from None


def _normalize_number(cell: str) -> str:
    return cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")

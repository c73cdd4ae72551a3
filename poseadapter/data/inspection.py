"""Write a dataset's HTML report: contact sheets, histograms, categories and invalid rows."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import count, cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from poseadapter.data.building import DatasetBuildStats, track_progress
from poseadapter.data.derived_datasets import shuffle_rows
from poseadapter.data.image_files import save_pixels
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.drawing import draw_layout
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import DIRECTIONS, Box, compute_box_area, get_direction_name, wrap_azimuth
from poseadapter.layout.overlay import BOX_COLOURS, CANVAS_COLOUR, draw_axes_tile

PAGE_NAME = "index.html"
_SHEET_COLUMNS, _TILES_PER_SHEET, _TILE_SIZE = 3, 12, 512
_TILES_PER_STRIP, _STRIP_TILE_SIZE = 8, 160
_LINE_HEIGHT, _GAP = 19, 6
_ARROW_POLAR = 30  # with an elevated camera, an arrow towards the viewer points down


class _Tile(NamedTuple):
    """An image and its caption lines. Each line has the colour of its object's box, or None."""

    image: Image.Image
    lines: list[tuple[str, str | None]]


def inspect_dataset(source: Path, output_directory: Path, image_count: int = 48, seed: int = 0) -> DatasetBuildStats:
    """Validate every row and image, and write `index.html` and `summary.json`, replacing any earlier report."""
    stats = DatasetBuildStats([source])
    source_dataset = SourceDataset(source, output_directory, stats)
    with lock_output_directory(
        output_directory, "dataset inspect", {"dataset": source_dataset.digest}, may_change=True
    ):
        rows = [
            stats.count_row(row)
            for row in source_dataset.take_valid_rows(
                track_progress(shuffle_rows(source_dataset.iter_rows(), seed), "images"), None
            )
        ]
        row_counts = Counter(row.file_name for row in rows)
        stats.problems["images with several rows"] += [
            f"{name} has {row_count} rows." for name, row_count in row_counts.items() if row_count > 1
        ]
        summary = _build_summary(rows, stats)
        sheets = _write_contact_sheets(source_dataset, rows[:image_count], output_directory)
        strips = _write_direction_strips(source_dataset, rows, output_directory)
        template = jinja2.Template(files(__package__).joinpath("inspection.html").read_text("utf-8"), autoescape=True)
        write_output(output_directory / "summary.json", json.dumps(summary, indent=1) + "\n")
        write_output(
            output_directory / PAGE_NAME,
            template.render(summary, name=source.resolve().name, sheets=sheets, strips=strips),
        )
    return stats


def _build_summary(rows: list[Layout], stats: DatasetBuildStats) -> dict[str, Any]:
    objects = [item for row in rows for item in row.objects]
    angles = [item.angles for item in objects if item.angles]
    direction_counts = Counter(get_direction_name(azimuth) for azimuth, _, _ in angles)
    categories: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for item in objects:
        categories[item.category or item.caption].update(objects=1, with_angles=int(item.azimuth is not None))
    return {
        "version": 1,
        "pictures": stats.row_count,
        "objects": stats.object_count,
        "with_angles": stats.oriented_count,
        "with_box": sum(item.box is not None for item in objects),
        "provisional": sum(bool(item.meta.get("provisional")) for item in objects),
        "sources": dict(Counter(str(row.meta.get("source", "not recorded")) for row in rows).most_common()),
        "categories": dict(sorted(categories.items(), key=lambda pair: (-pair[1]["objects"], pair[0]))),
        "histograms": {
            "Direction": {name: direction_counts[name] for name in DIRECTIONS},
            "Azimuth, degrees": _compute_histogram(
                [wrap_azimuth(azimuth + 15) - 15 for azimuth, _, _ in angles], 0, 330, 30
            ),
            "Polar angle, degrees": _compute_histogram([polar for _, polar, _ in angles], -90, 90, 15),
            "Rotation, degrees": _compute_histogram([rotation for _, _, rotation in angles], -90, 90, 15),
            "Box side, % of the image's": _compute_histogram(
                [100 * math.sqrt(compute_box_area(item.box)) for item in objects if item.box], 5, 95, 10
            ),
            "Objects in an image": _compute_histogram([len(row.objects) for row in rows], 0, 12, 1),
        },
        "problems": stats.list_portable_problems(),
    }


def _compute_histogram(values: Sequence[float], first_centre: int, last_centre: int, step: int) -> dict[str, int]:
    """Count `values` by bin centre. The first and last bins include out-of-range values."""
    centres = np.arange(first_centre, last_centre + 1, step)
    counts = np.bincount(np.digitize(values, centres[1:] - step / 2), minlength=len(centres))
    return {str(centre): int(bin_count) for centre, bin_count in zip(centres, counts, strict=True)}


def _write_contact_sheets(source_dataset: SourceDataset, rows: list[Layout], output_directory: Path) -> list[str]:
    names: list[str] = []
    for start in range(0, len(rows), _TILES_PER_SHEET):
        tiles = [_draw_numbered_tile(source_dataset, row) for row in rows[start : start + _TILES_PER_SHEET]]
        names.append(f"sheet-{len(names) + 1}.jpg")
        save_pixels(_draw_grid(tiles, _SHEET_COLUMNS, _TILE_SIZE), output_directory / names[-1])
    return names


def _draw_numbered_tile(source_dataset: SourceDataset, row: Layout) -> _Tile:
    """Draw `row` with numbered boxes. Captions go below the image, where they cannot cover the objects."""
    numbered = [item.replace(caption=str(number)) for number, item in enumerate(row.objects, 1)]
    lines = [
        (f"{number}  {item.caption}", box_colour)
        for number, item, box_colour in zip(count(1), row.objects, cycle(BOX_COLOURS))
    ]
    image = draw_layout(row.replace(objects=numbered), _load_thumbnail(source_dataset, row, _TILE_SIZE), _TILE_SIZE)
    return _Tile(image, [(str(row.file_name), None), *lines])


def _write_direction_strips(
    source_dataset: SourceDataset, rows: list[Layout], output_directory: Path
) -> dict[str, str]:
    """Write a strip of object crops for each labelled direction, which exposes sign and front-axis errors."""
    tiles: defaultdict[str, list[_Tile]] = defaultdict(list)
    for row in rows:
        for item in row.objects:
            if (
                item.box
                and item.azimuth is not None
                and len(tiles[get_direction_name(item.azimuth)]) < _TILES_PER_STRIP
            ):
                tiles[get_direction_name(item.azimuth)].append(
                    _Tile(_crop_object(source_dataset, row, item.box), _format_label(item))
                )
    strips = {direction: f"facing-{direction}.jpg" for direction in DIRECTIONS if tiles[direction]}
    for direction, name in strips.items():
        arrow = _Tile(
            draw_axes_tile((DIRECTIONS[direction], _ARROW_POLAR, 0), _STRIP_TILE_SIZE), [(f"red: {direction}", None)]
        )
        save_pixels(
            _draw_grid([arrow, *tiles[direction]], 1 + _TILES_PER_STRIP, _STRIP_TILE_SIZE), output_directory / name
        )
    return strips


def _format_label(item: LayoutObject) -> list[tuple[str, str | None]]:
    return [(f"{item.azimuth:.0f}\N{DEGREE SIGN} {item.category or item.caption}", None)]


def _load_thumbnail(source_dataset: SourceDataset, row: Layout, max_side: int) -> Image.Image:
    try:
        image = open_image(source_dataset.get_image_path(row))
    except PoseAdapterError:  # corruption inside a JPEG is detected only by decoding it
        image = Image.new("RGB", (max_side, max_side), "grey")
    image.thumbnail((max_side, max_side))
    return image


def _crop_object(source_dataset: SourceDataset, row: Layout, box: Box) -> Image.Image:
    image = _load_thumbnail(source_dataset, row, 2048)
    x0, y0, x1, y1 = (value * side for value, side in zip(box, image.size * 2, strict=True))
    scale = _STRIP_TILE_SIZE / max(x1 - x0, y1 - y0)
    return image.resize((max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))), box=(x0, y0, x1, y1))


def _draw_grid(tiles: list[_Tile], column_count: int, tile_size: int) -> Image.Image:
    cells = [_draw_cell(tile, tile_size) for tile in tiles]
    rows = [cells[start : start + column_count] for start in range(0, len(cells), column_count)]
    row_offsets = np.cumsum([0, *(max(cell.height for cell in row) for row in rows)])
    sheet = Image.new("RGB", (column_count * (tile_size + _GAP), int(row_offsets[-1])), CANVAS_COLOUR)
    for index, cell in enumerate(cells):
        sheet.paste(cell, (index % column_count * (tile_size + _GAP), int(row_offsets[index // column_count])))
    return sheet


def _draw_cell(tile: _Tile, tile_size: int) -> Image.Image:
    cell = Image.new("RGB", (tile_size, tile.image.height + len(tile.lines) * _LINE_HEIGHT + 2 * _GAP), CANVAS_COLOUR)
    cell.paste(tile.image)
    draw, font = ImageDraw.Draw(cell), ImageFont.load_default(14)
    for line_index, (text, box_colour) in enumerate(tile.lines):
        top = tile.image.height + 2 + line_index * _LINE_HEIGHT
        if box_colour:
            draw.rectangle((0, top + 2, 11, top + 13), box_colour)
        draw.text((16 if box_colour else 2, top), text[:200], "black", font)
    return cell

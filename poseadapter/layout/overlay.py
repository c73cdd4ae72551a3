"""Draw boxes, captions and orientation axes over an image."""

import logging
import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol

from PIL import Image, ImageDraw, ImageFont

from poseadapter.layout.fonts import find_font
from poseadapter.layout.geometry import Angles, Box, compute_box_iou, compute_rotation_matrix, project_axes

logger = logging.getLogger(__name__)

BOX_COLOURS = ("#ffb000", "#00c2d1", "#ff6fb5", "#a58bff", "#9bd53a", "#ff8a4c", "#63a9ff", "#d8c9a3")
AXIS_COLOURS = ("#e5232b", "#1faa3c", "#2459e6")  # front, left and up, as Orient Anything draws them
CANVAS_COLOUR = "#f4f2ee"
IN_PLANE_THRESHOLD = 0.1  # An axis with a smaller depth component is drawn as lying in the image plane.
_MIN_TEXT_SIZE = 20

Point = tuple[float, float]


class DrawableObject(Protocol):
    """The attributes of an object that the overlay draws."""

    @property
    def caption(self) -> str: ...
    @property
    def box(self) -> Box | None: ...
    @property
    def angles(self) -> Angles | None: ...


def create_blank_canvas(size: tuple[int, int], side: int) -> Image.Image:
    """Return a blank image with the aspect ratio of `size` and a longer side of `side` pixels."""
    scale = side / max(size)
    return Image.new("RGB", (max(1, round(size[0] * scale)), max(1, round(size[1] * scale))), CANVAS_COLOUR)


def draw_objects(
    canvas: Image.Image, objects: Sequence[DrawableObject], colours: Sequence[str] = BOX_COLOURS
) -> Image.Image:
    """Draw `objects` on `canvas` in place and return it. Objects without a box go in a legend at the left edge."""
    entries = [(index, item, colours[index % len(colours)]) for index, item in enumerate(objects)]
    with open_overlay(canvas) as painter:
        for _, item, colour in entries:
            if item.box:
                painter.draw_pose(item.box, item.angles, colour)
        for index, item, colour in entries:
            if box := item.box:
                corner = box[0] * painter.width, box[1] * painter.height - painter.line_height
                painter.draw_label(item.caption, corner, colour, index)
        painter.draw_legend([(index, item, colour) for index, item, colour in entries if not item.box])
    if numbered_captions := list_numbered_captions(objects):
        _log_numbered_captions("; ".join(numbered_captions))
    return canvas


def list_numbered_captions(objects: Sequence[DrawableObject]) -> list[str]:
    """Return "number: caption" for each of `objects` whose caption no installed font can draw."""
    return [
        f"{number}: {item.caption}"
        for number, item in enumerate(objects, 1)
        if find_font(_shorten_label(item.caption), _MIN_TEXT_SIZE) is None
    ]


@lru_cache(maxsize=1024)  # the frames and seeds of one layout log it once
def _log_numbered_captions(captions: str) -> None:
    logger.warning(f"No installed font can draw these captions, so the overlay shows their numbers. {captions}")


def _shorten_label(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    return text if len(text) <= 48 else text[:45] + "..."


def draw_axes_tile(angles: Angles, side: int) -> Image.Image:
    """Return a square image of `side` pixels that shows only the axes for `angles`."""
    tile = create_blank_canvas((1, 1), side)
    with open_overlay(tile) as painter:
        painter.stroke_width = max(2, painter.width // 60)
        painter.draw_axes(angles, (painter.width / 2, painter.height / 2), 0.4 * painter.width)
    return tile


@contextmanager
def open_overlay(canvas: Image.Image) -> Iterator[OverlayPainter]:
    """Yield a painter whose drawing is composited onto `canvas` on exit."""
    # Pillow does not antialias lines, so the overlay is supersampled.
    supersampling = 2 if max(canvas.size) <= 2048 else 1
    overlay = Image.new("RGBA", (canvas.width * supersampling, canvas.height * supersampling))
    yield OverlayPainter(overlay)
    overlay = overlay.reduce(supersampling)
    canvas.paste(overlay, mask=overlay)


class OverlayPainter:
    """Drawing primitives whose stroke width and font size scale with the image."""

    def __init__(self, image: Image.Image) -> None:
        self.draw, self.width, self.height = ImageDraw.Draw(image), image.width, image.height
        self.stroke_width = max(2, round(max(image.size) / 220))
        self.text_size = max(_MIN_TEXT_SIZE, max(image.size) // 34)
        self.line_height = round(self.text_size * 1.35)
        self.label_boxes: list[Box] = []  # in pixels; a later label moves down to avoid them

    def draw_pose(self, box: Box, angles: Angles | None, colour: str) -> None:
        x0, y0, x1, y1 = box[0] * self.width, box[1] * self.height, box[2] * self.width, box[3] * self.height
        self.draw.rectangle((x0, y0, x1, y1), outline=colour, width=self.stroke_width)
        if angles:
            self.draw_axes(
                angles, ((x0 + x1) / 2, (y0 + y1) / 2), max(0.45 * min(x1 - x0, y1 - y0), 6 * self.stroke_width)
            )

    def draw_legend(self, entries: Sequence[tuple[int, DrawableObject, str]]) -> None:
        """Draw one row per entry, with the object's axes beside its caption."""
        top, side = 0.0, min(self.width / 4, self.height / max(4, len(entries)))
        for index, item, colour in entries:
            if item.angles:
                self.draw.rectangle((0, top, side, top + side), "#ffffffb0", colour, self.stroke_width)
                self.draw_axes(item.angles, (side / 2, top + side / 2), 0.38 * side)
            self.draw_label(item.caption, (side if item.angles else 0, top), colour, index, " (anywhere)")
            top += side if item.angles else min(side, self.line_height)

    def draw_axes(self, angles: Angles, centre: Point, length: float) -> None:
        """Draw the three axes. The front axis ends in a dot (towards the viewer), a ring (away) or an arrowhead."""
        tips = [(centre[0] + dx * length, centre[1] + dy * length) for dx, dy in project_axes(*angles)]
        front_depth = compute_rotation_matrix(*angles)[0, 0]
        for axis in 2, 1, 0:
            has_arrowhead = axis > 0 or abs(front_depth) < IN_PLANE_THRESHOLD
            self.draw_arrow(centre, tips[axis], "white", self.stroke_width * 2, has_arrowhead)
            self.draw_arrow(centre, tips[axis], AXIS_COLOURS[axis], self.stroke_width * 1.3, has_arrowhead)
        if abs(front_depth) >= IN_PLANE_THRESHOLD:
            red, radius = AXIS_COLOURS[0], min(4 * self.stroke_width, length / 3)
            self.draw.circle(tips[0], radius + self.stroke_width / 2, "white")
            self.draw.circle(tips[0], radius, red if front_depth > 0 else "white", red, self.stroke_width)

    def draw_arrow(self, tail: Point, tip: Point, colour: str, width: float, has_arrowhead: bool) -> None:
        self.draw.line((tail, tip), colour, round(width))
        if has_arrowhead and math.dist(tail, tip) > 5 * self.stroke_width:
            heading = math.degrees(math.atan2(tip[0] - tail[0], tail[1] - tip[1]))
            self.draw.regular_polygon((tip, width + 2 * self.stroke_width), 3, rotation=-heading, fill=colour)

    def draw_label(self, text: str, corner: Point, colour: str, index: int, suffix: str = "") -> None:
        """Draw `text` and `suffix` on `colour`. If no font has `text`, draw the number of object `index` instead."""
        text = _shorten_label(text)
        font = find_font(text + suffix, self.text_size)
        text, font = (text if font else str(index + 1)) + suffix, font or ImageFont.load_default(self.text_size)
        width = self.draw.textlength(text, font) + 4 * self.stroke_width
        x, y = max(0, min(corner[0], self.width - width)), max(0, corner[1])
        candidates = [(x, y + row * self.line_height, x + width, y + (row + 1) * self.line_height) for row in range(3)]
        free_candidates = (
            box
            for box in candidates
            if box[3] <= self.height and not any(compute_box_iou(box, other) > 1e-6 for other in self.label_boxes)
        )
        self.label_boxes.append(label_box := next(free_candidates, candidates[0]))
        self.draw.rectangle(label_box, colour)
        self.draw.text(
            (x + 2 * self.stroke_width, label_box[1] + self.line_height / 2), text, "black", font, anchor="lm"
        )

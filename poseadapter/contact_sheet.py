"""Contact sheets: many images in one labelled grid."""

import math

from PIL import Image, ImageDraw, ImageOps

from poseadapter.layout.fonts import find_font

CELL_SIDE = 256
_GAP, _FONT_SIZE = 4, 12


class ContactSheet:
    """Collects thumbnails, so that a long run does not keep its images in memory."""

    def __init__(self) -> None:
        self._cells: list[tuple[Image.Image, str]] = []

    def add(self, image: Image.Image, label: str = "") -> None:
        """Add `image`, downscaled to at most `CELL_SIDE` pixels a side, with `label` under it."""
        side = min(CELL_SIDE, max(image.size))
        self._cells.append((ImageOps.contain(image, (side, side), Image.Resampling.LANCZOS), label))

    def render(self) -> Image.Image:
        """Tile the images in the order in which they were added."""
        width, image_height = (max(image.size[axis] for image, _ in self._cells) for axis in (0, 1))
        height = image_height + (_FONT_SIZE + 2 * _GAP) * any(label for _, label in self._cells)
        column_count = min(len(self._cells), max(8, math.isqrt(len(self._cells))))
        row_count = math.ceil(len(self._cells) / column_count)
        sheet = Image.new("RGB", (column_count * (width + _GAP) - _GAP, row_count * (height + _GAP) - _GAP), "white")
        for index, (image, label) in enumerate(self._cells):
            row, column = divmod(index, column_count)
            left, top = column * (width + _GAP), row * (height + _GAP)
            sheet.paste(image, (left + (width - image.width) // 2, top + (image_height - image.height) // 2))
            _draw_label(sheet, label, (left, top + image_height + _GAP // 2), width, index + 1)
        return sheet


def _draw_label(sheet: Image.Image, label: str, position: tuple[int, int], max_width: int, number: int) -> None:
    """Draw `label` on one line, shortened in the middle. Without a font for it, draw the image's `number`."""
    label = " ".join(label.split())
    if (font := find_font(label, _FONT_SIZE)) is None:
        label, font = str(number), find_font(str(number), _FONT_SIZE)
    text, length = label, len(label) // 2
    while font is not None and length > 1 and font.getlength(text) > max_width:
        length -= 1
        text = f"{label[:length]}..{label[-length:]}"
    ImageDraw.Draw(sheet).text(position, text, "black", font)

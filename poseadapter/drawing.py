"""Overlays of a layout's boxes, captions and orientation axes, and of its attention maps."""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from poseadapter.layout import Layout
from poseadapter.layout.overlay import BOX_COLOURS, create_blank_canvas, draw_objects
from poseadapter.layout.plan_view import draw_cuboids, draw_plan_view

_PANEL_GAP = 8


def draw_layout(
    layout: Layout, image: Image.Image | None = None, min_side: int = 512, colours: Sequence[str] = BOX_COLOURS
) -> Image.Image:
    """Draw `layout` over a copy of `image`, which is enlarged if its longer side is under `min_side`."""
    if image is None:
        return draw_objects(
            create_blank_canvas(layout.compute_size(min_side, multiple=1), min_side), layout.objects, colours
        )
    scale = max(1.0, min_side / max(image.size))
    size = round(image.width * scale), round(image.height * scale)
    return draw_objects(image.convert("RGB").resize(size, Image.Resampling.LANCZOS), layout.objects, colours)


def draw_scene(layout: Layout, image: Image.Image | None = None, min_side: int = 512) -> Image.Image:
    """Return `draw_layout`'s image. For a 3D layout, add the cuboids, and a plan view on the right."""
    drawing = draw_layout(layout, image, min_side)
    if not layout.is_3d:
        return drawing
    plan_side = max(drawing.height, min_side)
    sheet = Image.new("RGB", (drawing.width + _PANEL_GAP + plan_side, plan_side), "white")
    sheet.paste(draw_cuboids(drawing, layout), (0, (plan_side - drawing.height) // 2))
    sheet.paste(draw_plan_view(layout, plan_side), (drawing.width + _PANEL_GAP, 0))
    return sheet


def draw_attention(layout: Layout, image: Image.Image, maps: Any, min_side: int = 256) -> Image.Image:
    """Draw one panel per object of `layout`: `image`, dimmed where the object's attention map is low.

    `maps` has the shape (objects, rows, columns) and values from 0 to 1.
    """
    column_count, dimmed = min(4, len(layout.objects)), image.convert("RGB").point(lambda value: value // 5)
    panels = []
    for index, (item, weights) in enumerate(zip(layout.objects, maps.tolist(), strict=False)):
        mask_bytes = bytes(round(255 * min(1, max(0, weight))) for row in weights for weight in row)
        mask = Image.frombytes("L", (len(weights[0]), len(weights)), mask_bytes).resize(
            image.size, Image.Resampling.NEAREST
        )
        highlighted, colour = Image.composite(image.convert("RGB"), dimmed, mask), BOX_COLOURS[index % len(BOX_COLOURS)]
        panels.append(draw_layout(layout.model_copy(update={"objects": [item]}), highlighted, min_side, [colour]))
    if not panels:
        return draw_layout(layout, dimmed, min_side)
    width, height = panels[0].size
    grid = Image.new("RGB", (column_count * width, -(-len(panels) // column_count) * height))
    for index, panel in enumerate(panels):
        grid.paste(panel, (index % column_count * width, index // column_count * height))
    return grid

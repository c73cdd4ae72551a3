"""Turntables (Figure 1 of the paper): a sequence of layouts sampled from the same noise, as a GIF or contact sheet."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from PIL import Image

from poseadapter.contact_sheet import CELL_SIDE, ContactSheet
from poseadapter.drawing import draw_layout
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.layout.interpolation import interpolate_layouts
from poseadapter.rendering.motion import orbit_camera, turn_object
from poseadapter.sampling import Settings, generate_images
lazy from poseadapter.pipeline import PoseAdapterPipeline

Angle = Literal["azimuth", "polar", "rotation"]

MAX_FRAMES = 360


def sweep(
    layout: Layout,
    index: int = 0,
    frames: int = 24,
    angle: Angle = "azimuth",
    degrees: float | None = None,
    toys: bool = False,
) -> list[Layout]:
    """Return `frames` layouts that advance `angle` of object `index` by `degrees` (default: 360, or 45 for polar).

    The object keeps its cuboid, so its box changes with the angle. `toys` selects the toys' shapes, for toy models.
    """
    if not 0 <= index < len(layout.objects):
        raise PoseAdapterError(f"Expected 0 <= index < {len(layout.objects)} (the object count), got {index}.")
    if degrees is None:
        degrees = 45 if angle == "polar" else 360
    item = layout.objects[index]
    start = item.to_projection().replace(azimuth=item.azimuth or 0)
    poses = (start.replace(**{angle: getattr(start, angle) + offset}) for offset in _compute_offsets(frames, degrees))
    return [turn_object(layout, index, (pose.azimuth or 0, pose.polar, pose.rotation), toys) for pose in poses]


def orbit(layout: Layout, frames: int = 24, degrees: float = 360) -> list[Layout]:
    """Return `frames` layouts in which the camera of the 3D `layout` moves round the scene by `degrees`.

    An object that leaves the frame is omitted from those layouts.
    """
    return [orbit_camera(layout, offset) for offset in _compute_offsets(frames, degrees)]


def between(first: Layout, last: Layout, frames: int = 24) -> list[Layout]:
    """Interpolate `frames` layouts from `first` to `last`, matching objects by caption, along the shortest arcs."""
    if sorted(item.caption for item in first.objects) != sorted(item.caption for item in last.objects):
        raise PoseAdapterError("The two layouts must have the same captions, so that their objects can be matched.")
    for key in ("prompt", "background", "width", "height", "aspect"):
        if getattr(first, key) != getattr(last, key):
            raise PoseAdapterError(f'The two layouts differ in "{key}". Only boxes and angles can change.')
    return [interpolate_layouts(first, last, fraction) for fraction in _compute_frame_fractions(frames, closed=False)]


def draw_frames(
    pipe: PoseAdapterPipeline, layouts: Sequence[Layout], settings: Settings | None = None, **pipeline_kwargs: Any
) -> Iterator[Image.Image]:
    """Generate one image for each of `layouts`, all from the same seed and hence the same initial noise."""
    return generate_images(pipe, ((layout, settings or Settings()) for layout in layouts), **pipeline_kwargs)


def gif(images: Sequence[Image.Image], fps: float = 12) -> bytes:
    """Encode `images` as a looping GIF at `fps` frames per second."""
    file = io.BytesIO()
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=round(1000 / fps), loop=0)
    return file.getvalue()


def contact_sheet(images: Sequence[Image.Image], layouts: Sequence[Layout] | None = None) -> Image.Image:
    """Tile `images` in a grid, downscaling large ones. With `layouts`, overlay their boxes and axes."""
    if layouts:
        images = [draw_layout(layout, image, CELL_SIDE) for layout, image in zip(layouts, images, strict=True)]
    sheet = ContactSheet()
    for image in images:
        sheet.add(image)
    return sheet.render()


def _compute_offsets(frames: int, degrees: float) -> list[float]:
    if not math.isfinite(degrees):
        raise PoseAdapterError(f"Expected a finite number of degrees, got {degrees}.")
    # The last frame of a full rotation equals the first, so it is omitted and the GIF loops evenly.
    return [fraction * degrees for fraction in _compute_frame_fractions(frames, closed=degrees % 360 == 0)]


def _compute_frame_fractions(frames: int, closed: bool) -> list[float]:
    if not 2 <= frames <= MAX_FRAMES:
        raise PoseAdapterError(f"Expected 2 <= frames <= {MAX_FRAMES}, got {frames}.")
    return [frame / (frames if closed else frames - 1) for frame in range(frames)]

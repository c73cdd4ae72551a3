"""Crop, resize and flip an image together with its boxes, angles and text.

Angles are measured from the viewing ray, so only a flip changes them. A resize is always uniform.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box, compute_box_area, crop_box, flip_angles, flip_box, intersect_boxes

Size = tuple[int, int]
FULL_WINDOW: Box = (0.0, 0.0, 1.0, 1.0)
ANGLE_KEYS = ("azimuth", "polar", "rotation")
_SIDE_PATTERN = re.compile(r"\b(left|right)(?=(?:most|wards?)?\b)", re.IGNORECASE)


def compute_bucket_sizes(resolution: int, aspects: Sequence[float]) -> list[Size]:
    """Return the image sizes that sampling generates at `resolution` for `aspects`."""
    return sorted({Layout.model_construct(aspect=aspect).compute_size(resolution) for aspect in aspects})


def find_nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """Return the one of `buckets` that requires the least cropping of an image of `size`."""
    return min(buckets, key=lambda bucket: abs(math.log(size[0] * bucket[1] / (size[1] * bucket[0]))))


def compute_visible_fraction(box: Box, window: Box) -> float:
    """Return the fraction of the area of `box` that is inside `window`."""
    return compute_box_area(intersect_boxes(box, window)) / compute_box_area(box)


def compute_crop_window(size: Size, bucket: Size, boxes: Sequence[Box]) -> Box:
    """Return the largest crop of `size` with the aspect ratio of `bucket`.

    Its position maximizes the visible fraction of `boxes`. Ties go to the most central position.
    """
    aspect_ratio = size[0] * bucket[1] / (size[1] * bucket[0])
    if aspect_ratio == 1:
        return FULL_WINDOW
    axis, length = (0, 1 / aspect_ratio) if aspect_ratio > 1 else (1, aspect_ratio)
    centre = (1 - length) / 2
    spans = [(box[axis], box[axis + 2]) for box in boxes]

    min_start = max((high - length for _, high in spans), default=centre)
    max_start = min((low for low, _ in spans), default=centre)

    def score_start(start: float) -> tuple[float, float]:
        visible = sum(max(0.0, min(high, start + length) - max(low, start)) / (high - low) for low, high in spans)
        return round(visible, 6), -abs(start - centre)

    if min_start <= max_start:  # every start in this range contains all boxes completely
        start = min(max(centre, min_start), max_start)
    else:  # the score is piecewise linear, with breakpoints where a window edge meets a box edge
        edges = (min(max(start, 0.0), 1 - length) for low, high in spans for start in (low, high - length))
        start = max([centre, *edges], key=score_start)
    end = min(start + length, 1.0)
    return (start, 0.0, end, 1.0) if axis == 0 else (0.0, start, 1.0, end)


def sample_crop_window(base_window: Box, boxes: Sequence[Box], min_scale: float, rng: np.random.Generator) -> Box:
    """Sample a crop with the aspect ratio of `base_window` that contains as much of each of `boxes`.

    `min_scale` is the minimum side length, as a fraction of that of `base_window`.
    """
    visible = np.array([intersect_boxes(box, base_window) for box in boxes]).reshape(-1, 4)
    low, high = visible[:, :2].min(0, initial=1.0), visible[:, 2:].max(0, initial=0.0)
    extent = np.subtract(base_window[2:], base_window[:2])
    extent *= max(rng.uniform(min_scale, 1.0), *((high - low) / extent))
    min_start, max_start = np.maximum(high - extent, 0.0), np.minimum(low, 1 - extent)
    start = min_start + rng.random(2) * (max_start - min_start)
    left, top, right, bottom = np.clip([*start, *(start + extent)], 0.0, 1.0).tolist()
    return left, top, right, bottom


def has_side_words(text: str) -> bool:
    """Return whether `text` contains "left" or "right", which a flip would invalidate."""
    lower = text.lower()  # substring search is ten times as fast as the regular expression
    return ("left" in lower or "right" in lower) and _SIDE_PATTERN.search(text) is not None


def swap_side_words(text: str) -> str:
    """Swap "left" and "right" in `text`, preserving case."""

    def swap_word(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    return _SIDE_PATTERN.sub(swap_word, text) if has_side_words(text) else text


def move_item(item: LayoutObject, window: Box, flip: bool) -> LayoutObject:
    """Return `item` as it appears after `transform_image` with `window` and `flip`. Other keys are unchanged."""
    box = item.box and crop_box(item.box, window)
    if not flip:
        return item.model_copy(update={"box": box})
    flipped_angles = dict(zip(ANGLE_KEYS, flip_angles(item.angles), strict=True)) if item.angles else {}
    return item.model_copy(
        update={"caption": swap_side_words(item.caption), "box": box and flip_box(box), **flipped_angles}
    )


def transform_image(image: Image.Image, window: Box, size: Size, flip: bool) -> Image.Image:
    """Crop `image` to `window`, resize it to `size`, and mirror it if `flip`."""
    left, top, right, bottom = window
    crop = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    image = image.resize(size, Image.Resampling.LANCZOS, box=crop)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image

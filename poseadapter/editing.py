"""Move, rotate, add or remove objects in an image, preserving every pixel outside their boxes.

The affected boxes are regenerated from noise under the new layout. At each step, the other latents are constrained to
the source image's latents at that step's sigma, so that the result matches its surroundings. A region vacated by an
object is constrained to an interpolation of the surrounding colours at high sigmas; otherwise the model would generate
a new object there.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy import torch

from poseadapter.backbones.limits import compute_supported_size, get_max_side_tokens
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import normalize_image, open_image
from poseadapter.layout import Layout, LayoutLike
from poseadapter.layout.geometry import Box, compute_box_iou
from poseadapter.sampling import Settings, draw
lazy from poseadapter.pipeline import PoseAdapterPipeline
lazy from poseadapter.pipeline.autoencoding import ImageCodec
lazy from poseadapter.pipeline.constraints import LatentConstraint

StepCallback = Callable[[Any, int, Any, dict[str, Any]], dict[str, Any]]

# Sizes are rounded to a multiple of the token size, which distorts the aspect ratio of small images.
ASPECT_TOLERANCE = 1.15
# Generated objects slightly exceed their boxes, so a smaller margin leaves fragments of a moved object.
DEFAULT_MARGIN, MAX_MARGIN = 0.05, 0.5
# Shapes are determined above this sigma, and texture below it.
RELEASE_SIGMA = 0.6
FILL_GRID_SIZE = 32


def find_affected_boxes(before: Layout, after: Layout) -> list[Box]:
    """Return the old and new boxes of changed objects, and of overlapping pairs whose depth order changed."""
    old, new = (
        Counter(
            (item.caption, item.box, item.angles, item.mesh, item.size, item.image)
            for item in map(layout.objects.__getitem__, layout.far_to_near())
        )
        for layout in (before, after)
    )
    swapped = set(combinations(old, 2)) & {(near, far) for far, near in combinations(new, 2)}
    reordered_objects = [item for a, b in swapped if a[1] and b[1] and compute_box_iou(a[1], b[1]) for item in (a, b)]
    boxes = []
    for caption, box, *_ in [*(old - new), *(new - old), *reordered_objects]:
        if box is None:
            raise PoseAdapterError(f'"{caption}" has no box, so the region to regenerate is undefined. Add a box.')
        boxes.append(box)
    return list(dict.fromkeys(boxes))


def drop_stale_prompt(before: Layout, after: Layout) -> Layout:
    """Return `after`, without its prompt if the captions differ from `before` but the prompt does not."""
    captions_changed = [item.caption for item in after.objects] != [item.caption for item in before.objects]
    return after.replace(prompt=None) if captions_changed and after.prompt == before.prompt else after


def with_image_aspect(layout: Layout, size: tuple[int, int]) -> Layout:
    """Return `layout` with the aspect ratio of `size`, unless it sets an aspect ratio or both sides."""
    return layout if layout.aspect or (layout.width and layout.height) else layout.replace(aspect=size[0] / size[1])


def project_onto_image(layout: Layout, size: tuple[int, int]) -> Layout:
    """Return the 2.5D projection of `layout` onto an image of `size`. Raise if their aspect ratios differ."""
    _check_aspect(layout, size)
    return (with_image_aspect(layout, size) if layout.is_3d else layout).to_projection()


def _check_aspect(layout: Layout, size: tuple[int, int]) -> None:
    """Raise if the aspect ratio of `layout` differs from that of `size`, which would misalign its boxes."""
    aspect = layout.width / layout.height if layout.width and layout.height else layout.aspect
    if aspect and abs(math.log(aspect * size[1] / size[0])) > math.log(ASPECT_TOLERANCE):
        raise PoseAdapterError(
            f"The layout has an aspect ratio of {aspect:.2f}, but the image is {size[0]} x {size[1]}. "
            "An edit keeps the image's shape, and boxes refer to the upright image."
        )


def edit(
    pipe: PoseAdapterPipeline,
    image: Image.Image | str | Path,
    before: LayoutLike,
    after: LayoutLike,
    settings: Settings | None = None,
    margin: float = DEFAULT_MARGIN,
    callback_on_step_end: StepCallback | None = None,
) -> Image.Image:
    """Edit `image`, described by the layout `before`, to match `after`. The result has the upright image's size.

    `margin` widens the regenerated region by that fraction of the image and blends across it, to cover shadows and
    inexact boxes. With `margin=0`, no pixel outside the affected boxes changes.
    """
    before, after = Layout.coerce(before), Layout.coerce(after)
    image = open_image(image) if isinstance(image, str | Path) else normalize_image(image)
    image.info = {}  # The result would inherit the metadata, including GPS coordinates.
    if not 0 <= margin <= MAX_MARGIN:
        raise PoseAdapterError(f"Expected 0 <= margin <= {MAX_MARGIN} (a fraction of the image), got {margin}.")
    before, after = project_onto_image(before, image.size), project_onto_image(after, image.size)
    boxes = find_affected_boxes(before, after)
    if not boxes:
        return image

    settings = (settings or Settings()).with_defaults(pipe)
    width, height = _compute_working_size(pipe, before, image.size)
    regenerated = _compute_blend_weights(boxes, (width, height), margin) > 0
    occupied = [item.box for item in after.objects if item.box]
    vacated = regenerated & (_compute_blend_weights(occupied, (width, height), 0) == 0)
    source_image = image.resize((width, height), Image.Resampling.LANCZOS)
    source_image.paste(_fill_masked_region(source_image, boxes + occupied), mask=Image.fromarray(vacated))
    with torch.no_grad():
        source_latents = ImageCodec.from_pipeline(pipe).encode_images([source_image])
    pipe.maybe_free_model_hooks()
    masks = torch.from_numpy(np.stack([regenerated & ~vacated, regenerated])).float()
    constraint_weights = 1 - torch.nn.functional.adaptive_max_pool2d(masks, source_latents.shape[-2:]).to(
        source_latents.device
    )
    constraints = [
        LatentConstraint(source_latents * weight, weight, sigma)
        for weight, sigma in zip(constraint_weights, (RELEASE_SIGMA, 0.0), strict=True)
    ]
    generated = draw(
        pipe,
        after,
        settings,
        width=width,
        height=height,
        constraints=constraints,
        callback_on_step_end=callback_on_step_end,
    )
    mask = Image.fromarray(np.round(255 * _compute_blend_weights(boxes, image.size, margin)).astype(np.uint8))
    return Image.composite(generated.resize(image.size, Image.Resampling.LANCZOS), image, mask)


def _compute_working_size(pipe: PoseAdapterPipeline, layout: Layout, size: tuple[int, int]) -> tuple[int, int]:
    """Return `size` if it is the output size of `layout`, otherwise the training area at the same aspect ratio."""
    with suppress(PoseAdapterError):
        if pipe.get_output_size(layout) == size:
            return size
    token, table = pipe.backbone.get_token_size(pipe), get_max_side_tokens(pipe.transformer.config)
    return compute_supported_size(size, pipe.defaults["resolution"], token, table)


def _fill_masked_region(image: Image.Image, boxes: list[Box]) -> Image.Image:
    """Return a smooth image, interpolated by inverse distance weighting from the pixels outside all `boxes`."""
    grid = FILL_GRID_SIZE, FILL_GRID_SIZE
    unmasked = _compute_blend_weights(boxes, grid, margin=1.5 / FILL_GRID_SIZE) == 0
    if not unmasked.any():
        unmasked = ~unmasked
    distances = ((np.indices(grid).reshape(2, -1).T[:, None] - np.argwhere(unmasked)) ** 2).sum(axis=2)
    weights = 1 / (1.0 + distances) ** 2
    colours = weights @ np.asarray(image.resize(grid, Image.Resampling.BOX))[unmasked] / weights.sum(1, keepdims=True)
    small = Image.fromarray(colours.reshape(*grid, 3).round().astype(np.uint8))
    return small.resize(image.size, Image.Resampling.BICUBIC)


def _compute_blend_weights(boxes: list[Box], size: tuple[int, int], margin: float) -> NDArray[np.float32]:
    """Return (H, W) weights: 1 for pixel centres in `boxes`, falling to 0 across the outer half of `margin`."""

    def compute_axis_weights(length: int, low: float, high: float) -> NDArray[np.float32]:
        centres = (np.arange(length) + 0.5) / length
        outside = np.maximum(low - centres, centres - high)
        return (np.clip(2 - 2 * outside / margin, 0, 1) if margin else outside <= 0).astype(np.float32)

    weights = np.zeros(size[::-1], np.float32)
    for x0, y0, x1, y1 in boxes:
        np.maximum(
            weights, np.outer(compute_axis_weights(size[1], y0, y1), compute_axis_weights(size[0], x0, x1)), out=weights
        )
    return weights

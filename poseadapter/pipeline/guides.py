"""The guide image, encoded as a reference or as a constraint on the latents."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from poseadapter.backbones.latents import Grid
from poseadapter.layout import Layout
from poseadapter.layout.meshes import NO_PROXY
from poseadapter.model import compute_box_coverage
from poseadapter.pipeline.autoencoding import ImageCodec
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.constraints import LatentConstraint
from poseadapter.pipeline.denoising import Step
from poseadapter.pipeline.instructions import get_guide_number
from poseadapter.pipeline.references import ReferenceConditioning, encode_references
from poseadapter.rendering.guide import GUIDE_BACKGROUND, render_guide

_CLEAR_MARGIN = 0.06  # the margin round a proxy's box that is kept free of objects, as a fraction of the image


class ImageConditioning(NamedTuple):
    """The encoded guide and reference images of one call."""

    constraints: tuple[LatentConstraint, ...] = ()
    guide_step_count: int = 0  # the number of initial steps that use `guide_references`
    guide_references: ReferenceConditioning | None = None  # every reference, including the guide
    references: ReferenceConditioning | None = None  # the same without the guide


def encode_image_conditioning(codec: ImageCodec, config: SamplingConfig, steps: Sequence[Step]) -> ImageConditioning:
    """Encode the guide: as a reference, with any others, if the family supports those, and else as a start image."""
    # As in img2img at a strength of 1 - `guide_strength`, but for at least one step.
    step_count = max(1, math.floor(len(steps) * config.control.guide_strength + 1e-6))
    if codec.latent_format.supports_references:
        has_guide = any(get_guide_number(config.control, layout) for layout in config.image_layouts)
        return ImageConditioning(config.constraints, step_count * has_guide, *encode_references(codec, config))
    min_sigma = steps[step_count - 1].next_sigma
    if config.guide_images:
        latents = codec.encode_images(
            [image.resize(config.size, Image.Resampling.LANCZOS) for image in config.guide_images]
        )
        guide = LatentConstraint(latents, torch.ones_like(latents[:, :1]), min_sigma, covers_canvas=True)
    elif any(map(config.control.get_guide_layout, config.image_layouts)):
        guide = _encode_rendered_guides(codec, config, min_sigma)
    else:
        return ImageConditioning(config.constraints)
    return ImageConditioning((guide, *config.constraints))


def _encode_rendered_guides(codec: ImageCodec, config: SamplingConfig, min_sigma: float) -> LatentConstraint:
    """Render and encode the proxies of each image. The model's own background replaces the guide's round each proxy.

    Unconstrained, the rest of a box would grow into more of the object, since it attends to the object's caption.
    """
    mode, blank = config.control, Image.new("RGB", config.size, GUIDE_BACKGROUND)
    layouts = [mode.get_guide_layout(layout) for layout in config.image_layouts]
    images, coverage, guides = [], torch.zeros(len(layouts), 1, blank.height, blank.width), {}
    for row, (key, layout) in enumerate(zip(map(id, config.image_layouts), layouts, strict=True)):
        if layout is not None:
            if key not in guides:
                guides[key] = render_guide(layout, config.size, mode.is_toy_model)
            coverage[row] = 1 if config.guide_covers_canvas else torch.from_numpy(guides[key].coverage)
        images.append(blank if layout is None else guides[key].image)
    covers_canvas = bool(coverage.all())
    latents = codec.encode_images(images)
    background = torch.zeros(()) if covers_canvas else codec.encode_images([blank])
    size = latents.shape[2], latents.shape[3]
    weight = adaptive_avg_pool2d(coverage, size).to(latents.device)
    masks = torch.stack([_compute_background_masks(layout, size) for layout in layouts], 1).to(weight)
    premultiplied = (latents - (1 - weight) * background) * (weight > 0)
    return LatentConstraint(premultiplied, weight, min_sigma, covers_canvas, *masks)


def _compute_background_masks(layout: Layout | None, size: Grid) -> Tensor:
    """Return (2, 1, h, w) masks: the cells near a proxy's box but in no other box, and the cells near no box."""

    def compute_mask(has_proxy: bool, margin: float) -> Tensor:
        objects = layout.objects if layout else []
        boxes = [item.box for item in objects if item.box and (item.mesh != NO_PROXY) == has_proxy]
        expanded = (torch.tensor(boxes).view(1, -1, 4) + margin * torch.tensor([-1, -1, 1, 1])).clamp(0, 1)
        return compute_box_coverage(expanded, size).any(-1).view(1, *size)

    is_near = compute_mask(True, _CLEAR_MARGIN)
    return torch.stack([is_near & ~compute_mask(False, 0), ~is_near & ~compute_mask(False, _CLEAR_MARGIN)])

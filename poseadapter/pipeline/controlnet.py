"""Sampling with a ControlNet on CNOCS maps, with one conditional pass per object (Disentangled Object Sampling).

A ControlNet sees one prompt and one map, so it confuses the captions of several objects. Each object therefore also
gets a pass with its own caption and cuboid, and that velocity replaces the scene's in its box.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import cpu_offload
from diffusers import ModelMixin, SD3ControlNetModel
from torch import Tensor
from torch.nn.functional import interpolate

from poseadapter.backbones.denoiser import Denoiser, PassConditioning
from poseadapter.backbones.limits import compute_supported_size
from poseadapter.backbones.patching import patch_attributes
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.model.regions import assign_token_groups
from poseadapter.pipeline.autoencoding import ImageCodec
from poseadapter.pipeline.conditioning import Branch, Conditioning
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.denoising import Step
from poseadapter.rendering.cnocs import render_cnocs

_MAX_AREA_RATIO = 1.15  # allows for rounding a non-square image of the training area to whole tokens
_MAX_CPU_ROWS = 16  # per pass; a CPU gains nothing from larger batches
_ACTIVATIONS_PER_TOKEN = 48  # an upper bound on a pass's live activations and residuals, in multiples of the width


class ObjectPasses(NamedTuple):
    """The inputs of the K per-object passes, in the order of `Conditioning.object_texts`."""

    image_indices: Sequence[int]
    map_latents: Tensor  # (K, C, h, w)
    masks: Tensor  # (K, 1, h, w) bool: the latent cells that each object owns; disjoint within an image


@dataclass(frozen=True)
class ControlNetConditioning:
    """A ControlNet, and its encoded maps for B images."""

    model: SD3ControlNetModel
    map_latents: Tensor  # (B, C, h, w)
    scales: Tensor  # (B, 1, 1): 0 for an image with no cuboid, otherwise 1
    objects: ObjectPasses | None
    step_count: int  # the number of initial steps that it conditions
    max_rows: int  # per pass
    is_compiled: bool

    def predict(
        self,
        denoiser: Denoiser,
        transformer: ModelMixin,
        conditioning: Conditioning,
        x_t: Tensor,
        step: Step,
        branches: Sequence[Branch],
        options: Mapping[str, Any],
    ) -> dict[Branch, Tensor]:
        """Predict the velocity of each of `branches`, and blend the per-object velocities into the layout branch.

        As in the published pipeline, the unconditional branch has the ControlNet too, unless a prompt-only branch
        separates the layout from the prompt.
        """
        scales = [self.scales * (branch is Branch.LAYOUT or Branch.PROMPT not in branches) for branch in branches]
        latents, maps = [x_t] * len(branches), [self.map_latents] * len(branches)
        texts = [conditioning.texts[branch] for branch in branches]
        if self.objects is not None and conditioning.object_texts is not None:
            latents += [x_t[index : index + 1] for index in self.objects.image_indices]
            maps.append(self.objects.map_latents)
            texts.append(conditioning.object_texts)
            scales.append(self.scales.new_ones(len(self.objects.image_indices), 1, 1))
        text = TextEmbeddings.stack(texts)
        assert text.pooled is not None
        inputs = (
            *(torch.cat(parts).to(text.tokens.dtype) for parts in (latents, maps, scales)),
            text.pooled,
            text.tokens,
        )
        # The ControlNet ignores masks, so rows of different text lengths cannot share a pass.
        lengths = [
            (length, len(rows))
            for length, run in groupby(text.row_lengths)
            for rows in batched(run, self.max_rows, strict=False)
        ]
        chunks = zip(lengths, *(tensor.split([count for _, count in lengths]) for tensor in inputs), strict=True)
        velocity = torch.cat(
            [
                self._run_pass(denoiser, transformer, step, options, *chunk, tokens[:, :length])
                for (length, _), *chunk, tokens in chunks
            ]
        )

        scene_row_count = len(branches) * len(x_t)
        velocities = dict(zip(branches, velocity[:scene_row_count].chunk(len(branches)), strict=True))
        if self.objects is not None:
            blended = velocities[Branch.LAYOUT]
            object_rows = zip(self.objects.image_indices, self.objects.masks, velocity[scene_row_count:], strict=True)
            for index, mask, object_velocity in object_rows:
                blended[index] = torch.where(mask, object_velocity, blended[index])
        return velocities

    def _run_pass(
        self, denoiser: Denoiser, transformer: ModelMixin, step: Step, options: Mapping[str, Any], *inputs: Tensor
    ) -> Tensor:
        x_t, map_latents, scales, pooled, tokens = inputs
        sigma = step.sigma_tensor.expand(len(x_t))
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        residuals = self.model(
            hidden_states=x_t,
            controlnet_cond=map_latents,
            encoder_hidden_states=tokens,
            pooled_projections=torch.zeros_like(pooled)
            if self.model.config.force_zeros_for_pooled_projection
            else pooled,
            timestep=1000 * sigma,
            return_dict=False,
        )[0]
        options = {**options, "block_controlnet_hidden_states": [residual.mul_(scales) for residual in residuals]}
        conditioning = PassConditioning(TextEmbeddings(tokens, pooled))
        return denoiser.predict_velocity(transformer, x_t, sigma, conditioning, **options)


def create_draft_config(config: SamplingConfig, resolution: int) -> SamplingConfig | None:
    """Return the config of a draft at the ControlNet's `resolution`, or None if `config` is no larger."""
    if not config.uses_controlnet or math.prod(config.size) <= _MAX_AREA_RATIO * resolution**2:
        return None
    token_size = config.size[0] // config.grid[1]
    width, height = compute_supported_size(config.size, resolution, token_size, max(config.grid))
    grid = height // token_size, width // token_size

    def get_draft_size(latents: Tensor) -> tuple[int, int]:
        patch_size = latents.shape[2] // config.grid[0]
        return grid[0] * patch_size, grid[1] * patch_size

    constraints = tuple(constraint.resize(get_draft_size(constraint.latents)) for constraint in config.constraints)
    if (noise := config.latents) is not None:  # subsampling keeps its unit variance, which averaging would not
        noise = interpolate(noise, get_draft_size(noise), mode="nearest-exact")
    return replace(config, size=(width, height), grid=grid, constraints=constraints, latents=noise, output_type="pil")


def encode_controlnet_conditioning(
    model: SD3ControlNetModel, codec: ImageCodec, config: SamplingConfig, step_count: int
) -> ControlNetConditioning:
    """Render and encode the CNOCS map of each scene of `config`, and of each object that gets its own pass."""
    layouts, vae, is_toy = config.image_layouts, codec.vae, config.control.is_toy_model
    shift = 0 if model.config.force_zeros_for_pooled_projection else vae.config.shift_factor  # the stock convention
    cache: dict[tuple[int, int | None], Tensor] = {}

    def encode_map(image_index: int, object_index: int | None = None) -> Tensor:
        """Encode one map to the mode of the posterior, so that images repeat. One at a time bounds the memory."""
        if (key := (id(layouts[image_index]), object_index)) not in cache:
            values = np.moveaxis(render_cnocs(layouts[image_index], config.size, is_toy, object_index), -1, 0)
            pixels = torch.from_numpy(np.ascontiguousarray(values))[None].to(config.device, vae.dtype)
            cache[key] = (vae.encode(pixels).latent_dist.mode() - shift) * vae.config.scaling_factor
        return cache[key]

    map_latents, objects = torch.cat([encode_map(index) for index in range(len(layouts))]), None
    if pairs := config.list_object_passes():
        size = map_latents.shape[2], map_latents.shape[3]
        groups = [assign_token_groups(layout, size).view(1, *size) for layout in layouts]
        masks = torch.stack([groups[image_index] == object_index + 1 for image_index, object_index in pairs])
        object_maps = torch.cat([encode_map(*pair) for pair in pairs])
        objects = ObjectPasses([image_index for image_index, _ in pairs], object_maps, masks.to(config.device))
    scales = torch.tensor([config.control.uses_controlnet(layout) for layout in layouts]).view(-1, 1, 1).to(map_latents)
    # The stock pipeline conditions a step if it ends at or before the cut-off, which a short schedule's may never do.
    controlled_step_count = max(1, math.floor(step_count * config.controlnet_end + 1e-6))
    max_rows, is_compiled = _compute_max_rows(model, config), config.compile_options is not None
    return ControlNetConditioning(model, map_latents, scales, objects, controlled_step_count, max_rows, is_compiled)


def _compute_max_rows(model: SD3ControlNetModel, config: SamplingConfig) -> int:
    """Return the number of batch rows whose activations fit in a tenth of the GPU's memory, and at least 2."""
    if config.device.type != "cuda":
        return _MAX_CPU_ROWS
    token_count = math.prod(config.grid) + config.text_options.max_sequence_length
    row_bytes = token_count * model.inner_dim * model.dtype.itemsize * _ACTIVATIONS_PER_TOKEN
    return max(2, torch.cuda.get_device_properties(config.device).total_memory // 10 // row_bytes)


@contextmanager
def use_controlnet(model: SD3ControlNetModel, transformer: ModelMixin, config: SamplingConfig) -> Iterator[None]:
    """Place, offload and compile `model` in the same way as `transformer`, within the context."""
    is_offloaded = transformer.device.type != config.device.type or hasattr(transformer, "_hf_hook")
    is_sequential = transformer.device.type == "meta" and config.device.type != "meta"
    if not hasattr(model, "_hf_hook"):
        torch.nn.Module.to(model, "cpu" if is_sequential else config.device, transformer.dtype)
        if is_sequential:
            cpu_offload(model, config.device, offload_buffers=True)
    blocks = model.transformer_blocks if config.compile_options is not None else []
    options = config.compile_options or {}
    try:
        with patch_attributes((block, "forward", torch.compile(block.forward, **options)) for block in blocks):
            yield
    finally:
        if is_offloaded and not hasattr(model, "_hf_hook"):
            model.to("cpu")

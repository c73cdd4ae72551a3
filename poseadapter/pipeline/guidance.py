"""Classifier-free guidance (section 3.5), and the forward passes of its branches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from diffusers import ModelMixin
from torch import Tensor

from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.patching import AttributePatch, patch_attributes
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.pipeline.conditioning import Branch, Conditioning
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.controlnet import ControlNetConditioning
from poseadapter.pipeline.denoising import Step
from poseadapter.pipeline.guides import ImageConditioning


class GuidedVelocity(NamedTuple):
    """The guided velocity, and that of the conditional branch alone."""

    guided: Tensor
    conditional: Tensor


class Phase(NamedTuple):
    """What the passes of a step are conditioned on. The velocity is discontinuous where it changes."""

    branches: tuple[Branch, ...]  # the conditional branch is last
    uses_guide: bool = False  # whether the guide is among the reference images
    uses_controlnet: bool = False


def predict_guided_velocity(predictor: BranchPredictor, x_t: Tensor, step: Step) -> GuidedVelocity:
    """Predict the velocity at `x_t` with classifier-free guidance.

    With u the unconditional velocity, p that of the prompt, and c that of prompt and layout, it is u + g (c - u). With
    a layout guidance scale l, it is u + g (p - u) + l (c - p).
    """
    guidance, layout_scale = predictor.config.guidance, predictor.config.layout_guidance_scale
    branches = predictor.get_phase(step).branches
    velocities = predictor.predict(x_t, step, branches)
    conditional = velocities[branches[-1]]
    guided = prompted = velocities.get(Branch.PROMPT, conditional)
    if (unconditional := velocities.get(Branch.UNCONDITIONAL)) is not None:
        guided = unconditional + guidance.get_weight(step.sigma) * (prompted - unconditional)
    if Branch.LAYOUT in branches and layout_scale is not None:
        guided = guided + layout_scale * (conditional - prompted)
    if unconditional is not None:
        if (skip := guidance.skip_layer) is not None and skip.start < step.number < skip.stop:
            skipped = predictor.predict(x_t, step, branches[-1:], skip_layers=skip.layers)[branches[-1]]
            guided = guided + skip.scale * (conditional - skipped)
        if guidance.max_norm_ratio is not None:
            limit, norm = (torch.linalg.vector_norm(v, dim=(1, 2, 3), keepdim=True) for v in (conditional, guided))
            guided = guided * (guidance.max_norm_ratio * limit / norm).clamp(max=1)
    return GuidedVelocity(guided, conditional)


@dataclass
class BranchPredictor:
    """Runs the transformer for the guidance branches of one call."""

    backbone: Backbone
    transformer: ModelMixin
    conditioning: Conditioning
    images: ImageConditioning
    config: SamplingConfig
    controlnet: ControlNetConditioning | None = None
    _passes: dict[Phase, PassConditioning] = field(default_factory=dict, init=False)
    _patches: dict[Phase, list[AttributePatch]] = field(default_factory=dict, init=False)

    def get_phase(self, step: Step) -> Phase:
        """Return the branches and references that `step` uses."""
        start, end = self.config.control_interval
        is_in_interval = start <= step.number / step.total < end
        uses_controlnet = is_in_interval and self.controlnet is not None and step.number < self.controlnet.step_count
        uses_layout = uses_controlnet or (is_in_interval and self.conditioning.layout.is_active)
        branches = [Branch.LAYOUT if uses_layout else Branch.PROMPT]
        if uses_layout and self.config.layout_guidance_scale is not None:
            branches.insert(0, Branch.PROMPT)
        if Branch.UNCONDITIONAL in self.conditioning.texts and self.config.guidance.get_weight(step.sigma) != 1:
            branches.insert(0, Branch.UNCONDITIONAL)
        return Phase(tuple(branches), step.number < self.images.guide_step_count, uses_controlnet)

    def predict(self, x_t: Tensor, step: Step, branches: Sequence[Branch], **options: Any) -> dict[Branch, Tensor]:
        """Predict the velocity of each of `branches`, in one batch if the stock pipeline batches them."""
        phase, velocities = self.get_phase(step), dict[Branch, Tensor]()
        options["joint_attention_kwargs"] = dict(self.config.attention_kwargs or {})
        if self.controlnet is not None and phase.uses_controlnet:
            denoiser = self.backbone.denoiser
            return self.controlnet.predict(denoiser, self.transformer, self.conditioning, x_t, step, branches, options)
        for batch in [branches] if self.backbone.recipe.batches_branches else [[branch] for branch in branches]:
            velocity = self._run_pass(x_t, step, phase._replace(branches=tuple(batch)), options)
            velocities.update(zip(batch, velocity.chunk(len(batch)), strict=True))
        return velocities

    def update(self, conditioning: Conditioning, config: SamplingConfig) -> None:
        """Continue with `conditioning` and `config` after a callback, which may also have switched a LoRA."""
        if conditioning is not self.conditioning:
            self._passes.clear()
        self._patches.clear()
        self.conditioning, self.config = conditioning, config

    def _run_pass(self, x_t: Tensor, step: Step, phase: Phase, options: dict[str, Any]) -> Tensor:
        denoiser, branch_count = self.backbone.denoiser, len(phase.branches)
        if self.config.compile_options is not None:
            torch.compiler.cudagraph_mark_step_begin()  # the blocks of one pass feed each other, so they are one step
        if phase not in self._passes:
            self._passes[phase] = self._build_pass(phase)
        if phase not in self._patches:
            self._patches[phase] = denoiser.create_pass_patches(self.transformer, branch_count, self.config.grid)
        conditioning = self._passes[phase]
        rows = torch.cat([x_t] * branch_count).to(conditioning.text.tokens.dtype)
        with patch_attributes(self._patches[phase]):
            sigma = step.sigma_tensor.expand(len(rows))
            return denoiser.predict_velocity(self.transformer, rows, sigma, conditioning, **options)

    def _build_pass(self, phase: Phase) -> PassConditioning:
        denoiser, texts, layout = self.backbone.denoiser, self.conditioning.texts, self.conditioning.layout
        text = TextEmbeddings.stack([texts[branch] for branch in phase.branches])
        # The ControlNet route keeps the stock inputs throughout.
        rows = (text if self.controlnet else denoiser.merge_padding_tokens(self.transformer, text)).split_rows()
        first_row = len(rows) - len(layout.layouts) if Branch.LAYOUT in phase.branches else None
        references = self.images.guide_references if phase.uses_guide else self.images.references
        if references is None:
            return layout.build_pass(denoiser, rows, first_row)
        tokens = references.tokens._replace(tokens=torch.cat([references.tokens.tokens] * len(phase.branches)))
        return layout.build_pass(denoiser, rows, first_row, references.groups, tokens)

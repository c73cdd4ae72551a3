"""How `ZImagePipeline` samples."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import SchedulerMixin

from poseadapter.backbones.recipe import GuidanceConfig, SamplingRecipe, ScheduleConfig, compute_resolution_shift


class ZImageRecipe(SamplingRecipe):
    defaults = {"num_inference_steps": 50, "guidance_scale": 5.0, "max_sequence_length": 512, "guide_strength": 0.3}
    distilled_defaults = {"num_inference_steps": 8, "guidance_scale": 0.0, "guide_strength": 0.25}
    distilled_by_shift = {3.0: True, 6.0: False}
    latent_dtype = torch.float32

    def is_distilled(self, name: str) -> bool | None:
        if "turbo" in name.lower():
            return not re.search(r"(?<![a-z])de[-_]?turbo", name.lower())  # a de-distilled fine-tune of Turbo
        return False if re.search(r"(^|/)z[-_]?image([-_]base)?$", name.lower()) else None

    def resolve_schedule(
        self, scheduler: SchedulerMixin, requested: ScheduleConfig, token_count: int
    ) -> ScheduleConfig:
        step_count, sigmas, _ = requested
        sigmas = torch.linspace(1.0, 1 / step_count, step_count).tolist() if sigmas is None else sigmas
        return ScheduleConfig(step_count, sigmas, compute_resolution_shift(scheduler, token_count, 1.15))

    def get_regional_defaults(self, transformer_config: Mapping[str, Any]) -> dict[str, Any]:
        return {"guidance_scale": 4.0}

    def parse_guidance(self, arguments: Mapping[str, Any], is_distilled: bool) -> GuidanceConfig:
        """Z-Image's guidance is c + scale (c - u), so a scale of 0 disables it."""
        return GuidanceConfig(
            arguments["guidance_scale"],
            scale_offset=1.0,
            truncation=arguments["cfg_truncation"],
            max_norm_ratio=float(arguments["cfg_normalization"]) or None,
        )

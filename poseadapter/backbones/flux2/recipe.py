"""How `Flux2KleinPipeline` samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from diffusers import SchedulerMixin
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

from poseadapter.backbones.recipe import GuidanceConfig, SamplingRecipe, ScheduleConfig


class Flux2Recipe(SamplingRecipe):
    defaults = {"num_inference_steps": 50, "guidance_scale": 4.0, "max_sequence_length": 512, "guide_strength": 1.0}
    distilled_defaults = {"num_inference_steps": 4, "guidance_scale": 1.0}
    attention_argument = "attention_kwargs"
    batches_branches = False

    def is_distilled(self, name: str) -> bool | None:
        return False  # a distilled model sets `is_distilled` in its config

    def resolve_schedule(
        self, scheduler: SchedulerMixin, requested: ScheduleConfig, token_count: int
    ) -> ScheduleConfig:
        step_count, sigmas, _ = requested
        if scheduler.config.get("use_flow_sigmas"):
            sigmas = None
        elif sigmas is None:
            sigmas = np.linspace(1.0, 1 / step_count, step_count).tolist()
        return ScheduleConfig(step_count, sigmas, compute_empirical_mu(token_count, step_count))

    def parse_guidance(self, arguments: Mapping[str, Any], is_distilled: bool) -> GuidanceConfig:
        return GuidanceConfig(arguments["guidance_scale"], is_enabled=not is_distilled)

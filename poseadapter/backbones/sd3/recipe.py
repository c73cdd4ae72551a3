"""How `StableDiffusion3Pipeline` samples."""

import re
from collections.abc import Mapping
from typing import Any

from diffusers import SchedulerMixin

from poseadapter.backbones.recipe import (
    GuidanceConfig,
    SamplingRecipe,
    ScheduleConfig,
    SkipLayerGuidance,
    compute_resolution_shift,
)


class SD3Recipe(SamplingRecipe):
    defaults = {"num_inference_steps": 28, "guidance_scale": 7.0, "max_sequence_length": 256, "guide_strength": 0.25}
    distilled_defaults = {"num_inference_steps": 4, "guidance_scale": 0.0}

    def is_distilled(self, name: str) -> bool | None:
        return re.search(r"(medium|large)[-_ ]?turbo", name.lower()) is not None

    def resolve_schedule(
        self, scheduler: SchedulerMixin, requested: ScheduleConfig, token_count: int
    ) -> ScheduleConfig:
        if requested.mu is None and scheduler.config.get("use_dynamic_shifting"):
            return requested._replace(mu=compute_resolution_shift(scheduler, token_count, 1.16))
        return requested

    def get_regional_defaults(self, transformer_config: Mapping[str, Any]) -> dict[str, Any]:
        if transformer_config["qk_norm"] is None:  # SD3 Medium, whose published scale is the stock pipeline's
            return {}
        return {"guidance_scale": 4.5 if transformer_config["dual_attention_layers"] else 3.5}  # SD3.5 Medium or Large

    def parse_guidance(self, arguments: Mapping[str, Any], is_distilled: bool) -> GuidanceConfig:
        skip_layer = None
        if (layers := arguments["skip_guidance_layers"]) is not None:
            step_count = arguments["num_inference_steps"] if arguments["sigmas"] is None else len(arguments["sigmas"])
            start, stop = (step_count * arguments[f"skip_layer_guidance_{bound}"] for bound in ("start", "stop"))
            skip_layer = SkipLayerGuidance(layers, arguments["skip_layer_guidance_scale"], start, stop)
        return GuidanceConfig(arguments["guidance_scale"], skip_layer=skip_layer)

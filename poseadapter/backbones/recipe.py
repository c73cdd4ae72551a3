"""How a family's stock pipeline samples: its defaults, its noise schedule and its classifier-free guidance."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from diffusers import SchedulerMixin
from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import calculate_shift


class SkipLayerGuidance(NamedTuple):
    """Guidance away from a conditional pass without `layers`, strictly between step indices `start` and `stop`."""

    layers: Sequence[int]
    scale: float
    start: float
    stop: float


@dataclass(frozen=True)
class GuidanceConfig:
    """Classifier-free guidance u + g (c - u), where g is `scale` + `scale_offset`, and at least 1."""

    scale: float
    scale_offset: float = 0.0
    is_enabled: bool = True
    truncation: float | None = None  # guidance ends where 1 - sigma exceeds this
    max_norm_ratio: float | None = None  # limits the norm of the guided velocity, relative to the conditional one
    skip_layer: SkipLayerGuidance | None = None

    def get_weight(self, sigma: float) -> float:
        """Return g at the noise level `sigma`. 1 means no guidance."""
        is_truncated = self.truncation is not None and 1 - sigma > self.truncation
        return max(1.0, self.scale + self.scale_offset) if self.is_enabled and not is_truncated else 1.0


class ScheduleConfig(NamedTuple):
    """The arguments of `scheduler.set_timesteps`."""

    step_count: int
    sigmas: Sequence[float] | None = None
    mu: float | None = None


class SamplingRecipe(ABC):
    """The sampling conventions of one family's stock pipeline."""

    # Steps, guidance scale, text length and guide strength of a base model, and their overrides for a distilled one.
    defaults: ClassVar[dict[str, Any]]
    distilled_defaults: ClassVar[dict[str, Any]]
    distilled_by_shift: ClassVar[dict[float, bool]] = {}  # for models that only their scheduler's shift identifies
    attention_argument: ClassVar[str] = "joint_attention_kwargs"  # its name in the pipeline's `__call__`
    latent_dtype: ClassVar[torch.dtype | None] = None  # None means the dtype of the text embeddings
    batches_branches: ClassVar[bool] = True  # whether the guidance branches share one forward pass

    @abstractmethod
    def is_distilled(self, name: str) -> bool | None:
        """Infer from its `name` whether a model is distilled. Return None if the name is inconclusive."""

    @abstractmethod
    def resolve_schedule(
        self, scheduler: SchedulerMixin, requested: ScheduleConfig, token_count: int
    ) -> ScheduleConfig:
        """Fill in the stock pipeline's `sigmas` and `mu` for an image of `token_count` tokens."""

    def get_regional_defaults(self, transformer_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the published overrides of `defaults`, for a base model's layout call with no adapter."""
        return {}

    def can_extend_text(self, default_length: int) -> bool:
        """Return whether a text may exceed a model's default `max_sequence_length`, `default_length`.

        A length below the family's own is the one that an adapter or a fine-tuned model was trained with.
        """
        return default_length >= self.defaults["max_sequence_length"]

    def parse_guidance(self, arguments: Mapping[str, Any], is_distilled: bool) -> GuidanceConfig:
        """Read the guidance options from the `arguments` of the pipeline's `__call__`."""
        return GuidanceConfig(arguments["guidance_scale"])


def compute_resolution_shift(scheduler: SchedulerMixin, token_count: int, default_max_shift: float) -> float:
    """Return `mu` for an image of `token_count` tokens. The stock pipelines differ in `default_max_shift`."""
    defaults = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": default_max_shift}
    return calculate_shift(token_count, *(scheduler.config.get(name, value) for name, value in defaults.items()))

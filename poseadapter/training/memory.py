"""Plan a run's memory use. The plan affects the speed of a step, and its result only through rounding."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import psutil
import torch
from torch.utils.checkpoint import checkpoint

from poseadapter.backbones.families import get_backbone, load_training_support
from poseadapter.devices import GB, count_module_bytes
from poseadapter.errors import PoseAdapterError
from poseadapter.model.compiling import get_blocks
from poseadapter.training.config import TrainConfig
from poseadapter.training.objective import FlowObjective

_ATTENTION_SCORE_MULTIPLE = 25  # extra activations on a CPU in bfloat16, where attention is not fused
_RESERVED_BYTES = 2.5 * GB  # the working memory of one block or encoder, plus allocator fragmentation
_MIN_RESERVED_BYTES = 0.5 * GB  # with less headroom than this, a run is certain to fail


class MemoryPlan(NamedTuple):
    """The memory settings with which one rank runs a step."""

    micro_batch: int
    recomputed_blocks: int  # the number of blocks with gradient checkpointing
    encoders_resident: bool  # whether live encoders stay on the device instead of being offloaded


@dataclass(frozen=True)
class MemoryRequirements:
    """The memory needed to train an objective."""

    frozen_bytes: int
    trainable_bytes: int  # the float32 parameters alone
    blocks: int
    block_input_bytes: int  # of one sample
    activation_multiple: float  # a block's saved activations, in multiples of its input

    @classmethod
    def from_objective(cls, objective: FlowObjective, token_count: int, device_type: str) -> Self:
        """Measure `objective` for samples of `token_count` image and text tokens on `device_type`."""
        transformer, backbone = objective.transformer, get_backbone(objective.transformer)
        blocks, heads, head_size, _ = backbone.denoiser.get_shape(transformer)
        trainable_bytes = sum(weight.nbytes for weight in objective.parameters() if weight.requires_grad)
        activation_multiple = load_training_support(backbone.name).saved_activations[
            any(weight.requires_grad for weight in transformer.parameters())
        ]
        activation_multiple += _ATTENTION_SCORE_MULTIPLE * (objective.bf16 and device_type == "cpu")
        block_input_bytes = token_count * heads * head_size * (2 if objective.bf16 else 4)
        return cls(
            count_module_bytes([objective]) - trainable_bytes,
            trainable_bytes,
            blocks,
            block_input_bytes,
            activation_multiple,
        )

    @property
    def static_bytes(self) -> int:
        """The size of all parameters, plus a gradient and two AdamW moments for each trainable one."""
        return self.frozen_bytes + 4 * self.trainable_bytes

    def estimate_activations(self, sample_count: int, recomputed_blocks: int) -> float:
        """Return the bytes that a forward pass saves. Each of the `recomputed_blocks` saves only its input."""
        input_multiple = self.activation_multiple * (self.blocks - recomputed_blocks) + recomputed_blocks
        return sample_count * self.block_input_bytes * input_multiple

    def estimate_peak(self, sample_count: int, recomputed_blocks: int) -> float:
        """Return the peak bytes of a step, including autocast's half-precision copy of the trainable parameters."""
        return (
            self.static_bytes
            + self.trainable_bytes / 2
            + self.estimate_activations(sample_count, recomputed_blocks)
            + _RESERVED_BYTES
        )

    def plan(
        self, config: TrainConfig, rank_batch_size: int, free_bytes: float, encoder_bytes: int, on_gpu: bool
    ) -> MemoryPlan:
        """Return the fastest plan for `rank_batch_size` samples in `free_bytes`, with `encoder_bytes` of live encoders.

        On a GPU, the micro-batch shrinks before any block is recomputed, since that adds no FLOPs. On a CPU,
        `train.micro_batch` is unchanged, so that rounding does not depend on the free memory.
        """
        max_samples = min(config.train.micro_batch, rank_batch_size)
        checkpoint_fraction = config.train.gradient_checkpointing
        block_counts = (
            range(self.blocks + 1) if checkpoint_fraction == "auto" else [round(checkpoint_fraction * self.blocks)]
        )
        candidates = [
            (sample_count, count)
            for count in block_counts
            for sample_count in range(max_samples, 0 if on_gpu else max_samples - 1, -1)
        ]
        force_resident = not config.cache.lookahead
        # Resident encoders run concurrently with the step, so they need their own working memory.
        resident_bytes = encoder_bytes + _RESERVED_BYTES if encoder_bytes and on_gpu else 0
        budget = free_bytes - resident_bytes * force_resident
        fitting = (candidate for candidate in candidates if self.estimate_peak(*candidate) <= budget)
        selected = next(fitting, candidates[-1])
        return MemoryPlan(*selected, force_resident or self.estimate_peak(*selected) + resident_bytes <= free_bytes)

    def check(self, config: TrainConfig, free_bytes: float, live_encoder_bytes: dict[str, int]) -> None:
        """Raise if the run exceeds `free_bytes` at any micro-batch size.

        `live_encoder_bytes` maps the override that would cache an encoder's output to that encoder's size.
        """
        remedy = "Train a LoRA instead, with backbone.train=false backbone.lora.rank=16."
        if not config.backbone.train:
            remedy = "Choose a smaller backbone or adapter (experiment=quick), or a GPU with more memory."
        requirement = (
            f"{self.frozen_bytes / GB:.1f} GB for frozen parameters and "
            f"{4 * self.trainable_bytes / GB:.1f} GB for trainable ones"
        )
        if self.static_bytes + _MIN_RESERVED_BYTES > free_bytes:
            raise PoseAdapterError(
                f"This run needs {requirement} with their gradients and moments, but the GPU has "
                f"{free_bytes / GB:.1f} GB free. Each GPU needs this much at any batch size. {remedy}"
            )
        # Between steps the gradients are freed.
        too_large = {
            override: size
            for override, size in live_encoder_bytes.items()
            if self.static_bytes - self.trainable_bytes + size + _MIN_RESERVED_BYTES > free_bytes
        }
        if too_large:
            raise PoseAdapterError(
                f"This run needs {max(too_large.values()) / GB:.1f} GB for its encoders, plus {requirement}, but the "
                f"GPU has {free_bytes / GB:.1f} GB free. Cache the encoder outputs with {' '.join(too_large)}."
            )


def check_encoders_fit(encoder_bytes: int, has_optional_encoder: bool, free_bytes: float) -> None:
    """Raise if `encoder_bytes` of text encoders exceed `free_bytes` even alone, as when filling the caches."""
    if encoder_bytes + _MIN_RESERVED_BYTES > free_bytes:
        remedy = "Train without T5, with backbone.t5=false." if has_optional_encoder else "Use a GPU with more memory."
        raise PoseAdapterError(
            f"The text encoders need {encoder_bytes / GB:.1f} GB, but the GPU has {free_bytes / GB:.1f} GB free. "
            f"{remedy}"
        )


def set_gradient_checkpointing(transformer: Any, block_count: int) -> None:
    """Checkpoint the first `block_count` blocks, which save the most activations if blocks differ."""
    checkpointed_blocks = set(get_blocks(transformer)[:block_count])

    def run_block(block: Any, *arguments: Any) -> Any:
        is_checkpointed = block in checkpointed_blocks
        return checkpoint(block, *arguments, use_reentrant=False) if is_checkpointed else block(*arguments)

    if block_count:
        transformer.enable_gradient_checkpointing(run_block)
    else:
        transformer.disable_gradient_checkpointing()


def get_free_memory(device: torch.device) -> float:
    """Return the bytes available to this rank on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

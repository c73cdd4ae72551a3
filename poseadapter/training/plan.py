"""Plan a run's caches and memory use from its loaded models, and build its loader and training step."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from accelerate import Accelerator

from poseadapter.devices import count_module_bytes
from poseadapter.model.compiling import compile_blocks
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training import estimates, memory
from poseadapter.training.batches import BatchLoader
from poseadapter.training.caching import CacheKeys, CachePlan
from poseadapter.training.config import TrainConfig
from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import iter_views, make_view
from poseadapter.training.memory import MemoryRequirements
from poseadapter.training.objective import FlowObjective
from poseadapter.training.rows import Row
from poseadapter.training.sampler import BatchSampler
from poseadapter.training.step import TrainStep, get_device

OBJECT_COUNT_MULTIPLE = 4  # layouts are padded to a multiple of this many objects, which limits recompilation


class TrainingPlan:
    """The cache plan and memory plan of a run.

    The constructor only plans, and raises if the run cannot fit in GPU memory. `build` does the slow work.
    """

    def __init__(
        self,
        config: TrainConfig,
        pipe: PoseAdapterPipeline,
        objective: FlowObjective,
        text_length: int,
        sampler: BatchSampler,
        validation_rows: Sequence[Row],
        accelerator: Accelerator,
    ) -> None:
        self.config, self.objective, self.sampler, self.accelerator = config, objective, sampler, accelerator
        self.device = device = get_device(accelerator)
        dtype = torch.bfloat16 if objective.bf16 else torch.float32
        self.encoders = encoders = Encoders(
            pipe, text_length, dtype, device, OBJECT_COUNT_MULTIPLE if config.train.compile else 1
        )
        resident_modules = [
            module for module in (pipe.transformer, objective.adapter) if module and module.device == device
        ]
        free_bytes = memory.get_free_memory(device) + count_module_bytes(resident_modules)
        on_gpu = device.type == "cuda"
        if on_gpu:
            has_optional_encoder = encoders.component_names["prompts"] != encoders.component_names["captions"]
            memory.check_encoders_fit(
                count_module_bytes(encoders.get_modules("prompts")), has_optional_encoder, free_bytes
            )
        keys = CacheKeys.from_views(chain(iter_views(sampler.rows), map(make_view, validation_rows)))
        can_extend = config.backbone.max_sequence_length is None and pipe.backbone.recipe.can_extend_text(text_length)
        encoders.check_prompt_lengths(keys.prompts, can_extend)
        self.caches = CachePlan(encoders, keys, config.cache_dir, config.cache)
        self.live_kinds = [kind for kind in encoders.component_names if kind not in self.caches.caches]
        self.token_count = self.caches.image_tokens + self.caches.text_tokens
        self.rank_batch_size = math.ceil(config.train.batch_size / accelerator.num_processes)

        self.requirements = MemoryRequirements.from_objective(objective, self.token_count, device.type)
        if on_gpu:
            live_encoder_bytes = {
                f"cache.{kind}=true": count_module_bytes(encoders.get_modules(kind)) for kind in self.live_kinds
            }
            self.requirements.check(config, free_bytes, live_encoder_bytes)
        self.memory_plan = self.requirements.plan(
            config, self.rank_batch_size, free_bytes, count_module_bytes(encoders.get_modules(*self.live_kinds)), on_gpu
        )

    def estimate_step_seconds(self) -> float:
        """Estimate the duration of one optimizer step on this device."""
        encoders, transformer = self.encoders, self.objective.transformer
        shape = encoders.backbone.denoiser.get_shape(transformer)
        live_text_encoders = encoders.get_modules(*{"prompts"} & set(self.live_kinds))
        # Two FLOPs per parameter and token, at the encoder's sequence length.
        encoder_flops = 2 * sum(module.num_parameters(exclude_embeddings=True) for module in live_text_encoders)
        encoder_flops *= min(encoders.text_length, self.caches.text_tokens)
        rows = self.token_count * (self.memory_plan.micro_batch if self.device.type == "cuda" else 1)
        flops_per_second = estimates.measure_matmul_flops(
            rows, shape.heads * shape.head_size, self.device, encoders.dtype
        )
        trains_backbone = self.config.backbone.train
        return estimates.estimate_step_seconds(
            shape,
            self.token_count,
            self.rank_batch_size,
            self.memory_plan,
            trains_backbone,
            encoder_flops,
            flops_per_second,
            self.device.type,
        )

    def build(self, total_steps: int) -> tuple[BatchLoader, TrainStep]:
        """Fill the caches, move the models to the device, and return the loader and step for `total_steps` steps."""
        accelerator = self.accelerator
        loop_config = self.config.train.model_copy(update={"micro_batch": self.memory_plan.micro_batch})
        self.config = config = self.config.model_copy(update={"train": loop_config})
        self.caches.fill(config.data.workers)
        del self.caches  # frees the cache keys, which contain every prompt
        if self.memory_plan.encoders_resident:
            for module in self.encoders.get_live_modules():
                module.to(self.device)
        if loop_config.compile:
            compile_blocks(self.objective.transformer, dynamic=False)
        memory.set_gradient_checkpointing(self.objective.transformer, self.memory_plan.recomputed_blocks)
        loader = BatchLoader(self.sampler, self.encoders, config, accelerator.process_index, accelerator.num_processes)
        return loader, TrainStep(self.objective, config, accelerator, total_steps)

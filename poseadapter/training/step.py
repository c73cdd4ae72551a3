"""One optimizer step, whose result is independent of the world size and the micro-batch size."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from torch import Tensor

from poseadapter.devices import check_driver
from poseadapter.errors import PoseAdapterError
from poseadapter.training.config import TrainConfig
from poseadapter.training.device_transfer import copy_to_host_async
from poseadapter.training.objective import Batch, FlowObjective, Losses
from poseadapter.training.optimizer import Optimizer


def make_accelerator(config: TrainConfig) -> Accelerator:
    """Initialize the process group. `config` sets precision and accumulation, overriding accelerate's config."""
    if config.device != "cpu":
        check_driver()
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False,  # otherwise the position embedding is broadcast at every step
        gradient_as_bucket_view=True,
        # The last block's text queries are never used.
        find_unused_parameters=config.backbone.train or config.backbone.lora.rank > 0,
    )
    # Ranks wait for each other across model downloads, checkpoints and validation.
    process_group = InitProcessGroupKwargs(timeout=timedelta(hours=3), backend=None)
    available = {str(name) for name in get_available_trackers()}
    if unknown := [name for name in config.log.trackers if name not in available]:  # accelerate would ignore it
        raise PoseAdapterError(
            f"log.trackers: {unknown[0]} is not installed. Available: {', '.join(sorted(available))}."
        )
    # Without cpu=True, accelerate runs CPU ranks as independent processes, each with rank 0 and world size 1.
    is_distributed_cpu = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available()
    accelerator = Accelerator(
        cpu=config.device == "cpu" or is_distributed_cpu,
        mixed_precision="no",
        dynamo_backend="no",
        log_with=config.log.trackers or None,
        project_dir=config.output_dir,
        kwargs_handlers=[ddp, process_group],
    )
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise PoseAdapterError(
            "This trainer does not shard weights. Run `accelerate config` and choose plain multi-GPU."
        )
    if config.train.batch_size < accelerator.num_processes:
        raise PoseAdapterError(
            f"train.batch_size={config.train.batch_size} is less than the number of ranks, "
            f"{accelerator.num_processes}. It is the global batch size: increase it, or use fewer ranks."
        )
    return accelerator


def get_device(accelerator: Accelerator) -> torch.device:
    """Return this rank's device as its tensors report it, including the device index."""
    return torch.empty(0, device=accelerator.device).device


class StepResult(NamedTuple):
    """The result of one step. Only `losses` differs between ranks."""

    applied: bool  # false if a loss or a gradient was not finite
    sums: Tensor  # `Losses.compute_sums` over the global batch
    gradient_norm: float
    losses: Tensor  # of this rank's samples, in order
    signal: int  # the highest signal that a rank has received, or 0


class TrainStep:
    """The forward pass, backward pass and update. Each rank passes its slice as any number of micro-batches."""

    def __init__(
        self, objective: FlowObjective, config: TrainConfig, accelerator: Accelerator, total_steps: int
    ) -> None:
        self.accelerator, self.batch_size = accelerator, config.train.batch_size
        self.model = accelerator.prepare_model(objective)
        self.optimizer = Optimizer(objective.get_parameter_groups(), config.optim, total_steps)

    def __call__(self, batches: Sequence[Batch], step: int, signal: int = 0) -> Callable[[], StepResult]:
        """Enqueue the step after `step` completed steps. Only the returned function synchronizes with the GPU."""
        accelerator = self.accelerator
        micro_batch_losses: list[Losses] = []
        for batch in batches:
            with nullcontext() if len(micro_batch_losses) == len(batches) - 1 else accelerator.no_sync(self.model):
                losses = self.model(batch.to(accelerator.device))
                # DDP averages over ranks, so each scales its sum to make that the mean over samples.
                (losses.loss.sum() * (accelerator.num_processes / self.batch_size)).backward()
            micro_batch_losses.append(losses._replace(loss=losses.loss.detach()))
        norm = self.optimizer.compute_gradient_norm()
        sums = torch.stack([item.compute_sums() for item in micro_batch_losses]).sum(dim=0)
        statistics = sums.new_zeros(accelerator.num_processes, len(sums) + 2)  # a row for each rank
        statistics[accelerator.process_index] = torch.cat([sums, norm[None], sums.new_full((1,), signal)])
        statistics = accelerator.reduce(statistics, "sum")
        self.optimizer.step(step, norm.where(statistics.isfinite().all(), torch.nan))
        self.optimizer.zero_grad()
        return partial(
            _read_step_result, copy_to_host_async(statistics), torch.cat([item.loss for item in micro_batch_losses])
        )


def _read_step_result(wait_for_statistics: Callable[[], Tensor], local_losses: Tensor) -> StepResult:
    statistics = wait_for_statistics()
    applied, signal = bool(statistics.isfinite().all()), int(statistics[:, -1].max())
    return StepResult(applied, statistics[:, :-2].sum(0), float(statistics[0, -2]), local_losses, signal)

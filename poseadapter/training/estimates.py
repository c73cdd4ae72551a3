"""Estimate a run's duration and disk usage before it starts."""

import logging
import shutil
import time
from pathlib import Path

import torch

from poseadapter.backbones.denoiser import AdapterShape
from poseadapter.training.config import CheckpointConfig
from poseadapter.training.memory import GB, MemoryPlan

logger = logging.getLogger(__name__)

# The fraction of a step spent in matrix multiplications, and the Python overhead of one block call.
_MATMUL_TIME_FRACTION = {"cuda": 0.45, "cpu": 0.65}
_BLOCK_OVERHEAD_SECONDS = 1.5e-3


def estimate_step_seconds(
    shape: AdapterShape,
    token_count: int,
    rank_batch_size: int,
    plan: MemoryPlan,
    trains_backbone: bool,
    encoder_flops: float,
    flops_per_second: float,
    device_type: str,
) -> float:
    """Estimate one rank's time for `rank_batch_size` samples, at a matmul throughput of `flops_per_second`."""
    width = shape.heads * shape.head_size
    block_flops = token_count * (26 * width**2 + 4 * token_count * width)  # 13 * width**2 parameters, plus attention
    # The backward pass costs as much as the forward one, and twice that if the parameters need gradients too.
    block_passes = shape.blocks * (2 + trains_backbone) + plan.recomputed_blocks
    compute_seconds = (
        rank_batch_size
        * (block_passes * block_flops + encoder_flops)
        / flops_per_second
        / _MATMUL_TIME_FRACTION.get(device_type, 0.45)
    )
    overhead_seconds = -(-rank_batch_size // plan.micro_batch) * block_passes * _BLOCK_OVERHEAD_SECONDS
    return compute_seconds + overhead_seconds if device_type == "cpu" else max(compute_seconds, overhead_seconds)


def measure_matmul_flops(row_count: int, width: int, device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of `device` on a feed-forward layer with a (`row_count`, `width`) input in `dtype`."""
    inputs, weight = (
        torch.linspace(-1, 1, n * width, device=device).view(n, width).to(dtype) for n in (row_count, 4 * width)
    )
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)[0, 0].item()  # item() synchronizes the device
        seconds.append(time.perf_counter() - start)
    return 8 * row_count * width**2 / min(seconds)


def format_duration(seconds: float) -> str:
    """Format `seconds` to two significant digits, such as "about 5.5 hours"."""
    for unit, size in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"about {float(f'{seconds / size:.2g}'):,g} {unit}"
    return "under 2 minutes"


def estimate_output_bytes(saved_bytes: int, trainable_bytes: int, steps: int, config: CheckpointConfig) -> int:
    """Return the peak disk usage of the checkpoints and the final adapter over `steps` steps.

    `saved_bytes` is the size of all saved weights, and includes `trainable_bytes`.
    """
    milestones = steps // config.milestone_every if config.milestone_every else 0
    # A new checkpoint is complete before an old one is deleted.
    checkpoint_count = min(config.keep + 1, -(-steps // config.every)) + milestones
    return checkpoint_count * (saved_bytes + 2 * trainable_bytes) + saved_bytes


def log_estimates(seconds: float, output_directory: Path, output_bytes: int, cache_bytes: int) -> None:
    """Log the estimates, and warn if `output_bytes` and `cache_bytes` exceed the free space of `output_directory`."""
    free_bytes = shutil.disk_usage(output_directory).free
    logger.info(
        f"Expected time: {format_duration(seconds)}, estimated from this device's speed, after any caches are built. "
        f"Expected disk: {output_bytes / GB:,.2f} GB for checkpoints and the result, in {output_directory}."
    )
    if output_bytes + cache_bytes > free_bytes:
        logger.warning(
            f"{output_directory} has only {free_bytes / GB:,.1f} GB free, so the disk may fill up. Free some "
            "space, or keep fewer checkpoints with checkpoint.keep=1 checkpoint.milestone_every=0."
        )

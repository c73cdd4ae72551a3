"""The denoising loop, for every family."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from diffusers import ModelMixin, SchedulerMixin
from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import retrieve_timesteps
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from poseadapter.backbones.denoiser import Denoiser
from poseadapter.backbones.recipe import SamplingRecipe
from poseadapter.errors import PoseAdapterError
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.constraints import LatentConstraint


class Step(NamedTuple):
    """The index, step count and noise level of one denoising step."""

    number: int  # from 0
    total: int
    sigma: float
    next_sigma: float
    sigma_tensor: Tensor  # `sigma` on the device, which avoids a transfer
    timestep: Tensor


type VelocityFunction = Callable[[Tensor, Step], Tensor]


def denoise(
    predict: VelocityFunction,
    noise: Tensor,
    scheduler: SchedulerMixin,
    steps: Iterable[Step],
    constraints: Sequence[LatentConstraint] = (),
    on_step_end: Callable[[Tensor, Step], Tensor] | None = None,
) -> Tensor:
    """Integrate the velocity `predict` from `noise` over `steps`, and return the clean latents."""
    x_t = noise
    for step in steps:
        active = [
            constraint for constraint in constraints if step.next_sigma >= constraint.min_sigma and step.sigma > 0
        ]
        is_fully_constrained = any(constraint.covers_canvas for constraint in active)
        velocity = torch.zeros_like(x_t) if is_fully_constrained else predict(x_t, step)
        for constraint in active:
            velocity = constraint.apply(velocity, x_t, step.sigma)
        x_t = scheduler.step(velocity, step.timestep, x_t, return_dict=False)[0].to(x_t.dtype)
        if on_step_end is not None:
            x_t = on_step_end(x_t, step)
    return x_t


def schedule_steps(recipe: SamplingRecipe, scheduler: SchedulerMixin, config: SamplingConfig) -> list[Step]:
    """Set the timesteps of `scheduler` as the stock pipeline does for `config`, and return the steps."""
    schedule = recipe.resolve_schedule(scheduler, config.schedule, config.grid[0] * config.grid[1])
    shift = {} if schedule.mu is None else {"mu": schedule.mu}
    timesteps, _ = retrieve_timesteps(scheduler, schedule.step_count, config.device, sigmas=schedule.sigmas, **shift)
    if hasattr(scheduler, "set_begin_index"):  # otherwise the first step synchronises with the GPU to find its index
        scheduler.set_begin_index(0)
    sigma_tensors = timesteps.float() / scheduler.config.num_train_timesteps
    sigmas = [*sigma_tensors.tolist(), 0.0]
    return [
        Step(index, len(timesteps), sigmas[index], sigmas[index + 1], sigma_tensors[index], timestep)
        for index, timestep in enumerate(timesteps)
    ]


def sample_noise(denoiser: Denoiser, transformer: ModelMixin, config: SamplingConfig, dtype: torch.dtype) -> Tensor:
    """Return the initial latents: `config.latents`, or noise from `config.generator`."""
    count, patch_size = len(config.image_layouts), denoiser.get_patch_size(transformer)
    shape = count, denoiser.get_latent_channels(transformer), *(side * patch_size for side in config.grid)
    if config.latents is not None:
        if config.latents.shape != shape:
            raise PoseAdapterError(f"Expected latents of shape {shape}, got {tuple(config.latents.shape)}.")
        return config.latents.to(config.device, dtype)
    return randn_tensor(shape, generator=config.generator, device=config.device, dtype=dtype)

"""Device placement, CPU offloading, VAE tiling and batch size of a pipeline, according to the GPU's memory."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from poseadapter.backbones.patching import patch_attributes
from poseadapter.devices import GB, count_module_bytes
from poseadapter.errors import PoseAdapterError
from poseadapter.pipeline import PoseAdapterPipeline

SCENEDESIGNER_PARAMETER_COUNT = 1_490_000_000
# Upper bounds on the activations of one image in a 16-bit dtype, from `benchmarks/models.py memory`.
DENOISING_BYTES_PER_PIXEL, VAE_BYTES_PER_PIXEL = 2000, 2600
_TEXT_ACTIVATION_RATIO = 0.25  # of text encoding to denoising, at the default size
_DEFAULT_PIXEL_COUNT = 1024**2
_VAE_TILE_SIZE = 512
_BATCH_MEMORY_FRACTION = 0.8  # the rest is for the CUDA context, fragmentation and the ControlNet's per-object passes
_MAX_BATCH_SIZE, _MAX_BATCH_PIXEL_COUNT = 16, 4 * 1024**2  # larger batches delay the first image for little throughput


def get_component_sizes(pipe: PoseAdapterPipeline) -> dict[str, int]:
    """Return the size in bytes of each model of `pipe`, including a ControlNet that is to be loaded on first use."""
    models = pipe.components | {"controlnet": pipe.controlnet}
    sizes = {name: count_module_bytes([model]) for name, model in models.items() if isinstance(model, torch.nn.Module)}
    if pipe.controlnet is None and pipe.controlnet_name is not None:
        sizes["controlnet"] = SCENEDESIGNER_PARAMETER_COUNT * pipe.transformer.dtype.itemsize
    return sizes


def estimate_batch_size(pipe: PoseAdapterPipeline, size: tuple[int, int]) -> int:
    """Return how many images of `size`, a width and height in pixels, fit in one call on the GPU of `pipe`.

    The result depends on the GPU's total memory and not its free memory, so it is repeatable. It is 1 without CUDA.
    """
    device, pixel_count = pipe._execution_device, math.prod(size)
    if device.type != "cuda":
        return 1
    sizes = get_component_sizes(pipe)
    weight_bytes = _count_offloaded_peak(sizes) if hasattr(pipe.transformer, "_hf_hook") else sum(sizes.values())
    available_bytes = _BATCH_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory - weight_bytes
    bytes_per_pixel = DENOISING_BYTES_PER_PIXEL if pipe.vae.use_slicing else VAE_BYTES_PER_PIXEL
    image_count = int(available_bytes // (pixel_count * bytes_per_pixel * _get_dtype_factor(pipe)))
    return max(1, min(image_count, _MAX_BATCH_SIZE, _MAX_BATCH_PIXEL_COUNT // pixel_count))


def move_or_offload_pipeline(
    pipe: PoseAdapterPipeline, device: torch.device, offload: bool, compiled: bool = False, fp8: bool = False
) -> None:
    """Move `pipe` to `device`, or offload it if `offload` or if it does not fit, and report any automatic choice.

    Offloading is by model, or by layer if that does not fit either. Accelerate cannot offload bitsandbytes
    weights by layer, nor a pipeline that is to be `compiled`. One that is to run in `fp8` cannot be offloaded at all.
    """
    sizes = get_component_sizes(pipe)
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
    total_bytes = sum(sizes.values())
    activation_bytes = min(total_bytes, _DEFAULT_PIXEL_COUNT * DENOISING_BYTES_PER_PIXEL * _get_dtype_factor(pipe))
    status = f"The model's weights take {total_bytes / GB:.1f} GB, and the GPU has {free_bytes / GB:.1f} GB free"
    if not offload and total_bytes + (0 if fp8 else activation_bytes) <= free_bytes:
        pipe.to(device)
        resident_bytes = total_bytes
    elif fp8:
        raise PoseAdapterError(f"{status}. Remove --fp8 to allow offloading.")
    elif _count_offloaded_peak(sizes, activation_bytes) <= free_bytes or _uses_bitsandbytes(pipe):
        if not offload:
            _report(f"{status}, so each model is offloaded to the CPU until it runs.")
        pipe.enable_model_cpu_offload(device=device)
        resident_bytes = max(sizes.values()) + sizes["vae"]
    elif compiled:
        raise PoseAdapterError(f"{status}. Remove --compile to allow sequential offloading.")
    else:
        suggestion = _suggest_options(pipe, sizes, activation_bytes, free_bytes)
        _report(f"{status}, so it is offloaded layer by layer, which is slow.{suggestion}")
        pipe.enable_sequential_cpu_offload(device=device)
        resident_bytes = 0
    if device.type == "cuda":
        pipe.vae.enable_slicing()
        _enable_tiling_above(pipe, (free_bytes - resident_bytes) / (VAE_BYTES_PER_PIXEL * _get_dtype_factor(pipe)))


def _uses_bitsandbytes(pipe: PoseAdapterPipeline) -> bool:
    return any(getattr(model, "quantization_method", None) == "bitsandbytes" for model in pipe.components.values())


def _get_dtype_factor(pipe: PoseAdapterPipeline) -> float:
    return pipe.transformer.dtype.itemsize / 2


def _count_offloaded_peak(sizes: Mapping[str, int], activation_bytes: float = 0) -> float:
    """Return the peak bytes under model offloading, given the `activation_bytes` of denoising."""
    text_bytes = sum(size for name, size in sizes.items() if name.startswith("text_encoder"))
    encoding_bytes = text_bytes + sizes["vae"] + activation_bytes * _TEXT_ACTIVATION_RATIO
    return max(encoding_bytes, sum(sizes.values()) - text_bytes + activation_bytes)


def _suggest_options(
    pipe: PoseAdapterPipeline, sizes: Mapping[str, int], activation_bytes: float, free_bytes: float
) -> str:
    """Return a sentence that names the options that could avoid sequential offloading."""
    required = {name: size for name, size in sizes.items() if name not in pipe.backbone.text.optional_components}
    fits_without_t5 = _count_offloaded_peak(required, activation_bytes) <= free_bytes
    return f" To use less memory, add {'--no-t5 or ' * fits_without_t5}--quantize nf4."


def _enable_tiling_above(pipe: PoseAdapterPipeline, max_pixel_count: float) -> None:
    """Make the VAE of `pipe` process images of more than `max_pixel_count` pixels in tiles.

    Diffusers' `enable_tiling` compares each side with the tile size, so it would also alter images that fit.
    """
    vae, scale_factor, report_once = pipe.vae, pipe.vae_scale_factor, cache(_report)
    vae.tile_sample_min_size, vae.tile_latent_min_size = _VAE_TILE_SIZE, _VAE_TILE_SIZE // scale_factor

    def run_vae(method: Callable[..., Any], pixels_per_cell: int, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        requires_tiling = math.prod(inputs.shape[-2:]) * pixels_per_cell > max_pixel_count
        if requires_tiling:
            report_once(f"The VAE runs in tiles of {_VAE_TILE_SIZE} px, to fit in the GPU's free memory.")
        with patch_attributes([(vae, "use_tiling", vae.use_tiling or requires_tiling)]):
            return method(inputs, *args, **kwargs)

    vae.encode, vae.decode = partial(run_vae, vae.encode, 1), partial(run_vae, vae.decode, scale_factor**2)


def _report(message: str) -> None:
    print(message, file=sys.stderr)

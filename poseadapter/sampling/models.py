"""Model resolution, validation of layouts against a model's config files, and pipeline loading."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import diffusers
lazy import transformers

from poseadapter.backbones import limits, model_resolver
from poseadapter.backbones.speedups import DEFAULT_SPEEDUP, check_speedup
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io import hub
from poseadapter.io.files import read_json
from poseadapter.layout import Layout
from poseadapter.rendering.file_records import check_files
lazy from poseadapter.backbones.float8 import dequantize_float8_layers
lazy from poseadapter.devices import choose_device, choose_dtype
lazy from poseadapter.model.compiling import check_compile_requirements
lazy from poseadapter.pipeline import PoseAdapterPipeline
lazy from poseadapter.pipeline.controlnet_loader import NO_CONTROLNET, is_sd35_medium
lazy from poseadapter.sampling.placement import move_or_offload_pipeline


@dataclass(frozen=True)
class ModelOptions:
    """The options that select and load a model. None selects the default."""

    model: str | None = None
    adapter: str | None = None
    lora: str | None = None
    device: str | None = None
    dtype: str | None = None
    offload: bool = False
    no_t5: bool = False
    fast: bool = False
    compile: bool = False
    fp8: bool = False
    distilled: bool | None = None
    base_model: str | None = None
    speedup: float | None = None  # implies `fast`; `fast` alone selects DEFAULT_SPEEDUP
    controlnet: str | None = None  # "scenedesigner", "none" or a directory
    quantize: str | None = None
    adapter_class: str | None = None  # the import path of a subclass of PoseAdapterModel

    def __post_init__(self) -> None:
        if self.fast or self.speedup is not None:
            vars(self).update(fast=True, speedup=DEFAULT_SPEEDUP if self.speedup is None else self.speedup)


def resolve_model_paths(options: ModelOptions) -> tuple[str, Path | None]:
    """Return the directory or hub id of the backbone's config files, and the adapter directory or None."""
    files, adapter = _resolve_model_files(options)
    return files.pipeline, adapter


def _resolve_model_files(options: ModelOptions) -> tuple[model_resolver.ModelFiles, Path | None]:
    if options.adapter is None and options.model is not None:
        files = model_resolver.find_model(options.model, options.base_model)
        return files, model_resolver.find_bundled_adapter(files.source)
    adapter = model_resolver.resolve_adapter_directory(options.adapter or model_resolver.DEMO)
    return model_resolver.find_model(options.model, options.base_model, adapter), adapter


def is_toy_model(options: ModelOptions) -> bool:
    """Return whether `options` selects a miniature whose vocabulary is limited to the rendered toy scenes."""
    return bool(model_resolver.read_local_index(resolve_model_paths(options)[0]).get("vocabulary"))


def check_layout(layout: Layout, options: ModelOptions, negative_prompt: str | None = None) -> None:
    """Raise if `layout` or `negative_prompt` has words, a size or meshes that the model does not support.

    Only the config files of the model that `options` selects are read.
    """
    backbone, adapter = resolve_model_paths(options)
    index = model_resolver.read_local_index(backbone)
    texts = [layout.full_prompt, *(item.caption for item in layout.objects), negative_prompt]
    limits.check_vocabulary(filter(None, texts), index.get("vocabulary"))
    token_size, max_side_tokens = limits.read_size_limits(backbone)
    resolution = (read_json(adapter / "config.json") if adapter else index.get("call_defaults") or {}).get("resolution")
    limits.check_size(
        layout.compute_size(resolution or token_size, token_size), token_size, max_side_tokens, resolution
    )
    check_files(layout, "layout")
    if any(item.image for item in layout.objects):
        _check_photos_supported(layout, options)


def _check_photos_supported(layout: Layout, options: ModelOptions) -> None:
    """Raise unless the model takes reference images, or drafts with a ControlNet, which ignores the photos."""
    files, adapter = _resolve_model_files(options)
    backbone = PoseAdapterPipeline.read_metadata(files).family
    if options.controlnet is not None or adapter is not None or backbone.latents.supports_references:
        has_controlnet = options.controlnet not in (None, NO_CONTROLNET)
    else:
        has_controlnet = is_sd35_medium(backbone.transformer_class.load_config(files.pipeline, subfolder="transformer"))
    if not backbone.latents.supports_references and not has_controlnet:
        limits.reject_photos(layout)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection, which takes a sixth of a command's startup time while libraries are imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # move the new objects to the oldest generation without traversing them
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@_disable_garbage_collection()
def load_pipeline(options: ModelOptions) -> PoseAdapterPipeline:
    """Load the backbone and any adapter that `options` selects, and move them to the device."""
    files, adapter = _resolve_model_files(options)
    if options.lora:
        if not (Path(options.lora).exists() or hub.is_hub_id(options.lora)):
            raise PoseAdapterError(f"The LoRA {options.lora} was not found. Expected a file, directory or hub id.")
        require_extra("lora", "peft")
    if options.model is None and options.adapter is None:
        print(
            "Using the bundled demo, a miniature that generates toys. For a real model, pass --model.", file=sys.stderr
        )

    device = choose_device(options.device)
    if options.offload and device.type == "cpu":
        raise PoseAdapterError("--offload saves GPU memory, but the device is the CPU. Remove the option.")
    if options.quantize and options.fp8:
        raise PoseAdapterError(f"--quantize {options.quantize} cannot be combined with --fp8. Remove one of them.")
    if options.quantize and device.type == "cpu":
        raise PoseAdapterError(f"--quantize {options.quantize} needs a GPU. On a CPU, use a GGUF or float8 file.")
    metadata = PoseAdapterPipeline.read_metadata(files)
    dtype = choose_dtype(device, options.dtype, metadata.family.supports_float16)

    if options.compile or options.fp8:
        check_compile_requirements(device, dtype, options.fp8, options.offload)
    if options.speedup is not None:
        check_speedup(options.speedup, metadata.distilled if options.distilled is None else options.distilled)
    # This also disables the Hub's progress bars, without which a large download would look like a hang.
    if Path(files.pipeline).is_dir():
        transformers.logging.disable_progress_bar()
    if files.source == str(model_resolver.DEMO_DIRECTORY):
        diffusers.logging.disable_progress_bar()
    overrides: dict[str, Any] = {} if options.distilled is None else {"is_distilled": options.distilled}
    if options.no_t5 or (adapter and not read_json(adapter / "config.json").get("use_t5", True)):
        overrides |= dict.fromkeys(metadata.family.text.optional_components)
    pipe = PoseAdapterPipeline.from_pretrained(
        *files, pose_adapter=None, dtype=dtype, quantize=options.quantize, **overrides
    )
    if adapter:
        pipe.load_pose_adapter(adapter, adapter_class=options.adapter_class)
    if options.controlnet is not None:
        pipe.load_controlnet(options.controlnet)
    if options.lora:
        _load_lora(pipe, options.lora)
    if options.compile or options.fp8:  # compiling does this too, after the memory has been allocated
        dequantize_float8_layers(pipe.transformer)
    move_or_offload_pipeline(pipe, device, options.offload, options.compile, options.fp8)
    if options.speedup is not None:
        pipe.enable_fast(options.speedup)
    if options.compile or options.fp8:
        pipe.enable_compile(fp8=options.fp8)
    return pipe


def _load_lora(pipe: PoseAdapterPipeline, name: str) -> None:
    try:
        with nullcontext() if Path(name).exists() else hub.translate_download_errors(name):
            pipe.load_lora_weights(name)
    except (ValueError, RuntimeError, OSError) as error:
        cause = "" if isinstance(error, PoseAdapterError | OSError) else "It does not fit this model. "
        raise PoseAdapterError(f"--lora {name}: {cause}{error!s:.600}") from None

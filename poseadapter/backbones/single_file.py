"""Loading of transformers from single-file checkpoints, in the original, ComfyUI and GGUF formats."""

import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.loaders.single_file_utils import infer_diffusers_model_type
from torch import Tensor, nn

from poseadapter.backbones.families import FAMILIES
from poseadapter.backbones.float8 import FLOAT8_DTYPES, install_float8_layers, scale_weight
from poseadapter.backbones.gguf_file import dequantize_if_gguf, is_gguf_quantized, read_gguf_weights
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.quantization import create_nf4_config, load_quantized_state_dict
from poseadapter.backbones.weights import describe_mismatch, read_weights
from poseadapter.errors import PoseAdapterError

_PREFIX = re.compile(r"^((model|diffusion_model|transformer|_orig_mod)\.)+")
_OTHER_MODELS = re.compile(r"(first_stage_model|vae|text_encoders|conditioner|cond_stage_model)\.")
_PARAMETER_SUFFIXES = ".weight", ".bias", ".scale"
_WEIGHT_SCALES = "weight_scale", "scale_weight"
_FLOAT8_METADATA_SUFFIXES = (*_WEIGHT_SCALES, "input_scale", "scale_input", "scaled_fp8", "comfy_quant")
_UNKNOWN_MODEL_TYPE = "v1"  # diffusers' fallback for an unrecognized checkpoint


def load_transformer(
    file: Path, backbone: Backbone, config: dict[str, Any], dtype: torch.dtype, quantize: str | None = None
) -> Any:
    """Load the transformer of `backbone` from `file`, to compute in `dtype`. It must match the base model's `config`.

    Linear layers that `file` stores in GGUF or float8 stay in that format. `quantize` applies to any but a GGUF file.
    Diffusers' loader infers the config, leaves missing weights uninitialized, and ignores float8 weight scales.
    """
    stored = read_gguf_weights(file) if file.suffix == ".gguf" else read_weights(file)
    with init_empty_weights():
        transformer = backbone.transformer_class.from_config(config)
    weights, scales = _convert_checkpoint(stored, transformer, file, backbone)
    linear_keys = {f"{name}.weight" for name, layer in transformer.named_modules() if isinstance(layer, nn.Linear)}
    gguf_weights = {key: weights[key] for key in linear_keys if is_gguf_quantized(weights[key])}
    stores_float8 = not quantize and not torch.mps.is_available()  # MPS has no float8 dtypes
    float8_weights = {key: weights[key] for key in linear_keys if stores_float8 and weights[key].dtype in FLOAT8_DTYPES}
    dense_weights = {
        key: scale_weight(dequantize_if_gguf(weight), scales.get(key), dtype)
        for key, weight in weights.items()
        if key not in gguf_weights and key not in float8_weights
    }
    if gguf_weights:
        gguf_config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        load_quantized_state_dict(transformer, dense_weights | gguf_weights, gguf_config, dtype)
    elif quantize:
        load_quantized_state_dict(transformer, dense_weights, create_nf4_config(diffusers, dtype), dtype)
    else:
        transformer.load_state_dict(dense_weights, assign=True, strict=False)
        install_float8_layers(transformer, float8_weights, scales, dtype)
    transformer.register_to_config(_name_or_path=str(file.absolute()))
    return transformer.eval()


def _convert_checkpoint(
    stored: dict[str, Tensor], transformer: Any, file: Path, backbone: Backbone
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the validated weights in `stored` and their per-row scales, by the state dict keys of `transformer`."""
    tensors = {_PREFIX.sub("", key): value for key, value in stored.items() if not _OTHER_MODELS.match(key)}
    weights = {key: value for key, value in tensors.items() if not key.endswith(_FLOAT8_METADATA_SUFFIXES)}
    scales = {
        key: scale
        for key in weights
        if key.endswith(".weight") and (scale := _read_row_scales(key, tensors, file)) is not None
    }
    expected = transformer.state_dict()
    try:
        converted = _select_weights(_convert_to_diffusers(weights, transformer), expected)
        mismatch = describe_mismatch(_to_meta(converted), expected)
    except LookupError, ValueError, RuntimeError:
        mismatch = "its layers have other names"
    if mismatch:
        raise PoseAdapterError(
            f"{file.name} does not fit its base model, a {FAMILIES[backbone.name].title} model: {mismatch}."
            f"{_describe_checkpoint_type(stored)} Specify the base model that the file was derived from. "
            "It must be of a supported family: "
            f"{', '.join(family.title for family in FAMILIES.values())}."
        )
    if scales:  # the conversion splits and reorders rows, so the scales go through it too
        unit_scales = {key: torch.ones([*value.shape[:1], *[1] * (value.dim() - 1)]) for key, value in weights.items()}
        scales = _convert_to_diffusers(unit_scales | scales, transformer)
    return converted, scales


def _read_row_scales(key: str, tensors: dict[str, Tensor], file: Path) -> Tensor | None:
    """Return the scale of each row of the weight `key`, broadcastable to it, or None if `tensors` has none."""
    weight, layer = tensors[key], key.removesuffix("weight")
    scale = next((tensors[layer + name] for name in _WEIGHT_SCALES if layer + name in tensors), None)
    is_supported_dtype = weight.is_floating_point() or is_gguf_quantized(weight)
    if not is_supported_dtype or (scale is not None and scale.numel() not in (1, len(weight))):
        raise PoseAdapterError(
            f"{file.name} has an unsupported quantization of {key}. Use a 16-bit, float8 or GGUF file."
        )
    if scale is None:
        return None
    return scale.float().flatten().expand(len(weight)).reshape(-1, *[1] * (weight.dim() - 1)).contiguous()


def _convert_to_diffusers(weights: dict[str, Tensor], transformer: Any) -> dict[str, Tensor]:
    if any(".to_q." in key for key in weights):  # already in the diffusers format
        return weights
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(transformer).__name__]["checkpoint_mapping_fn"]
    return convert(checkpoint=dict(weights), config=transformer.config)


def _select_weights(tensors: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the non-weight `tensors`, such as ComfyUI's `model_sampling.sigmas`, and restore leading dimensions of 1."""
    weights = {key: value for key, value in tensors.items() if key in expected or key.endswith(_PARAMETER_SUFFIXES)}
    for key in weights.keys() & expected.keys():
        if expected[key].shape == (1, *_get_shape(weights[key])):  # llama.cpp's quantiser removes them
            weights[key] = dequantize_if_gguf(weights[key])[None]
    return weights


def _get_shape(tensor: Tensor) -> tuple[int, ...]:
    return getattr(tensor, "quant_shape", tensor.shape)  # the `shape` of a quantised GGUF tensor counts bytes


def _to_meta(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: torch.empty(_get_shape(value), device="meta") for key, value in weights.items()}


def _describe_checkpoint_type(stored: dict[str, Tensor]) -> str:
    if any("lora_" in key or ".lokr_" in key for key in stored):
        return " It is a LoRA, so pass it to --lora or load_lora_weights."
    try:
        model_type = infer_diffusers_model_type(_to_meta(stored))
    except LookupError:
        return ""
    return "" if model_type == _UNKNOWN_MODEL_TYPE else f' Diffusers detects the model type "{model_type}".'

"""Conversion of LoRA state dicts from the diffusers, kohya and ComfyUI key formats to the diffusers format.

Diffusers has no converter for SD3, and its converters for the other families drop some layers and alphas. Keys are
therefore matched against the model's layers, using each family's `original_names` for the original checkpoint format.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from diffusers.loaders.lora_conversion_utils import _bake_lokr_alpha_
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import Tensor, nn

from poseadapter.backbones.families import get_backbone, load_original_layer_names
from poseadapter.backbones.model_resolver import TRANSFORMER
from poseadapter.errors import PoseAdapterError

logger = logging.getLogger(__name__)

_KEY_PATTERN = re.compile(r"(.+?)\.(?:(?:lora_|lora\.|lora_linear_layer\.)(A|B|down|up)(?:\.default)?\.weight|alpha)")
_LOKR_KEY_PATTERN = re.compile(r"(.+?)\.(lokr_w[12](?:_[ab])?|alpha)")
_TENSOR_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
# The key prefixes of each component. The first match takes precedence.
_PREFIXES = {
    "text_encoder_3": r"text_encoder_3\.|lora_te3_|text_encoders\.t5xxl\.transformer\.",
    "text_encoder_2": r"text_encoder_2\.|lora_te2_|text_encoders\.clip_g\.transformer\.",
    "text_encoder": r"text_encoder\.|lora_te1?_|text_encoders\.\w+\.transformer\.",
    TRANSFORMER: r"(((base_|diffusion_)?model|transformer|_orig_mod)\.)*((lora_unet|lora_transformer|lycoris)_+)?",
}


class _Target(NamedTuple):
    """The layers that one LoRA layer name maps to. Multiple layers are the row blocks of a fused layer, in order."""

    layers: dict[str, Any]
    swapped: bool = False  # the original format orders rows as (shift, scale), and diffusers as (scale, shift)


def convert_lora(state: Mapping[str, Tensor], models: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """Convert `state` for the components in `models`, folding in each alpha so that the new weight is W + B A.

    Return None if `state` is not a plain LoRA (a LoKr, for example). Raise if it was trained for a different model.
    """
    if any("dora_scale" in key for key in state):
        raise PoseAdapterError("This is a DoRA, whose magnitudes diffusers would drop. Use a plain LoRA.")
    tensors_by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state.items():
        if not (match := _KEY_PATTERN.fullmatch(key)):
            return None
        tensors_by_layer[match[1]][_TENSOR_ROLES[match[2]]] = value
    targets = {
        component: _build_target_table(component, model) for component, model in models.items() if model is not None
    }
    matched, unknown, skipped = [], [], set()
    for name, tensors in tensors_by_layer.items():
        component, layer_name = _split_component_prefix(name)
        if component not in targets:
            skipped.add(component)
        elif target := targets[component].get(_normalize_layer_name(layer_name)):
            matched.append((name, component, target, tensors))
        else:
            unknown.append(name)
    _check_layer_names(unknown, bool(matched))
    if skipped:
        logger.warning(f"This pipeline supports no LoRA in its {' or '.join(sorted(skipped))}. Skipping those keys.")
    converted = {}
    # Some files contain both a fused layer and its split layers. The split layers are sorted last, and overwrite it.
    for name, component, target, tensors in sorted(matched, key=lambda entry: -len(entry[2].layers)):
        for layer, up in zip(target.layers, _compute_up_matrices(name, tensors, target), strict=True):
            converted[f"{component}.{layer}.lora_A.weight"] = tensors["down"].to(up, copy=True)
            converted[f"{component}.{layer}.lora_B.weight"] = up
    return converted


def convert_lokr(state: Mapping[str, Tensor], transformer: Any) -> dict[str, Tensor] | None:
    """Convert the LoKr `state` for `transformer`, folding in each alpha so that the new weight is W + kron(w1, w2).

    Return None if `state` is not a LoKr, or if it targets a fused layer, since a Kronecker product cannot be split.
    """
    matches = [match for key in state if (match := _LOKR_KEY_PATTERN.fullmatch(key))]
    if len(matches) < len(state) or all(match[2] == "alpha" for match in matches):
        return None
    table = _build_target_table(TRANSFORMER, transformer)
    targets = {match[1]: table.get(_normalize_layer_name(_split_component_prefix(match[1])[1])) for match in matches}
    _check_layer_names([name for name, target in targets.items() if target is None], any(targets.values()))
    converted = {}
    for match in matches:
        target = targets[match[1]]
        if target is None or len(target.layers) > 1 or target.swapped:
            return None
        converted[f"{TRANSFORMER}.{next(iter(target.layers))}.{match[2]}"] = state[match[0]]
    _bake_lokr_alpha_(converted)
    return converted


def _check_layer_names(unknown: list[str], has_matches: bool) -> None:
    if unknown or not has_matches:
        reason = f"names {len(unknown)} layers that are not in" if has_matches else "matches no layer of"
        example = f", such as {unknown[0]:.100}" if unknown else ""
        raise PoseAdapterError(f"The LoRA {reason} this model{example}. Use one that was made for this backbone.")


def _split_component_prefix(name: str) -> tuple[str, str]:
    matches = ((component, re.match(prefix, name)) for component, prefix in _PREFIXES.items())
    return next((component, name[match.end() :]) for component, match in matches if match)


def _normalize_layer_name(name: str) -> str:
    """Normalize `name`: kohya replaces dots with underscores, and only some transformers versions use `text_model`."""
    return name.replace(".", "_").removeprefix("text_model_")


def _build_target_table(component: str, model: Any) -> dict[str, _Target]:
    """Map each normalized LoRA layer name to the layers of `model`, which is the pipeline's `component`."""
    layers = {
        name.removeprefix("_orig_mod.").removesuffix(".base_layer"): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and ".lora_" not in name
    }
    originals: dict[str, _Target] = {}
    for name in sorted(layers, key=_get_qkv_index) if component == TRANSFORMER else ():
        original = name
        for pattern, replacement in load_original_layer_names(get_backbone(model).name).items():
            original = re.sub(pattern, replacement, original)
        swapped = isinstance(model.get_submodule(name.rpartition(".")[0]), AdaLayerNormContinuous)
        originals.setdefault(_normalize_layer_name(original), _Target({}, swapped)).layers[name] = layers[name]
    return originals | {_normalize_layer_name(name): _Target({name: layer}) for name, layer in layers.items()}


def _get_qkv_index(name: str) -> int:
    match = re.search(r"_([qkv])(_proj)?$", name)
    return "qkv".index(match[1]) if match else 0


def _compute_up_matrices(name: str, tensors: dict[str, Tensor], target: _Target) -> list[Tensor]:
    """Return (alpha / rank) B for each layer of `target`, from the LoRA `tensors` of the layer `name`."""
    if "down" not in tensors or "up" not in tensors:
        raise PoseAdapterError(f"The LoRA has only part of the weights of {name:.100}. Download it again.")
    down, up, layers = tensors["down"], tensors["up"].float(), list(target.layers.values())
    rows = [layer.out_channels if isinstance(layer, nn.Conv2d) else layer.out_features for layer in layers]
    columns = layers[0].in_channels if isinstance(layers[0], nn.Conv2d) else layers[0].in_features
    if down.dim() < 2 or (*up.shape[:2], down.shape[1]) != (sum(rows), len(down), columns):
        raise PoseAdapterError(
            f"The LoRA was made for a model of another size: {name:.100} has matrices of {list(up.shape)} and "
            f"{list(down.shape)}, for a layer of {[sum(rows), columns]}. Use one that was made for this backbone."
        )
    up = up * (float(tensors.get("alpha", len(down))) / len(down))
    return [part.clone() for part in (torch.cat(up.chunk(2)[::-1]) if target.swapped else up).split(rows)]

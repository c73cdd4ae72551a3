"""The LoRA or transformer weights that were trained with an adapter, and their application to a backbone.

The transformer is modified in place, so it retains its attention processors, other LoRAs and offloading hooks.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from diffusers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from poseadapter.backbones.float8 import dequantize_float8_layers
from poseadapter.backbones.lora import convert_lora
from poseadapter.backbones.model_resolver import LORA_FILE, TRANSFORMER, remove_json_config_paths
from poseadapter.backbones.weights import describe_mismatch, read_weights
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io.files import read_json, read_text, write_atomic

LORA_NAME = "pose_adapter"
_STATE_ATTRIBUTE = "_pose_adapter_changes"


@dataclass(frozen=True, eq=False)
class FineTunedWeights:
    """The backbone weights stored in an adapter directory. The tensors are memory-mapped, and stay on the CPU."""

    lora: dict[str, Tensor] | None = None
    lora_header: dict[str, str] | None = None
    transformer: dict[str, Tensor] | None = None
    transformer_config: str = "{}"

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Read the fine-tuned weights in the adapter `directory`, or return None if it has none."""
        fields: dict[str, Any] = {}
        if (file := directory / LORA_FILE).exists():
            fields |= {"lora": read_weights(file), "lora_header": safe_open(file, "pt").metadata()}
        if (subdirectory := directory / TRANSFORMER).is_dir() and any(subdirectory.glob("diffusion_pytorch_model*")):
            index = subdirectory / SAFE_WEIGHTS_INDEX_NAME
            shards = set(read_json(index)["weight_map"].values()) if index.exists() else {SAFETENSORS_WEIGHTS_NAME}
            fields["transformer"] = {
                k: v for shard in shards for k, v in read_weights(subdirectory / Path(shard).name).items()
            }
            fields["transformer_config"] = read_text(subdirectory / CONFIG_NAME)
        elif (subdirectory / CONFIG_NAME).exists():
            raise PoseAdapterError(f"{subdirectory} has a config but no weights. Copy or download the adapter again.")
        return cls(**fields) if fields else None

    @classmethod
    def from_transformer(cls, transformer: Any) -> Self:
        """Return the current weights of `transformer`, excluding its LoRAs."""
        weights = {name: tensor.contiguous() for name, tensor in _get_base_weights(transformer).items()}
        return cls(transformer=weights, transformer_config=transformer.to_json_string())

    def write(self, directory: Path) -> None:
        """Write the weights to the adapter `directory`, in the format that `read` expects."""
        if self.lora is not None:
            save_file(self.lora, directory / LORA_FILE, self.lora_header)
        if self.transformer is not None:
            write_atomic(directory / TRANSFORMER / CONFIG_NAME, remove_json_config_paths(self.transformer_config))
            save_file(self.transformer, directory / TRANSFORMER / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})


class _AppliedState(NamedTuple):
    fine_tuned: FineTunedWeights | None = None
    original_weights: dict[str, Tensor] | None = None  # a CPU copy of the overwritten backbone weights


def apply_fine_tuned_weights(transformer: Any, fine_tuned: FineTunedWeights | None) -> None:
    """Apply `fine_tuned` to `transformer`, replacing any applied before. None restores the original weights.

    A validation error leaves `transformer` unchanged. Repeating the call is cheap, and restores a LoRA that has since
    been unloaded or deactivated.
    """
    transformer = getattr(transformer, "_orig_mod", transformer)
    applied: _AppliedState = vars(transformer).get(_STATE_ATTRIBUTE, _AppliedState())
    if fine_tuned is None and applied.fine_tuned is None:
        return
    has_lora = LORA_NAME in getattr(transformer, "peft_config", ())
    replaced, requested = fine_tuned is not applied.fine_tuned, fine_tuned or FineTunedWeights()
    if fine_tuned is not None:
        _check_lora_state(transformer, requested)
    lora = _convert_adapter_lora(transformer, requested) if replaced or not has_lora else None
    if replaced:
        original_weights = applied.original_weights
        if (weights := requested.transformer or original_weights) is not None:
            current_weights = _get_base_weights(transformer)
            check_weights_match(weights, current_weights)
            original_weights = original_weights or {
                name: tensor.to("cpu", copy=True) for name, tensor in current_weights.items()
            }
            for name, tensor in current_weights.items():
                tensor.copy_(weights[name])
        if has_lora:
            _remove_lora(transformer)
        vars(transformer)[_STATE_ATTRIBUTE] = _AppliedState(
            fine_tuned, original_weights if requested.transformer else None
        )
        if fine_tuned is None:
            del vars(transformer)[_STATE_ATTRIBUTE]
    if lora is not None:
        _add_lora(transformer, lora, (requested.lora_header or {}).get(LORA_ADAPTER_METADATA_KEY))
    elif requested.lora is not None and LORA_NAME not in (active := _get_active_loras(transformer)):
        transformer.set_adapter([*active, LORA_NAME])


def check_fine_tuned_weights_applied(transformer: Any, fine_tuned: FineTunedWeights | None) -> None:
    """Raise unless `fine_tuned` is applied to `transformer`. A pipeline that shares it may have changed that."""
    transformer = getattr(transformer, "_orig_mod", transformer)
    if fine_tuned is not None:
        _check_lora_state(transformer, fine_tuned)
    lacks_lora = (
        fine_tuned is not None and fine_tuned.lora is not None and LORA_NAME not in _get_active_loras(transformer)
    )
    if lacks_lora or vars(transformer).get(_STATE_ATTRIBUTE, _AppliedState()).fine_tuned is not fine_tuned:
        raise PoseAdapterError(
            "Another pipeline that shares this transformer has changed its fine-tuned weights. Call "
            "load_pose_adapter() or unload_pose_adapter() on this pipeline to switch back, or load a second copy."
        )


@contextmanager
def use_fine_tuned_weights(transformer: Any, fine_tuned: FineTunedWeights | None) -> Iterator[None]:
    """Apply `fine_tuned` to `transformer` within a context, and restore the previous weights on exit."""
    previous = vars(getattr(transformer, "_orig_mod", transformer)).get(_STATE_ATTRIBUTE, _AppliedState()).fine_tuned
    apply_fine_tuned_weights(transformer, fine_tuned)
    try:
        yield
    finally:
        apply_fine_tuned_weights(transformer, previous)


def check_weights_match(trained: dict[str, Tensor], backbone: dict[str, Tensor]) -> None:
    """Raise if the `trained` transformer weights differ from the `backbone` weights in keys or shapes."""
    if mismatch := describe_mismatch(trained, backbone):
        raise PoseAdapterError(f"The adapter's transformer does not fit this backbone: {mismatch}.")


def _get_active_loras(transformer: Any) -> list[str]:
    """Return the names of the active LoRAs of `transformer`."""
    names = (name for layer in _get_lora_layers(transformer).values() for name in layer.active_adapters)
    return [name for name in dict.fromkeys(names) if name in getattr(transformer, "peft_config", ())]


def _get_lora_layers(transformer: Any) -> dict[str, Any]:
    return {name: layer for name, layer in transformer.named_modules() if "base_layer" in layer._modules}


def _check_lora_state(transformer: Any, fine_tuned: FineTunedWeights) -> None:
    layers = _get_lora_layers(transformer).values()
    if any(layer.merged for layer in layers):
        raise PoseAdapterError(
            "This adapter changes the backbone, which a fused LoRA prevents. Call unfuse_lora() first."
        )
    if fine_tuned.lora is not None and any(layer.disable_adapters for layer in layers):
        raise PoseAdapterError(
            "disable_lora() has also disabled the adapter's LoRA. Call enable_lora(), and remove the "
            "others with unload_lora_weights()."
        )


def _get_base_weights(transformer: Any) -> dict[str, Tensor]:
    """Return the weights of `transformer` by key, excluding LoRAs. Sequential offloading stores them in hooks."""
    dequantize_float8_layers(transformer)
    weights = {}
    for key, tensor in transformer.state_dict().items():
        if ".lora_" not in key:
            module_name, _, name = key.rpartition(".")
            weight = (
                _get_offload_hook(transformer.get_submodule(module_name)).weights_map[name]
                if tensor.is_meta
                else tensor
            )
            weights[key.replace(".base_layer.", ".")] = weight.detach()
    if getattr(transformer, "is_quantized", False) or any(type(tensor) is not Tensor for tensor in weights.values()):
        raise PoseAdapterError(
            "An adapter's transformer weights cannot be applied to or removed from a quantised model. Load the "
            "backbone without --quantize, from 16-bit or float8 weights, and enable fp8 after loading the adapter."
        )
    return weights


def _get_offload_hook(layer: Any) -> Any:
    return next(hook for hook in getattr(layer._hf_hook, "hooks", [layer._hf_hook]) if hook.offload)


def _convert_adapter_lora(transformer: Any, fine_tuned: FineTunedWeights) -> dict[str, Tensor] | None:
    if fine_tuned.lora is None:
        return None
    require_extra("lora", "peft")
    if (lora := convert_lora(fine_tuned.lora, {TRANSFORMER: transformer})) is None:
        raise PoseAdapterError(f"The adapter's {LORA_FILE} is not a plain LoRA. Copy or download the adapter again.")
    return lora


def _add_lora(transformer: Any, lora: dict[str, Tensor], metadata: str | None) -> None:
    active, dtype = _get_active_loras(transformer), transformer.dtype
    with _preserve_requires_grad(transformer), torch.random.fork_rng([]):
        transformer.load_lora_adapter(
            lora, adapter_name=LORA_NAME, metadata=metadata and json.loads(metadata), low_cpu_mem_usage=True
        )
        transformer.set_adapter([*active, LORA_NAME])
    for name, layer in _get_lora_layers(transformer).items():
        if LORA_NAME in layer.lora_A and layer.base_layer.weight.is_meta:  # an offloaded layer's LoRA stays loaded
            device = _get_offload_hook(layer.base_layer).execution_device
            for part in "lora_A", "lora_B":
                weight = lora[f"{TRANSFORMER}.{name}.{part}.weight"].to(device, dtype)
                getattr(layer, part)[LORA_NAME].weight = nn.Parameter(weight, requires_grad=False)
    _maybe_remove_and_reapply_group_offloading(transformer)


def _remove_lora(transformer: Any) -> None:
    """Remove the adapter's LoRA. `delete_adapters` alone would leave empty LoRA layers, and activate another LoRA."""
    other_loras = [name for name in _get_active_loras(transformer) if name != LORA_NAME]
    with _preserve_requires_grad(transformer):
        transformer.set_adapter(other_loras)
        transformer.delete_adapters(LORA_NAME)
    for name, layer in _get_lora_layers(transformer).items():
        if not any(getattr(layer, part) for part in layer.adapter_layer_names):
            transformer.set_submodule(name, layer.base_layer)
    _maybe_remove_and_reapply_group_offloading(transformer)


@contextmanager
def _preserve_requires_grad(transformer: Any) -> Iterator[None]:
    """Restore the `requires_grad` flags of `transformer`, which peft changes, and suppress its multi-LoRA warning."""
    flags = {weight: weight.requires_grad for weight in transformer.parameters()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        yield
    for weight in transformer.parameters():
        weight.requires_grad_(flags.get(weight, False))

"""Loading adapters and LoRAs into a pipeline."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from diffusers import DiffusionPipeline
from diffusers.loaders.lora_base import _fetch_state_dict_and_metadata
from transformers.utils import cached_file
lazy from peft.utils.other import get_pattern_key

from poseadapter.backbones.families import get_backbone
from poseadapter.backbones.float8 import dequantize_float8_layers
from poseadapter.backbones.lora import convert_lokr, convert_lora
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io import hub
from poseadapter.io.files import read_json
from poseadapter.model import PoseAdapterModel
from poseadapter.model.backbone_weights import FineTunedWeights, apply_fine_tuned_weights, use_fine_tuned_weights

logger = logging.getLogger(__name__)

AdapterSource = str | Path | PoseAdapterModel


class AdapterMixin(DiffusionPipeline):
    """The adapter and the LoRAs of `PoseAdapterPipeline`."""

    def load_pose_adapter(self, adapter: AdapterSource, **hub_options: Any) -> None:
        """Load `adapter`, a directory, a Hub id or a model, and its fine-tuned weights, replacing any other."""
        adapter = _load_compatible_adapter(self, adapter, **hub_options)
        apply_fine_tuned_weights(self.transformer, adapter.fine_tuned_weights)
        device = self._execution_device
        remove_hook_from_module(adapter, recurse=True)
        self.register_modules(pose_adapter=adapter)
        if self.transformer.device.type == "meta" and device.type != "meta":  # sequential offloading
            cpu_offload(adapter, device)
        elif getattr(self, "_all_hooks", None):
            self.maybe_free_model_hooks()
        else:
            adapter.to(device)

    def unload_pose_adapter(self) -> None:
        """Undo `load_pose_adapter`."""
        apply_fine_tuned_weights(self.transformer, None)
        self.register_modules(pose_adapter=None)

    @property
    def _fine_tuned_weights(self) -> FineTunedWeights | None:
        return None if self.pose_adapter is None else self.pose_adapter.fine_tuned_weights

    def _reapply_fine_tuned_weights(self) -> None:
        """Apply the adapter's fine-tuned weights. Diffusers' LoRA methods deactivate or delete its LoRA too."""
        if self._fine_tuned_weights is not None:
            apply_fine_tuned_weights(self.transformer, self._fine_tuned_weights)

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a LoRA as in diffusers, in more key formats. A LoRA that does not match raises, and loads nothing."""
        require_extra("lora", "peft")
        source, previous_adapters = pretrained_model_name_or_path_or_dict, self.get_list_adapters()
        kwargs |= {"adapter_name": adapter_name, "hotswap": hotswap}
        state_dict, metadata = _fetch_state_dict_and_metadata(source, kwargs)
        models = {name: getattr(self, name, None) for name in self._lora_loadable_modules}
        converted = convert_lora(_read_peft_alphas(source, state_dict, kwargs) | dict(state_dict), models)
        is_lokr = any(".lokr_" in key for key in state_dict)
        if is_lokr and getattr(self.transformer, "is_quantized", False):
            raise PoseAdapterError("peft cannot apply a LoKr to GGUF or 4-bit weights. Use 16-bit or float8 weights.")
        if metadata:  # a file with diffusers' metadata stores its alphas there
            super().load_lora_weights(source, **kwargs)
        elif lokr := convert_lokr(state_dict, self.transformer):  # SD3's `load_lora_weights` rejects every LoKr
            self.load_lora_into_transformer(
                lokr, transformer=self.transformer, adapter_name=adapter_name, hotswap=hotswap, _pipeline=self
            )
        else:
            if is_lokr:  # it targets fused projections, so diffusers concatenates the weights
                dequantize_float8_layers(self.transformer)
            super().load_lora_weights(converted or source, **kwargs)
        if self.get_list_adapters() == previous_adapters and not hotswap:
            raise PoseAdapterError("The LoRA matches no layer of this model. Use one that was made for this backbone.")
        self._reapply_fine_tuned_weights()

    def unload_lora_weights(self) -> None:
        """Unload LoRAs as in diffusers. The adapter's own LoRA stays loaded."""
        super().unload_lora_weights()
        self._reapply_fine_tuned_weights()

    def set_adapters(self, *args: Any, **kwargs: Any) -> None:
        """Activate LoRAs as in diffusers. The adapter's own LoRA stays active."""
        super().set_adapters(*args, **kwargs)
        self._reapply_fine_tuned_weights()

    def delete_adapters(self, adapter_names: list[str] | str) -> None:
        """Delete LoRAs as in diffusers. The adapter's own LoRA stays loaded."""
        super().delete_adapters(adapter_names)
        self._reapply_fine_tuned_weights()

    def fuse_lora(self, *args: Any, **kwargs: Any) -> None:
        """Fuse LoRAs as in diffusers. Raise if the adapter has fine-tuned weights, which could then not be unloaded."""
        if self._fine_tuned_weights is not None:
            raise PoseAdapterError("The adapter brings its own LoRA or transformer, so other LoRAs must stay unfused.")
        if getattr(self.transformer, "quantization_method", None) == "gguf":
            raise PoseAdapterError("A LoRA cannot be fused into GGUF weights. Leave it unfused.")
        dequantize_float8_layers(self.transformer)
        super().fuse_lora(*args, **kwargs)


@contextmanager
def use_adapter(pipe: DiffusionPipeline, source: AdapterSource) -> Iterator[PoseAdapterModel]:
    """Load `source` onto the device of `pipe` and apply its fine-tuned weights. Restore both on exit."""
    adapter = _load_compatible_adapter(pipe, source)
    original_device, is_offloaded = adapter.device, hasattr(adapter, "_hf_hook")
    with use_fine_tuned_weights(pipe.transformer, adapter.fine_tuned_weights):
        try:
            yield adapter if is_offloaded else adapter.to(pipe._execution_device)
        finally:
            if not is_offloaded:
                adapter.to(original_device)


def _load_compatible_adapter(pipe: DiffusionPipeline, source: AdapterSource, **hub_options: Any) -> PoseAdapterModel:
    if not isinstance(source, PoseAdapterModel):
        source = PoseAdapterModel.from_pretrained(source, dtype=pipe.transformer.dtype, **hub_options)
    source.check_compatible(pipe.transformer)
    lacks_t5 = any(getattr(pipe, name, None) is None for name in get_backbone(pipe).text.optional_components)
    if lacks_t5 and source.config.use_t5 and "_name_or_path" in source.config:  # a new adapter has not been trained
        logger.warning("This adapter was trained with the T5 text encoder, which is not loaded. Images may be worse.")
    return source


def _find_peft_config(source: str | Path, options: dict[str, Any]) -> str | None:
    """Return the path of the `adapter_config.json` of the file, directory or Hub id `source`, if it has one."""
    root = Path(source).parent if Path(source).is_file() else source
    name = Path(options.get("subfolder") or "", options.get("weight_name") or "_").with_name("adapter_config.json")
    return cached_file(
        str(root), name.as_posix(), _raise_exceptions_for_missing_entries=False, **hub.select_download_options(options)
    )


def _read_peft_alphas(
    source: Any, state_dict: dict[str, torch.Tensor], options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Return the alphas of the peft LoRA `source`, which stores them in `adapter_config.json`."""
    if isinstance(source, dict) or not all(key.startswith("base_model.model.") for key in state_dict):
        return {}
    if (file := _find_peft_config(source, options)) is None:
        return {}
    config, alphas = read_json(Path(file)), {}
    patterns = config.get("alpha_pattern") or {}
    for key, down in state_dict.items():
        if (layer := key.removesuffix(".lora_A.weight")) != key:
            alpha = patterns.get(get_pattern_key(list(patterns), layer), config["lora_alpha"])
            alphas[f"{layer}.alpha"] = torch.tensor(alpha * (len(down) ** 0.5 if config.get("use_rslora") else 1.0))
    return alphas

"""Loading of quantised transformers and text encoders, through the quantizers of diffusers and transformers."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.model_loading_utils import load_model_dict_into_meta
from diffusers.quantizers import DiffusersAutoQuantizer
from torch import Tensor
from transformers.utils import cached_file

from poseadapter.backbones.model_resolver import TRANSFORMER
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io import hub
from poseadapter.io.files import read_json

type ComponentDtypes = torch.dtype | Mapping[str, torch.dtype]

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


def get_component_dtype(dtypes: ComponentDtypes, name: str) -> torch.dtype:
    """Return the dtype of the component `name`, given the `dtype` argument of a pipeline's `from_pretrained`."""
    return dtypes.get(name, dtypes.get("default", torch.float32)) if isinstance(dtypes, Mapping) else dtypes


def check_quantization(quantize: str | None) -> None:
    """Raise unless `quantize` is None, or a quantisation method that can run on this machine."""
    if quantize not in (None, "nf4"):
        raise PoseAdapterError(f'Expected quantize to be "nf4" or None, got {quantize!r}.')
    if quantize:
        _check_bitsandbytes("nf4 quantisation")


def _check_bitsandbytes(subject: str) -> None:
    require_extra("nf4", "bitsandbytes")
    if not _has_gpu():
        raise PoseAdapterError(f"{subject} needs a GPU, and none was found. On a CPU, use a GGUF or float8 file.")


def _has_gpu() -> bool:
    return torch.cuda.is_available() or torch.xpu.is_available() or torch.mps.is_available()


def create_nf4_config(library: ModuleType, dtype: torch.dtype) -> Any:
    """Return the NF4 quantisation config for a model of `library` that computes in `dtype`."""
    return library.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def is_quantization_target(name: str, class_name: str) -> bool:
    """Return whether nf4 applies to the component `name`. CLIP is excluded, as in SD3.5's published recipe."""
    return name == TRANSFORMER or (name.startswith("text_encoder") and not class_name.startswith("CLIP"))


def load_bitsandbytes_components(
    source: str, index: Mapping[str, Any], dtypes: ComponentDtypes, quantize: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Load the components in `index` that `source` stores in a bitsandbytes format, or that `quantize` applies to.

    `options` are the pipeline's other loading arguments, whose components are skipped. Bitsandbytes loads a model onto
    the GPU, so each is moved to the CPU before the next is loaded, unless `options` has a `device_map`.
    """
    components, hub_options = {}, hub.select_download_options(options)
    for name, entry in index.items():
        if name in options or not name.startswith((TRANSFORMER, "text_encoder")) or entry[0] not in _LIBRARIES:
            continue
        library, dtype = _LIBRARIES[entry[0]], get_component_dtype(dtypes, name)
        stored_method = _read_quantization_method(source, name, hub_options)
        arguments = {"subfolder": name, "dtype": dtype, "variant": options.get("variant"), **hub_options}
        if stored_method == "bitsandbytes":
            _check_bitsandbytes(f"The bitsandbytes {name} of {source}")
        elif quantize and stored_method is None and is_quantization_target(name, entry[1]):
            arguments["quantization_config"] = create_nf4_config(library, dtype)
        else:
            continue
        model = getattr(library, entry[1]).from_pretrained(source, **arguments)
        components[name] = model if options.get("device_map") else model.to("cpu")
    return components


def _read_quantization_method(source: str, component: str, hub_options: dict[str, Any]) -> str | None:
    file = cached_file(
        source,
        f"{component}/config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )
    return (read_json(Path(file)).get("quantization_config") or {}).get("quant_method") if file else None


def load_quantized_state_dict(model: Any, weights: dict[str, Tensor], config: Any, dtype: torch.dtype) -> None:
    """Load `weights` into the empty diffusers `model` on the CPU, with the quantizer that `config` selects.

    `from_single_file` does the same for GGUF, but cannot quantise, and needs the model's config as a directory.
    """
    quantizer = DiffusersAutoQuantizer.from_config(config, pre_quantized=config.quant_method == "gguf")
    device_map = quantizer.update_device_map(None) or {"": "cpu"}
    quantizer.preprocess_model(model=model, device_map=None, state_dict=weights, keep_in_fp32_modules=[])
    load_model_dict_into_meta(model, weights, dtype=dtype, device_map=device_map, hf_quantizer=quantizer)
    quantizer.postprocess_model(model)
    model.hf_quantizer = quantizer
    model.to("cpu")

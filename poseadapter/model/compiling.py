"""Compiling the transformer block by block, and quantising its blocks to float8."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn
lazy from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

from poseadapter.backbones.families import get_backbone
from poseadapter.backbones.float8 import dequantize_float8_layers
from poseadapter.backbones.patching import patch_attributes
from poseadapter.errors import PoseAdapterError, require_extra

_CPP_COMPILERS = ({"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"),)
_EPSILON = 1e-12


def get_blocks(transformer: ModelMixin) -> nn.ModuleList:
    """Return the joint image-text blocks of `transformer`."""
    points = get_backbone(transformer).denoiser.list_injection_points(transformer)
    return nn.ModuleList(point.block for point in points if not point.is_text_only)


def compile_blocks(transformer: ModelMixin, **options: Any) -> None:
    """Compile each block with `torch.compile(**options)`.

    Blocks of one kind share a graph, so SD3.5 Medium's 24 compile three times: dual attention, plain and last.
    """
    # Each kind of block needs a graph for each image shape, and past this limit torch falls back to eager mode.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    dequantize_float8_layers(transformer)  # Triton has no float8_e4m3fn below compute capability 8.9
    for block in get_blocks(transformer):
        block.forward = torch.compile(block.forward, **options)


@contextmanager
def use_compiled_blocks(transformer: ModelMixin, options: Mapping[str, Any] | None) -> Iterator[None]:
    """Compile the blocks with `options`, unless those are None, within the context. torch caches the graphs."""
    with patch_attributes((block, "forward", block.forward) for block in get_blocks(transformer)):
        if options is not None:
            compile_blocks(transformer, **options)
        yield


def check_compile_requirements(
    device: torch.device, dtype: torch.dtype, fp8: bool = False, offload: bool = False
) -> None:
    """Raise now if compiling for `device` would fail in the first pass, after the model has loaded."""
    if fp8:
        if offload:
            raise PoseAdapterError("fp8 weights cannot be offloaded. Omit --fp8 or --offload.")
        if device.type != "cuda":
            raise PoseAdapterError(f"fp8 needs a CUDA GPU, and this would run on {device}. Omit --fp8.")
        if dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) < (8, 9):
            raise PoseAdapterError("fp8 needs bfloat16 and a GPU with float8, such as an RTX 4090 or an H100.")
        require_extra("fp8", "torchao")
    if device.type == "cuda" and find_spec("triton") is None:
        raise PoseAdapterError("Compiling for a GPU needs Triton, which torch installs on Linux. Omit --compile.")
    # Triton builds its launchers with a C compiler, and Inductor its CPU kernels with a C++ one.
    variable, default_compilers = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", _CPP_COMPILERS)
    compilers = [os.environ[variable]] if variable in os.environ else default_compilers
    if not any(map(shutil.which, compilers)):
        raise PoseAdapterError(
            f"Compiling needs {' or '.join(compilers)}, which was not found. Install it (apt install build-essential), "
            f"name another in {variable}, or do not compile."
        )
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        raise PoseAdapterError(
            f"Compiling needs Python's headers, and {header} is missing. Install them "
            f"(apt install python{sysconfig.get_python_version()}-dev), or do not compile."
        )


def quantize_blocks(transformer: ModelMixin) -> None:
    """Store and run the attention and feed-forward layers of the blocks in float8, with one scale per row."""

    def should_quantize(module: nn.Module, name: str) -> bool:
        is_unquantized_linear = isinstance(module, nn.Linear) and not hasattr(module.weight, "qdata")
        return is_unquantized_linear and not any(part in name for part in ("norm", "modulation", "lora"))

    if getattr(transformer, "is_quantized", False):
        raise PoseAdapterError("fp8 cannot be applied to GGUF or bitsandbytes weights. Omit --fp8.")
    dequantize_float8_layers(transformer)
    # A row of zeros, in a weight or an activation, would get a scale of 0 and turn into NaN.
    blocks = get_blocks(transformer)
    for name, layer in blocks.named_modules():
        if should_quantize(layer, name):
            weight = layer.get_parameter("weight").detach()
            weight[:, 0].masked_fill_(~weight.any(dim=1), _EPSILON)
    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), activation_value_lb=_EPSILON)
    quantize_(blocks, config, should_quantize)

"""Device and dtype selection, and the memory size of modules."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from poseadapter.errors import PoseAdapterError

GB = 1e9
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # for each major version of CUDA


def check_driver() -> None:
    """Raise if torch detects NVIDIA GPUs but cannot initialize CUDA. Torch would silently fall back to the CPU."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        message = _format_driver_error(str(error))
        raise PoseAdapterError(f"{message} To run on the CPU, use --device cpu (device=cpu in training).") from None


def _format_driver_error(error: str) -> str:
    if not (match := re.search(r"too old \(found version (\d+)\)", error)):
        return f"This machine has a GPU that torch cannot use: {error.splitlines()[0].rstrip('.')}."
    major, minor, torch_cuda_version = int(match[1]) // 1000, int(match[1]) % 1000 // 10, str(torch.version.cuda)
    min_driver = _MIN_DRIVER_VERSIONS.get(int(torch_cuda_version.split(".")[0]))
    wheel = f"torch=={torch.__version__.split('+')[0]}+cu126 --index-url https://download.pytorch.org/whl/cu126"
    return (
        f"The NVIDIA driver supports CUDA {major}.{minor}, and the installed torch was built for CUDA "
        f"{torch_cuda_version}. Update the driver{f' to version {min_driver} or newer' * bool(min_driver)}"
        f"{f', or install a compatible wheel: `pip install {wheel}`' * (major == 12)}."
    )


def describe_device(device: torch.device) -> str:
    """Return a description of `device`, such as "cuda:0 (NVIDIA H100, 85 GB)"."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 1e9:.0f} GB)"


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`, defaulting to CUDA, then MPS, then the CPU. A CUDA device is set as current."""
    if name is None or name.startswith("cuda"):
        check_driver()
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PoseAdapterError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from None
    if device.type == "cuda":  # streams, CUDA graphs and accelerate all use the current GPU
        torch.cuda.set_device(device)
    return device


def choose_dtype(device: torch.device, name: str | None = None, allow_float16: bool = False) -> torch.dtype:
    """Return the dtype `name`, defaulting to bfloat16 if `device` supports it natively.

    Otherwise the default is float16 on a CUDA GPU if `allow_float16`, and float32 in all other cases.
    """
    if name:
        return getattr(torch, name)
    if _supports_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if allow_float16 and device.type == "cuda" and torch.cuda.is_available() else torch.float32


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()


def disable_cudnn_attention() -> AbstractContextManager[object]:
    """Return a context that disables the cuDNN attention backend, for inputs whose sequence length varies.

    PyTorch prefers cuDNN on an H100. cuDNN builds an execution plan for each new shape, which slows down
    autoregressive decoding and the encoding of variable-length texts.
    """
    cuda = torch.backends.cuda  # a backend that the caller has disabled stays disabled
    backends = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    }
    return sdpa_kernel([*(backend for backend, enabled in backends.items() if enabled()), SDPBackend.MATH])


def count_module_bytes(modules: Iterable[nn.Module]) -> int:
    """Return the total size in bytes of the parameters and buffers of `modules`, counting shared tensors once."""
    container = nn.ModuleList(modules)
    tensors = [*container.parameters(), *container.buffers()]
    block_scales = [state.absmax for tensor in tensors if (state := getattr(tensor, "quant_state", None))]  # 4-bit
    return sum(tensor.nbytes for tensor in (*tensors, *block_scales))

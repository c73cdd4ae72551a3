"""Reading of GGUF checkpoints."""

from pathlib import Path

from diffusers.models.model_loading_utils import load_gguf_checkpoint
from torch import Tensor
lazy from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.backbones.gguf_parameter import OffloadableGGUFParameter


def read_gguf_weights(file: Path) -> dict[str, Tensor]:
    """Return the tensors of the GGUF `file`. Only matrices stay quantised, as `GGUFParameter`s."""
    require_extra("gguf", "gguf")
    try:
        stored = load_gguf_checkpoint(str(file))
    except (ValueError, LookupError) as error:
        cause = str(error).splitlines()[0]
        raise PoseAdapterError(f"{file} is damaged, truncated or not supported. Replace it. ({cause:.200})") from None
    weights = {}
    for key, tensor in stored.items():
        # ComfyUI-GGUF reshapes a tensor whose rows are not a multiple of the block size.
        if original_shape := stored.metadata.get(f"comfy.gguf.orig_shape.{key}"):
            weights[key] = dequantize_gguf_tensor(tensor).reshape(original_shape)
        elif is_gguf_quantized(tensor) and tensor.dim() == 2:
            weights[key] = OffloadableGGUFParameter(tensor.as_tensor(), quant_type=tensor.quant_type)
        else:
            weights[key] = dequantize_gguf_tensor(tensor)
    return weights


def is_gguf_quantized(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `GGUFParameter`, without importing the optional `gguf` package."""
    return hasattr(tensor, "quant_type")


def dequantize_if_gguf(tensor: Tensor) -> Tensor:
    """Return the values of `tensor`, which may be a `GGUFParameter`."""
    return dequantize_gguf_tensor(tensor) if is_gguf_quantized(tensor) else tensor

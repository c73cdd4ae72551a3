"""Reading of safetensors files, and comparison of state dicts."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from poseadapter.errors import PoseAdapterError


def read_weights(file: Path) -> dict[str, Tensor]:
    """Return the tensors of the safetensors `file`. They are memory-mapped, so each is read on first use."""
    try:
        return load_file(file)
    except (SafetensorError, FileNotFoundError) as error:
        raise PoseAdapterError(f"{file} is missing, damaged or truncated. Replace it. ({error!s:.100})") from None


def describe_mismatch(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Describe the first key or shape in which `actual` differs from `expected`, or return None if they match."""
    for name, tensor in expected.items():
        if name not in actual:
            return f"it lacks {name}"
        if actual[name].shape != tensor.shape:
            return f"its {name} has the shape {list(actual[name].shape)}, not {list(tensor.shape)}"
    return next((f"the model has no {name:.100}" for name in actual if name not in expected), None)

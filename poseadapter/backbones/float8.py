"""Linear layers that store a checkpoint's float8 weights, and compute in the model's dtype.

Diffusers' layerwise casting has no weight scales, and would also round biases and LoRAs to float8.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from poseadapter.errors import PoseAdapterError

FLOAT8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2


def scale_weight(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `weight` in `dtype`, multiplied by the per-row `scale` unless that is None."""
    return (weight if scale is None else weight.float() * scale).to(dtype)


class Float8Linear(nn.Linear):
    """A linear layer whose `weight` holds float8 values as uint8, which `Module.to(dtype)` and peft do not cast."""

    weight_scale: Tensor | None
    dtype_marker: Tensor  # an empty buffer, which follows `Module.to(dtype)`

    def __init__(self, weight: Tensor, scale: Tensor | None, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.storage_dtype = weight.dtype
        self.weight = nn.Parameter(weight.view(torch.uint8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("dtype_marker", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the inputs. Peft and diffusers read this attribute of quantised layers."""
        return self.dtype_marker.dtype

    def dequantize_weight(self) -> Tensor:
        """Return the weight in `compute_dtype`."""
        return scale_weight(self.weight.view(self.storage_dtype), self.weight_scale, self.compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.dequantize_weight(), self.bias)


def install_float8_layers(
    model: nn.Module, weights: Mapping[str, Tensor], scales: Mapping[str, Tensor], dtype: torch.dtype
) -> None:
    """Give `model` a `Float8Linear` for each of `weights`. Both `weights` and `scales` have its state dict's keys."""
    for key, weight in weights.items():
        name = key.removesuffix(".weight")
        bias = model.get_submodule(name)._parameters["bias"]
        model.set_submodule(name, Float8Linear(weight, scales.get(key), bias, dtype))


def dequantize_float8_layers(model: nn.Module) -> None:
    """Replace each `Float8Linear` of `model` with an equivalent `nn.Linear`, whose weight can be modified."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, Float8Linear)]
    for name in names:
        layer = model.get_submodule(name)
        assert isinstance(layer, Float8Linear)
        if layer.weight.is_meta:
            raise PoseAdapterError(
                "Float8 weights cannot be converted under sequential offloading. Call remove_all_hooks() first."
            )
        linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").train(model.training)
        linear.weight, linear.bias = nn.Parameter(layer.dequantize_weight()), layer.bias
        model.set_submodule(name, linear)

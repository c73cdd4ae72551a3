"""A GGUF parameter that supports sequential offloading. Importing this module requires the `gguf` package."""

from typing import Any, Self

from diffusers.quantizers.gguf.utils import GGUFParameter


class OffloadableGGUFParameter(GGUFParameter):
    """Defaults `quant_type` to that of `data`, because accelerate omits it when it moves a parameter."""

    def __new__(cls, data: Any, requires_grad: bool = False, quant_type: Any = None) -> Self:
        return super().__new__(cls, data, requires_grad, data.quant_type if quant_type is None else quant_type)

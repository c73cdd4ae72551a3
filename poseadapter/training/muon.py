"""The Muon optimizer, with batched orthogonalization in a dtype that the device supports natively."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from poseadapter.devices import choose_dtype


def orthogonalize_matrices(
    matrices: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float
) -> Tensor:
    """Move the singular values of (K, rows, columns) `matrices` towards 1 by Newton-Schulz iteration."""
    a, b, c = coefficients
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
    if choose_dtype(x.device) == torch.bfloat16:
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype).contiguous()


class Muon(torch.optim.Muon):
    """Torch's Muon update and state, scaled to match the update RMS of AdamW.

    Torch's implementation launches fifteen kernels per matrix, always in bfloat16, which most CPUs emulate.
    """

    # As in fused AdamW: gradients are divided by `grad_scale`, and a `found_inf` of 1 skips the step.
    grad_scale, found_inf = torch.tensor(1.0), torch.tensor(0.0)

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, adjust_lr_fn="match_rms_adamw", **options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every matrix that has a gradient."""
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Any]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
                    if "momentum_buffer" not in self.state[weight]:
                        self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            for shape, weights in by_shape.items():
                buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
                momenta, gradients = torch.stack(buffers), torch.stack([weight.grad for weight in weights])
                update_mask = 1 - self.found_inf
                gradients = torch.where(update_mask.bool(), gradients.div_(self.grad_scale), momenta)
                torch._foreach_copy_(buffers, momenta.lerp_(gradients, 1 - group["momentum"]).unbind())
                nesterov = gradients.lerp_(momenta, group["momentum"])
                updates = orthogonalize_matrices(nesterov, group["ns_coefficients"], group["ns_steps"], group["eps"])
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"] * update_mask)
                learning_rate = 0.2 * math.sqrt(max(shape)) * group["lr"]
                torch._foreach_add_(weights, updates.mul_(update_mask).unbind(), alpha=-learning_rate)

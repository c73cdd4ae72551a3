"""AdamW with a learning rate per parameter group, optional Muon, and the learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from poseadapter.errors import PoseAdapterError
from poseadapter.training.config import OptimConfig
from poseadapter.training.muon import Muon


def compute_lr_factor(step: int, total_steps: int, config: OptimConfig) -> float:
    """Return the learning rate multiplier after `step` completed steps: warm-up, constant, then linear decay."""
    warmup = (step + 1) / max(1, config.warmup_steps)
    decay = (total_steps - step) / max(1.0, config.decay_fraction * total_steps)
    return min(1.0, warmup, decay)


class Optimizer:
    """Update `groups` of named parameters, each with the learning rate of the same name in `config.lr`."""

    def __init__(self, groups: Mapping[str, Mapping[str, nn.Parameter]], config: OptimConfig, total_steps: int) -> None:
        self.config, self.total_steps, self.groups = config, total_steps, list(groups)
        self.parameters = [weight for weights in groups.values() for weight in weights.values()]
        adamw: dict[tuple[str, bool], list[nn.Parameter]] = defaultdict(list)
        muon: dict[tuple[str, bool], list[nn.Parameter]] = defaultdict(list)
        for group, weights in groups.items():
            for name, weight in weights.items():
                uses_muon = config.muon is not None and weight.ndim == 2 and config.muon.search(name)
                (muon if uses_muon else adamw)[group, weight.ndim > 1 and group != "gates"].append(weight)
        if config.muon and not muon:
            raise PoseAdapterError(f"optim.muon={config.muon.pattern} matches no matrix that trains. Fix or unset it.")

        def build_param_groups(weights_by_group: dict[tuple[str, bool], list[nn.Parameter]]) -> list[dict[str, Any]]:
            return [
                {"params": weights, "name": group, "weight_decay": config.weight_decay * has_decay}
                for (group, has_decay), weights in weights_by_group.items()
            ]

        self.optimizers: list[torch.optim.Optimizer] = []
        if adamw:
            self.optimizers.append(torch.optim.AdamW(build_param_groups(adamw), betas=config.betas, fused=True))
        if muon:
            self.optimizers.append(Muon(build_param_groups(muon)))

    def get_learning_rates(self, step: int) -> dict[str, float]:
        """Return each group's learning rate after `step` completed steps."""
        factor = compute_lr_factor(step, self.total_steps, self.config)
        return {group: self.config.lr.get_rate(group) * factor for group in self.groups}

    def compute_gradient_norm(self) -> Tensor:
        """Return the global L2 norm of the gradients."""
        return nn.utils.get_total_norm([weight.grad for weight in self.parameters if weight.grad is not None])

    def step(self, step: int, norm: Tensor) -> None:
        """Clip the gradients, whose global norm is `norm`, and update the parameters. A non-finite `norm` skips it."""
        max_norm = self.config.max_grad_norm or math.inf
        if norm.device.type in ("cuda", "cpu"):
            # The optimizers scale and skip on the device, as with a GradScaler, which avoids a host sync.
            scale, skip = ((norm + 1e-6) / max_norm).clamp(min=1), (~norm.isfinite()).float()
            for optimizer in self.optimizers:
                vars(optimizer).update(grad_scale=scale, found_inf=skip)
        elif not math.isfinite(norm_value := float(norm)):
            return
        elif norm_value > max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, max_norm, norm)
        learning_rates = self.get_learning_rates(step)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rates[group["name"]]
            optimizer.step()

    def zero_grad(self) -> None:
        """Free the gradients."""
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the optimizer states. Learning rates are recomputed from the step on resume."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the `states` that `state_dict` returned."""
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

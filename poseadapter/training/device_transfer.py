"""Asynchronous tensor transfers between the host and a GPU."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in `value`, which is a tensor or nested dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{field.name: map_tensors(function, getattr(value, field.name)) for field in fields(value)}
        )
    return value


def pin_tensors(value: Any, device: torch.device) -> Any:
    """Return `value` in pinned memory if `device` is a GPU, which enables asynchronous copies."""
    return map_tensors(lambda tensor: tensor.pin_memory(), value) if device.type == "cuda" else value


def copy_to_host_async(tensor: Tensor) -> Callable[[], Tensor]:
    """Enqueue a copy of `tensor` to the host. The returned function waits for that copy only."""
    if tensor.device.type != "cuda":
        return tensor.cpu
    copy, event = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()

    def wait_for_copy() -> Tensor:
        event.synchronize()
        return copy

    return wait_for_copy

"""Mock CUDA devices, which run the GPU code paths on a machine with no GPU.

Forward and backward passes run on the CPU. An attribute of a tensor's storage records its mock device, so views and
parameters inherit it. As on CUDA, a device mismatch raises. Host synchronizations are counted. Kernels, CUDA graphs,
NCCL, memory and speed are not modelled, and autocast is the CPU's.
"""

import sys
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

import poseadapter

CPU, PACKAGE, MEMORY = torch.device("cpu"), str(Path(poseadapter.__file__).parent), 80 * 10**9
SYNCHRONIZING_OPS = {
    "item",
    "tolist",
    "nonzero",
    "equal",
    "allclose",
    "unique",
    "masked_select",
    "argwhere",
    "bincount",
}
SYNCHRONIZING_OPS |= {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__"}
INDEXING_OPS = {"__getitem__", "__setitem__", "index_put_", "index_put"}
UNCHECKED_OPS = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as", "reshape_as"}


def collect_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        return [
            tensor
            for item in (value.values() if isinstance(value, dict) else value)
            for tensor in collect_tensors(item)
        ]
    return []


def get_mock_device(tensor):
    return getattr(tensor.untyped_storage(), "mock_device", None)


def set_mock_device(gpu, value):
    for tensor in collect_tensors(value) if gpu else ():
        if not tensor.is_meta:
            tensor.untyped_storage().mock_device = gpu
    return value


class MockCudaMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current_index, self.used_indices, self.sync_counts = 0, set(), Counter()

    def resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        self.used_indices.add(index := self.current_index if device.index is None else device.index)
        return torch.device("cuda", index)

    def set_device(self, device):
        self.current_index = self.resolve_device(device).index

    def record_sync(self):
        """Count a host synchronization at the innermost line of the package that caused it."""
        frame = sys._getframe()
        while frame.f_back and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        self.sync_counts[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.get_attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move_tensor(name, *args, **kwargs)
        if name == "backward":  # the mode is off within a call, but recomputed blocks need it
            with self:
                engine = torch.autograd.Variable._execution_engine
                return engine.run_backward(args[:1], (torch.ones_like(args[0]),), False, False, (), True, True)
        if name == "pin_memory":
            assert get_mock_device(args[0]) is None, "cannot pin a CUDA tensor"
            return args[0].clone()
        if name in UNCHECKED_OPS:
            return function(*args, **kwargs)
        if name == "copy_":
            self.record_copy(
                get_mock_device(collect_tensors(args)[-1]), get_mock_device(args[0]), kwargs.get("non_blocking")
            )
            return function(*args, **kwargs)
        gpu = self.check_devices(name, args, kwargs)
        if kwargs.get("device") is not None:
            gpu = self.resolve_device(kwargs["device"])
            if gpu and name in ("tensor", "as_tensor", "asarray"):
                return self.move_tensor("to", function(*args, **kwargs | {"device": None}), gpu)
            kwargs = kwargs | ({"device": CPU} if gpu else {})
        if gpu and name == "new_tensor":
            self.record_sync()
        if gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return set_mock_device(gpu, function(*args, **kwargs))

    def get_attribute(self, getter, tensor):
        name, gpu = getattr(getter.__self__, "__name__", ""), get_mock_device(tensor)
        if gpu and name in ("device", "is_cuda", "is_cpu"):
            return gpu if name == "device" else name == "is_cuda"
        return set_mock_device(gpu, getter(tensor))

    def check_devices(self, name, args, kwargs):
        """Return the mock device of the operation `name`, if any. Only scalars and indices may be on the CPU."""
        tensors = collect_tensors((args, kwargs))
        if not (gpus := {get_mock_device(tensor) for tensor in tensors} - {None}):
            return None
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda device type tensor to numpy")
        indices = collect_tensors(args[1]) if name in INDEXING_OPS else []
        cpu_tensors = [
            tensor for tensor in tensors if get_mock_device(tensor) is None and tensor.dim() and not tensor.is_meta
        ]
        mutates_input = (
            name in INDEXING_OPS or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        )
        if name == "__setitem__" and not indices:  # assigning to a slice is a copy
            self.record_copy(*(get_mock_device(tensor) for tensor in (tensors[-1], tensors[0])), non_blocking=False)
            return get_mock_device(args[0])
        if (
            len(gpus) > 1
            or any(all(cpu_tensor is not index for index in indices) for cpu_tensor in cpu_tensors)
            or (mutates_input and isinstance(args[0], Tensor) and get_mock_device(args[0]) is None)
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if (
            name in SYNCHRONIZING_OPS
            or cpu_tensors
            or any(index.dtype == torch.bool or not index.dim() for index in indices)
        ):
            self.record_sync()
        return gpus.pop()

    def record_copy(self, source, target, non_blocking):
        if source != target and not non_blocking:
            self.record_sync()

    def move_tensor(self, name, tensor, *args, copy=False, **kwargs):
        source, format_options = (
            get_mock_device(tensor),
            {"memory_format": kwargs.pop("memory_format", torch.preserve_format)},
        )
        if name in ("cpu", "cuda"):
            args = args or (kwargs.pop("device", name),)
        if args and isinstance(args[0], Tensor):
            args = get_mock_device(args[0]) or args[0].device, args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        target = source if device is None else self.resolve_device(device)
        self.record_copy(source, target, non_blocking)
        storage_device = CPU if target else device or tensor.device
        return set_mock_device(
            target, tensor.to(storage_device, dtype or tensor.dtype, copy=copy or source != target, **format_options)
        )


@pytest.fixture
def gpus(monkeypatch):
    """Two mock CUDA devices, active during the test and in the threads that it starts."""
    mode = MockCudaMode()
    mock_stream = SimpleNamespace(record=lambda: None, synchronize=lambda: None, is_capturing=lambda: False)
    return_values = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 2,
        "get_device_name": "Mock",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(name="Mock", total_memory=MEMORY, major=9, minor=0),
        "mem_get_info": (MEMORY, MEMORY),
        "Stream": mock_stream,
        "Event": mock_stream,
        "stream": nullcontext(),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "manual_seed_all", "synchronize")),
    }
    for name, return_value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value, **__: return_value)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: mode.current_index)
    monkeypatch.setattr(torch.cuda, "set_device", mode.set_device)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda *_: mock_stream)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda *_: None)

    autocast, thread = torch.autocast.__init__, threading.Thread.run

    def init_cpu_autocast(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def run_with_gpus(self):
        with mode:
            thread(self)

    monkeypatch.setattr(torch.autocast, "__init__", init_cpu_autocast)
    monkeypatch.setattr(threading.Thread, "run", run_with_gpus)
    # Checkpointing also compares devices, which it reads where the mode is off.
    monkeypatch.setitem(
        checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: {"shape": x.shape, "dtype": x.dtype}
    )
    AcceleratorState._reset_state(reset_partial_state=True)  # it caches its device
    with mode:
        yield mode
    AcceleratorState._reset_state(reset_partial_state=True)

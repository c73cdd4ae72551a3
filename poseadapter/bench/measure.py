"""Interleaved execution of benchmark cases, with time and peak memory measurement."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import psutil
import torch
from torch import nn
from tqdm import tqdm


@dataclass
class BenchmarkCase:
    """One implementation to benchmark. `run(warm_up)` executes it once; a warm-up run may be shorter."""

    name: str
    run: Callable[[bool], object]
    models: Sequence[nn.Module]  # the models that it needs on the device
    get_state_bytes: Callable[[], int] = lambda: 0  # other device memory retained between runs
    baselines: Sequence[str] = ()  # the names of the cases that do the same job; by default, the first case
    trainable_parameter_count: int = 0
    prepare: Callable[[], object] | None = None  # the part of `run` that renders maps and guides


@dataclass
class BenchmarkResult:
    """The measurements of one benchmark case."""

    name: str
    baselines: Sequence[str] = ()
    trainable_parameter_count: int = 0
    preparation_seconds: float = 0.0  # included in `seconds`
    warm_up_seconds: float = 0.0  # includes any compiling
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        """The median time in seconds."""
        return statistics.median(self.seconds)


def run_benchmarks(
    cases: Sequence[BenchmarkCase],
    repeats: int,
    device: torch.device,
    cpu_time: bool = False,
    before_timing: Callable[[], object] = lambda: None,
) -> list[BenchmarkResult]:
    """Warm up `cases`, call `before_timing`, then time them interleaved `repeats` times, so that drift affects all.

    The cases share one process, so a case's peak memory is its weights plus the largest increase during its runs.
    """
    results = [BenchmarkResult(case.name, case.baselines, case.trainable_parameter_count) for case in cases]
    pairs = list(zip(cases, results, strict=True))
    for case, result in tqdm(pairs, "Warming up"):
        result.warm_up_seconds = measure_seconds(partial(case.run, True), device, cpu_time)
    before_timing()
    for case, result in pairs:
        if case.prepare is not None:
            result.preparation_seconds = measure_seconds(case.prepare, device, cpu_time)
    for case, result in tqdm(pairs * repeats, "Timing"):
        resident_bytes = sum(map(count_weight_bytes, case.models)) + case.get_state_bytes()
        with _track_memory_increase(device) as increases:
            result.seconds.append(measure_seconds(partial(case.run, False), device, cpu_time))
        result.peak_bytes = max(result.peak_bytes, resident_bytes + max(increases))
    return results


def measure_seconds(function: Callable[[], object], device: torch.device, cpu_time: bool = False) -> float:
    """Return the seconds that `function` takes, synchronized with `device`. If `cpu_time`, return the process time."""
    clock = time.process_time if cpu_time else time.perf_counter
    synchronize = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    synchronize(device)
    start = clock()
    function()
    synchronize(device)
    return clock() - start


def measure_matmul_flops(device: torch.device, dtype: torch.dtype, cpu_time: bool = False) -> float:
    """Return the peak FLOP/s of `device` on large square matrix products in `dtype`."""
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device).to(dtype)
    return (
        2
        * side**3
        / min(measure_seconds(partial(nn.functional.linear, matrix, matrix), device, cpu_time) for _ in range(6))
    )


def count_weight_bytes(model: nn.Module) -> int:
    """Return the size of `model` in bytes, counting a shared layer once for each use."""
    layers = (module for name, module in model.named_modules(remove_duplicate=False) if name != "shared")
    tensors = (tensor for layer in layers for tensor in (*layer.parameters(False), *layer.buffers(False)))
    return sum(getattr(tensor, "qdata", tensor).nbytes for tensor in tensors)  # qdata: torchao's float8


@contextmanager
def _track_memory_increase(device: torch.device) -> Iterator[list[int]]:
    readings = [0]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        yield readings
        readings.append(torch.cuda.max_memory_allocated(device) - start)
        return
    process, done = psutil.Process(), threading.Event()
    start = process.memory_info().rss

    def poll_memory() -> None:
        while not done.wait(0.05):
            readings.append(process.memory_info().rss - start)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()

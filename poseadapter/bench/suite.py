"""The benchmark suite and its Markdown report."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import diffusers
import torch

from poseadapter.backbones.families import DEFAULT_FAMILY, FAMILIES, load_backbone
from poseadapter.bench import sampling
from poseadapter.bench.diffusers_caches import copy_with_shared_weights
from poseadapter.bench.flops import count_flops
from poseadapter.bench.measure import BenchmarkResult, measure_matmul_flops, run_benchmarks
from poseadapter.bench.models import build_random_adapter, build_random_pipeline
from poseadapter.bench.sampling import Workload, build_offloaded_case, get_sampling_case_builders, list_baseline_keys
from poseadapter.bench.training import Presets, build_training_cases, get_steps_per_run
from poseadapter.errors import PoseAdapterError
from poseadapter.model.compiling import check_compile_requirements
from poseadapter.pipeline import PoseAdapterPipeline

OFFLOAD = "offload"
_VARIABLE_COST_CASES = sampling.TAYLORSEER, sampling.FIRST_BLOCK  # two passes of one shape differ in cost
_TEXT_ENCODERS = "text_encoder", "text_encoder_2", "text_encoder_3"


class FlopCount(NamedTuple):
    """The FLOPs of one case, and the names of its baselines."""

    flops: int
    baselines: Sequence[str]


@dataclass(frozen=True)
class BenchmarkSetup:
    """The model, device and measurement options of a benchmark."""

    device: torch.device
    dtype: torch.dtype
    size: str = "full"
    model: str | None = None  # real weights; by default, random weights of `family` and `size`
    t5: bool = True
    compile: bool = False
    family: str = DEFAULT_FAMILY
    fp8: bool = False
    cpu_time: bool = False
    before_timing: Callable[[], object] = lambda: None  # called after all cases have warmed up

    def load(self, share: bool = True) -> PoseAdapterPipeline:
        """Load the pipeline on the device, with a random adapter. If `share`, random text encoders share layers."""
        if self.compile or self.fp8:
            check_compile_requirements(self.device, self.dtype, self.fp8)
        if self.model:
            omitted = () if self.t5 else load_backbone(self.family).text.optional_components
            pipe = PoseAdapterPipeline.from_pretrained(self.model, dtype=self.dtype, **dict.fromkeys(omitted))
            pipe.to(self.device)
        else:
            shared = _TEXT_ENCODERS if share else ()
            pipe = build_random_pipeline(self.size, self.dtype, self.t5, shared, self.family, self.device)
        pipe.register_modules(pose_adapter=build_random_adapter(pipe.transformer))
        if self.compile:
            pipe.enable_compile()
        return pipe

    def describe(self, workload: Workload) -> str:
        """Return a description of the model, `workload`, hardware and library versions."""
        name = self.model or f"{FAMILIES[self.family].title}, {self.size} size, random weights"
        notes = [name, *["without T5"] * (not self.t5), str(self.dtype).removeprefix("torch.")]
        notes += [f"{workload.resolution} px", f"batch {workload.batch}", f"{workload.objects} objects"]
        notes += ["PoseAdapter's blocks in fp8"] * self.fp8 + ["PoseAdapter compiled"] * self.compile
        on_gpu = self.device.type == "cuda"
        machine = (
            torch.cuda.get_device_name(self.device) if on_gpu else f"{self.device}, {torch.get_num_threads()} threads"
        )
        teraflops = measure_matmul_flops(self.device, self.dtype, self.cpu_time) / 1e12
        return (
            f"{', '.join(notes)}.\n{machine}, {teraflops:.2f} TFLOP/s "
            f"in matrix products. torch {torch.__version__}, diffusers {diffusers.__version__}."
        )


def time_sampling(
    setup: BenchmarkSetup, workload: Workload, repeats: int, is_selected: Callable[[str], bool]
) -> Iterator[str]:
    """Time stock diffusers and the cases whose keys pass `is_selected`, and yield the report's Markdown sections."""
    pipe = setup.load()
    builders = get_sampling_case_builders(pipe, workload)
    if setup.fp8:  # the baselines use the unquantised weights
        quantised = PoseAdapterPipeline.from_pipe(pipe, transformer=copy_with_shared_weights(pipe.transformer))
        quantised.enable_compile(fp8=True)
        fp8_builders = get_sampling_case_builders(quantised, workload).items()
        builders |= {key: build for key, build in fp8_builders if key.startswith(tuple(sampling.CONTROL_MODES))}
    cases = [builders[key]() for key in select_case_keys(builders, is_selected)]
    results = run_benchmarks(cases, repeats, setup.device, setup.cpu_time, setup.before_timing)
    if setup.device.type == "cuda" and is_selected(OFFLOAD) and not setup.fp8:
        del pipe, builders, cases
        pipe = setup.load(share=False)
        for sequential in False, True:
            results += run_benchmarks([build_offloaded_case(pipe, workload, sequential)], 1, setup.device)
    yield setup.describe(workload)
    yield format_timing_table(f"Sampling, {workload.steps} guided steps", results, setup.cpu_time)
    yield format_efficiency_table(results)


def time_training(setup: BenchmarkSetup, workload: Workload, repeats: int, presets: Presets) -> Iterator[str]:
    """Time the training cases of `presets`, and yield the report's Markdown sections."""
    cases = build_training_cases(setup.load(), workload, presets)
    results = run_benchmarks(cases, repeats, setup.device, setup.cpu_time, setup.before_timing)
    yield setup.describe(workload)
    yield format_timing_table(
        f"Training, {get_steps_per_run(setup.device)} x {workload.batch} samples", results, setup.cpu_time
    )


def count_sampling_flops(
    setup: BenchmarkSetup, workload: Workload, is_selected: Callable[[str], bool]
) -> dict[str, FlopCount]:
    """Return the FLOPs of a call after warm-up, by case name. The weights are on the meta device."""
    pipe = replace(setup, device=torch.device("meta"), model=None, compile=False, fp8=False).load()
    builders, counts = get_sampling_case_builders(pipe, workload), {}
    for key in select_case_keys(builders, is_selected):
        if key not in _VARIABLE_COST_CASES:
            case = builders[key]()
            # Cases share models but differ in conditioning, so each case needs a separate result cache.
            runs = [partial(case.run, warm_up) for warm_up in (True, False)]
            counts[case.name] = FlopCount(count_flops(runs, case.models)[-1], case.baselines)
    return counts


def select_case_keys(builders: Collection[str], is_selected: Callable[[str], bool]) -> list[str]:
    """Return the selected keys of `builders` and those of their baselines, in the order of `builders`."""
    keys = set(filter(is_selected, builders)) | ({sampling.STOCK} if is_selected(OFFLOAD) else set())
    if not keys:
        raise PoseAdapterError(f"--only matches no case. Expected {', '.join(builders)}, or on a GPU {OFFLOAD}.")
    for key in list(keys):
        keys |= set(list_baseline_keys(key)).intersection(builders) or {sampling.STOCK}
    return [key for key in builders if key in keys]


def format_flops_table(setup: BenchmarkSetup, workload: Workload, counts: dict[str, FlopCount]) -> str:
    """Format `counts` as a Markdown table, with ratios relative to each baseline."""
    title = (
        f"{FAMILIES[setup.family].title}, {setup.size} size, {workload.resolution} px, {workload.steps} guided steps"
    )
    costs = {name: count.flops for name, count in counts.items()}
    rows = [
        [name, f"{flops / 1e12:.4g}", format_speedup(costs, name, baselines)]
        for name, (flops, baselines) in counts.items()
    ]
    return format_markdown_table([title, "Counted TFLOP", "Fewer by"], rows)


def format_timing_table(title: str, results: Sequence[BenchmarkResult], cpu_time: bool) -> str:
    """Format `results` as a Markdown table, with speeds relative to each baseline."""
    costs = {result.name: result.median for result in results}
    rows = [
        [
            result.name,
            f"{result.median:.3g}",
            f"{min(result.seconds):.3g} to {max(result.seconds):.3g}" if len(result.seconds) > 1 else "one run",
            format_speedup(costs, result.name, result.baselines),
            f"{result.peak_bytes / 1e9:.2f}",
            f"{result.warm_up_seconds:.1f}",
        ]
        for result in results
    ]
    return format_markdown_table(
        [title, "CPU seconds" if cpu_time else "Seconds", "Range", "Speed", "Peak GB", "Warm-up, s"], rows
    )


def format_efficiency_table(results: Sequence[BenchmarkResult]) -> str:
    """Format `results` with the columns of the paper's Table 3."""
    rows = [
        [
            result.name,
            f"{result.trainable_parameter_count / 1e6:,.1f}M",
            f"{result.preparation_seconds:.3f}",
            f"{result.median - result.preparation_seconds:.3g}",
        ]
        for result in results
    ]
    return format_markdown_table(["Efficiency", "Trainable parameters", "Preparation, s", "Network, s"], rows)


def format_speedup(costs: Mapping[str, float], name: str, baselines: Sequence[str]) -> str:
    """Format the speedup of the case `name` over each of `baselines`, or over the first case if it has none."""
    if not baselines:
        return f"{next(iter(costs.values())) / costs[name]:.2f}x"
    return "; ".join(f"{costs[baseline] / costs[name]:.2f}x `{baseline}`" for baseline in baselines)


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format `header` and `rows` as a Markdown table whose columns after the first are right-aligned."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows))

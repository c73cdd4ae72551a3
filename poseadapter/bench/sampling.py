"""Benchmark cases for end-to-end image generation, from text encoding to decoding."""

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from diffusers import DiffusionPipeline, SD3ControlNetModel, SD3Transformer2DModel, StableDiffusion3ControlNetPipeline
from PIL import Image

from poseadapter.backbones.speedups import DEFAULT_SPEEDUP
from poseadapter.bench import diffusers_caches
from poseadapter.bench.measure import BenchmarkCase
from poseadapter.bench.models import build_random_adapter, build_random_controlnet
from poseadapter.layout import Layout
from poseadapter.model import PoseAdapterModel
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.pipeline.controlnet_loader import PUBLISHED_DEFAULTS
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.rendering.guide import render_clay

STOCK, CONTROLNET, TAYLORSEER, FIRST_BLOCK = "stock", "controlnet", "taylorseer", "first-block"
CONTROLNET_PER_OBJECT, REFERENCE, CNOCS = "controlnet-per-object", "reference", "cnocs"
_REFERENCE_TITLE = "diffusers, the same reference"
CONTROL_MODES: dict[str, tuple[str, dict[str, Any] | None]] = {  # the title and adapter config of each
    "adapter": ("The paper's adapter", {}),
    "field": ("The pose field", {"gate_init": 1.0, "field_width": 512}),
    "regions": ("No adapter", None),
}
_SPEED_MODES = {"": ("", None), "-fast": (", `--fast`", DEFAULT_SPEEDUP), "-4x": (", `--speedup 4`", 4.0)}
_FIRST_BLOCK_THRESHOLD = 0.2  # random weights change too fast between steps for the first-block cache to skip any
_COLOURS, _CATEGORIES = ("red", "blue", "yellow", "green", "cyan"), ("truck", "chair", "duck", "plane", "boat", "dog")


@dataclass(frozen=True)
class Workload:
    """The inputs that all benchmark cases share."""

    resolution: int = 512
    steps: int = 28
    objects: int = 4
    batch: int = 1

    @property
    def layout(self) -> Layout:
        """Overlapping boxes along the diagonal, each with a distinct caption."""
        starts = [0.6 * index / self.objects for index in range(self.objects)]
        objects = [
            {"caption": f"a {colour} {category}", "box": [x, x, x + 0.4, x + 0.4], "azimuth": 600 * x}
            for x, colour, category in zip(starts, itertools.cycle(_COLOURS), itertools.cycle(_CATEGORIES))
        ]
        return Layout.parse({"objects": objects, "background": "on grass"})


def get_sampling_case_builders(pipe: PoseAdapterPipeline, workload: Workload) -> dict[str, Callable[[], BenchmarkCase]]:
    """Return a builder for each case key, baselines first. All cases share the weights of `pipe`."""
    size, takes_references = (workload.resolution, workload.resolution), pipe.backbone.latents.supports_references
    reduced_steps = max(1, round(workload.steps / DEFAULT_SPEEDUP))
    build_stock, transformer = partial(_build_stock_pipeline, pipe, pipe.backbone.pipeline_class), pipe.transformer

    def build_cache_case(name: str, cached_transformer: Any) -> BenchmarkCase:
        case = _build_case(f"diffusers, {name}", build_stock(transformer=cached_transformer), workload)

        def run(warm_up: bool) -> None:
            diffusers_caches.reset_cache(cached_transformer)
            case.run(warm_up)

        return BenchmarkCase(case.name, run, case.models)

    def build_layout_case(title: str, adapter_config: dict[str, Any] | None, speedup: float | None) -> BenchmarkCase:
        adapter = None if adapter_config is None else pipe.pose_adapter
        if adapter_config:
            adapter = build_random_adapter(transformer, **adapter_config)
        case = _build_layout_case(title, pipe, workload, speedup, adapter=adapter)
        if adapter is None and takes_references:
            return replace(case, baselines=[_REFERENCE_TITLE], prepare=render_reference)
        return case

    def render_reference() -> Image.Image:
        return render_clay(workload.layout, size)

    def build_reference_case() -> BenchmarkCase:
        case = _build_case(_REFERENCE_TITLE, build_stock(), workload, lambda: [{"image": render_reference()}])
        return replace(case, prepare=render_reference)

    sd3_builders = {
        FIRST_BLOCK: lambda: build_cache_case(
            "first-block cache", diffusers_caches.with_first_block_cache(transformer, _FIRST_BLOCK_THRESHOLD)
        ),
    }
    return {
        STOCK: lambda: _build_case("diffusers, no control", build_stock(), workload),
        "fewer-steps": lambda: _build_case(
            f"diffusers, {reduced_steps} steps", build_stock(), workload, num_inference_steps=reduced_steps
        ),
        TAYLORSEER: lambda: build_cache_case("TaylorSeer", diffusers_caches.with_taylorseer(transformer, interval=3)),
        **(
            sd3_builders | _get_controlnet_builders(pipe, workload)
            if isinstance(transformer, SD3Transformer2DModel)
            else {}
        ),
        **({REFERENCE: build_reference_case} if takes_references else {}),
        **{
            mode + suffix: partial(build_layout_case, title + flag, adapter_config, speedup)
            for mode, (title, adapter_config) in CONTROL_MODES.items()
            for suffix, (flag, speedup) in _SPEED_MODES.items()
            if not (speedup and (adapter_config or pipe.distilled))
        },
    }


def list_baseline_keys(key: str) -> tuple[str, ...]:
    """List the keys of the cases that the case `key` is compared with, in families that have them."""
    return {CNOCS: (CONTROLNET, CONTROLNET_PER_OBJECT), "regions": (REFERENCE,)}.get(key.partition("-")[0], ())


def _get_controlnet_builders(pipe: PoseAdapterPipeline, workload: Workload) -> dict[str, Callable[[], BenchmarkCase]]:
    """Return builders for the ControlNet route, and for SceneDesigner's recipe on stock diffusers as its baseline."""
    get_controlnet, size = cache(partial(build_random_controlnet, pipe.transformer)), (workload.resolution,) * 2
    scene = workload.layout
    with_objects = [scene, *(scene.select_objects([index]) for index in range(workload.objects))]
    baselines = {CONTROLNET: ("diffusers, ControlNet", [scene])}
    if workload.objects > 1:
        baselines[CONTROLNET_PER_OBJECT] = "diffusers, ControlNet, scene and each object", with_objects

    def render_inputs(layouts: Sequence[Layout]) -> list[dict[str, Any]]:
        maps = (torch.from_numpy(render_cnocs(layout, (size[0], size[1]))).permute(2, 0, 1)[None] for layout in layouts)
        return [
            {"prompt": layout.full_prompt, "control_image": image} for layout, image in zip(layouts, maps, strict=True)
        ]

    def build_baseline(title: str, layouts: Sequence[Layout]) -> BenchmarkCase:
        controlnet = copy.copy(get_controlnet())
        stock = _build_stock_pipeline(pipe, StableDiffusion3ControlNetPipeline, controlnet=controlnet)
        # SceneDesigner skips the ControlNet after the cut-off, where the stock pipeline would run it at a scale of 0.
        controlnet.forward = lambda **inputs: get_controlnet()(**inputs) if inputs["conditioning_scale"] else (None,)
        prepare = partial(render_inputs, layouts)
        case = _build_case(title, stock, workload, prepare, control_guidance_end=PUBLISHED_DEFAULTS["controlnet_end"])
        models = [get_controlnet() if model is controlnet else model for model in case.models]
        return replace(case, models=models, prepare=prepare, trainable_parameter_count=controlnet.num_parameters())

    def build_route(flag: str, speedup: float | None) -> BenchmarkCase:
        case = _build_layout_case("The ControlNet route" + flag, pipe, workload, speedup, controlnet=get_controlnet())
        titles, layouts = zip(*reversed(baselines.values()), strict=True)
        return replace(case, baselines=titles, prepare=partial(render_inputs, layouts[0]))

    return {key: partial(build_baseline, *baseline) for key, baseline in baselines.items()} | {
        CNOCS + suffix: partial(build_route, flag, speedup)
        for suffix, (flag, speedup) in _SPEED_MODES.items()
        if not (speedup and pipe.distilled)
    }


def _build_layout_case(
    name: str,
    pipe: PoseAdapterPipeline,
    workload: Workload,
    speedup: float | None,
    adapter: PoseAdapterModel | None = None,
    controlnet: SD3ControlNetModel | None = None,
) -> BenchmarkCase:
    # The ControlNet generates at the workload's resolution, as its baseline does, with no draft.
    call_defaults = (pipe.config.call_defaults or {}) | {"resolution": workload.resolution}
    layout_pipe = PoseAdapterPipeline.from_pipe(pipe, pose_adapter=adapter, call_defaults=call_defaults)
    layout_pipe.load_controlnet(controlnet)
    if speedup:
        layout_pipe.enable_fast(speedup)
    layout_pipe.compile_options = pipe.compile_options
    case, trained = _build_case(name, layout_pipe, workload, layout=workload.layout), adapter or controlnet
    return replace(
        case,
        models=case.models if controlnet is None else [*case.models, controlnet],
        trainable_parameter_count=0 if trained is None else trained.num_parameters(),
    )


def build_offloaded_case(pipe: PoseAdapterPipeline, workload: Workload, sequential: bool) -> BenchmarkCase:
    """Enable model or `sequential` offloading on `pipe`, and return its case.

    The weights are on the CPU between runs, so the peak memory is the increase during a run.
    """
    device = pipe._execution_device
    (pipe.enable_sequential_cpu_offload if sequential else pipe.enable_model_cpu_offload)(device=device)
    pipe.compile_options = None
    name = f"{CONTROL_MODES['adapter'][0]}, {'sequential' if sequential else 'model'} offload"
    return BenchmarkCase(name, _build_case(name, pipe, workload, layout=workload.layout).run, [])


def _build_stock_pipeline(pipe: PoseAdapterPipeline, pipeline_class: Any, **overrides: Any) -> Any:
    parameters = inspect.signature(pipeline_class.__init__).parameters
    return pipeline_class(
        **{name: component for name, component in {**pipe.config, **pipe.components}.items() if name in parameters}
        | overrides
    )


def _build_case(
    name: str,
    pipe: DiffusionPipeline,
    workload: Workload,
    list_calls: Callable[[], list[dict[str, Any]]] = lambda: [{}],
    **arguments: Any,
) -> BenchmarkCase:
    """Build a case that calls `pipe` with `arguments`, once for each entry of `list_calls()`."""
    pipe.set_progress_bar_config(disable=True)
    call: dict[str, Any] = {
        "width": workload.resolution,
        "height": workload.resolution,
        "num_images_per_prompt": workload.batch,
    }
    call |= {"num_inference_steps": workload.steps, "guidance_scale": 4.5} | arguments
    call |= {} if "layout" in call else {"prompt": workload.layout.full_prompt}
    # The warm-up must cover every input shape if a compiler or a GPU kernel library specializes on shapes.
    short_warm_up = pipe._execution_device.type == "cpu" and getattr(pipe, "compile_options", None) is None

    def run(warm_up: bool) -> None:
        if isinstance(pipe, PoseAdapterPipeline):  # each run counts as a new scene, with the same negative prompt
            pipe.embedding_cache.clear(keep=[("", "", "")])
        for inputs in list_calls():
            steps = {"num_inference_steps": 1} if warm_up and short_warm_up else {}
            pipe(generator=torch.Generator().manual_seed(0), **call | inputs | steps)

    return BenchmarkCase(
        name, run, [component for component in pipe.components.values() if isinstance(component, torch.nn.Module)]
    )

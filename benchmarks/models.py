"""Each family at full size with random weights, which show sizes and memory but never quality. It needs no GPU.

    python benchmarks/models.py memory    # adapters' sizes, and the peak GPU memory of sampling
    python benchmarks/models.py step      # one real step with an adapter at 256 px, with layers that share memory

Memory is computed: one step of each route runs in bfloat16 on the meta device, at the route's default size, and the
peak of its live tensors and resident weights is recorded. Attention is assumed to store no scores, as on a GPU. The
CUDA context, allocator fragmentation and kernel workspaces are excluded.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from poseadapter import Layout
from poseadapter.backbones.families import FAMILIES
from poseadapter.backbones.quantization import is_quantization_target
from poseadapter.bench.flops import FlopCounter
from poseadapter.bench.models import build_random_adapter, build_random_controlnet, build_random_pipeline
from poseadapter.devices import GB, choose_dtype, count_module_bytes
from poseadapter.sampling.placement import get_component_sizes

NF4_BYTES_PER_WEIGHT = 1 / 2 + 4 / 64  # 4 bits, and a float32 scale for each block of 64
FIELD = {"field_width": 512}  # model=field
LAYOUT = Layout.parse(
    {
        "background": "on grass",
        "objects": [
            {"caption": "a red truck", "box": [0.05, 0.4, 0.55, 0.9], "azimuth": 45},
            {"caption": "a blue chair", "box": [0.6, 0.4, 0.9, 0.9], "azimuth": 200},
            {"caption": "a yellow plane", "box": [0.3, 0.05, 0.8, 0.3], "azimuth": 90},
        ],
    }
)


class FusedAttention(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            return torch.empty_like(args[0] if args else kwargs["query"], device="meta")
        return function(*args, **kwargs or {})


class MemoryTracer(FlopCounter):
    """Records the peak activation bytes for each running model and set of models that offloading leaves on the GPU."""

    def __init__(self, pipe):
        super().__init__()
        self.models = get_models(pipe)
        chain = [name for name in pipe.model_cpu_offload_seq.split("->") if name in self.models]
        self.predecessors = dict(zip(chain[1:], chain, strict=False))
        self.live_bytes, self.peaks = {}, Counter()
        self.running_model, self.resident_models = None, set()

    def enter_model(self, name, *_):
        """Do what accelerate's hook does before a model runs: load it, and offload its predecessor."""
        self.running_model = name
        self.resident_models.discard(self.predecessors.get(name))
        self.resident_models.add(name)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = super().__torch_dispatch__(operation, types, args, kwargs)
        inputs = {StorageWeakRef(storage) for storage in list_storages((args, kwargs))}
        self.live_bytes = {key: size for key, size in self.live_bytes.items() if not key.expired()}
        for storage in list_storages(output):
            if (key := StorageWeakRef(storage)) not in inputs:  # a view allocates nothing
                self.live_bytes[key] = storage.nbytes()
        state = self.running_model, frozenset(self.resident_models)
        self.peaks[state] = max(self.peaks[state], sum(self.live_bytes.values()))
        return output


def list_storages(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def get_models(pipe):
    models = pipe.components | {"controlnet": pipe.controlnet}
    return {name: model for name, model in models.items() if isinstance(model, torch.nn.Module)}


def trace_memory(pipe, **arguments):
    """Return `MemoryTracer.peaks` for one step of `pipe`."""
    tracer = MemoryTracer(pipe)
    with ExitStack() as stack:
        for name, model in tracer.models.items():
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(partial(tracer.enter_model, name)))
        stack.enter_context(patch.object(pipe, "maybe_free_model_hooks", tracer.resident_models.clear))
        stack.enter_context(patch("torch.amp.autocast", lambda *_, **__: nullcontext()))
        with FusedAttention(), tracer:
            pipe(layout=LAYOUT, num_inference_steps=1, output_type="pt", **arguments)
    return tracer.peaks


def compute_nf4_bytes(name, model):
    """Return the size of the component `name` with `--quantize nf4`, including its largest dequantised weight."""
    if not is_quantization_target(name, type(model).__name__):
        return count_module_bytes([model])
    excluded = {"lm_head", *(model._keep_in_fp32_modules or ())}
    weights = [
        layer.weight
        for layer_name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and excluded.isdisjoint(layer_name.split("."))
    ]
    saved_bytes = sum(weight.nbytes - weight.numel() * NF4_BYTES_PER_WEIGHT for weight in weights)
    return count_module_bytes([model]) - saved_bytes + max(weight.nbytes for weight in weights)


def report_route(pipe, title, **arguments):
    """Print the activations of one route, and its peak memory under each set of options."""
    peaks, sizes = trace_memory(pipe, **arguments), get_component_sizes(pipe)
    nf4_sizes = {name: compute_nf4_bytes(name, model) for name, model in get_models(pipe).items()}
    optional, activations = pipe.backbone.text.optional_components, max(peaks.values())

    def compute_offloaded_peak(model_sizes):
        return max(peak + sum(model_sizes[name] for name in names) for (_, names), peak in peaks.items())

    totals = {
        "no option": sum(sizes.values()) + activations,
        "--no-t5": sum(size for name, size in sizes.items() if name not in optional) + activations,
        "--offload": compute_offloaded_peak(sizes),
        "--quantize nf4": sum(nf4_sizes.values()) + activations,
        "--quantize nf4 --offload": compute_offloaded_peak(nf4_sizes),
    }
    vae_peak = max(peak for (name, _), peak in peaks.items() if name == "vae")
    other_peak = max(peak for (name, _), peak in peaks.items() if name != "vae")
    print(f"  {title}, {pipe.get_output_size(LAYOUT)}: {pipe.describe_control(LAYOUT)}")
    print(f"    activations, GB: VAE {vae_peak / GB:.2f}, other models {other_peak / GB:.2f}")
    print("    peak, GB:", ", ".join(f"{name} {size / GB:.1f}" for name, size in totals.items()), flush=True)


def report_memory(family):
    pipe = build_random_pipeline(family=family, device="meta")
    pipe.set_progress_bar_config(disable=True)
    adapters = [build_random_adapter(pipe.transformer, **config) for config in ({}, FIELD)]
    paper, field = (adapter.num_parameters() for adapter in adapters)
    print(f"{FAMILIES[family].title}: adapter {paper / 1e6:.0f}M parameters, {field / 1e6:.0f}M with the field")
    print("  weights, GB:", ", ".join(f"{name} {size / GB:.2f}" for name, size in get_component_sizes(pipe).items()))
    if pipe.controlnet_name is not None:
        pipe.load_controlnet(build_random_controlnet(pipe.transformer))
    report_route(pipe, "default", **{"controlnet_end": 1.0} if pipe.controlnet else {})
    pipe.load_controlnet(None)
    pipe.load_pose_adapter(adapters[1])
    pipe.pose_adapter.register_to_config(resolution=1024)
    report_route(pipe, "adapter with the field")


def run_step(family):
    dtype, shared = (
        choose_dtype(torch.device("cpu")),
        ("transformer", "text_encoder", "text_encoder_2", "text_encoder_3"),
    )
    pipe = build_random_pipeline(dtype=dtype, family=family, share=shared)
    pipe.load_pose_adapter(build_random_adapter(pipe.transformer, **FIELD))
    pipe.set_progress_bar_config(disable=True)
    arguments = {
        "width": 256,
        "height": 256,
        "num_inference_steps": 1,
        "guidance_scale": 0.0,
        "max_sequence_length": 48,
    }
    start = time.process_time()
    image = pipe(
        layout=LAYOUT, generator=torch.Generator().manual_seed(0), output_type="pt", **arguments
    ).images.float()
    print(
        f"{FAMILIES[family].title}, {dtype}: an image of {list(image.shape)}, with mean {image.mean():.2f} and "
        f"standard deviation {image.std():.2f}, in {time.process_time() - start:.0f} s of CPU time",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["memory", "step"])
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    options = parser.parse_args()
    for name in options.families:
        {"memory": report_memory, "step": run_step}[options.task](name)

"""Time and memory of one block's regional attention, against unmasked attention on the same tensors.

    python benchmarks/regional_attention.py [--device cuda] [--heads 2] [--sizes 1024] [--objects 4] [--repeats 9]

The tensors are random, with each family's real head size and token counts. On a CPU, the time is process time.
"""

import argparse
import math
from functools import partial
from statistics import median

import numpy as np
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.profiler import ProfilerActivity, profile

from poseadapter import Layout
from poseadapter.attention.sparse import MaskRule
from poseadapter.backbones.families import load_backbone
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.bench.measure import measure_seconds
from poseadapter.pipeline.layout_conditioning import LayoutConditioning

# The family, its rule, the head size, the prompt's token count, and the count that each caption token represents.
MODELS = {
    "SD3.5 Medium": ("sd3", MaskRule.CAPTIONS_AND_BOXES, 64, 333, [1] * 8 + [69] + [1] * 8 + [248]),
    "SD3.5 Large": ("sd3", MaskRule.CAPTIONS, 64, 333, [1] * 8 + [69] + [1] * 8 + [248]),
    "klein": ("flux2", MaskRule.CAPTIONS_AND_BOXES, 128, 512, [1] * 20 + [492]),
    "Z-Image": ("z-image", MaskRule.CAPTIONS, 128, 24, [1] * 16),
}


def create_layout(object_count):
    """Return boxes on a square grid. They cover half of the image if they fill the grid."""
    side = math.ceil(math.sqrt(object_count))
    cells = [divmod(index, side) for index in range(object_count)]
    boxes = [[(x + 0.15) / side, (y + 0.15) / side, (x + 0.85) / side, (y + 0.85) / side] for y, x in cells]
    return Layout.parse({"objects": [{"caption": "a dog", "box": box} for box in boxes]})


def create_mask(model, size, object_count, device):
    family, rule, _, prompt_length, caption_counts = MODELS[model]
    prompt, caption = (torch.zeros(1, length, 1, device=device) for length in (prompt_length, len(caption_counts)))
    captions = [TextEmbeddings(caption, repeats=np.array([caption_counts]))] * object_count
    conditioning = LayoutConditioning([create_layout(object_count)], (size // 16, size // 16), None, [captions])
    return conditioning.build_pass(load_backbone(family).denoiser, [TextEmbeddings(prompt)], 0).masks(rule, False)


def measure_peak_bytes(function, device):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type().name == device.type.upper()]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def format_table_row(model, size, arguments):
    device = torch.device(arguments.device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    mask = create_mask(model, size, arguments.objects, device)
    token_count = mask.query_classes.shape[1]
    tensors = torch.randn(3, 1, token_count, arguments.heads, MODELS[model][2], device=device, dtype=dtype)
    unmasked, regional, dense = functions = (
        partial(dispatch_attention_fn, *tensors),
        partial(mask.compute_attention, dispatch_attention_fn, *tensors),
        partial(dispatch_attention_fn, *tensors, mask.to_dense(dtype)),
    )
    measure = partial(measure_seconds, device=device, cpu_time=device.type == "cpu")
    rounds = [list(map(measure, functions)) for _ in range(arguments.repeats + 1)][1:]
    ratios = [f"{median(seconds[index] / seconds[0] for seconds in rounds):.2f}x" for index in (1, 2)]
    peaks = (
        measure_peak_bytes(unmasked, device),
        measure_peak_bytes(regional, device) + mask.class_bias.nbytes,
        measure_peak_bytes(dense, device) + dense.args[-1].nbytes,
    )
    return (
        "| "
        + " | ".join([model, str(size), str(token_count), *ratios, *(f"{peak / 1e6:.1f}" for peak in peaks)])
        + " |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024], help="image sides in pixels")
    parser.add_argument("--objects", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    print("| Model | Side | Tokens | Regional time | Dense mask time | Unmasked MB | Regional MB | Dense mask MB |")
    print("| --- |" + " ---: |" * 7)
    for model in arguments.models:
        for size in arguments.sizes:
            print(format_table_row(model, size, arguments), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()

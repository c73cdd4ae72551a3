"""The quality cost of fast mode on the demo or the test bed, against diffusers' caches at the same compute.

    python benchmarks/fast_quality.py [--model benchmarks/testbed] [--adapter DIR | --controlnet DIR] [--scenes 200]

Cost is the FLOPs of the transformer's linear layers, as a fraction of the exact path's. Each peer gets at least fast
mode's cost, and the best of several settings, chosen on other scenes. The caches skip the layers that an adapter or a
ControlNet conditions, so they run only on a model without either.
"""

import argparse
import math
from functools import partial

import numpy as np
import torch

from poseadapter import PoseAdapterPipeline
from poseadapter.backbones.speedups import DEFAULT_SPEEDUP
from poseadapter.bench import diffusers_caches
from poseadapter.data.synthetic import random_layout
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.evaluation.scoring import score_image
from poseadapter.sampling import ModelOptions, load_pipeline

STEPS, BATCH_SIZE, SEED, TUNING_SEED = 28, 10, 9002, 9003
EVALUATORS = Evaluators(ToyJudge(), ToyJudge())


def generate(pipe, layouts, steps=STEPS, speedup=None, cache=None):
    """Return the images of `layouts`, and the cost of one. `cache` wraps a copy of the transformer in a cache."""
    pipe = PoseAdapterPipeline.from_pipe(
        pipe, transformer=(cache or diffusers_caches.copy_with_shared_weights)(pipe.transformer)
    )
    pipe.set_progress_bar_config(disable=True)
    if speedup:
        pipe.enable_fast(speedup)
    images, multiplication_counts = [], []
    for layer in pipe.transformer.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda layer, _, output: multiplication_counts.append(output.numel() * layer.in_features)
            )
    for start in range(0, len(layouts), BATCH_SIZE):
        batch = layouts[start : start + BATCH_SIZE]
        generators = [torch.Generator().manual_seed(start + index) for index in range(len(batch))]
        diffusers_caches.reset_cache(pipe.transformer)
        images += pipe(layout=batch, num_inference_steps=steps, generator=generators).images
    return images, sum(multiplication_counts) / len(layouts)


def compute_psnr(images, exact):
    errors = (np.stack(images).astype(float) - np.stack(exact[: len(images)])) ** 2
    return np.mean(10 * np.log10(255**2 / errors.mean(axis=(1, 2, 3))))


def score_scenes(images, layouts):
    """Return (scenes, 2): each scene's mIoU and Acc22.5, in percent."""
    scenes = (score_image(*pair, EVALUATORS)["objects"] for pair in zip(images, layouts, strict=True))
    return 100 * np.array([np.mean([(item["iou"], item["facing"]) for item in scene], axis=0) for scene in scenes])


def list_cache_settings(cost_fraction, measure_cost):
    """Return, for each cache, the cheapest settings that cost at least `cost_fraction` of the exact path."""

    def configure_taylorseer(warm_up, lite):
        full_steps = [warm_up + math.ceil((STEPS - warm_up - 1) / interval) for interval in range(2, STEPS)]
        interval = 1 + sum(count >= cost_fraction * STEPS for count in full_steps)
        return partial(diffusers_caches.with_taylorseer, interval=interval, warm_up=warm_up, lite=lite)

    low, high = 0.02, 2.0
    for _ in range(6):
        middle = math.sqrt(low * high)
        is_cheaper = measure_cost(partial(diffusers_caches.with_first_block_cache, threshold=middle)) < cost_fraction
        low, high = (low, middle) if is_cheaper else (middle, high)
    return {
        "TaylorSeer": [configure_taylorseer(warm_up, lite) for warm_up in (1, 2, 3) for lite in (False, True)],
        "First-block cache": [partial(diffusers_caches.with_first_block_cache, threshold=low)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="default: the demo, with its adapter")
    parser.add_argument("--adapter", help="default: the model's own, if it has one")
    parser.add_argument("--controlnet")
    parser.add_argument("--scenes", type=int, default=200, help="the number of scored scenes")
    parser.add_argument("--compared", type=int, default=20, help="the number of those that the peers generate too")
    arguments = parser.parse_args()
    pipe = load_pipeline(
        ModelOptions(arguments.model, adapter=arguments.adapter, controlnet=arguments.controlnet, dtype="float32")
    )
    layouts = [random_layout(SEED, index, 2, 2) for index in range(arguments.scenes)]
    compared_layouts, tuning = (
        layouts[: arguments.compared],
        [random_layout(TUNING_SEED, index, 2, 2) for index in range(3)],
    )
    (exact, exact_cost), (tuning_exact, tuning_cost) = generate(pipe, layouts), generate(pipe, tuning)
    exact_scores = score_scenes(exact, layouts)
    print(f"{pipe.transformer.dtype}, {pipe.defaults}\n\n| {STEPS} steps | Cost | PSNR to exact | mIoU | Acc22.5 |")
    print("| --- | ---: | ---: | ---: | ---: |\n| Exact | 100% | | {:.1f} | {:.1f} |".format(*exact_scores.mean(0)))

    def print_row(name, images, cost, cells=("", "")):
        psnr = compute_psnr(images[: len(compared_layouts)], exact)
        print(f"| {name} | {cost / exact_cost:.0%} | {psnr:.1f} dB | {' | '.join(cells)} |", flush=True)

    def measure_cost(cache):
        return generate(pipe, tuning, cache=cache)[1] / tuning_cost

    for name, speedup in ("`--fast`", DEFAULT_SPEEDUP), ("`--speedup 4`", 4):
        images, cost = generate(pipe, layouts, speedup=speedup)
        gains = score_scenes(images, layouts) - exact_scores
        margins = 1.96 * gains.std(0, ddof=1) / math.sqrt(len(gains))
        print_row(
            f"**{name}**", images, cost, [f"{a:+.1f} ± {b:.1f}" for a, b in zip(gains.mean(0), margins, strict=True)]
        )
        steps = math.ceil(STEPS * cost / exact_cost - 0.05)
        print_row(f"{steps} plain steps", *generate(pipe, compared_layouts, steps))
        for peer, caches in (
            {} if pipe.pose_adapter or pipe.controlnet else list_cache_settings(cost / exact_cost, measure_cost)
        ).items():
            best = max(caches, key=lambda cache: compute_psnr(generate(pipe, tuning, cache=cache)[0], tuning_exact))
            print_row(peer, *generate(pipe, compared_layouts, cache=best))


if __name__ == "__main__":
    main()

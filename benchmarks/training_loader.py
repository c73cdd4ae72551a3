"""The host's CPU time for one cached batch of 24 at real sizes, in the training thread and in the loader threads.

    python benchmarks/training_loader.py [--family sd3] [--device cuda]

The models are empty, and the caches hold random values of the real shapes in bfloat16. The training thread takes each
batch from the loader and queues its upload, and a sleep replaces the step. Times are CPU time.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from accelerate import init_empty_weights

from poseadapter.backbones.families import FAMILIES, load_backbone, load_model_factory
from poseadapter.cli.train import compose_config
from poseadapter.data.synthetic import write_dataset
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.batches import BatchLoader
from poseadapter.training.caching import CacheKeys
from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import iter_views
from poseadapter.training.rows import ImageMetadataCache, check_rows
from poseadapter.training.sampler import BatchSampler
from poseadapter.training.tensor_cache import TensorCache

STEPS = 12
PROMPTS = {
    "sd3": {"clip": (77, 2048), "t5": (256, 4096), "pooled": (2048,)},
    "flux2": {"tokens": (512, 7680)},
    "z-image": {"tokens": (128, 2560)},
}


def measure_loader(family: str, directory: Path, device: torch.device) -> str:
    backbone = load_backbone(family)
    with init_empty_weights():
        pipe = PoseAdapterPipeline(
            **load_model_factory(family).create_components(load_model_factory(family).sizes["full"])
        )
    config = compose_config([f"data.root={directory / 'data'}", "output_dir=unused", "data.flip=false"])
    rows = check_rows(config, 512, ImageMetadataCache(directory)).rows
    keys, side = CacheKeys.from_views(iter_views(rows)), 32 * backbone.denoiser.get_patch_size(pipe.transformer)
    contents = {
        "latents": (
            [view.image_key for view in keys.latents],
            {"latents": (pipe.transformer.config.in_channels, side, side)},
        ),
        "captions": (keys.captions, {"pooled": (backbone.denoiser.get_shape(pipe.transformer).caption_width,)}),
        "prompts": (keys.prompts, PROMPTS[family]),
    }
    caches = {kind: TensorCache(directory, kind, family) for kind in contents}
    for kind, (names, shapes) in contents.items():
        entry = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        caches[kind].fill([names], str, lambda names, entry=entry: (names, [entry] * len(names)))
    encoders = Encoders(pipe, backbone.recipe.defaults["max_sequence_length"], torch.bfloat16, device)
    encoders.use_caches(caches)

    loaded_steps = BatchLoader(BatchSampler(rows, config.data, 24, 0), encoders, config).iter_batches(range(STEPS))
    start_time, training_thread_seconds = time.process_time(), []
    for _ in range(STEPS):
        start = time.thread_time()
        for batch in next(loaded_steps).batches:
            batch.to(device)
        training_thread_seconds.append(time.thread_time() - start)
        time.sleep(0.3)
    loader = (time.process_time() - start_time - sum(training_thread_seconds)) / STEPS
    return (
        f"| {FAMILIES[family].title} | {1000 * statistics.median(training_thread_seconds):.1f} | {1000 * loader:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=list(FAMILIES))
    parser.add_argument("--device", default="cpu", type=torch.device)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_dataset(Path(name) / "data", 24)
        print(
            f"| A batch of 24, {arguments.device} | Training thread, ms | Loader threads, ms |\n| --- | ---: | ---: |"
        )
        for family in arguments.family:
            print(measure_loader(family, Path(name), arguments.device))


if __name__ == "__main__":
    main()

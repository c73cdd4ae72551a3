"""Real optimiser steps of the paper's recipe on a full-size model with random weights.

    python benchmarks/training_full_size.py DATASET [--family sd3] [--steps 3] [--batch 1] [--t5]

It runs `poseadapter train` itself, on the first rows of DATASET. SD3.5 Medium needs 16 GB of memory and 12 GB of
temporary disk, and 10 GB more with --t5. Without --t5, one token stands for T5's 256.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch

from poseadapter.bench.models import build_random_pipeline
from poseadapter.cli.train import train
from poseadapter.data.dataset import iter_rows, write_rows
from poseadapter.data.image_files import copy_image
from poseadapter.training.step import StepResult, TrainStep

GB = 1e9
run_step = TrainStep.__call__


def save_backbone(directory: Path, family: str, t5: bool) -> None:
    build_random_pipeline("full", torch.bfloat16, t5, family=family).save_pretrained(directory)


def time_step(self: TrainStep, batches: list, step: int, *rest: int) -> Callable[[], StepResult]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = run_step(self, batches, step, *rest)
    assert result().applied
    print(f"step {step + 1}: {time.perf_counter() - wall:.1f} s wall, {time.process_time() - cpu:.1f} s CPU")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--family", default="sd3")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--t5", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = list(islice(iter_rows(arguments.dataset), arguments.steps * arguments.batch))
        for row in rows:
            copy_image(arguments.dataset / row.file_name, directory / "data" / row.file_name)
        write_rows(directory / "data", rows)
        # A separate process, so that building the backbone does not count towards the peak.
        builder = multiprocessing.get_context("spawn").Process(
            target=save_backbone, args=(directory / "model", arguments.family, arguments.t5)
        )
        builder.start()
        builder.join()
        settings = {
            "data.root": directory / "data",
            "backbone.name": directory / "model",
            "output_dir": directory / "run",
        }
        settings |= {"train.steps": arguments.steps, "train.batch_size": arguments.batch, "precision": "bf16"}
        settings |= {"train.micro_batch": arguments.batch, "train.gradient_checkpointing": 0, "data.flip": False}
        settings |= {"validation.every": 0, "log.every": 1}
        with patch.object(TrainStep, "__call__", time_step):
            train([f"{key}={value}" for key, value in settings.items()])
        checkpoint = sum(path.stat().st_size for path in directory.glob("run/checkpoints/*/*"))

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak process memory {peak / GB:.1f} GB; a checkpoint takes {checkpoint / GB:.1f} GB")
    if torch.cuda.is_available():
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / GB:.1f} GB")


if __name__ == "__main__":
    main()

"""Benchmark rendering, scoring and sampling time, and the peak memory of `evaluate` at 250 and 2,500 images.

python benchmarks/evaluation.py [speed|memory]
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from poseadapter.data.synthetic import random_layout, render, write_dataset
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.evaluation.scoring import score_image

SEED, WARMUP_COUNT, SCENE_COUNT = 4242, 10, 40


def measure_time(name: str, function: Callable[[], object], count: int) -> None:
    cpu, wall = time.process_time(), time.perf_counter()
    function()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"{name}: {1000 * cpu / count:.1f} ms of CPU, {1000 * wall / count:.1f} ms of wall time per image")


def benchmark_speed(directory: Path) -> None:
    from poseadapter.sampling import ModelOptions, Settings, draw, load_pipeline

    measure_time("Rendering and saving", lambda: write_dataset(directory / "speed", 1000, SEED), 1000)
    layouts = [random_layout(SEED, index) for index in range(WARMUP_COUNT + SCENE_COUNT)]
    pipe, evaluators = load_pipeline(ModelOptions(device="cpu")), Evaluators(ToyJudge(), ToyJudge())
    pipe.set_progress_bar_config(disable=True)
    for layout in layouts[:WARMUP_COUNT]:
        score_image(render(layout), layout, evaluators)
    draw(pipe, layouts[0], Settings())
    layouts, generated_images = layouts[WARMUP_COUNT:], []
    measure_time(
        "Sampling the demo",
        lambda: generated_images.extend(draw(pipe, layout, Settings()) for layout in layouts),
        SCENE_COUNT,
    )
    for name, images in (("the demo's images", generated_images), ("true renders", list(map(render, layouts)))):
        pairs = list(zip(images, layouts, strict=True))
        measure_time(
            f"Scoring {name}", lambda pairs=pairs: [score_image(*pair, evaluators) for pair in pairs], SCENE_COUNT
        )


def benchmark_memory(directory: Path) -> None:
    for count in (250, 2500):
        scenes = write_dataset(directory / f"scenes-{count}", count, SEED)
        command = [
            sys.executable,
            "-m",
            "poseadapter",
            "evaluate",
            scenes,
            "--ceiling",
            "--out",
            directory / str(count),
        ]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit("evaluate failed")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        times = f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {time.perf_counter() - start:.0f} s of wall time"
        print(f"{count:,} images: {megabytes:.0f} MB at the peak, {times}", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        # Memory comes first: a child's peak starts from its parent's, which is small until torch loads.
        for name, run_benchmark in {"memory": benchmark_memory, "speed": benchmark_speed}.items():
            if name in (sys.argv[1:] or [name]):
                run_benchmark(Path(temporary_directory))

"""How fast each adapter learns control of the frozen test bed, measured through the documented commands.

    python benchmarks/learning.py OUT [EXPERIMENT ...] [--jobs 16] [--scale 0.1] [--seconds 420]

field    `experiment=testbed`, 20,000 samples, on two seeds
depth    the last seed's adapter on pairs of overlapping toys
parts    the same run with `model=parts`
paper    the same run with `model=paper`
long     `model=paper` for 200,000 samples, in batches of 80
kinds    trained for 10,000 samples on four kinds of toy, and scored on the other two
loop     trained for 20,000 samples on images that the test bed generates, and on no rendered one

The commands run as parallel processes, on the GPU if there is one. The same command resumes, and each command's output
is in OUT/logs. The scores go to OUT/scores.json, and their plot to OUT/learning.png.
"""

import argparse
import asyncio
import json
import os
import shlex
import sys
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from poseadapter.data.dataset import iter_rows
from poseadapter.evaluation.rendered.occlusion import matches_depth_order
from poseadapter.io.images import open_image

ROOT = Path(__file__).resolve().parents[1]
SAMPLES, SHORT_RUN_SAMPLES, BATCH, SCENES, SHARDS = 20_000, 10_000, 16, 10_000, 4
TRAIN_SEED, TEST_SEED = 300, 400  # the test bed itself was trained on seed 200
SEEN, UNSEEN = "truck,chair,duck,plane", "boat,dog"
EXPERIMENTS = ("field", "depth", "parts", "paper", "long", "kinds", "loop")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help="Default: all.")
parser.add_argument("--model", default=str(ROOT / "benchmarks/testbed"))
parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="Commands at a time.")
parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the samples and the training scenes.")
parser.add_argument("--test-scenes", type=int, default=150)
parser.add_argument("--generated", type=int, default=1000, help="Scenes to generate for the loop, before --scale.")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="Of the field.")
parser.add_argument("--points", type=int, default=3, help="On each curve: the end, half of it, a quarter, and so on.")
parser.add_argument("--seconds", type=float, help="Stop then, and report what has finished.")
parser.add_argument("--train", default="", metavar="'KEY=VALUE ...'", help="More settings for every run.")
parser.add_argument("--guidance-scale", default="2", help="The test bed's own default suits control with no adapter.")
parser.add_argument("--plot-only", action="store_true", help="Plot OUT/scores.json, which another machine wrote.")
options = parser.parse_args()
if unknown := set(options.experiments) - set(EXPERIMENTS):
    parser.error(f"There is no experiment {unknown.pop()}. Choose from {', '.join(EXPERIMENTS)}.")
output_directory, job_semaphore = options.out.resolve(), asyncio.Semaphore(options.jobs)
results = {"scores": [], "depth": None, "failed": []}


def scale_count(count):
    return max(1, round(count * options.scale))


@cache
def start_command(name, *arguments):
    """Return a task that runs `poseadapter *arguments`, unless the same command has already succeeded."""
    arguments = list(map(str, arguments))
    log, done = (output_directory / "logs" / f"{name}.{suffix}" for suffix in ("log", "done"))
    line = shlex.join(["poseadapter", *arguments])

    async def run():
        if done.exists() and done.read_text() == line:
            return
        async with job_semaphore:
            start, threads = time.monotonic(), dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            with log.open("a") as file:
                print(line, file=file, flush=True)
                process = await asyncio.create_subprocess_exec(
                    sys.executable, "-m", "poseadapter", *arguments, stdout=file, stderr=file, env=os.environ | threads
                )
                try:
                    await process.wait()
                finally:
                    if process.returncode is None:
                        process.kill()
        if process.returncode:
            raise RuntimeError(f"{name}: {log.read_text()[-400:].strip()}")
        done.write_text(line)
        print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)

    return asyncio.create_task(run())


async def build_dataset(name, subcommand, *arguments):
    await start_command(name, "dataset", subcommand, "--out", output_directory / "data" / name, *arguments)
    return output_directory / "data" / name


def render_shards(name, *arguments):
    """Render the training scenes in parallel shards. In half of them, `depth` sets the order."""
    return [
        build_dataset(
            f"{name}-{shard}",
            "synthetic",
            *("--count", scale_count(SCENES / SHARDS), "--seed", TRAIN_SEED + shard),
            *("--depth", "random" if shard % 2 else "none", *arguments),
        )
        for shard in range(SHARDS)
    ]


def generate_shards():
    arguments = "--model", options.model, "--categories", f"{SEEN},{UNSEEN}", "--max-objects", 4, "--batch-size", 32
    return [build_dataset("generated", "generate", *arguments, "--count", scale_count(options.generated))]


async def evaluate(name, adapter, test="test", *arguments):
    """Return the report on unseen scenes of one to four toys, or on those that `arguments` describe."""
    scenes = await build_dataset(test, "synthetic", "--count", options.test_scenes, "--seed", TEST_SEED, *arguments)
    report_directory, model = output_directory / "scores" / name, ("--model", options.model, "--adapter", adapter)
    await start_command(
        f"score-{name}",
        "evaluate",
        scenes,
        *model,
        "--out",
        report_directory,
        "--guidance-scale",
        options.guidance_scale,
    )
    return json.loads((report_directory / "report.json").read_text())


def record_score(curve, seed, samples, report):
    figures = {key: report["overall"][key] for key in ("miou", "acc_22_5", "found", "objects", "intervals")}
    figures["intervals"] = {key: figures["intervals"].get(key) for key in ("miou", "acc_22_5")}
    results["scores"].append({"curve": curve, "seed": seed, "samples": samples, **figures})


async def train(name, shards, *settings, steps=None, batch=BATCH):
    """Train with a checkpoint at each eighth of the run, and return the adapter's directory."""
    steps = steps or compute_step_count(SAMPLES, batch)
    roots = [f"+data.sources.s{number}.root={root}" for number, root in enumerate(await asyncio.gather(*shards))]
    await start_command(
        f"train-{name}",
        *(
            "train",
            "experiment=testbed",
            f"backbone.name={options.model}",
            f"output_dir={output_directory / 'runs' / name}",
        ),
        *(
            f"cache.dir={output_directory / 'cache'}",
            "validation.every=0",
            "validation.holdout=0",
            "log.trackers=[]",
            *roots,
        ),
        *(f"train.steps={steps}", f"train.batch_size={batch}", f"train.micro_batch={batch}"),
        *(f"checkpoint.{key}={max(1, steps // 8)}" for key in ("every", "milestone_every")),
        *settings,
        *shlex.split(options.train),
    )
    return output_directory / "runs" / name / "adapter"


def compute_step_count(samples, batch):
    """Return the largest multiple of 8 steps that uses at most `samples`."""
    return max(8, scale_count(samples) // batch // 8 * 8)


def start_training(model, seed, samples=SAMPLES, batch=BATCH):
    """Start a run, and return its name, its step count and its task."""
    name, steps = f"{model}-{samples}-seed{seed}", compute_step_count(samples, batch)
    training = train(name, render_shards("scenes"), f"model={model}", f"seed={seed}", steps=steps, batch=batch)
    return name, steps, asyncio.create_task(training)


async def measure_curve(title, model, seed=0, samples=SAMPLES, batch=BATCH):
    """Score one run at its end, and at earlier checkpoints as they are written."""
    name, steps, run = start_training(model, seed, samples, batch)

    async def score_checkpoint(step):
        checkpoint = output_directory / "runs" / name / "checkpoints" / f"step-{step:07d}"
        while not checkpoint.exists():
            if (await asyncio.wait([run], timeout=1))[0]:
                await run  # it may have failed
                break
        record_score(title, seed, step * batch, await evaluate(f"{name}-{step}", checkpoint))

    await asyncio.gather(*(score_checkpoint(steps >> halvings) for halvings in range(min(options.points, 4))), run)


async def measure_depth_order():
    """Score the occlusion order of pairs of toys. In every second pair, `depth` contradicts the boxes."""
    *_, run = start_training("field", options.seeds[-1])
    report = await evaluate("depth", await run, "pairs", "--depth", "pairs")
    outcomes = []
    for layout, scores in zip(iter_rows(output_directory / "data/pairs"), report["pictures"], strict=True):
        image = open_image(next((output_directory / "scores/depth").rglob(f"{scores['name']}.png")))
        outcomes.append((bool(matches_depth_order(image, layout)), all(item["found"] for item in scores["objects"])))
    groups = {"all": outcomes, "with the boxes": outcomes[::2], "against the boxes": outcomes[1::2]}
    results["depth"] = {
        name: {
            "pairs": len(pairs),
            "in_order": 100 * sum(ordered for ordered, _ in pairs) / len(pairs),
            "in_order_and_both_found": 100 * sum(map(all, pairs)) / len(pairs),
        }
        for name, pairs in groups.items()
    }


async def measure_unseen_kinds():
    adapter = await train(
        "kinds", render_shards("four-kinds", "--kinds", SEEN), steps=compute_step_count(SHORT_RUN_SAMPLES, BATCH)
    )
    tests = {"seen": SEEN, "unseen": UNSEEN}
    reports = [evaluate(f"kinds-{name}", adapter, name, "--kinds", kinds) for name, kinds in tests.items()]
    for name, report in zip(tests, await asyncio.gather(*reports), strict=True):
        record_score(f"four kinds, on the {name} ones", 0, compute_step_count(SHORT_RUN_SAMPLES, BATCH) * BATCH, report)


async def measure_generated_data():
    report = await evaluate("loop", await train("loop", generate_shards()))
    record_score("generated data", 0, compute_step_count(SAMPLES, BATCH) * BATCH, report)
    results["generated_images"] = sum(1 for _ in iter_rows(output_directory / "data/generated"))


async def run_all():
    jobs = {
        "field": lambda: asyncio.gather(*(measure_curve("field", "field", seed) for seed in options.seeds)),
        "parts": lambda: measure_curve("parts", "parts"),
        "paper": lambda: measure_curve("paper", "paper"),
        "long": lambda: measure_curve("paper, long", "paper", samples=10 * SAMPLES, batch=5 * BATCH),
        "depth": measure_depth_order,
        "kinds": measure_unseen_kinds,
        "loop": measure_generated_data,
    }
    tasks = {name: asyncio.ensure_future(jobs[name]()) for name in options.experiments or EXPERIMENTS}
    await asyncio.wait(tasks.values(), timeout=options.seconds)
    for name, task in tasks.items():
        if not task.done() or task.exception():
            results["failed"].append(f"{name}: {task.exception() if task.done() else 'timed out'}")


def plot(scores, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    scores = [score for score in scores if sum(other["curve"] == score["curve"] for other in scores) > 1] or scores
    curves = list(dict.fromkeys(score["curve"] for score in scores))
    for axes, (key, title) in zip(figure.subplots(1, 2), {"miou": "mIoU", "acc_22_5": "Acc22.5"}.items(), strict=True):
        for name, seed in dict.fromkeys((score["curve"], score["seed"]) for score in scores):
            points = [(x["samples"], x[key]) for x in scores if (x["curve"], x["seed"]) == (name, seed)]
            style = {"color": f"C{curves.index(name)}", "label": None if seed else name}
            axes.plot(*zip(*points, strict=True), "o--" if seed else "o-", **style)
        axes.set(xscale="log", ylim=(0, 100), xlabel="Training samples", title=title)
        axes.grid(alpha=0.3, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    if options.plot_only:
        return plot(
            json.loads((output_directory / "scores.json").read_text())["scores"], output_directory / "learning.png"
        )
    (output_directory / "logs").mkdir(parents=True, exist_ok=True)
    asyncio.run(run_all())
    scores = results["scores"]
    scores.sort(key=lambda score: (score["curve"], score["seed"], score["samples"]))
    (output_directory / "scores.json").write_text(json.dumps(results, indent=1) + "\n")
    print("| Adapter | Seed | Samples | mIoU | Acc22.5 | Found |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    for score in scores:
        print("| {curve} | {seed} | {samples:,} | {miou:.1f} | {acc_22_5:.1f} | {found:.1f} |".format(**score))
    for name, row in (results["depth"] or {}).items():
        text = "{in_order:.1f}% of {pairs} in order, {in_order_and_both_found:.1f}% with both toys found"
        print(f"Depth, {name}: {text.format(**row)}")
    print(*(f"Not finished: {failure}" for failure in results["failed"]), sep="\n", flush=True)
    if scores and find_spec("matplotlib"):
        plot(scores, output_directory / "learning.png")
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()

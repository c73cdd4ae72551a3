"""A CPU time profile of `poseadapter bench`'s cases, at the reduced size in float32.

    python -m benchmarks.stages FAMILY KEY [KEY ...] [--resolution 512] [--steps 28] [--compile]

The keys are those of `bench --only`. The first table splits a run by model, where "Other" is the adapter or the
ControlNet, the guide's rendering, the masks and the scheduler. The second splits another run by operator, and needs an
idle core.
"""

import argparse
from functools import partial

import torch

from benchmarks.model_timer import STAGES, track_model_seconds
from poseadapter.bench.measure import measure_seconds
from poseadapter.bench.sampling import Workload, get_sampling_case_builders
from poseadapter.bench.suite import BenchmarkSetup, format_markdown_table

OPERATORS = {"Matrix products": ("mm",), "Attention": ("attention_for_cpu",), "Convolutions": ("convolution",)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("family")
parser.add_argument("keys", nargs="+")
parser.add_argument("--resolution", type=int, default=512)
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()

pipe = BenchmarkSetup(
    torch.device("cpu"), torch.float32, "small", compile=options.compile, family=options.family
).load()
seconds = track_model_seconds(pipe)


def profile_models(run):
    seconds.clear()
    total = measure_seconds(run, pipe.device, cpu_time=True)
    return [seconds[stage] for stage in STAGES], total


def profile_operators(run):
    with torch.profiler.profile() as profile:
        total = measure_seconds(run, pipe.device)
    self_seconds = {event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()}
    return [
        sum(self_seconds[key] for key in self_seconds if key.endswith(suffixes)) for suffixes in OPERATORS.values()
    ], total


builders = get_sampling_case_builders(pipe, Workload(options.resolution, options.steps))
cases = [builders[key]() for key in options.keys]
for case in cases:
    case.run(True)
for columns, profile_run in (STAGES, profile_models), (OPERATORS, profile_operators):
    rows = []
    for case in cases:
        parts, total = profile_run(partial(case.run, False))
        rows.append([case.name, *(f"{part:.2f}" for part in (*parts, total - sum(parts), total))])
    print(format_markdown_table(["Seconds", *columns, "Other", "Total"], rows), end="\n\n", flush=True)

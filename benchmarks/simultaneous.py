"""The CPU time of `poseadapter bench`'s sampling cases, run simultaneously on one core. It needs Linux.

    python benchmarks/simultaneous.py FAMILY KEY [KEY ...] [--resolution 512] [--steps 28] [--objects 4]

The keys are those of `bench --only`, and their baselines are added. The speed of a shared core drifts by tens of
percent within a minute, which distorts the ratio of consecutive runs. Here each case is a process whose share of the
core is proportional to its FLOPs, so all of them span the same interval. The model is the reduced size, in float32.
"""

import argparse
import math
import multiprocessing
import os
from functools import partial

import torch

from poseadapter.bench.measure import measure_seconds
from poseadapter.bench.sampling import Workload, get_sampling_case_builders
from poseadapter.bench.suite import (
    BenchmarkSetup,
    count_sampling_flops,
    format_markdown_table,
    format_speedup,
    select_case_keys,
)

NICENESS_WEIGHT_RATIO = 1.25  # the scheduler's weight falls by this factor per level of niceness


def time_case(case, niceness, seconds_by_name):
    os.nice(niceness)
    seconds_by_name[case.name] = measure_seconds(partial(case.run, False), torch.device("cpu"), cpu_time=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family")
    parser.add_argument("keys", nargs="+")
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--objects", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    setup = BenchmarkSetup(torch.device("cpu"), torch.float32, "small", family=options.family, cpu_time=True)
    workload = Workload(options.resolution, options.steps, options.objects)
    counts = count_sampling_flops(setup, workload, options.keys.__contains__)
    builders = get_sampling_case_builders(setup.load(), workload)
    keys = select_case_keys(builders, options.keys.__contains__)
    cases = [case for key in keys if (case := builders[key]()).name in counts]
    max_flops, context = max(count.flops for count in counts.values()), multiprocessing.get_context("fork")
    with context.Manager() as manager:
        seconds_by_name, processes = manager.dict(), []
        for case in cases:
            case.run(True)
            niceness = round(math.log(max_flops / counts[case.name].flops, NICENESS_WEIGHT_RATIO))
            processes.append(context.Process(target=time_case, args=(case, niceness, seconds_by_name)))
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        seconds = {case.name: seconds_by_name[case.name] for case in cases}
    rows = [
        [case.name, f"{seconds[case.name]:.1f}", format_speedup(seconds, case.name, case.baselines)] for case in cases
    ]
    print(setup.describe(workload), format_markdown_table(["Case", "CPU seconds", "Speed"], rows), sep="\n\n")


if __name__ == "__main__":
    main()

"""The CPU time of each feature as a command, a Python call and an HTTP request, on small and large inputs.

    python -m benchmarks.interfaces [--sizes small large] [--only 'The ControlNet*'] [--interfaces call request]

The models are the test bed, the demo and the klein miniature. A command includes starting Python and loading the
model; a call and a request follow a warm-up. "In models" is the part of the call that neural networks take. "Compare"
and the dataset exports read the outputs of earlier cases.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, chdir, contextmanager
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks import interface_cases as cases
from benchmarks import interface_inputs as inputs
from benchmarks.model_timer import track_model_seconds
from poseadapter.backbones.random_weights import save_miniature
from poseadapter.sampling import ModelOptions, load_pipeline

PROGRAM, INTERFACES = [sys.executable, "-m", "poseadapter"], ("command", "call", "request")
WARM_UP_LAYOUT = inputs.build_layout(1, (64, 64))


def measure_seconds(function, clock=time.process_time):
    start = clock()
    function()
    return clock() - start


def to_arguments(model_options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (model_options or {}).items()]


def time_command(case):
    def run_command():
        arguments = [*PROGRAM, *map(str, case.command), *to_arguments(case.model_options)]
        if (result := subprocess.run(arguments, capture_output=True, text=True)).returncode:
            sys.exit(result.stderr)

    return [measure_seconds(run_command, lambda: os.times().children_user + os.times().children_system)]


def create_call_timer(model_options):
    """Load a pipeline, and return a function from a case to the seconds of its call, and of the networks in that."""
    pipe, model_seconds = model_options and load_pipeline(ModelOptions(**model_options)), Counter()
    if pipe:
        pipe.set_progress_bar_config(disable=True)
        pipe(layout=WARM_UP_LAYOUT)
        model_seconds = track_model_seconds(pipe)

    def time_call(case):
        model_seconds.clear()
        return [measure_seconds(partial(case.call, pipe)), model_seconds.total()] if case.call else [None, None]

    return time_call


def post_request(url, endpoint, **body):
    """Post `body` to `endpoint` of the server at `url`, and return the response's content."""
    request = Request(f"{url}api/{endpoint}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request).read()


@contextmanager
def run_server(model_options):
    """Start and warm up `poseadapter serve`, and yield its process and its URL."""
    command = [*PROGRAM, "serve", "--port", "0", *(to_arguments(model_options) or ["--no-model"])]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            if model_options:
                post_request(url, "generate", layout=WARM_UP_LAYOUT)
            yield server, url
        finally:
            server.terminate()


@contextmanager
def create_request_timer(model_options):
    """Start a server, and yield a function from a case to the server's seconds for its requests."""
    with run_server(model_options) as (server, url):

        def time_request(case):
            function = case.request and partial(case.request, partial(post_request, url))
            return [function and measure_seconds(function, lambda: sum(server.cpu_times()[:2]))]

        yield time_request


def print_timings(size_name, options):
    size = inputs.INPUT_SIZES[size_name]
    all_cases = [*cases.iter_generation_cases(size), *cases.iter_conversion_cases(size)]
    selected = [case for case in all_cases if any(fnmatch(case.name, pattern) for pattern in options.only)]
    for model_options, group in groupby(selected, lambda case: case.model_options):
        with ExitStack() as stack:
            timers = [time_command] if "command" in options.interfaces else []
            if "call" in options.interfaces:
                timers.append(create_call_timer(model_options))
            if "request" in options.interfaces:
                timers.append(stack.enter_context(create_request_timer(model_options)))
            for case in group:
                cells = ["" if value is None else f"{value:.2f}" for timer in timers for value in timer(case)]
                print(f"| {case.name} | {size_name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=inputs.INPUT_SIZES, default=list(inputs.INPUT_SIZES))
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for the names of the cases")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    titles = {"command": ["Command"], "call": ["Call", "In models"], "request": ["Request"]}
    columns = [title for name in INTERFACES if name in options.interfaces for title in titles[name]]
    print(f"| Feature | Input | {' | '.join(columns)} |\n| --- | --- |{' ---: |' * len(columns)}")
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        save_miniature("flux2", Path(cases.KLEIN))
        inputs.write_open_vocabulary_model(cases.OPEN_VOCABULARY)
        inputs.write_transformer_variants(cases.GGUF, cases.FLOAT8, cases.LORA)
        for size_name in options.sizes:
            Path(size_name).mkdir()
            with chdir(size_name):
                print_timings(size_name, options)


if __name__ == "__main__":
    main()

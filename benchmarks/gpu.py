"""GPU measurements: sampling on each family and route, fp8, training, and the CUDA tests, with two ranks.

    python -m benchmarks.gpu            # one part at a time, with every case
    python -m benchmarks.gpu --short    # within six minutes, on 80 GB of GPU memory and 16 cores

The short form loads and compiles all parts concurrently, and then times them one at a time on an otherwise idle GPU. A
part that fails or times out loses only its own rows. The tables are printed last, and saved in `--out` with the logs.
"""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from poseadapter.backbones.families import DEFAULT_FAMILY, FAMILIES

ROOT = Path(__file__).resolve().parents[1]
SHORT_SECONDS, TIMING_SECONDS = 345, 120  # the total, and the final part that is reserved for timing
SHORT_CASE_KEYS = "stock", "fewer-steps", "taylorseer", "adapter", "adapter-fast", "adapter-4x", "field", "regions"
SHORT_CASE_KEYS += "cnocs", "cnocs-fast", "cnocs-4x"


def run_part(options):
    """Run one part in this process. After warming up, it waits for a line on standard input."""
    from poseadapter.bench import suite
    from poseadapter.bench.sampling import Workload
    from poseadapter.cli.bench import compose_training_presets
    from poseadapter.devices import choose_device, choose_dtype

    def wait():
        (options.out / f"{options.part}.ready").touch()
        sys.stdin.readline()

    task, family = options.part.split("_")
    device = choose_device(options.device)
    setup = suite.BenchmarkSetup(device, choose_dtype(device), options.size, family=family, before_timing=wait)
    setup = replace(setup, compile=not options.eager, fp8=task == "fp8")
    workload, repeats = Workload(options.resolution), 2 if options.short else 3
    if task == "training":
        with TemporaryDirectory() as temporary_directory:
            config = compose_training_presets(temporary_directory, options.batch, device.type)
            report = list(suite.time_training(setup, replace(workload, batch=options.batch), repeats, config))
    else:
        keys = ("adapter", "adapter-fast") if task == "fp8" else SHORT_CASE_KEYS if options.short else None
        report = list(suite.time_sampling(setup, workload, repeats, lambda key: keys is None or key in keys))
    (options.out / f"{options.part}.md").write_text("\n\n".join(report))


@dataclass
class PartProcess:
    """A part of the benchmark in its own process, with a log file."""

    name: str
    process: subprocess.Popen
    output_directory: Path

    @classmethod
    def start(cls, name, output_directory):
        for stale in output_directory.glob(f"{name}.*"):
            stale.unlink()
        benchmark_arguments = ["-m", "benchmarks.gpu", *sys.argv[1:], "--part", name]
        # The other files may import extras that a GPU machine does not have.
        files = [str(path) for path in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text("utf-8")]
        tests = ["-m", "pytest", "-q", "-m", "cuda", "--tb=short", "--show-capture=no", *files]
        arguments = tests if name == "tests" else benchmark_arguments
        with (output_directory / f"{name}.log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            return cls(name, subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **streams), output_directory)

    @property
    def is_ready(self):
        return self.process.poll() is None and (self.output_directory / f"{self.name}.ready").exists()

    def finish(self, deadline):
        """Release the process, and wait for it to exit. Kill it at `deadline`."""
        try:
            self.process.communicate(b"\n", timeout=None if deadline is None else max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                process.kill()
            self.process.wait()

    def format_report(self):
        log = (self.output_directory / f"{self.name}.log").read_text(errors="replace").strip().splitlines() or [""]
        if self.process.returncode:
            reason = "timed out" if self.process.returncode < 0 else "failed"
            return f"{self.name} {reason}. Its log ends:\n" + "\n".join(f"    {line:.200}" for line in log[-4:])
        return (
            f"CUDA tests: {log[-1]}"
            if self.name == "tests"
            else (self.output_directory / f"{self.name}.md").read_text()
        )


def run_concurrently(names, output_directory):
    start = time.monotonic()
    # Each process would otherwise start a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    parts = [PartProcess.start(name, output_directory) for name in names]
    while time.monotonic() < start + SHORT_SECONDS - TIMING_SECONDS:
        if all(part.is_ready or part.process.poll() is not None for part in parts):
            break
        time.sleep(0.5)
    # A part that is still compiling would disturb the timing of the others, so it is suspended until its turn.
    compiling = [part for part in parts if part.process.poll() is None and not part.is_ready]
    for part in compiling:
        psutil.Process(part.process.pid).suspend()
    for part in sorted(parts, key=lambda part: part in compiling):
        if part in compiling:
            psutil.Process(part.process.pid).resume()
        part.finish(start + SHORT_SECONDS)
    return parts


def run_sequentially(names, output_directory):
    for name in names:
        print(f"Running {name}", file=sys.stderr, flush=True)
        part = PartProcess.start(name, output_directory)
        part.finish(None)
        yield part


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "gpu")
    parser.add_argument("--parts", help="such as sampling_flux2,fp8_sd3,training_sd3,tests")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", default="full")
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--batch", type=int, default=24, help="samples in a training step")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.out = options.out.resolve()
    if options.part:
        return run_part(options)

    options.out.mkdir(parents=True, exist_ok=True)
    sys.argv += ["--out", str(options.out)]
    families = [DEFAULT_FAMILY] if options.short else FAMILIES
    names = [f"sampling_{family}" for family in FAMILIES]
    names += [f"{task}_{family}" for task in ("fp8", "training") for family in families] + ["tests"]
    names = options.parts.split(",") if options.parts else names
    parts = list((run_concurrently if options.short else run_sequentially)(names, options.out))
    report = "\n\n".join(part.format_report() for part in parts)
    (options.out / "report.md").write_text(report + "\n")
    print(report)
    sys.exit(any(part.process.returncode for part in parts))


if __name__ == "__main__":
    main()

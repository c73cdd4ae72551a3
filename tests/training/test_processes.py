"""Training in subprocesses: SIGKILL, resuming, launchers and two ranks."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from filelock import FileLock

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.py"
TIMEOUT_SECONDS = 600

RANK_SCRIPT = """
import os, signal, torch
from poseadapter.cli.train import train
from poseadapter.io import output_directory

os.environ.update(environment)
torch.set_num_threads(1)
if kill_in:
    owner = {"save": torch, "sync_to_disk": output_directory, "rmtree": output_directory.shutil}[kill_in]
    original = getattr(owner, kill_in)

    def kill_self(*args, **kwargs):
        if not kwargs.get("ignore_errors"):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, kill_in, kill_self)
train(overrides)
"""


@pytest.fixture
def start_ranks():
    """Start a run's ranks from a fork server with preloaded imports, which saves seconds per run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["poseadapter.training.run", "hydra"])
    started = []

    def run(overrides, ranks=1, kill_in=None):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        for rank in range(ranks):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
            variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            environment = {name: str(value) for name, value in variables.items()} if ranks > 1 else {}
            script_globals = {"overrides": overrides, "environment": environment, "kill_in": kill_in}
            started.append(context.Process(target=exec, args=(RANK_SCRIPT, script_globals)))
            started[-1].start()
        return started[-ranks:]

    yield run
    kill_processes(started)


def kill_processes(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def wait_for_success(processes):
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def get_latest_step(output_dir):
    return max((int(path.name[5:]) for path in output_dir.glob("checkpoints/step-*")), default=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_at_any_moment_resumes_to_identical_weights(
    start_ranks, make_overrides, tmp_path, read_weight_files, read_metric, ranks
):
    overrides = ["train.batch_size=3", "checkpoint.keep=1", "train.steps=40"]
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    wait_for_success(start_ranks(make_overrides(uninterrupted, *overrides), ranks))

    for kill_in in ("save", "sync_to_disk", "rmtree"):  # while writing, before renaming, and while deleting
        processes = start_ranks(make_overrides(killed, *overrides), ranks, kill_in)
        processes[0].join(TIMEOUT_SECONDS)
        assert processes[0].exitcode == -signal.SIGKILL
        kill_processes(processes)
    rng = random.Random(ranks)
    for _ in range(3):
        before, processes = get_latest_step(killed), start_ranks(make_overrides(killed, *overrides), ranks)
        wait_until(lambda: get_latest_step(killed) > before or not processes[0].is_alive())  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        kill_processes(processes)
    assert get_latest_step(killed) > 0
    wait_for_success(start_ranks(make_overrides(killed, *overrides), ranks))

    assert read_weight_files(killed / "adapter") == read_weight_files(uninterrupted / "adapter")
    for name in ("train/loss", "lr/encoder", "lr/adapter", "lr/gates"):
        assert read_metric(killed, name) == read_metric(uninterrupted, name)
    assert [path.name for path in (killed / "checkpoints").glob("step-*")] == ["step-0000040"]


@pytest.mark.parametrize("variant", ["backbone.train=false", "backbone.train=true"])
def test_two_ranks_with_uneven_batches_match_single_rank(
    start_ranks, make_overrides, train, tmp_path, read_metric, variant
):
    overrides = [variant, "train.batch_size=5", "train.micro_batch=2", "optim.warmup_steps=8"]
    single_rank, two_ranks = tmp_path / "one", tmp_path / "two"
    train(single_rank, *overrides, "train.steps=4")
    wait_for_success(
        start_ranks(
            make_overrides(two_ranks, *overrides, "train.steps=2", "validation.every=1", "validation.pictures=0"), 2
        )
    )
    assert '"ranks": 2' in (two_ranks / "checkpoints/step-0000002/training_state.json").read_text()

    # AdamW's updates are invariant to the gradient scale, so compare its first moments.
    moments = [
        torch.load(run / "checkpoints/step-0000002/optimizer.pt")[0]["state"] for run in (single_rank, two_ranks)
    ]
    first, second = (torch.cat([state[key]["exp_avg"].flatten() for key in sorted(state)]) for state in moments)
    assert (first - second).norm() < 1e-3 * first.norm()

    train(two_ranks, *overrides, "train.steps=4")  # and the number of ranks may change
    for name in ("train/loss", "train/gradient_norm", "lr/encoder", "lr/adapter", "lr/gates"):
        assert read_metric(two_ranks, name) == pytest.approx(read_metric(single_rank, name), rel=1e-3)


def test_sigterm_to_one_rank_saves_and_stops_both(start_ranks, make_overrides, tmp_path, read_metric):
    processes = start_ranks(make_overrides(tmp_path, "train.steps=100000", "checkpoint.every=100000"), 2)
    log = tmp_path / "metrics.jsonl"
    wait_until(lambda: log.exists() and log.stat().st_size)
    processes[1].terminate()
    wait_for_success(processes)
    assert get_latest_step(tmp_path) == max(read_metric(tmp_path, "train/loss")) and not (tmp_path / "adapter").exists()


def launch_with_accelerate(*arguments, **options):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True, **options)


def test_debug_preset_requires_only_output_dir(cli, tmp_path):
    process = launch_with_accelerate(
        SCRIPT, "experiment=debug", "output_dir=josé (1)", cwd=tmp_path, stdout=subprocess.PIPE
    )
    assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == "josé (1)/adapter\n" and process.returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["josé (1)"]
    checkpoints = sorted(tmp_path.glob("*/checkpoints/*"))
    assert len(checkpoints) == 3
    layout = tmp_path / "layout.json"
    layout.write_text('{"objects": [{"caption": "a red truck"}], "background": "on grass"}')
    assert cli("sample", layout, "--adapter", checkpoints[0], "--steps", 2, "--out", tmp_path / "out").exit_code == 0


def test_stopping_the_launcher_saves_and_stops_its_run(make_overrides, tmp_path):
    overrides = make_overrides(tmp_path, "train.steps=100000", "checkpoint.every=100000")
    process = launch_with_accelerate("-m", "poseadapter.cli.train", *overrides, start_new_session=True)
    try:
        log = tmp_path / "metrics.jsonl"
        wait_until(lambda: (log.exists() and log.stat().st_size) or process.poll() is not None)
        process.terminate()
        with FileLock(tmp_path / ".poseadapter.lock", timeout=TIMEOUT_SECONDS):
            assert get_latest_step(tmp_path) > 0
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

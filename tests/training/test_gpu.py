"""Compare each family's GPU run with the same run on the CPU. The runs start concurrently to save time."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from poseadapter.backbones.families import FAMILIES

pytestmark = pytest.mark.cuda

COMMON = ["backbone.max_sequence_length=48", "log.every=2", "train.micro_batch=2"]
LIVE = ["cache.latents=false", "cache.captions=false", "cache.prompts=false", "data.workers=2"]
VALIDATION = ["validation.every=4", "validation.rows=2", "validation.pictures=1"]
MUON = ["model=field", "model.field_width=16", "optim.muon=projections"]
# For each variant, the overrides that affect the result, and those for the GPU run only.
VARIANTS = {
    "cached": ([], ["precision=fp32"]),
    "live-lora": (["backbone.lora.rank=2"], [*LIVE, *VALIDATION, "train.gradient_checkpointing=0.5"]),
    "compiled-field": (MUON, ["train.compile=true"]),
}
PROGRAM = """
import os, sys, torch
from poseadapter.cli.train import train
from poseadapter.training import memory

if "SHARED_GPU" in os.environ:  # NCCL rejects two ranks on one GPU
    torch.distributed.init_process_group("gloo")
if "SMALL_GPU" in os.environ:  # too little memory for resident encoders or a micro-batch of two
    memory.get_free_memory = lambda device: 2e9
train(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def wait_for_run(make_overrides, save_family_model, tmp_path_factory):
    """Wait for the named run, and return its output directory and log."""
    root, processes_by_name = tmp_path_factory.mktemp("gpu"), {}

    def start(name, family, overrides, environments=({},)):
        arguments = make_overrides(
            root / name, f"backbone.name={save_family_model(family)}", "device=auto", *COMMON, *overrides
        )
        for rank, environment in enumerate(environments):
            with (root / f"{name}-{rank}.log").open("w") as log:
                environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"} | environment
                process = subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments], env=environment, stderr=log)
            processes_by_name.setdefault(name, []).append(process)

    def wait(name):
        for rank, process in enumerate(processes_by_name[name]):
            assert process.wait(600) == 0, (root / f"{name}-{rank}.log").read_text()[-3000:]
        return root / name, (root / f"{name}-0.log").read_text()

    for family in FAMILIES:
        for variant, (recipe, gpu_overrides) in VARIANTS.items():
            start(f"{family}-{variant}", family, [*recipe, *gpu_overrides])
    start("small", "sd3", [*LIVE, *VALIDATION, "cache.lookahead=8"], [{"SMALL_GPU": "1"}])
    with socket.create_server(("127.0.0.1", 0)) as server:
        distributed_environment = {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
        }
    if shared := torch.cuda.device_count() < 2:
        distributed_environment |= {"SHARED_GPU": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        distributed_environment | {"RANK": str(rank), "LOCAL_RANK": str(0 if shared else rank)} for rank in range(2)
    ]
    start("ranks", "sd3", ["precision=fp32"], ranks)
    yield wait
    for process in (process for processes in processes_by_name.values() for process in processes):
        process.kill()
        process.wait()


@pytest.fixture
def assert_matches_cpu(train, save_family_model, tmp_path, read_metric):
    def compare_with_cpu(output_directory, family, recipe, tolerance):
        train(tmp_path, f"backbone.name={save_family_model(family)}", *COMMON, *recipe)
        assert read_metric(output_directory, "train/loss") == pytest.approx(
            read_metric(tmp_path, "train/loss"), rel=tolerance
        )
        norms = read_metric(tmp_path, "train/gradient_norm")
        assert read_metric(output_directory, "train/gradient_norm") == pytest.approx(norms, rel=5 * tolerance)

    return compare_with_cpu


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_run_matches_the_cpu(wait_for_run, assert_matches_cpu, family, variant):
    output_directory, log = wait_for_run(f"{family}-{variant}")
    assert_matches_cpu(output_directory, family, VARIANTS[variant][0], 0.01 if variant == "cached" else 0.05)
    assert "Training on cuda" in log and ("encoders are resident on the GPU" in log) == (variant == "live-lora")


def test_small_gpu_offloads_encoders_and_recomputes_blocks(wait_for_run, assert_matches_cpu):
    output_directory, log = wait_for_run("small")
    assert_matches_cpu(output_directory, "sd3", [], 0.05)
    assert "encoders are offloaded to the CPU" in log and "3 of 3 blocks recomputed" in log


def test_two_ranks_match_single_rank_update(wait_for_run, assert_matches_cpu):
    output_directory, log = wait_for_run("ranks")
    assert_matches_cpu(output_directory, "sd3", [], 0.01)
    assert "in 2 process" in log and "Training on cuda" in log

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from poseadapter.backbones.families import FAMILIES
from poseadapter.bench import models, suite
from poseadapter.bench.measure import BenchmarkCase, count_weight_bytes, run_benchmarks
from poseadapter.bench.sampling import Workload, get_sampling_case_builders

CPU = torch.device("cpu")
TINY = "--size", "tiny", "--resolution", 64, "--steps", 6, "--repeats", 1, "--device", "cpu", "--dtype", "float32"


def test_controlnet_has_scenedesigners_size_and_shared_layers_count_per_use():
    pipe = models.build_random_pipeline("full", torch.float32, share=("text_encoder_3",), device="meta")
    stored = models.build_random_controlnet(pipe.transformer).state_dict().values()  # with its position table
    assert sum(tensor.numel() for tensor in stored) == pytest.approx(1487.7e6, rel=1e-3)
    assert count_weight_bytes(pipe.text_encoder_3) == pytest.approx(4 * 4.762e9, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_counting_without_weights_matches_torchs_count_of_a_real_call(family):
    setup, workload = suite.BenchmarkSetup(CPU, torch.float32, "tiny", family=family), Workload(64, steps=8, objects=2)
    keys = "stock", "adapter-fast", "regions", *["controlnet", "cnocs-fast"] * (family == "sd3")
    counts, builders = (
        suite.count_sampling_flops(setup, workload, keys.__contains__),
        get_sampling_case_builders(setup.load(), workload),
    )
    for case in (builders[key]() for key in keys):
        case.run(True)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the CPU's kernel
            case.run(False)
        assert counts[case.name].flops == pytest.approx(counter.get_total_flops(), rel=0.02), case.name


def test_cases_are_interleaved():
    order = []
    cases = [BenchmarkCase(name, lambda warm_up, name=name: order.append((name, warm_up)), []) for name in "ab"]
    results = run_benchmarks(cases, 2, CPU, before_timing=lambda: order.append("ready"))
    assert [len(result.seconds) for result in results] == [2, 2]
    assert order == [("a", True), ("b", True), "ready"] + [("a", False), ("b", False)] * 2


@pytest.mark.parametrize("key", ["taylorseer", "first-block"])
def test_caches_reduce_flops_in_every_run_without_modifying_the_model(key, monkeypatch):
    monkeypatch.setattr("poseadapter.bench.sampling._FIRST_BLOCK_THRESHOLD", 100)
    pipe, workload = suite.BenchmarkSetup(CPU, torch.float32, "tiny").load(), Workload(64, steps=12)
    builders, counts = get_sampling_case_builders(pipe, workload), []
    cached = builders[key]()
    for case in cached, cached, builders["stock"]():
        with FlopCounterMode(display=False) as counter:
            case.run(False)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] < 0.9 * counts[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_command_reports_every_case(cli, family):
    result = cli("bench", "--task", "sampling", "--family", family, *TINY)
    assert result.exit_code == 0 and "random weights" in result.stdout
    for name in "no control", "TaylorSeer", "2 steps", "adapter, `--fast`", "No adapter, `--speedup 4`":
        assert f"{name} |" in result.stdout
    assert "| Trainable parameters | Preparation, s | Network, s |" in result.stdout
    assert ("x `diffusers, ControlNet` |" in result.stdout) == (family == "sd3")
    assert ("x `diffusers, the same reference` |" in result.stdout) == (family == "flux2")


def test_controlnet_route_with_one_object_costs_no_more_than_its_baseline():
    setup, workload = suite.BenchmarkSetup(CPU, torch.float32, "tiny"), Workload(64, steps=7, objects=1)
    stock, baseline, route = suite.count_sampling_flops(setup, workload, ("stock", "cnocs").__contains__).values()
    assert len(suite.count_sampling_flops(setup, workload, "cnocs".__eq__)) == 2  # the route and its baseline
    assert (
        stock.flops < baseline.flops and route.flops <= baseline.flops and route.baselines == ("diffusers, ControlNet",)
    )


def test_command_times_training_and_lists_valid_case_keys(cli):
    assert "| Training" in cli("bench", "--task", "training", *TINY).stdout
    assert "adapter-fast" in cli("bench", "--task", "sampling", "--only", "adaptor", *TINY).stderr

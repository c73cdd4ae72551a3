"""Memory planning, and the estimates of a run's duration and disk usage."""

import re

import pytest
import torch

from poseadapter.devices import count_module_bytes
from poseadapter.errors import PoseAdapterError
from poseadapter.training import estimates, memory
from poseadapter.training.memory import MemoryRequirements

GB = 10**9
# 9 GB of parameters and state, 3 GB in reserve, and 2 GB of activations for each sample.
REQUIREMENTS = MemoryRequirements(
    frozen_bytes=5 * GB, trainable_bytes=GB, blocks=10, block_input_bytes=GB // 100, activation_multiple=20
)


@pytest.mark.parametrize(
    ("free", "overrides", "expected"),
    [
        (40, [], (4, 0, True)),
        (25, [], (4, 0, False)),
        (18.5, [], (3, 0, False)),
        (14.1, [], (1, 0, False)),
        (13.1, [], (1, 5, False)),
        (10, [], (1, 10, False)),
        (30, ["cache.lookahead=0"], (2, 0, True)),
        (13.1, ["train.gradient_checkpointing=1"], (4, 10, False)),
    ],
)
def test_gpu_plan_reduces_micro_batch_before_recomputing(make_config, free, overrides, expected):
    assert REQUIREMENTS.plan(make_config(*overrides), 24, free * GB, encoder_bytes=11 * GB, on_gpu=True) == expected


def test_cpu_plan_preserves_micro_batch(make_config):
    plans = [REQUIREMENTS.plan(make_config(), 24, free * GB, encoder_bytes=0, on_gpu=False) for free in (30, 16.5, 1)]
    assert [plan[:2] for plan in plans] == [(4, 0), (4, 5), (4, 10)]


@pytest.mark.parametrize(
    ("free", "overrides", "remedy"),
    [
        (9, [], "experiment=quick"),
        (9, ["backbone.train=true"], "backbone.lora.rank=16"),
        (19, [], "cache.prompts=true"),
    ],
)
def test_insufficient_memory_error_suggests_remedy(make_config, free, overrides, remedy):
    live_encoder_bytes = {"cache.prompts=true": 11 * GB, "cache.captions=true": 2 * GB}
    with pytest.raises(PoseAdapterError, match=remedy) as error:
        REQUIREMENTS.check(make_config(*overrides), free * GB, live_encoder_bytes)
    assert "cache.captions" not in str(error.value)
    REQUIREMENTS.check(make_config(*overrides), 20 * GB, live_encoder_bytes)


def test_oversized_encoders_raise():
    with pytest.raises(PoseAdapterError, match=r"backbone\.t5=false"):
        memory.check_encoders_fit(11 * GB, True, 10 * GB)


def test_estimates_precede_caching_and_match_disk_usage(train, tmp_path, caplog, monkeypatch):
    from poseadapter.training.caching import CachePlan

    fill, logs, sizes = CachePlan.fill, [], []
    monkeypatch.setattr(CachePlan, "fill", lambda *arguments: (logs.append(caplog.text), fill(*arguments)))
    monkeypatch.setattr(estimates, "GB", 1)
    train(tmp_path, "+model.width=256")
    assert "Training on cpu" in logs[0] and "Expected time: under 2 minutes" in logs[0]
    estimated_bytes = float(re.search(r"Expected disk: ([\d,.]+) GB", logs[0])[1].replace(",", ""))
    for directory in "checkpoints", "adapter":
        sizes += [path.stat().st_size for path in (tmp_path / directory).rglob("*") if path.is_file()]
    assert estimated_bytes == pytest.approx(sum(sizes), rel=0.03)


@pytest.mark.parametrize(
    ("seconds", "expected"), [(100, "under 2 minutes"), (5400, "90 minutes"), (20000, "5.6 hours")]
)
def test_format_duration_rounds(seconds, expected):
    assert estimates.format_duration(seconds).endswith(expected)


def test_the_size_counts_shared_parameters_once():
    layer = torch.nn.Linear(10, 10, bias=False)
    assert count_module_bytes([layer, torch.nn.Sequential(layer)]) == 400

"""Throughput optimizations of the training step, which must not change its result."""

import os
import signal
from copy import deepcopy

import pytest
import torch

from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import make_view
from poseadapter.training.muon import Muon
from poseadapter.training.objective import FlowObjective
from poseadapter.training.optimizer import Optimizer
from poseadapter.training.step import TrainStep


@pytest.fixture
def build_batch(read_rows, scenes):
    def build(pipe):
        config, data = read_rows(scenes, resolution=32)
        encoders, examples = Encoders(pipe, 16, torch.float32, torch.device("cpu")), list(map(make_view, data.rows[:2]))
        return encoders.build_batch(examples, list(map(encoders.fetch, examples)), config.objective), examples

    return build


def compute_gradients(objective, batch):
    return torch.autograd.grad(objective(batch).loss.sum(), list(objective.adapter.parameters()))


def test_merged_padding_matches_stock_text_gradients(make_pipe, build_batch):
    pipe = make_pipe(t5=False)
    objective = FlowObjective(pipe.transformer, pipe.pose_adapter.requires_grad_(), 3.0, False)
    batch, examples = build_batch(pipe)
    merged, length = compute_gradients(objective, batch), batch.text.tokens.shape[1]
    batch.text = pipe.backbone.text.encode_texts(pipe, [example.prompt for example in examples], 16)
    assert (length, batch.text.tokens.shape[1]) == (78, 93)
    torch.testing.assert_close(merged, compute_gradients(objective, batch), atol=1e-5, rtol=1e-3)


def test_device_clipping_and_skipping_match_torch_reference(make_config):
    torch.manual_seed(0)
    actual = torch.nn.Sequential(torch.nn.Linear(6, 4, bias=False), torch.nn.Linear(4, 3, bias=False))
    expected = deepcopy(actual)
    config = make_config("optim.muon=^0", "optim.warmup_steps=0", "optim.lr.adapter=0.1").optim
    optimizer = Optimizer({"adapter": dict(actual.named_parameters())}, config, 10)
    options = {"lr": 0.1, "weight_decay": 0.01}
    reference_optimizers = (
        Muon(expected[0].parameters(), **options),
        torch.optim.AdamW(expected[1].parameters(), **options),
    )
    for step, scale in enumerate([torch.nan, 5.0, torch.inf, 0.01, 2.0]):
        for actual_weight, expected_weight in zip(actual.parameters(), expected.parameters(), strict=True):
            actual_weight.grad = scale * torch.randn_like(actual_weight)
            expected_weight.grad = actual_weight.grad.clone()
        optimizer.step(step, optimizer.compute_gradient_norm())
        if torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0).isfinite():
            for reference_optimizer in reference_optimizers:
                reference_optimizer.step()
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=2e-3, rtol=0)


def test_deferred_step_results_are_all_logged(
    train, finished_run, tmp_path, monkeypatch, read_metric, read_weight_files
):
    original_call, events = TrainStep.__call__, []

    def record_step(self, batches, step, *rest):
        events.append(f"queue {step + 1}")
        if step == 0 and len(events) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        result = original_call(self, batches, step, *rest)
        return lambda: (events.append(f"read {step + 1}"), result())[1]

    monkeypatch.setattr(TrainStep, "__call__", record_step)
    overrides = ["log.every=100", "checkpoint.every=100"]
    assert train(tmp_path, *overrides).step == 3
    assert events == ["queue 1", "queue 2", "read 1", "queue 3", "read 2", "read 3"]
    train(tmp_path, *overrides)
    assert read_weight_files(tmp_path / "adapter") == read_weight_files(finished_run / "adapter")
    assert read_metric(tmp_path, "train/loss") == {4: read_metric(finished_run, "train/loss")[4]}

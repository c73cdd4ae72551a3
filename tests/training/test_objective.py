import math
from statistics import NormalDist

import pytest
import torch

from poseadapter.backbones.text import TextEmbeddings
from poseadapter.layout import Layout
from poseadapter.model import LayoutBatch
from poseadapter.training import memory
from poseadapter.training.objective import Batch, FlowObjective, compute_loss_means, sample_noise
from poseadapter.training.optimizer import Optimizer, compute_lr_factor

TOP_LEFT_OBJECT = {"caption": "a", "box": [0, 0, 0.5, 0.5], "azimuth": 30}
OVERLAPPING_OBJECT = {"caption": "a", "box": [0.25, 0.25, 0.75, 0.75]}


def make_batch(pipe, *objects):
    """Build a batch with one sample for each list of `objects`, on a 4 x 4 token grid."""
    torch.manual_seed(0)
    config, count = pipe.transformer.config, len(objects)
    width = config.pooled_projection_dim
    layouts = [Layout.parse({"prompt": "a", "objects": sample_objects}) for sample_objects in objects]
    return Batch(
        *torch.randn(2, count, config.in_channels, 8, 8),
        torch.linspace(0.3, 0.9, count),
        TextEmbeddings(torch.randn(count, 5, config.joint_attention_dim), torch.randn(count, width)),
        LayoutBatch.from_layouts(layouts, {"a": torch.randn(width)}, width),
    )


def make_objective(pipe, bf16=False):
    return FlowObjective(pipe.transformer, pipe.pose_adapter.requires_grad_(), 3.0, bf16)


def test_loss_matches_equations_7_and_8(tiny_pipe):
    batch = make_batch(tiny_pipe, [TOP_LEFT_OBJECT], [TOP_LEFT_OBJECT, OVERLAPPING_OBJECT], [{"caption": "a"}], [])
    captured = {}
    tiny_pipe.transformer.register_forward_hook(
        lambda _, args, kwargs, output: captured.update(kwargs, velocity=output[0]), with_kwargs=True
    )
    losses = make_objective(tiny_pipe)(batch)

    sigma = batch.t.view(-1, 1, 1, 1)
    torch.testing.assert_close(captured["hidden_states"], (1 - sigma) * batch.latents + sigma * batch.noise)
    torch.testing.assert_close(captured["timestep"], 1000 * batch.t)
    weights = torch.ones(4, 1, 8, 8, dtype=torch.float64)
    weights[:2, :, :4, :4] = weights[1, :, 2:6, 2:6] = 3
    squared_errors = (captured["velocity"].detach().double() - (batch.noise - batch.latents)) ** 2
    torch.testing.assert_close(losses.loss, (weights * squared_errors).mean((1, 2, 3)).float())
    inside = (weights == 3).expand_as(squared_errors)
    means = compute_loss_means(losses.compute_sums())
    assert means["loss_inside"] == pytest.approx(squared_errors[inside].mean().item(), rel=1e-5)
    assert means["loss_outside"] == pytest.approx(squared_errors[~inside].mean().item(), rel=1e-5)


@pytest.mark.parametrize("mean", [1.0, 0.0])
def test_sigma_is_logit_normal(make_config, mean):
    config = make_config(f"objective.logit_mean={mean}").objective
    noise, sigma = map(torch.stack, zip(*(sample_noise(seed, (4,), config) for seed in range(10_000)), strict=True))
    assert sigma.median().item() == pytest.approx(1 / (1 + math.exp(-mean)), abs=0.01)  # 0.731 in the paper
    for threshold in (0.05, 0.3, 0.8, 0.97):
        expected_fraction = NormalDist(mean).cdf(math.log(threshold / (1 - threshold)))
        assert (sigma < threshold).float().mean().item() == pytest.approx(expected_fraction, abs=0.015)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize("model", [{}, {"part_grid": 4}, {"local_stream": False}, {"global_stream": False}])
def test_every_trainable_weight_gets_a_gradient(make_pipe, model):
    pipe = make_pipe(adapter=model)
    objective = make_objective(pipe)
    weights = {name: w for group in objective.get_parameter_groups().values() for name, w in group.items()}
    assert len(weights) == len(list(pipe.pose_adapter.parameters()))

    objective(make_batch(pipe, [], [])).loss.sum().backward()  # DDP needs one even when everything is dropped
    assert [name for name, weight in weights.items() if weight.grad is None or not weight.grad.isfinite().all()] == []
    objective(make_batch(pipe, [TOP_LEFT_OBJECT, OVERLAPPING_OBJECT, {"caption": "a"}])).loss.sum().backward()
    assert [name for name, weight in weights.items() if not weight.grad.any()] == []
    assert all(weight.grad is None for weight in pipe.transformer.parameters())


def test_recomputing_blocks_changes_no_gradient(tiny_pipe):
    objective, batch = make_objective(tiny_pipe), make_batch(tiny_pipe, [TOP_LEFT_OBJECT, OVERLAPPING_OBJECT])
    passes, gradients = [], []
    for block in tiny_pipe.transformer.transformer_blocks:
        block.ff.register_forward_pre_hook(lambda *_: passes.append(None))
    for count in (0, 2):
        passes.clear()
        memory.set_gradient_checkpointing(tiny_pipe.transformer, count)
        gradients.append(torch.autograd.grad(objective(batch).loss.sum(), list(tiny_pipe.pose_adapter.parameters())))
        assert len(passes) == 3 + count
    assert all(map(torch.equal, *gradients, strict=True))


def test_the_schedule_warms_up_holds_and_decays(make_config):
    config = make_config("optim.warmup_steps=2", "optim.decay_fraction=0.4").optim
    assert [compute_lr_factor(step, 10, config) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_each_group_uses_its_learning_rate(tiny_pipe, make_config):
    """AdamW's first step moves a weight by the learning rate, whatever the size of its gradient."""
    objective, adapter = make_objective(tiny_pipe), tiny_pipe.pose_adapter
    optimizer = Optimizer(objective.get_parameter_groups(), make_config("optim.warmup_steps=0").optim, 10)
    for weight in adapter.parameters():
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
    optimizer.step(0, optimizer.compute_gradient_norm())
    assert optimizer.compute_gradient_norm().item() == pytest.approx(1.0, rel=1e-4)
    for name, rate in {"encoder": 3e-5, "scene": 3e-5, "projections": 1.5e-5, "gates": 1e-3}.items():
        for weight in getattr(adapter, name).parameters():
            torch.testing.assert_close(weight.data, torch.full_like(weight, -rate), rtol=1e-3, atol=0)


def test_muon_optimizes_only_matching_matrices(tiny_pipe, make_config):
    groups = make_objective(tiny_pipe).get_parameter_groups()
    _, muon = Optimizer(groups, make_config("optim.muon=projections").optim, 10).optimizers
    expected = {id(layer.weight) for block in tiny_pipe.pose_adapter.projections for layer in (block.to_k, block.to_v)}
    assert {id(weight) for group in muon.param_groups for weight in group["params"]} == expected
    with pytest.raises(ValueError, match="matches no matrix"):
        Optimizer(groups, make_config("optim.muon=nothing").optim, 10)

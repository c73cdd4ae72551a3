"""Fast mode: its number of function evaluations, and its approximation error."""

from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FlowMatchHeunDiscreteScheduler, UniPCMultistepScheduler
from PIL import Image

from poseadapter import PoseAdapterPipeline
from poseadapter.backbones.recipe import GuidanceConfig
from poseadapter.pipeline.conditioning import Branch
from poseadapter.pipeline.denoising import Step
from poseadapter.pipeline.fast import PassSchedule, extrapolate_velocity
from poseadapter.pipeline.guidance import Phase
from poseadapter.sampling import read_record

EXAMPLE = Path(__file__).parents[2] / "examples" / "four-toys.json"


def record_batch_sizes(pipe):
    """Return a list that records the batch size of each transformer pass of `pipe`."""
    rows = []
    layer = pipe.backbone.denoiser.list_injection_points(pipe.transformer)[0].attentions[0].to_q
    layer.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    return rows


@pytest.mark.parametrize("adapted", [True, False])
def test_fast_mode_respects_its_nfe_budget_and_can_be_disabled(
    make_pipe, family, single_object_layout, generate, adapted
):
    pipe = make_pipe(family=family)
    if not adapted:
        pipe.unload_pose_adapter()
    options = {"layout": single_object_layout, "width": 32, "height": 32, "max_sequence_length": 32}
    exact, rows = generate(pipe, **options), record_batch_sizes(pipe)
    for speedup, max_nfe in ({}, 20), ({"speedup": 4}, 12):
        pipe.enable_fast(**speedup)
        rows.clear()
        assert generate(pipe, num_inference_steps=28, **options).isfinite().all()
        assert max_nfe - 4 <= sum(rows) <= max_nfe
        if pipe.backbone.recipe.batches_branches:
            assert rows[0] == 2 and (sum(rows) < 12 or rows.count(1) == sum(rows) % 2)
        else:
            assert set(rows) == {1}
    pipe.disable_fast()
    assert torch.equal(generate(pipe, **options), exact)


@pytest.mark.parametrize("family", ["flux2"])
def test_pass_count_is_independent_of_the_batch_and_of_reference_images(make_pipe, family, generate):
    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    pipe.enable_fast()
    small, large = ({"objects": [{"caption": "a truck", "box": [0, 0, x, x], "azimuth": 30}]} for x in (0.2, 1))
    rows = record_batch_sizes(pipe)

    def count_passes(layout=small, seeds=(0,), **options):
        rows.clear()
        generate(
            pipe, seeds, layout=layout, num_inference_steps=28, width=128, height=128, max_sequence_length=32, **options
        )
        return len(rows)

    assert count_passes(guide_strength=0) == count_passes(guide_strength=0, image=Image.new("RGB", (64, 64))) == 18
    # The speedup is relative to a stock call with the same references.
    assert count_passes() == count_passes([small, large], (0, 1)) == 18


def test_schedule_starts_at_step_zero_and_respects_its_budget():
    for steps in range(1, 60):
        for rows in -1, 5, 9.9, 20, 45, 200:
            plan = PassSchedule.from_budget(steps, rows, True, boundaries=(0, steps // 4, steps // 4 + 1, steps))
            assert plan.conditional[0] == 0 and list(plan.conditional) == sorted(set(plan.conditional))
            assert plan.conditional[-1] < steps and set(plan.guided) <= set(plan.conditional)
            assert len(plan.conditional) >= min(5, steps)
            assert len(plan.conditional) + len(plan.guided) <= max(10, rows) or len(plan.conditional) == steps
    assert 14 in PassSchedule.from_budget(28, 10, True, boundaries=[14]).guided


def test_the_steps_after_a_long_guide_get_half_of_the_passes():
    assert PassSchedule.from_late_release(28, 18, True, 17) == ([0, 2, 5, 10, 17, 19, 22, 24, 26],) * 2
    for steps in range(6, 60):
        for rows, release in product((-1, 10, 45, 200), range(steps // 2 + 1, steps - 2)):
            pass_steps = PassSchedule.from_late_release(steps, rows, True, release).conditional
            assert pass_steps[0] == 0 and release in pass_steps and release < pass_steps[-1] < steps
            assert 2 * len(pass_steps) <= max(10, rows)


def test_the_correction_makes_a_linear_velocity_exact():
    """The first interval extrapolates from a single value, so this holds only if the next pass corrects its error."""
    sigmas = [1 - (step / 28) ** 2 for step in range(29)]

    def predict(x_t, step, branches):
        conditional = torch.tensor(3 - 5 * step.sigma)
        return {Branch.LAYOUT: conditional, Branch.UNCONDITIONAL: conditional - 2 * step.sigma}

    config = SimpleNamespace(guidance=GuidanceConfig(2.0), layout_guidance_scale=None)
    phase = Phase((Branch.UNCONDITIONAL, Branch.LAYOUT), uses_guide=False)
    predictor = SimpleNamespace(config=config, predict=predict, get_phase=lambda _: phase)

    def integrate_velocity(scheduler):
        velocity = extrapolate_velocity(predictor, plan, scheduler)
        steps = [Step(index, 28, *pair, None, None) for index, pair in enumerate(pairwise(sigmas))]
        return sum((step.next_sigma - step.sigma) * float(velocity(None, step)) for step in steps)

    euler = sum((next_sigma - sigma) * (3 - 3 * sigma) for sigma, next_sigma in pairwise(sigmas))
    plan = PassSchedule.from_budget(28, 10, True)
    assert integrate_velocity(FlowMatchEulerDiscreteScheduler()) == pytest.approx(euler, abs=1e-5)
    assert integrate_velocity(FlowMatchHeunDiscreteScheduler()) != pytest.approx(euler, abs=1e-4)


@pytest.mark.parametrize(("speedup", "reduced_steps"), [(2.5, 10), (4, 6)])
def test_fast_mode_has_lower_error_than_fewer_steps_at_equal_cost(demo_pipe, generate, speedup, reduced_steps):
    fast = PoseAdapterPipeline.from_pipe(demo_pipe)
    fast.enable_fast(speedup)
    options = {"layout": EXAMPLE, "guidance_scale": 1.5, "output_type": "pt"}
    exact = generate(demo_pipe, num_inference_steps=28, **options)
    runs = (fast, 28), (demo_pipe, reduced_steps)
    errors = [(generate(pipe, num_inference_steps=steps, **options) - exact).norm() for pipe, steps in runs]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [
        (None, {"layout_guidance_scale": 3, "control_guidance_start": 0.1, "control_guidance_end": 0.5}),
        (None, {"guidance_scale": 1, "guide_strength": 0.3, "guide_area": "canvas"}),
        (None, {"skip_guidance_layers": [1], "skip_layer_guidance_scale": 0.2, "skip_layer_guidance_stop": 0.4}),
        (FlowMatchHeunDiscreteScheduler(shift=3), {}),
        (UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3), {}),
    ],
)
def test_error_is_bounded_with_other_options_and_schedulers(demo_pipe, generate, scheduler, options):
    pipe = PoseAdapterPipeline.from_pipe(demo_pipe, **({"scheduler": scheduler} if scheduler else {}))
    options = {"layout": EXAMPLE, "guidance_scale": 1.5, "num_inference_steps": 16, "output_type": "pt"} | options
    exact = generate(pipe, **options)
    pipe.enable_fast()
    assert 0 < (generate(pipe, **options) - exact).abs().mean() < 0.02


def test_a_png_records_the_speedup_and_fast_overrides_it(cli, tmp_path):
    first = cli("sample", EXAMPLE, "--speedup", 4, "--steps", 20, "--out", tmp_path).stdout.strip()
    repeated, default_speedup = (
        cli("sample", first, *flags, "--out", tmp_path).stdout.strip() for flags in ([], ["--fast"])
    )
    assert Path(first).read_bytes() == Path(repeated).read_bytes()
    assert [read_record(path).options.speedup for path in (first, default_speedup)] == [4, 2.5]


def test_format_1_fast_png_regenerates_with_the_current_schedule(cli, tmp_path):
    def read_pixels(path):
        return np.asarray(Image.open(path), float)

    format_1_png = Path(__file__).with_name("format1_fast.png")
    repeated = cli("sample", format_1_png, "--device", "cpu", "--out", tmp_path).stdout.strip()
    repeated_twice = cli("sample", repeated, "--device", "cpu", "--out", tmp_path).stdout.strip()
    original, record = read_record(format_1_png), read_record(repeated)
    assert (record.layout, record.settings.seed) == (original.layout, original.settings.seed) and record.options.fast
    assert np.abs(read_pixels(format_1_png) - read_pixels(repeated)).mean() < 0.02 * 255
    assert np.array_equal(read_pixels(repeated), read_pixels(repeated_twice))

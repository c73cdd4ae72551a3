"""The manual's "Add a family": one new file, and one line in the registry."""

from pathlib import Path

import pytest
import torch
from diffusers import FluxPipeline
from PIL import Image

from poseadapter import PoseAdapterModel, PoseAdapterPipeline, apply_layout, backbones
from poseadapter.backbones.families import FAMILIES, Family
from poseadapter.bench.models import build_random_adapter


@pytest.fixture
def model_directory(monkeypatch, miniature):
    monkeypatch.setattr(backbones, "__path__", [*backbones.__path__, str(Path(__file__).with_name("fourth_family"))])
    monkeypatch.setitem(FAMILIES, "flux1", Family("FLUX.1 schnell", "flux1", ("FluxTransformer2DModel",)))
    return miniature("flux1")


@pytest.fixture
def pipes(model_directory):
    return [
        pipeline_class.from_pretrained(model_directory, dtype=torch.float32)
        for pipeline_class in (PoseAdapterPipeline, FluxPipeline)
    ]


@pytest.mark.parametrize("options", [{"output_type": "pt"}, {"true_cfg_scale": 3.0, "negative_prompt": "a dog"}])
def test_untrained_adapter_matches_the_stock_pipeline(
    pipes, three_object_layout, generate, assert_images_equal, options
):
    (pipe, stock), options = pipes, options | {"width": 96, "height": 48, "max_sequence_length": 64}
    pipe.load_pose_adapter(PoseAdapterModel.from_transformer(pipe.transformer))
    assert isinstance(pipe, FluxPipeline)
    assert_images_equal(
        generate(pipe, layout=three_object_layout, **options),
        generate(stock, prompt=three_object_layout.full_prompt, **options),
    )


@pytest.mark.parametrize("config", [None, {}, {"field_width": 16}], ids=["regions", "paper", "field"])
def test_each_control_mode_matches_apply_layout(pipes, three_object_layout, generate, assert_images_equal, config):
    pipe, stock = pipes
    call = {"prompt": three_object_layout.full_prompt, "width": 64, "height": 64, "max_sequence_length": 64}
    if config is not None:
        pipe.load_pose_adapter(build_random_adapter(pipe.transformer, **config))
    with apply_layout(stock, three_object_layout, adapter=pipe.pose_adapter):
        conditioned = generate(stock, **call)
    assert_images_equal(generate(pipe, layout=three_object_layout, guide_strength=0, **call), conditioned)
    assert (conditioned - generate(stock, **call)).abs().max() > 0.01


@pytest.mark.slow
def test_train_and_sample_commands_support_the_family(model_directory, cli, single_object_layout, tmp_path):
    settings = f"backbone.name={model_directory}", "backbone.allow_distilled=true", f"output_dir={tmp_path / 'run'}"
    size_settings = "data.synthetic=4", "data.resolution=64", "train.steps=1", "validation.every=0", "log.trackers=[]"
    assert cli("train", "experiment=debug", *settings, *size_settings).exit_code == 0
    single_object_layout.save(tmp_path / "a.json")
    for flags in [], ["--adapter", tmp_path / "run"]:
        result = cli("sample", tmp_path / "a.json", "--model", model_directory, *flags, "--out", tmp_path)
        assert Image.open(result.stdout.strip()).size == (64, 64)

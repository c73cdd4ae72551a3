"""The trainer on each family's real classes, at a tiny size."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

from poseadapter import PoseAdapterPipeline
from poseadapter.backbones.families import FAMILIES, load_training_support
from poseadapter.errors import PoseAdapterError
from poseadapter.training.caching import CacheKeys, CachePlan
from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import iter_views

TEXT_LENGTH = 160
LAYOUT = {"objects": [{"caption": "a red truck", "box": [0.1, 0.2, 0.7, 0.9], "azimuth": 90}]}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def train_family(train, save_family_model, family):
    return lambda directory, *overrides: train(
        directory, f"backbone.name={save_family_model(family)}", "backbone.max_sequence_length=48", *overrides
    )


def encode_stock_text(stock, family, prompts):
    if family == "sd3":
        return stock.encode_prompt(prompts, None, None, max_sequence_length=TEXT_LENGTH)[0]
    options = {"do_classifier_free_guidance": False} if family == "z-image" else {}
    return stock.encode_prompt(list(prompts), max_sequence_length=TEXT_LENGTH, **options)[0]


def encode_stock_latents(stock, family, pixels):
    if family == "flux2":
        return stock._encode_vae_image(pixels, None)
    return (stock.vae.encode(pixels).latent_dist.mean - stock.vae.config.shift_factor) * stock.vae.config.scaling_factor


@torch.no_grad()
def test_cached_and_live_encodings_match_stock_pipeline(family, save_family_model, read_rows, scenes, tmp_path):
    stock = DiffusionPipeline.from_pretrained(save_family_model(family))
    config, data = read_rows(scenes, resolution=32)
    views = list(iter_views(data.rows))
    examples = [views[0], views[3], views[4]._replace(prompt="")]
    text = list(encode_stock_text(stock, family, [example.prompt for example in examples]))
    latents = encode_stock_latents(
        stock, family, torch.stack([example.load_pixels() for example in examples]) / 127.5 - 1
    )

    pipe = PoseAdapterPipeline.from_pretrained(save_family_model(family))
    caption = pipe.encode_captions([examples[0].items[0].caption])[0]
    encoders = Encoders(pipe, TEXT_LENGTH, torch.float32, torch.device("cpu"))
    for cached in False, True:
        if cached:
            CachePlan(encoders, CacheKeys.from_views(views), tmp_path, config.cache).fill()
            pipe.vae = pipe.text_encoder = None
        batch = encoders.build_batch(examples, list(map(encoders.fetch, examples)), config.objective)
        actual = [row.tokens[0] for row in batch.text.split_rows()], batch.latents, batch.layouts.captions[0, 0]
        torch.testing.assert_close(actual, (text, latents, caption), atol=2e-4, rtol=1e-3)


def test_a_run_with_a_lora_resumes_validates_and_generates(
    train_family, family, save_family_model, tmp_path, read_weight_files
):
    overrides = ["backbone.lora.rank=2", "optim.lr.lora=0.1", "train.gradient_checkpointing=0.5"]
    uninterrupted = train_family(tmp_path / "uninterrupted", *overrides, "train.steps=3").output_directory
    train_family(tmp_path / "resumed", *overrides, "train.steps=2")
    validation_overrides = ["validation.every=3", "validation.rows=2", "validation.pictures=1"]
    assert read_weight_files(
        train_family(tmp_path / "resumed", *overrides, *validation_overrides, "train.steps=3").output_directory
    ) == read_weight_files(uninterrupted)
    assert len(list(tmp_path.glob("resumed/validation/*.png"))) == 1

    pipe = PoseAdapterPipeline.from_pretrained(save_family_model(family))
    pipe.load_pose_adapter(uninterrupted)

    def generate(**options):
        options |= {"num_inference_steps": 2, "output_type": "np", "generator": torch.Generator().manual_seed(0)}
        return pipe(layout=LAYOUT, **options).images

    image = generate()
    assert not np.allclose(image, generate(adapter_scale=0), atol=1e-4)
    for name, weight in pipe.transformer.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    assert not np.allclose(image, generate(), atol=1e-4)


@pytest.mark.slow
def test_compiled_uncached_run_matches_default_losses(train_family, tmp_path, read_metric, monkeypatch):
    train_family(tmp_path / "plain", "train.steps=3")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    live_overrides = ["cache.latents=false", "cache.captions=false", "cache.prompts=false", "data.workers=2"]
    train_family(
        tmp_path / "other", "train.steps=3", "train.compile=true", "train.gradient_checkpointing=0.5", *live_overrides
    )
    for name in "train/loss", "train/gradient_norm":
        assert read_metric(tmp_path / "other", name) == pytest.approx(read_metric(tmp_path / "plain", name), rel=1e-3)


def test_families_with_same_encoder_use_separate_caches(save_family_model, read_rows, scenes, tmp_path):
    config, data = read_rows(scenes, "cache.latents=false", resolution=32)
    klein, z_image = (PoseAdapterPipeline.from_pretrained(save_family_model(name)) for name in ("flux2", "z-image"))
    z_image.text_encoder, z_image.tokenizer = klein.text_encoder, klein.tokenizer
    for pipe in klein, z_image:
        encoders = Encoders(pipe, 48, torch.float32, torch.device("cpu"))
        CachePlan(encoders, CacheKeys.from_views(iter_views(data.rows[:1])), tmp_path, config.cache).fill()
    assert len(list(tmp_path.glob("prompts-*"))) == len(list(tmp_path.glob("captions-*"))) == 2


@pytest.mark.parametrize(("family", "name"), [("flux2", "klein"), ("z-image", "Z-Image-Turbo"), ("sd3", "large-turbo")])
def test_distilled_backbone_requires_allow_distilled(train, save_family_model, tmp_path, family, name):
    directory = shutil.copytree(save_family_model(family), tmp_path / name)
    index = json.loads((directory / "model_index.json").read_text())
    index["is_distilled"] = True if family == "flux2" else None  # other families are detected by name
    (directory / "model_index.json").write_text(json.dumps(index))
    overrides = [f"backbone.name={directory}", "train.steps=1", "backbone.max_sequence_length=48"]
    with pytest.raises(PoseAdapterError, match=r"is distilled.*base model"):
        train(tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", *overrides, "backbone.allow_distilled=true").step == 1
    recorded = json.loads((tmp_path / "run/.poseadapter.json").read_text())
    assert json.dumps(list(load_training_support(family).lora_targets)) in json.dumps(recorded)

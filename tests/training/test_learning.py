"""Convergence tests: runs that are long enough to learn layout control."""

import numpy as np
import pytest
import torch
from PIL import Image

from poseadapter import Layout, PoseAdapterPipeline
from poseadapter.backbones.families import FAMILIES
from poseadapter.cli.train import train
from poseadapter.data.dataset import write_rows
from poseadapter.data.synthetic import random_layout, write_dataset
from poseadapter.demo.miniature import build_miniature
from poseadapter.model.codec import PatchCodec

pytestmark = pytest.mark.slow


def sample_block_scene(rng):
    """Sample a block on a 4 x 4 grid, which is red if it faces the camera and blue if it faces away."""
    x, y, azimuth = *rng.integers(3, size=2).tolist(), rng.choice([0, 180]) + rng.uniform(-45, 45)
    image = Image.new("RGB", (64, 64))
    image.paste("red" if azimuth < 90 else "blue", (16 * x, 16 * y, 16 * x + 32, 16 * y + 32))
    item = {"caption": "a truck", "box": [x / 4, y / 4, x / 4 + 0.5, y / 4 + 0.5], "azimuth": azimuth}
    return Layout.parse({"objects": [item]}), image


def build_averaging_codec():
    codec = PatchCodec(latent_channels=3, width=4, layers=0).requires_grad_(False)
    codec.encoder.weight.copy_(torch.eye(3)[:, :, None, None] / 64)
    codec.inverse[0].weight.copy_(torch.eye(3).repeat_interleave(64, dim=0)[:, :, None, None])
    codec.encoder.bias.zero_()
    codec.inverse[0].bias.zero_()
    return codec


def write_blocks(directory, rng, count):
    rows = []
    for index in range(count):
        layout, image = sample_block_scene(rng)
        image.save(directory / f"{index}.png")
        rows.append(layout.replace(file_name=f"{index}.png", meta={"group": index + 1}))
    write_rows(directory, rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_boxes_and_front_from_back(make_overrides, save_family_model, tmp_path, family):
    """A random VAE cannot decode images, so each result is classified by its nearest scene in latent space."""
    rng = np.random.default_rng(0)
    write_blocks(tmp_path, rng, 96)
    overrides = [f"backbone.name={save_family_model(family)}", f"data.root={tmp_path}", "data.resolution=64"]
    overrides += ["backbone.train=true", "backbone.t5=false", "data.flip=false", "checkpoint.every=1000"]
    overrides += ["train.steps=200", "train.batch_size=8", "train.micro_batch=8", "optim.decay_fraction=0.5"]
    overrides += [f"optim.lr.{group}=5e-3" for group in ("encoder", "adapter", "backbone")]
    adapter = train(make_overrides(tmp_path / "run", *overrides, "model.gate_init=1", "log.every=100")).output_directory
    pipe = PoseAdapterPipeline.from_pretrained(save_family_model(family))
    pipe.load_pose_adapter(adapter)

    unique_scenes = {
        image.tobytes(): (layout, image) for layout, image in (sample_block_scene(rng) for _ in range(200))
    }
    layouts, images = zip(*unique_scenes.values(), strict=True)
    assert len(layouts) == 18  # nine positions, from the front and from the back
    with torch.no_grad():
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        expected = pipe.backbone.latents.to_output_latents(
            pipe.vae, pipe.backbone.latents.encode_images(pipe.vae, pixels)
        )

    def compute_accuracy(**options):
        """A model narrower than its latents cannot remove all the noise, so eight results are averaged."""
        options |= {"num_inference_steps": 4, "guidance_scale": 2, "generator": torch.Generator().manual_seed(0)}
        latents = pipe(layout=layouts, num_images_per_prompt=8, output_type="latent", **options).images
        distances = torch.cdist(latents.reshape(18, 8, -1).mean(1), expected.flatten(1))
        return (distances.argmin(1) == torch.arange(18)).float().mean()

    assert compute_accuracy() > 0.8 and compute_accuracy(adapter_scale=0) < 0.3


def test_toy_run_generalizes_to_unseen_layouts_and_logs_layout_gap(tmp_path, read_metric):
    rng = np.random.default_rng(0)
    write_blocks(tmp_path, rng, 200)
    build_miniature(build_averaging_codec(), heads=1, blocks=2).save_pretrained(tmp_path / "toy")
    run = tmp_path / "run"
    overrides = {"data.root": tmp_path, "backbone.name": tmp_path / "toy", "output_dir": run, "backbone.train": "true"}
    overrides |= {"data.resolution": 64, "train.steps": 300, "train.batch_size": 16, "train.micro_batch": 16}
    overrides |= {f"optim.lr.{group}": 3e-3 for group in ("encoder", "adapter", "gates", "backbone")}
    overrides |= {"optim.warmup_steps": 10, "optim.decay_fraction": 0.5, "+model.scene_layers": 1, "device": "cpu"}
    overrides |= {"validation.holdout": 0.1, "validation.pictures": 0, "log.trackers": [], "data.workers": 0}
    train([f"{key}={value}" for key, value in overrides.items()])

    gaps = read_metric(run, "validation/layout_gap")
    assert gaps[0] == 0 and gaps[300] > 0.1
    assert read_metric(run, "train/gate")[300] > 0.02
    pipe = PoseAdapterPipeline.from_pretrained(tmp_path / "toy")
    pipe.load_pose_adapter(run / "adapter")
    layouts, reference_images = zip(*(sample_block_scene(rng) for _ in range(16)), strict=True)
    images = pipe(layout=layouts, generator=torch.Generator().manual_seed(0)).images
    generated, expected = np.stack(images) > 127, np.stack(reference_images) > 127
    assert (generated & expected).sum() / (generated | expected).sum() > 0.8  # IoU over position and colour


def test_fine_tuning_the_demo_on_a_new_style_lowers_the_held_out_loss(tmp_path, read_metric):
    dusk = write_dataset(tmp_path / "dusk", 500, seed=77, style="dusk")
    run = tmp_path / "run"
    overrides = ["experiment=finetune", "init_from=demo", "backbone.lora.rank=8", "train.steps=40", "device=cpu"]
    overrides += ["optim.warmup_steps=5", "optim.lr.lora=1e-3", "validation.pictures=0", "log.trackers=[]"]
    train([*overrides, f"data.root={dusk}", f"output_dir={run}"])
    losses = read_metric(run, "validation/loss")
    assert losses[40] < losses[0]

    pipe = PoseAdapterPipeline.from_pretrained("demo")
    pipe.load_pose_adapter(run / "adapter")

    def generate():
        return pipe(layout=random_layout(78, 0), generator=torch.Generator().manual_seed(0), output_type="np").images

    with_lora = generate()
    for name, weight in pipe.transformer.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    assert np.abs(with_lora - generate()).mean() > 1e-3

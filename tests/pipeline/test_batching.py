"""Generating many images at once."""

import numpy as np
import torch
from accelerate import cpu_offload
from PIL import Image

from poseadapter import Layout
from poseadapter.sampling import Settings, batching, draw, generate_images


def test_batched_images_match_single_calls_in_order(tiny_pipe, single_object_layout, three_object_layout, monkeypatch):
    layouts = [single_object_layout, three_object_layout, single_object_layout, single_object_layout.replace(aspect=4)]
    jobs = [(layout, Settings(seed=seed, steps=2)) for seed, layout in enumerate(layouts)]
    expected, batch_sizes = [draw(tiny_pipe, *job) for job in jobs], []
    monkeypatch.setattr(batching, "estimate_batch_size", lambda *_: 2)
    tiny_pipe.vae.decoder.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    for actual, image in zip(generate_images(tiny_pipe, jobs), expected, strict=True):
        assert np.abs(np.asarray(actual, int) - np.asarray(image)).max() <= 1
    assert batch_sizes == [2, 1, 1]


def test_latents_apply_to_each_image_at_any_batch_size(tiny_pipe, single_object_layout, monkeypatch):
    shape = 1, tiny_pipe.transformer.config.in_channels, 8, 8
    options = {"latents": torch.randn(shape, generator=torch.Generator().manual_seed(0)), "width": 64, "height": 64}
    job = single_object_layout, Settings(steps=1)
    monkeypatch.setattr(batching, "estimate_batch_size", lambda *_: 2)
    assert list(generate_images(tiny_pipe, [job, job], **options)) == [draw(tiny_pipe, *job, **options)] * 2


def test_offloaded_job_encodes_every_text_before_denoising(tiny_pipe):
    events = []
    for name in "text_encoder_3", "transformer":
        getattr(tiny_pipe, name).register_forward_hook(lambda *_, name=name: events.append(name))
    for model in (component for component in tiny_pipe.components.values() if isinstance(component, torch.nn.Module)):
        cpu_offload(model, torch.device("cpu"))
    jobs = [(Layout.parse({"objects": [{"caption": caption}]}), Settings(steps=1)) for caption in ("a dog", "a boat")]
    assert len(list(generate_images(tiny_pipe, jobs))) == 2
    assert events == ["text_encoder_3"] * 3 + ["transformer"] * 2


def test_contact_sheet_has_every_image_with_a_label(cli, single_object_layout, tmp_path):
    single_object_layout.save(tmp_path / "truck.json")
    options = "--num-images", 2, "--steps", 1, "--contact-sheet", "--out", tmp_path
    *paths, sheet_path = cli("sample", tmp_path / "truck.json", *options).stdout.split()
    sheet = np.asarray(Image.open(sheet_path))
    for index, path in enumerate(paths):
        cell = sheet[:, 132 * index :][:, :128]
        assert np.array_equal(cell[:128], np.asarray(Image.open(path))) and cell[128:].min() < 100
    assert len(paths) == 2 and not np.array_equal(sheet[128:, :128], sheet[128:, 132:])

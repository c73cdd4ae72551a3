"""The ControlNet route and batched generation on the mock CUDA device."""

from collections import Counter

import numpy as np
import pytest
import torch

from poseadapter import Layout
from poseadapter.bench.models import build_random_controlnet, build_random_pipeline
from poseadapter.devices import count_module_bytes
from poseadapter.sampling import Settings, batching, draw, generate_images


def make_layout(name):
    boxes = [0, 0.2, 0.6, 1], [0.4, 0, 1, 0.6]
    return Layout.parse({"objects": [{"caption": f"a {name} {box[0]}", "box": box, "azimuth": 40} for box in boxes]})


@pytest.fixture
def pipe(tiny_pipe):
    tiny_pipe.unload_pose_adapter()
    tiny_pipe.register_to_config(call_defaults={"resolution": 32, "max_sequence_length": 16})
    tiny_pipe.load_controlnet(build_random_controlnet(tiny_pipe.transformer))
    return tiny_pipe


def test_image_matches_the_cpu_with_no_per_step_syncs(pipe, gpus):
    layout, sync_counts = make_layout("dog"), []
    expected = np.asarray(draw(pipe, layout, Settings(steps=3)), int)
    assert np.abs(np.asarray(draw(pipe.to("cuda"), layout, Settings(steps=3))) - expected).max() <= 1
    for steps in 3, 7:
        gpus.sync_counts.clear()
        draw(pipe, layout, Settings(steps=steps))
        sync_counts.append(dict(gpus.sync_counts))
    assert sync_counts[0] == sync_counts[1]
    assert pipe.controlnet.device.type == "cuda" and pipe.to("cpu").controlnet.device.type == "cpu"


def test_offloaded_job_moves_a_fraction_of_the_stock_pipelines_bytes(pipe, gpus, monkeypatch):
    """The stock pipeline moves every model to the GPU once per image. Sizes are those of SD3.5 Medium."""
    full = build_random_pipeline("full", device="meta")
    full_models = full.components | {"controlnet": build_random_controlnet(full.transformer)}
    models = pipe.components | {"controlnet": pipe.controlnet}
    names = {model: name for name, model in models.items() if isinstance(model, torch.nn.Module)}
    sizes, transfer_counts = {name: count_module_bytes([full_models[name]]) for name in names.values()}, Counter()
    move_module = torch.nn.Module.to

    def record_transfer(model, *args, **kwargs):
        was_on_cpu = model in names and model.device.type == "cpu"
        move_module(model, *args, **kwargs)
        if was_on_cpu and model.device.type == "cuda":
            transfer_counts[names[model]] += 1
        return model

    monkeypatch.setattr(torch.nn.Module, "to", record_transfer)
    monkeypatch.setattr(batching, "estimate_batch_size", lambda *_: 4)
    pipe.enable_model_cpu_offload(device="cuda")
    jobs = [(make_layout(index), Settings(steps=1, controlnet_end=1)) for index in range(16)]
    assert len(list(generate_images(pipe, jobs))) == 16
    assert (transfer_counts["text_encoder_3"], transfer_counts["transformer"], transfer_counts["controlnet"]) == (
        1,
        4,
        4,
    )
    fraction = sum(sizes[name] * count for name, count in transfer_counts.items()) / (16 * sum(sizes.values()))
    print(f"Bytes moved, relative to the stock pipeline: {fraction:.3f}")
    assert fraction <= 0.25

"""`/api/check` rejects exactly the requests that generation rejects, and the settings reach the pipeline."""

import base64
import io

import pytest
import torch
from diffusers import SD3ControlNetModel
from PIL import Image

from poseadapter import Layout
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.io.images import encode_png
from poseadapter.sampling import Settings, draw

TRUCK = {"caption": "a red truck", "box": [0.1, 0.3, 0.7, 0.8], "azimuth": 45}
LAYOUT = {"objects": [TRUCK], "background": "on grass", "width": 64, "height": 64}
LONG_TEXT = "a b " * 2400
FAMILIES = ["sd3", "flux2", "z-image"]


def upload_image(studio, size):
    content = base64.b64encode(encode_png(Image.new("RGB", size, "red"))).decode()
    return studio.client.post("/api/uploads", json={"name": "photo.png", "content": content}).json()


@pytest.mark.parametrize("family", FAMILIES)
def test_check_agrees_with_generate(start_studio, make_pipe, family):
    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    studio = start_studio(pipe)
    photo, small_photo, thin_photo = (upload_image(studio, size) for size in ((64, 64), (8, 8), (64, 640)))
    cases = [
        ({"layout": {}}, FAMILIES),
        ({"layout": LAYOUT | {"width": 63}}, FAMILIES),
        ({"adapter_scale": 0.5}, FAMILIES),
        ({"controlnet_end": 0}, FAMILIES),
        ({"layout": LAYOUT | {"objects": [TRUCK | {"image": photo}]}}, ["sd3", "z-image"]),
        ({"layout": LAYOUT | {"objects": [TRUCK | {"image": small_photo}]}}, FAMILIES),
        ({"layout": LAYOUT | {"objects": [TRUCK | {"image": thin_photo}]}}, FAMILIES),
        ({"guide": small_photo}, []),
        ({"layout": LAYOUT | {"width": 32, "height": 32}, "guide": photo}, []),
        ({"max_sequence_length": 0}, ["flux2", "z-image"]),
        ({"max_sequence_length": 1}, []),
        ({"max_sequence_length": 600}, ["sd3"]),
        ({"layout": LAYOUT | {"background": LONG_TEXT}, "max_sequence_length": 16}, []),
    ]
    if family != "flux2":  # it has no limit, and would be slow
        cases += [
            ({"layout": LAYOUT | {"background": LONG_TEXT}}, FAMILIES),
            ({"layout": LAYOUT | {"objects": [TRUCK | {"caption": LONG_TEXT}]}}, FAMILIES),
            ({"negative_prompt": LONG_TEXT, "guidance_scale": 2}, FAMILIES),
        ]
    for fields, rejecting_families in cases:
        body = {"layout": LAYOUT, "steps": 1, "guidance_scale": 1} | fields
        checked, generated = (studio.client.post(f"/api/{name}", json=body) for name in ("check", "generate"))
        expected_status = 422 if family in rejecting_families else 200
        assert (checked.status_code, generated.status_code) == (expected_status,) * 2, f"{fields!s:.200}"
        if expected_status == 422:
            assert checked.json() == generated.json() and str(studio.output_directory) not in checked.text


def test_settings_reach_pipeline(start_studio, make_pipe):
    studio, images = start_studio(make_pipe()), set()
    for settings in {}, {"regions": True}, {"max_sequence_length": 8}:
        settings |= {"steps": 2, "guidance_scale": 2}
        response = studio.client.post("/api/generate", json={"layout": LAYOUT} | settings)
        images.add(pixels := Image.open(io.BytesIO(response.content)).tobytes())
        assert pixels == draw(studio.pipe, Layout.parse(LAYOUT), Settings(**settings)).tobytes()
    assert len(images) == 3
    result = studio.client.post("/api/check", json={"layout": LAYOUT, "regions": True, "controlnet_end": "0.5"}).json()
    assert result["control"] == "the adapter and regional attention" and result["settings"]["controlnet_end"] == 0.5


def test_controlnet_end_and_progress_across_draft(start_studio, make_pipe):
    pipe = make_pipe()
    pipe.unload_pose_adapter()
    pipe.register_to_config(call_defaults={"resolution": 32, "max_sequence_length": 16})
    controlnet = SD3ControlNetModel.from_config(pipe.transformer.config, num_layers=2)
    pipe.load_controlnet(init_random_weights(controlnet, torch.float32))
    studio, progress = start_studio(pipe), []
    settings = {"steps": 2, "guidance_scale": 1, "guide_strength": 0.5, "controlnet_end": 1}

    def record_progress(*_):
        progress.append(studio.service.jobs.get_job("draft").progress)

    with pipe.transformer.register_forward_pre_hook(record_progress):
        response = studio.client.post("/api/generate?job=draft", json={"layout": LAYOUT} | settings)
    assert sorted(set(progress)) == [0, 0.25, 0.75]  # the draft replaces the first step of the second loop
    pixels = Image.open(io.BytesIO(response.content)).tobytes()
    assert pixels == draw(pipe, Layout.parse(LAYOUT), Settings(**settings)).tobytes()
    assert pixels != draw(pipe, Layout.parse(LAYOUT), Settings(**settings | {"controlnet_end": 0.4})).tobytes()

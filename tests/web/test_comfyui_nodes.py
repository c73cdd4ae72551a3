"""The ComfyUI nodes against the real server, with a mock of ComfyUI's own modules."""

import ast
import asyncio
import base64
import importlib
import json
import math
import socket
import sys
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import httpx
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from poseadapter import Layout
from poseadapter.sampling import Settings, draw

PACK_DIRECTORY = Path(__file__).parents[2] / "comfyui"
TRUCK = {"caption": "a red truck", "box": [0.1, 0.3, 0.7, 0.8], "azimuth": 45}
LAYOUT = {"objects": [TRUCK], "background": "on grass"}


class MockInterrupt(BaseException):
    pass


@pytest.fixture
def comfy(monkeypatch):
    """The mock of ComfyUI, with the pack's node classes as `nodes`."""
    mock = MagicMock()
    mock.ComfyExtension = mock.io.ComfyNode = object
    mock.io.NodeOutput = lambda *outputs: outputs
    for name in "comfy", "comfy.model_management", "comfy.utils", "comfy_api", "comfy_api.latest":
        monkeypatch.setitem(sys.modules, name, mock)
    pack = importlib.import_module("comfyui")
    node_list = asyncio.run(asyncio.run(pack.comfy_entrypoint()).get_node_list())
    mock.nodes = SimpleNamespace(**{node.__name__: node for node in node_list})
    yield mock
    for name in [name for name in sys.modules if name.partition(".")[0] == "comfyui"]:
        del sys.modules[name]


def create_layout(comfy, data=LAYOUT):
    return comfy.nodes.LayoutNode.execute(json.dumps(data))[0]


def get_port(studio):
    return httpx.URL(studio.url).port


def to_pixels(images):
    """Quantize a batch of one as ComfyUI's SaveImage does, by truncation."""
    (image,) = images
    return (255 * image.numpy()).astype(np.uint8)


def test_generate_equals_library(comfy, studio):
    defaults = dict.fromkeys(["guidance_scale", "guide_strength", "controlnet_end", "max_sequence_length"], -1)
    settings = {"seed": 2**63 - 1, "steps": 2}
    overrides = {"guidance_scale": 2.5, "negative_prompt": "a blue dog", "adapter_scale": 0.5}
    for widgets, expected_settings in ({}, {}), (overrides | {"regions": "on"}, overrides | {"regions": True}):
        image, _ = comfy.nodes.GenerateNode.execute(
            create_layout(comfy), get_port(studio), **defaults | settings | widgets
        )
        expected = draw(studio.pipe, Layout.parse(LAYOUT), Settings(**settings, **expected_settings))
        assert image.dtype == torch.float32 and np.array_equal(to_pixels(image), expected)


def test_photo_mesh_and_guide_equal_local_files(comfy, start_studio, make_pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    studio = start_studio(make_pipe(family="flux2"))
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("photo.png")
    trimesh.creation.cone(1, 2).export("cone.glb")
    image, mesh = (
        torch.from_numpy(pixels / 255).float()[None],
        SimpleNamespace(format="glb", get_bytes=Path("cone.glb").read_bytes),
    )
    item = TRUCK | {"mesh": {"file": "cone.glb", "front": "+x"}}
    original = create_layout(comfy, {"objects": [TRUCK, item]})
    (layout,) = comfy.nodes.AttachNode.execute(original, 2, image, mesh)
    local_layout, settings = (
        Layout.parse({"objects": [TRUCK, item | {"image": "photo.png"}]}),
        {"steps": 1, "guidance_scale": 1},
    )
    for guide, guide_path in (None, None), (image, "photo.png"):
        result, _ = comfy.nodes.GenerateNode.execute(layout, get_port(studio), guide, **settings)
        assert np.array_equal(
            to_pixels(result), draw(studio.pipe, local_layout, Settings(**settings, guide=guide_path))
        )
    with pytest.raises(RuntimeError, match=r'"cone\.glb" is not uploaded'):
        comfy.nodes.GenerateNode.execute(original, get_port(studio))
    with pytest.raises(ValueError, match="no object 3"):
        comfy.nodes.AttachNode.execute(original, 3, image)
    with pytest.raises(ValueError, match="got a batch of 2"):
        comfy.nodes.AttachNode.execute(original, 1, torch.cat([image, image]))


def test_photo_whose_png_exceeds_upload_limit_is_downscaled(comfy, studio):
    photo = torch.rand(1, 3000, 4000, 3, generator=torch.Generator().manual_seed(0))  # noise does not compress
    photo[:, :300, :400] = torch.tensor([1.0, 0.0, 0.2])
    original = photo.clone()
    (layout,) = comfy.nodes.AttachNode.execute(create_layout(comfy), 1, photo)
    image = Image.open(BytesIO(layout.attachments[0].content))
    assert image.size == (2364, 1773) and image.crop((0, 0, 230, 170)).getcolors() == [(230 * 170, (255, 0, 51))]
    assert torch.equal(photo, original)  # ComfyUI caches it
    assert comfy.nodes.ExportNode.execute(layout, get_port(studio), 64)[4] == ["a red truck"]


def test_generate_reports_progress_and_cancels_server_job(comfy, studio, forward_blocker):
    update_progress = comfy.ProgressBar.return_value.update_absolute

    def interrupt_after_first_step():
        if update_progress.called and update_progress.call_args.args[0] > 0:
            raise MockInterrupt

    comfy.throw_exception_if_processing_interrupted.side_effect = interrupt_after_first_step
    with pytest.raises(MockInterrupt):
        comfy.nodes.GenerateNode.execute(create_layout(comfy), get_port(studio), steps=10)
    assert update_progress.call_args.args == (10,) and forward_blocker.reached.wait(120)
    assert any(studio.client.get("/api/model").json()["jobs"] == 0 for _ in range(1000))
    forward_blocker.release.set()
    studio.service.generation_executor.submit(int).result()
    assert forward_blocker.call_count == 2


def test_export_aligns_masks_with_captions_before_model_loads(comfy, start_studio):
    studio = start_studio(None, loaded=False)
    unposed = {"caption": "a 赤い box", "box": [0.75, 0.0, 1.0, 0.5]}
    data = {"objects": [TRUCK, {"caption": "fog"}, unposed], "background": "on grass", "aspect": 4}
    *images, masks, captions, background, prompt, width, height, notes = comfy.nodes.ExportNode.execute(
        create_layout(comfy, data), get_port(studio), 64
    )
    for image, name in zip(images, ["cnocs", "depth", "guide"], strict=True):
        (file,) = studio.client.post("/api/export", json={"layout": data, "format": name, "resolution": 64}).json()[
            "files"
        ]
        expected = Image.open(BytesIO(base64.b64decode(file["content"]))).convert("RGB")
        assert image.shape == (1, 32, 128, 3) and np.array_equal(to_pixels(image), expected)
    expected_box = torch.zeros(1, 32, 128)
    expected_box[:, :16, 96:] = 1
    assert masks[0].any() and masks[1].all() and torch.equal(masks[2], expected_box)
    assert torch.equal(background, 1 - masks[0] - masks[2])
    assert (captions, width, height) == (["a red truck", "fog", "a 赤い box"], 128, 32)
    assert prompt == "a red truck, fog, a 赤い box, on grass" and notes.count('("fog")') == 1


def test_boxes_keep_editor_order_captions_and_angles(comfy):
    def convert(boxes, angles="", captions=""):
        return Layout.parse(
            comfy.nodes.LayoutFromBoxesNode.execute(boxes, 200, 100, "on grass", angles, captions)[0].data
        )

    boxes = [
        {"x": 20, "y": 10, "width": 100, "height": 80, "metadata": {"type": "obj", "text": "old", "desc": "a truck"}},
        {"type": "text", "bbox": [0, 500, 500, 1000], "text": "EXIT", "desc": "neon"},
        {"x": 0, "y": 0, "width": 50, "height": 25, "label": "dog"},
    ]
    layout = convert([boxes], "0\r\n Any\r\nfront-left, 15°, -5\r\n")
    assert [(item.caption, item.box, item.angles) for item in layout.objects] == [
        ("a truck", (0.1, 0.1, 0.6, 0.9), (0, 0, 0)),
        ('the text "EXIT", neon', (0.5, 0, 1, 0.5), None),
        ("dog", (0, 0, 0.25, 0.25), (45, 15, -5)),
    ]
    assert (layout.far_to_near(), layout.aspect, layout.background) == ([0, 1, 2], 2, "on grass")
    assert [len(convert(bboxes).objects) for bboxes in ([], boxes[0], boxes)] == [0, 1, 3]
    bare_box = {"x": 0, "y": 0, "width": 50, "height": 25}
    assert [item.caption for item in convert([boxes[0], bare_box], "", "\na cat").objects] == ["a truck", "a cat"]
    for arguments, cause in [
        ((bare_box,), "Box 1 has no description"),
        ((boxes, "45"), "each of the 3 boxes, got 1"),
        ((boxes[0], "1, 2, 3, 4"), "azimuth, polar, rotation"),
        (([boxes, boxes],), "those of 2 images"),
    ]:
        with pytest.raises(ValueError, match=cause):
            convert(*arguments)


def test_combine_regions_concatenates_conditionings(comfy):
    assert comfy.nodes.CombineRegionsNode.execute([["a"], ["b", "c"]], [["d"]]) == (["a", "b", "c", "d"],)


def test_errors_show_server_message_or_start_command(comfy, studio):
    generate_node = comfy.nodes.GenerateNode
    with pytest.raises(RuntimeError, match=r'object 2: .*"?unicorn'):
        generate_node.execute(create_layout(comfy, {"objects": [TRUCK, {"caption": "a unicorn"}]}), get_port(studio))
    with pytest.raises(RuntimeError, match="may be at most"):
        mesh = SimpleNamespace(format="glb", get_bytes=lambda: bytes(40 * 2**20))
        generate_node.execute(*comfy.nodes.AttachNode.execute(create_layout(comfy), 1, mesh=mesh), get_port(studio))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        port = closed_socket.getsockname()[1]
        with pytest.raises(RuntimeError, match=f"run `poseadapter serve --port {port}`"):
            generate_node.execute(create_layout(comfy), port)
        assert math.isnan(generate_node.fingerprint_inputs(port=port))
    for text, cause in ('{"objects": [}', "line 1 column 14"), ("[]", "JSON object"), ('{"a": 1, "a": 2}', "duplicate"):
        with pytest.raises(ValueError, match=cause):
            comfy.nodes.LayoutNode.execute(text)


def test_server_restart_invalidates_cached_image(comfy, studio):
    first, second = (comfy.nodes.GenerateNode.fingerprint_inputs(port=get_port(studio), seed=0) for _ in range(2))
    studio.stop()
    studio.start()
    assert first == second != comfy.nodes.GenerateNode.fingerprint_inputs(port=get_port(studio))


def test_pack_needs_only_python_312_and_comfyui_dependencies():
    imported_names = set()
    for path in PACK_DIRECTORY.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 12))):
            if isinstance(node, ast.Import):
                imported_names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported_names.add(node.module.partition(".")[0])
    assert imported_names - sys.stdlib_module_names == {"comfy", "comfy_api", "numpy", "PIL", "torch"}

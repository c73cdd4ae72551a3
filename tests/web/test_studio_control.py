"""Uploaded meshes, photos and guides, and the ControlNet, in the studio in Chromium."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import trimesh
from diffusers import SD3ControlNetModel
from PIL import Image

from poseadapter import Layout
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.sampling import ModelOptions, Settings, draw, load_pipeline

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)

OBJECT = {"caption": "a red truck", "box": [0.1, 0.2, 0.8, 0.8], "azimuth": 40}


@pytest.fixture
def open_model_tab(page, open_tab, start_studio):
    """Open a tab on a studio with `options`, set to two denoising steps and with the preview enabled."""

    def open_model_tab(options):
        tab = open_tab(page, start_studio(load_pipeline(options), options))
        tab.fill_input("steps", "2")
        page.check("#show-guide")
        return tab

    return open_model_tab


def write_layout(path, **object_keys):
    path.write_text(json.dumps({"width": 64, "height": 64, "objects": [OBJECT | object_keys]}))
    return path


def generate_png(tab):
    tab.wait_until_idle()
    tab.page.click("#generate")
    tab.wait_until_idle()
    return tab.download_file("#save-image")


def assert_displays(tab, layout, **settings):
    expected = draw(tab.studio.pipe, layout, Settings(steps=2, **settings))
    np.testing.assert_array_equal(tab.read_pixels(), expected)


def test_mesh_is_uploaded_reloaded_and_reopened(open_model_tab, page, tiny_backbone, tmp_path, cli):
    (tmp_path / "meshes").mkdir()
    mesh, material = tmp_path / "meshes/cone.obj", tmp_path / "meshes/cone.mtl"
    mesh.write_text("mtllib cone.mtl\nusemtl paint\n" + trimesh.creation.cone(1, 2).export(file_type="obj"))
    material.write_text("newmtl paint\nKd 0 1 0\n")
    layout_path = write_layout(tmp_path / "scene.json", mesh={"file": "meshes/cone.obj", "front": "-z"})
    tab = open_model_tab(ModelOptions(model=str(tiny_backbone)))

    tab.open_file(layout_path)
    expect(page.locator("#status")).to_contain_text("The scene also needs cone.obj")
    tab.open_file([material, mesh])
    page.reload()
    red, green, blue = tab.read_pixels("#guide")[256, 230].tolist()
    assert green > 2 * max(red, blue)
    saved = generate_png(tab)
    assert_displays(tab, Layout.load(layout_path))
    assert tab.download_layout().objects[0].mesh.file == str(mesh)

    page.click("#clear")
    shutil.rmtree(tab.studio.output_directory / "uploads")
    tab.open_file([mesh, saved, material])
    page.locator("#objects button").click()
    assert page.locator("#mesh option:checked").text_content() == "cone.obj" and page.is_hidden("#stale")
    assert page.input_value("#mesh-front") == "-z"
    assert generate_png(tab).read_bytes() == saved.read_bytes()

    trimesh.creation.box().export(tmp_path / "box.glb")
    page.set_input_files("#mesh-file", tmp_path / "box.glb")
    generate_png(tab)
    assert_displays(tab, Layout.load(write_layout(layout_path, mesh="box.glb")))
    (tmp_path / "box.glb").unlink()
    repeated = cli("sample", tab.get_displayed_path(), "--out", tmp_path).stdout.strip()
    np.testing.assert_array_equal(Image.open(repeated), tab.read_pixels())


def test_photo_and_guide_are_uploaded_reloaded_and_reopened(open_model_tab, page, miniature, tmp_path):
    photo, guide = tmp_path / "mug.jpg", tmp_path / "draft.png"
    Image.new("RGB", (96, 64), "teal").save(photo)
    Image.new("RGB", (64, 64), "orange").save(guide)
    tab = open_model_tab(ModelOptions(model=str(miniature("flux2"))))
    tab.open_file(write_layout(tmp_path / "scene.json"))
    page.locator("#objects button").click()
    page.set_input_files("#image-file", photo)
    page.set_input_files("#guide-file", guide)
    tab.wait_until_idle()

    page.reload()
    expect(page.locator("#image-row img")).to_have_js_property("naturalWidth", 96)
    assert (tab.read_pixels("#guide") == (255, 165, 0)).all()
    saved = generate_png(tab)
    assert_displays(tab, Layout.load(write_layout(tmp_path / "scene.json", image="mug.jpg")), guide=str(guide))

    page.click("#clear")
    expect(page.locator("#guide-row output")).to_have_text("none")
    tab.open_file(saved)
    page.locator("#objects button").click()
    expect(page.locator(".file-row output")).to_have_text(["mug.jpg", "draft.png"])
    assert generate_png(tab).read_bytes() == saved.read_bytes()

    shutil.rmtree(tab.studio.output_directory / "uploads")
    tab.open_file(saved)
    expect(page.locator("#status")).to_contain_text("The scene also needs mug.jpg, draft.png")
    tab.open_file([guide, photo])
    assert generate_png(tab).read_bytes() == saved.read_bytes()
    page.locator("#objects button").click()
    page.click("#image-row .remove")
    assert tab.download_layout().objects[0].image is None


def test_controlnet_map_is_previewed_and_settings_survive_reopening(
    open_model_tab, page, tiny_backbone, tiny_pipe, tmp_path, cli
):
    torch.manual_seed(0)
    config = {key: value for key, value in tiny_pipe.transformer.config.items() if not key.startswith("_")}
    controlnet = SD3ControlNetModel(**config | {"num_layers": 1})
    for parameter in controlnet.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    controlnet.save_pretrained(tmp_path / "controlnet")
    (tmp_path / "controlnet/call_defaults.json").write_text('{"resolution": 64}')
    tab = open_model_tab(ModelOptions(model=str(tiny_backbone), controlnet=str(tmp_path / "controlnet")))
    expect(page.locator("#control")).to_have_text("Controlled by the ControlNet with a pass per object.")
    layout = tab.download_layout()
    assert np.abs(tab.read_pixels("#guide") / 127.5 - 1 - render_cnocs(layout, (512, 512))).max() < 0.01

    tab.fill_input("controlnet_end", "1")
    page.select_option("#regions", "false")
    saved = generate_png(tab)
    assert_displays(tab, layout, controlnet_end=1.0, regions=False)
    tab.fill_input("controlnet_end", "0.1")
    page.select_option("#regions", "")
    tab.open_file(saved)
    assert [page.input_value(selector) for selector in ("#controlnet_end", "#regions")] == ["1.0", "false"]
    assert generate_png(tab).read_bytes() == saved.read_bytes()
    page.click("#copy-command")
    expect(page.locator("#status")).to_contain_text("--controlnet-end 1.0 --no-regions")
    _, *arguments = shlex.split(page.text_content("#status").partition(": ")[2])
    np.testing.assert_array_equal(Image.open(cli(*arguments, "--out", tmp_path).stdout.strip()), tab.read_pixels())

    tab.fill_input("adapter_scale", "0")
    expect(page.locator("#no-guide")).to_be_visible()
    assert page.is_hidden("#guide")

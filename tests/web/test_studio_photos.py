"""Editing images and photos in the studio, in Chromium."""

import numpy as np
import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.data.synthetic import render

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)


def open_noise_image(tab, directory, width, height):
    photo = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(photo).save(directory / "photo.png")
    tab.open_file(directory / "photo.png")
    return photo


def test_photo_edit_changes_only_boxes_and_photo_is_never_replaced(tab, page, tmp_path, slow_network):
    slow_network(page)
    photo = open_noise_image(tab, tmp_path, 300, 200)
    tab.drag((0.1, 0.2), (0.4, 0.7))
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("would replace the photo")
    page.click("#edit")
    assert (tab.read_pixels() == photo).all()
    assert all(page.is_disabled(f"#{name}") for name in ("background", "prompt", "shape", "width"))
    tab.fill_input("margin", "0")
    tab.drag((0.25, 0.45), (0.75, 0.45))
    page.click("#edit")  # while the edit request is in flight
    expect(page.locator("#edit")).to_have_attribute("aria-pressed", "false")
    edited = tab.read_pixels()
    changed = (edited != photo).any(axis=2)
    assert changed[42:138, 32:118].mean() > 0.99 and changed[42:138, 182:268].mean() > 0.99
    changed[38:142, 28:122] = changed[38:142, 178:272] = False
    assert not changed.any()

    tab.drag((0.05, 0.8), (0.3, 0.95))
    page.click("#shuffle")
    page.reload()
    assert np.array_equal(tab.read_pixels(), edited)
    page.click("#close-photo")
    assert tab.displays_expected_image()
    page.click("#undo")
    assert np.array_equal(tab.read_pixels(), edited)


def test_photo_boxes_survive_thumbnails_and_saved_edit_reopens_as_edit(tab, page, tmp_path):
    photo = open_noise_image(tab, tmp_path, 300, 200)
    tab.drag((0.1, 0.2), (0.4, 0.7))
    annotation = tab.download_layout()
    for index, object_count in (1, 2), (0, 1):
        page.locator("#history button").nth(index).click()
        expect(page.locator(".box")).to_have_count(object_count)
    assert tab.download_layout() == annotation and (tab.read_pixels() == photo).all()

    page.click("#edit")
    tab.rotate_first_object()
    edited, saved = tab.read_pixels(), tab.download_file("#save-image")
    page.select_option("#examples", index=1)
    tab.open_file(saved)
    assert (tab.read_pixels() == edited).all()
    tab.rotate_first_object()
    reedited = tab.read_pixels()
    assert (reedited[40:140, 30:120] != edited[40:140, 30:120]).any() and (reedited[:, 140:] == photo[:, 140:]).all()


def test_late_plan_does_not_replace_photo(tab, page, tmp_path, mock_llm):
    page.fill("#instruction", "a duck")
    page.click("#plan")
    Image.new("RGB", (60, 40), "olive").save(tmp_path / "photo.png")
    page.set_input_files("#file", tmp_path / "photo.png")
    expect(page.locator("#close-photo")).to_be_visible()
    mock_llm.release.set()
    expect(page.locator("#status")).to_contain_text("The plan was discarded")
    assert (tab.read_pixels() == (128, 128, 0)).all() and page.locator(".box").count() == 0


def test_wide_photo_is_edited_at_original_size(tab, page, tmp_path):
    photo = open_noise_image(tab, tmp_path, 3000, 500)
    expect(page.locator("#status")).to_contain_text("what the photo shows")
    page.click("#edit")
    tab.drag((0.1, 0.2), (0.3, 0.8))
    page.keyboard.press("Enter")
    edited = tab.read_pixels()
    assert edited.shape == photo.shape and (edited[:, 300:900] != photo[:, 300:900]).any()
    assert (edited[:, 1500:] == photo[:, 1500:]).all()


def test_edited_image_persists_and_move_leaves_no_residue(tab, page):
    page.select_option("#examples", label="Truck and chair")
    tab.fill_input("steps", "")
    page.click("#edit")
    expect(page.locator("#edit")).to_have_attribute("aria-pressed", "true")

    def compute_red_mask(image):
        r, g, b = np.moveaxis(image.astype(int), 2, 0)
        return r > np.maximum(g, b) + 40

    assert compute_red_mask(tab.read_pixels())[72:].sum() > 500
    tab.drag((0.3, 0.75), (0.3, 0.26))
    edited = tab.read_pixels()
    assert compute_red_mask(edited)[:60].sum() > 500 and compute_red_mask(edited)[62:].sum() == 0
    page.click("#edit")
    assert np.array_equal(tab.read_pixels(), edited) and page.is_hidden("#stale")
    tab.rotate_first_object()
    assert tab.displays_expected_image()


def test_detect_button_annotates_photo(tab, page, tmp_path):
    duck = {"caption": "a yellow duck", "box": [0.2, 0.25, 0.7, 0.75], "azimuth": 90}
    render(Layout.parse({"objects": [duck], "background": "on grass"}), 128).save(tmp_path / "duck.png")
    tab.open_file(tmp_path / "duck.png")
    page.fill("#categories", "cat")
    page.click("#detect")
    expect(page.locator("#status")).to_contain_text("cannot detect 'cat'. Expected one of: truck")
    expect(page.locator("#status")).to_contain_text("name another --detector")
    page.fill("#categories", "")
    page.click("#detect")
    expect(page.locator(".box .tag")).to_have_text(["a yellow duck"])
    expect(page.locator("#objects .facing")).to_have_text("left")
    assert (tab.read_pixels() == np.asarray(Image.open(tmp_path / "duck.png").convert("RGB"))).all()

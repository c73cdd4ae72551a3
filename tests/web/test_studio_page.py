"""End-to-end tests of the studio in Chromium."""

import json
import random
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from poseadapter import Layout
from poseadapter.layout.geometry import get_direction_name, project_axes
from poseadapter.sampling import ImageRecord, ModelOptions, Settings, save_image
from poseadapter.web.api.uploads import MAX_UPLOAD_BYTES

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)


def load_pixels(path):
    return np.asarray(Image.open(path))


def test_scene_persists_across_reload_and_matches_cli(tab, page, cli, tmp_path):
    assert page.title() == "PoseAdapter"
    page.click("#clear")
    tab.fill_input("width", "192")
    tab.fill_input("height", "128")
    tab.fill_input("seed", "7")
    expect(page.locator("#stage")).to_have_css("aspect-ratio", "1.5 / 1")
    bounds = page.locator("#stage").bounding_box()
    assert bounds["width"] / bounds["height"] == pytest.approx(1.5, abs=0.01)

    tab.drag((0.5, 0.8), (0.1, 0.4))
    assert tab.read_numbers() == pytest.approx([0.1, 0.4, 0.5, 0.8], abs=0.005)
    tab.drag((0.3, 0.6), (0.5, 0.5))
    assert tab.read_numbers() == pytest.approx([0.3, 0.3, 0.7, 0.7], abs=0.005)
    tab.drag((0.7, 0.7), (0.9, 1.02))
    assert tab.read_numbers() == pytest.approx([0.3, 0.3, 0.9, 1], abs=0.005)
    tab.drag((0.5, 0.91), (0.91, 0.5), "#dial")
    assert tab.read_numbers("azimuth") == pytest.approx([270], abs=2)
    assert page.input_value("#facing") == "right"
    displayed, box = tab.read_pixels(), tab.read_numbers()
    assert displayed.shape == (128, 192, 3)

    page.reload()
    assert (tab.read_pixels() == displayed).all()
    assert tab.read_numbers() == box
    layout, png = tab.download_file("#save-layout"), tab.download_file("#save-image")
    for arguments in (layout, "--seed", 7, "--steps", 2), (png,):
        assert (load_pixels(cli("sample", *arguments, "--out", tmp_path).stdout.strip()) == displayed).all()

    for saved in layout, png:
        page.select_option("#examples", index=2)
        expect(page.locator(".box")).to_have_count(2)
        page.set_input_files("#file", saved)
        expect(page.locator(".box")).to_have_count(1)
        assert (tab.read_pixels() == displayed).all()


def test_axes_and_direction_names_match_python_geometry(tab, page, tmp_path):
    uniform = random.Random(0).uniform
    poses = [(uniform(0, 360), uniform(-90, 90), uniform(-180, 180)) for _ in range(64)]
    keys = "azimuth", "polar", "rotation"
    objects = [{"caption": "a red truck", "box": [0, 0, 1, 1], **dict(zip(keys, pose, strict=True))} for pose in poses]
    Layout(objects=objects).save(tmp_path / "poses.json")
    page.uncheck("#live")
    page.set_input_files("#file", tmp_path / "poses.json")
    expect(page.locator(".box")).to_have_count(len(poses))
    page.locator("#objects button").first.click()

    script = """(groups) => groups.map((group) => [0, 1, 2].map((axis) => {
      const line = group.querySelector(`[data-axis="${axis}"]`);
      return [line.x2.baseVal.value, line.y2.baseVal.value];
    }))"""
    for selector, expected in (".box .axes", poses), ("#dial .axes", poses[:1]):
        drawn = np.array(page.locator(selector).evaluate_all(script))
        length = np.sqrt((drawn**2).sum(axis=(1, 2), keepdims=True) / 2)  # three unit axes project to a total of 2
        np.testing.assert_allclose(drawn / length, [project_axes(*pose) for pose in expected], atol=1e-5)
    assert page.locator("#objects .facing").all_text_contents() == [get_direction_name(pose[0]) for pose in poses]


def test_keyboard_shortcuts_undo_and_history(tab, page):
    first, count = tab.read_pixels(), page.locator("#history button").count()
    page.locator(".box").first.focus()
    for key in "ArrowRight", "Shift+ArrowUp", "a", "s", "q":
        page.keyboard.press(key)
    assert tab.read_numbers() == [0.06, 0.5, 0.59, 0.91]
    assert tab.read_numbers("azimuth", "polar", "rotation") == [55, 23, 5]
    page.select_option("#facing", "back")
    expect(page.locator("#dial output")).to_have_text("back 180°")
    page.locator(".box").first.focus()
    for key, boxes in ("Control+d", 3), ("Delete", 2), ("Control+z", 3), ("Control+Shift+z", 2), ("n", 3):
        page.keyboard.press(key)
        expect(page.locator(".box")).to_have_count(boxes)
    tab.fill_input("seed", "1")
    assert (tab.read_pixels() != first).any()

    page.locator("#history button").nth(-count).click()
    expect(page.locator(".box")).to_have_count(2)
    assert (tab.read_pixels() == first).all()
    page.click("#undo")
    expect(page.locator(".box")).to_have_count(3)


def test_typing_after_drawing_box_sets_caption_without_rotating(tab, page):
    page.click("#clear")
    tab.drag((0.1, 0.1), (0.5, 0.5))
    page.keyboard.press("Control+z")
    expect(page.locator(".box")).to_have_count(0)
    tab.drag((0.1, 0.1), (0.5, 0.5))
    page.keyboard.type("a yellow dog\n")
    expect(page.locator(".box .tag")).to_have_text("a yellow dog")
    assert tab.read_numbers("azimuth", "polar", "rotation") == [45, 15, 0]
    page.keyboard.press("a")
    assert tab.read_numbers("azimuth") == [50]


def test_typing_after_adding_object_or_during_plan_runs_no_shortcut(tab, page, mock_llm):
    page.uncheck("#live")
    page.click("#add")
    page.keyboard.type("a green dog")
    expect(page.locator(".box .tag")).to_have_text(["a red truck", "a blue chair", "a green dog"])
    assert tab.read_numbers("azimuth", "polar", "rotation") == [45, 15, 0]

    page.fill("#instruction", "a duck")
    page.click("#plan")
    page.fill("#caption", "a pin")
    mock_llm.release.set()
    expect(page.locator(".box .tag")).to_have_text(["a yellow duck"])
    page.keyboard.type("k and green plane")
    assert [(item.caption, item.azimuth) for item in tab.download_layout().objects] == [("a yellow duck", 90)]
    page.click("#undo")
    expect(page.locator(".box .tag").last).to_have_text("a pin")


def test_toggles_restore_values_and_repeated_keys_share_one_undo_step(tab, page):
    page.uncheck("#live")
    original = tab.download_layout()
    page.locator("#objects button").first.click()
    page.check("#anywhere")
    page.select_option("#facing", "")
    assert tab.download_layout().objects[0].to_dict() == {"caption": "a red truck"}
    page.uncheck("#anywhere")
    page.select_option("#facing", "left")
    assert tab.read_numbers() == list(original.objects[0].box)
    assert tab.read_numbers("azimuth", "polar") == [90, 18]

    for selector, key, name, values in [
        (".box", "ArrowRight", "x0", [0.08, 0.05]),
        (".box", "a", "azimuth", [105, 90]),
        ("#polar-slider", "ArrowUp", "polar", [21, 18]),
        ("#polar", "ArrowUp", "polar", [21, 18]),
    ]:
        page.locator(selector).first.focus()
        for _ in range(3):
            page.keyboard.press(key)
        changed = tab.read_numbers(name)
        page.keyboard.press("Control+z")
        assert changed + tab.read_numbers(name) == values, selector


def test_png_of_another_model_loads_only_layout_and_seed(tab, page, tmp_path):
    page.uncheck("#live")
    layout, settings = tab.download_layout(), Settings(seed=5, steps=50, guidance_scale=7.0, negative_prompt="blurry")
    names = "seed", "steps", "guidance_scale", "negative_prompt"
    for model, expected_values, expected_summary in [
        ("demo", ["5", "50", "7.0", "blurry"], "Steps, Negative prompt, Guidance scale"),
        ("owner/other-model", ["5", "", "", ""], ""),
    ]:
        tab.open_file(
            save_image(
                Image.new("RGB", (8, 8)), tmp_path, "a", ImageRecord(layout, settings, ModelOptions(model=model))
            )
        )
        assert [page.input_value(f"#{name}") for name in names] == expected_values
        assert page.text_content("#overrides") == expected_summary
    expect(page.locator("#status")).to_contain_text("Another model made this image")


def test_concurrent_tabs_receive_separate_images(tab, open_tab, studio, forward_blocker):
    forward_blocker.block_at_call = 0
    other_tab = open_tab(tab.page.context.new_page(), studio)
    other_tab.fill_input("seed", "1")
    other_tab.wait_until_idle()
    forward_blocker.block_at_call = forward_blocker.call_count + 2
    tab.page.select_option("#examples", index=2)
    expect(tab.page.locator("#progress[value]")).to_be_visible()
    other_tab.page.select_option("#examples", index=3)
    expect(other_tab.page.locator("#cancel")).to_be_enabled()
    forward_blocker.release.set()
    for current_tab in tab, other_tab:
        current_tab.wait_until_idle()
        current_tab.page.reload()
        assert current_tab.displays_expected_image()
    assert (tab.read_pixels() != other_tab.read_pixels()).any()


def test_errors_attach_to_object_and_markup_is_escaped(tab, page, tmp_path):
    markup = "<img src=x onerror=window.ran=1> ${window.ran=1} {{this}}"
    page.locator("#objects button").nth(1).click()
    tab.fill_input("caption", markup)
    for _ in range(2):
        expect(page.locator(".box .problem").nth(1)).to_contain_text("miniature")
        expect(page.locator(".box .problem").first).to_be_hidden()
        expect(page.locator(".box .tag").nth(1)).to_have_text(markup)
        assert page.evaluate("window.ran") is None and page.locator("img[src=x]").count() == 0
        page.reload()

    expect(page.locator("body.ready")).to_be_visible()
    for name, content, cause in [
        ("large.png", bytes(MAX_UPLOAD_BYTES + 1), "too large"),
        ("<b>.json", b"{", "<b>.json: "),
        ("empty.json", b"{}", "describes no scene"),
    ]:
        (tmp_path / name).write_bytes(content)
        page.set_input_files("#file", tmp_path / name)
        expect(page.locator("#status")).to_contain_text(cause)
    expect(page.locator(".box")).to_have_count(2)


def test_invalid_numbers_show_errors_and_suggest_training_size(tab, page):
    tab.fill_input("seed", "12a")
    expect(page.locator("#status")).to_have_text(f"Seed: Expected an integer from 0 to {2**63 - 1}, got '12a'.")
    expect(page.locator("#seed")).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#stale")).to_be_visible()
    tab.fill_input("seed", "1")
    for side in "width", "height":
        tab.fill_input(side, "1024")
    expect(page.locator("#status")).to_contain_text("Try 128 x 128")


def test_restored_or_opened_image_updates_on_scene_change(tab, page):
    saved = tab.download_file("#save-image")
    tab.rotate_first_object()
    for restore in page.locator("#history button").nth(1).click, lambda: tab.open_file(saved):
        tab.wait_until_idle()
        restore()
        assert (tab.read_pixels() == load_pixels(saved)).all()
        tab.rotate_first_object()
        assert tab.displays_expected_image() and (tab.read_pixels() != load_pixels(saved)).any()

    page.uncheck("#live")
    tab.open_file(saved)
    tab.rotate_first_object()
    expect(page.locator("#stale")).to_be_visible()
    page.click("#edit")
    page.click("#generate")
    assert (tab.read_pixels() != load_pixels(saved)).any()
    assert Layout.load(tab.download_file("#save-image")).objects == tab.download_layout().objects


def test_long_seed_is_fully_visible_and_command_reproduces_image(tab, page, cli, tmp_path):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for name, text in {"seed": str(2**63 - 1), "guidance_scale": "1.5", "negative_prompt": "a red dog"}.items():
        tab.fill_input(name, text)
    assert page.locator("#seed").evaluate("(field) => field.scrollWidth <= field.clientWidth")
    displayed = tab.read_pixels()
    page.click("#copy-command")
    expect(page.locator("#status")).to_contain_text("Copied: poseadapter sample")
    _, sample, _, *settings = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    # The layout file has no settings, so the copied options must reproduce the image.
    assert (
        load_pixels(cli(sample, tab.download_file("#save-layout"), *settings, "--out", tmp_path).stdout.strip())
        == displayed
    ).all()


def test_undo_examples_and_angles_are_keyboard_accessible(tab, page):
    page.focus("#examples")
    for key, caption in ("Down", "a yellow duck"), ("Down", "a cyan plane"), ("Up", "a yellow duck"):
        page.keyboard.press(f"Arrow{key}")
        expect(page.locator(".box .tag").first).to_have_text(caption)
    page.keyboard.press("Control+z")
    expect(page.locator(".box .tag").first).to_have_text("a cyan plane")

    page.focus("#generate")
    page.keyboard.press("Tab")
    expect(page.locator("#stage")).to_have_css("outline-style", "solid")
    for key in "Tab", "j", "k", "Tab", "Tab":
        page.keyboard.press(key)
    for control in "facing", "azimuth-slider", "azimuth":
        expect(page.locator(f"#{control}")).to_be_focused()
        page.keyboard.press("ArrowUp")
        assert tab.read_numbers("azimuth") != [55]
        page.keyboard.press("Control+z")
        assert tab.read_numbers("azimuth") == [55]
        page.keyboard.press("Tab")


def test_only_cancel_button_aborts_plan_or_turntable(tab, page, studio, mock_llm, forward_blocker, slow_network):
    slow_network(page)
    page.fill("#instruction", "a duck")
    page.fill("#background", "on snow")
    page.click("#plan")  # while the background input has an uncommitted change
    page.uncheck("#show-boxes")
    expect(page.locator("#progress")).to_be_visible()
    forward_blocker.release.set()
    mock_llm.release.set()
    expect(page.locator(".box .tag")).to_have_text(["a yellow duck"])

    page.locator("#objects button").click()
    page.fill("#caption", "a red duck")
    page.click("#turntable")
    page.check("#show-boxes")
    expect(page.locator("#turntable-dialog")).to_be_visible()
    animation = Image.open(studio.output_directory / page.get_attribute("#turntable-dialog img", "src").split("/")[-1])
    assert sum(bounds.info["duration"] for bounds in ImageSequence.Iterator(animation)) == 16 * 100
    page.keyboard.press("Escape")
    assert tab.displays_expected_image()
    page.reload()
    page.click("#show-turntable")
    assert tab.download_file("#turntable-dialog a").read_bytes() == Path(animation.filename).read_bytes()
    page.keyboard.press("Escape")

    forward_blocker.release.clear()
    forward_blocker.block_at_call = forward_blocker.call_count + 2
    page.click("#turntable")
    expect(page.locator("#progress[value]")).to_be_visible()
    page.fill("#caption", "a blue duck")
    page.click("#cancel")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    forward_blocker.release.set()
    assert tab.displays_expected_image() and page.is_hidden("#turntable-dialog")


def test_tab_recovers_after_server_restart(tab, page, studio):
    studio.stop()
    tab.rotate_first_object()
    expect(page.locator("#status")).to_contain_text("did not respond")
    studio.start()
    expect(page.locator("#status")).to_contain_text("Drag on the canvas")
    assert tab.displays_expected_image() and tab.read_numbers("azimuth") == [95]


def test_deleted_image_is_regenerated(tab, page, studio):
    deleted_path = tab.get_displayed_path()
    deleted_path.unlink()
    page.context.new_cdp_session(page).send("Network.clearBrowserCache")
    page.reload()
    expect(page.locator(f"img[src$='{deleted_path.name}']")).to_have_count(0)
    assert tab.displays_expected_image()


def test_page_accepts_input_while_model_loads(page, open_tab, start_studio, demo_pipeline):
    tab = open_tab(page, start_studio(demo_pipeline, loaded=False))
    expect(page.locator("#status")).to_contain_text("Loading the model")
    tab.fill_input("steps", "2")
    tab.rotate_first_object()
    tab.studio.service.start(demo_pipeline)
    assert tab.displays_expected_image()


def test_version_1_browser_state_is_migrated(tab, page):
    layout, settings = tab.download_layout().to_dict(), {"seed": "0", "steps": "2"}
    stored_image = {"name": tab.get_displayed_path().name, "layout": layout, "settings": settings, "source": None}
    # Version 1 could mutate the layout of the scene's image together with the scene's layout.
    modified_layout = layout | {"background": "on snow"}
    scene = {
        "layout": modified_layout,
        "settings": settings,
        "picture": stored_image | {"layout": modified_layout},
        "source": None,
    }
    version_1_state = {
        "scene": scene,
        "history": [stored_image],
        "past": [scene | {"layout": layout}],
        "future": [],
        "live": True,
    }
    storage_script = (
        "(old) => { sessionStorage.clear(); localStorage.clear(); localStorage['poseadapter/1/demo'] = old; }"
    )
    page.evaluate(storage_script, json.dumps(version_1_state))
    page.reload()
    assert tab.displays_expected_image() and page.input_value("#background") == "on snow"
    expect(page.locator("#history button")).to_have_count(2)
    page.click("#undo")
    assert page.input_value("#background") == "on grass"


def test_model_without_adapter_previews_guide_and_depth_order(page, open_tab, start_studio, make_pipe, tiny_backbone):
    pipe = make_pipe()
    pipe.unload_pose_adapter()
    tab = open_tab(page, start_studio(pipe, ModelOptions(model=str(tiny_backbone))))
    tab.fill_input("steps", "2")
    page.check("#show-guide")
    expect(page.locator("#no-guide")).to_be_visible()
    for index, proxy in enumerate(["truck", "chair"]):
        page.locator("#objects button").nth(index).click()
        page.select_option("#mesh", proxy)
    expect(page.locator("#control")).to_contain_text("regional attention and a guide image")
    tab.fill_input("x0", "0.2")
    count_blue_script = """(guide) => {
      const context = new OffscreenCanvas(20, 20).getContext("2d");
      context.drawImage(guide, 0, 0, 20, 20);
      const { data } = context.getImageData(0, 0, 20, 20);
      return data.filter((value, at, all) => at % 4 === 2 && value > 2 * all[at - 2]).length;
    }"""

    def count_blue_cells():
        tab.wait_until_idle()
        page.locator("#guide").evaluate("(guide) => guide.decode()")
        return page.locator("#guide").evaluate(count_blue_script)

    occluded_count = count_blue_cells()
    page.click("#forward")
    assert count_blue_cells() > occluded_count and tab.download_layout().far_to_near() == [0, 1]
    page.click("#generate")
    assert tab.displays_expected_image()
    page.click("#backward")
    assert count_blue_cells() == occluded_count
    page.select_option("#mesh", "none")
    expect(page.locator("#notes")).to_contain_text("a blue chair")

"""A seeded random walk over the studio's actions, in bursts that do not wait for server responses."""

import random

import numpy as np
import pytest
from PIL import Image

from poseadapter.io.images import has_png_record
from poseadapter.sampling import draw, read_record

pytestmark = pytest.mark.slow
BURST_COUNT = 14


def build_actions(tab, rng, files):
    page = tab.page

    def click_random(selector):
        matches = page.locator(f"{selector}:enabled:visible")
        if count := matches.count():
            # A result may arrive, and change the page, between the count and the click.
            matches.evaluate_all("(nodes, at) => nodes[at]?.click()", rng.randrange(count))

    def press_random_key():
        click_random("#objects button")
        page.focus("#stage")
        page.keyboard.press(
            rng.choice(["Shift+A", "Shift+D", "s", "ArrowLeft", "Shift+ArrowUp", "]", "[", "Control+d", "Delete"])
        )

    def drag_randomly():
        tab.drag(*((rng.uniform(0.1, 0.9), rng.uniform(0.1, 0.9)) for _ in range(2)))

    def type_background():
        if page.is_enabled("#background"):
            page.focus("#background")
            page.keyboard.press("Control+a")
            page.keyboard.insert_text(rng.choice(["on sand", "on snow"]))  # committed by the next action

    buttons = "#undo", "#undo", "#redo", "#shuffle", "#edit", "#edit", "#generate", "#add", "#close-photo"
    toggles = "#live", "#show-boxes", "#show-guide", "#history button", "#history button"
    return {
        **{f"{selector} {n}": (lambda s=selector: click_random(s)) for n, selector in enumerate(buttons + toggles)},
        **{f"press {n}": press_random_key for n in range(4)},
        **{f"drag {n}": drag_randomly for n in range(3)},
        "background": type_background,
        "example": lambda: page.select_option("#examples", index=rng.randint(1, 4)),
        "open": lambda: page.set_input_files("#file", rng.choice(files)),
        "reload": lambda: (page.reload(), page.wait_for_selector("body.ready")),
    }


@pytest.mark.parametrize(("seed", "delayed"), [(0, False), (1, True)])
def test_displayed_image_matches_scene_and_saved_png_is_reproducible(tab, page, slow_network, tmp_path, seed, delayed):
    Image.new("RGB", (150, 100), "olive").save(tmp_path / "photo.jpg")
    rng, action_log, verified_count = random.Random(seed), [], 0
    files = [tmp_path / "photo.jpg", tab.download_file("#save-image")]
    actions, photo_sizes = build_actions(tab, rng, files), {(150, 100)}
    if delayed:
        slow_network(page)
    for _ in range(BURST_COUNT):
        for name in rng.choices(list(actions), k=rng.randint(1, 6)):
            action_log.append(name)
            actions[name]()
        page.focus("#live")
        page.check("#live")
        tab.wait_until_idle()
        layout, is_editing = tab.download_layout(), page.get_attribute("#edit", "aria-pressed") == "true"
        assert page.is_hidden("#stale"), action_log
        if page.is_hidden("#image"):
            assert not layout.objects, action_log
            continue
        files.append(saved := tab.download_file("#save-image"))
        assert saved.read_bytes() == tab.get_displayed_path().read_bytes(), action_log
        is_photo = page.is_visible("#close-photo")
        if is_photo:
            assert Image.open(saved).size in photo_sizes, action_log
            assert not has_png_record(saved) or read_record(saved).edited, action_log
            if not is_editing or "poseadapter" not in Image.open(saved).info:
                continue
        record = read_record(saved)
        if record.edited:  # a saved edit reopens as a photo
            photo_sizes.add(Image.open(saved).size)
        # A photo's boxes may have been redrawn since its last edit, which changes no pixel.
        assert is_photo or record.layout.objects == layout.objects, action_log
        if not record.edited:
            reproduced = np.asarray(draw(tab.studio.pipe, record.layout, record.settings))
            assert np.array_equal(reproduced, tab.read_pixels()), action_log
            assert is_editing or tab.displays_expected_image(), action_log
            verified_count += 1
    assert verified_count >= 4

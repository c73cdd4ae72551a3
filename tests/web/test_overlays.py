"""Layout overlays, and the static reports that contain them."""

import numpy as np
import pytest
from PIL import Image, ImageColor

from poseadapter import Layout
from poseadapter.data.dataset import write_rows
from poseadapter.data.inspection import inspect_dataset
from poseadapter.drawing import draw_layout
from poseadapter.evaluation.metrics import METRICS
from poseadapter.evaluation.report import write_page
from poseadapter.evaluation.tables import build_summary_table
from poseadapter.layout.overlay import AXIS_COLOURS

BACKGROUND_COLOR = (0, 90, 90)


def compute_red_mask(image):
    return np.abs(np.asarray(image).astype(int) - ImageColor.getrgb(AXIS_COLOURS[0])).max(axis=2) < 40


def render_overlay(*objects):
    return draw_layout(Layout.parse({"objects": list(objects)}), Image.new("RGB", (512, 512), BACKGROUND_COLOR))


@pytest.mark.parametrize(
    ("azimuth", "faces_viewer"), [(45, True), (135, False), (315, True), (225, False), (180, False)]
)
def test_front_axis_tip_is_filled_only_when_facing_viewer(azimuth, faces_viewer):
    image = render_overlay({"caption": "a duck", "box": [0, 0, 1, 1], "azimuth": azimuth})
    assert compute_red_mask(image)[256, round(256 - 0.45 * 512 * np.sin(np.radians(azimuth)))] == faces_viewer


def test_boxless_objects_get_separate_axes():
    image = compute_red_mask(render_overlay(*({"caption": "a duck", "azimuth": azimuth} for azimuth in (90, 270))))
    first, second = (np.argwhere(image[top : top + 128])[:, 1].mean() for top in (0, 128))
    assert first < 50 and second > 78 and not image[256:].any()


def test_contact_sheet_keeps_objects_visible_and_strip_shows_direction(tmp_path):
    boxes = [[0.05, top / 10, 0.95, (top + 1) / 10] for top in range(10)]
    objects = [{"caption": "a long caption that would run across the whole image", "box": box} for box in boxes]
    objects[0]["azimuth"] = "left"
    write_rows(tmp_path / "data", [Layout.parse({"file_name": "a.png", "objects": objects})])
    Image.new("RGB", (512, 512), BACKGROUND_COLOR).save(tmp_path / "data/a.png")
    inspect_dataset(tmp_path / "data", tmp_path / "report")
    sheet = np.asarray(Image.open(tmp_path / "report/sheet-1.jpg")).astype(int)
    assert (np.abs(sheet[:512, :512] - BACKGROUND_COLOR).max(axis=2) < 30).mean() > 0.8
    arrow = compute_red_mask(Image.open(tmp_path / "report/facing-left.jpg"))[:160, :160]
    assert np.argwhere(arrow)[:, 1].mean() < 60


@pytest.mark.slow
def test_table_with_all_metrics_fits_1280_pixels(page, tmp_path):
    summary = {"objects": 12_345, "intervals": dict.fromkeys(METRICS, (-88.8, 88.8))} | dict.fromkeys(METRICS, -88.8)
    table = build_summary_table("Overall", {"no_box_loss_no_t_shift": summary}, METRICS, signed=True)
    write_page(tmp_path / "comparison.html", title="Comparison", notes=[], tables=[table], cases=[], metadata={})
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto((tmp_path / "comparison.html").as_uri())
    assert page.locator("section").evaluate("(section) => section.scrollWidth <= section.clientWidth")

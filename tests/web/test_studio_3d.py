"""3D layouts in the studio, in Chromium."""

import math

import numpy as np
import pytest

from poseadapter import Layout
from poseadapter.layout.geometry import compute_box_iou, subtract_angles

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)

TRUCK = {"name": "truck", "caption": "a red truck", "position": [-1, 9, 0], "size": [2.4, 1.5, 1.7], "heading": -45}
DUCK = {"caption": "a yellow duck", "position": [1.5, 8, 0], "size": [1.5, 1, 1.2], "look_at": "truck"}
CAMERA = {"position": [0, 0, 3], "look_at": [0, 8, 0.8], "fov": 45}


@pytest.fixture
def layout(tab, page, tmp_path):
    """A 3D layout that is open in `tab`, with live generation disabled."""
    layout = Layout.parse({"camera": CAMERA, "objects": [TRUCK, DUCK], "background": "on sand", "aspect": 1.25})
    layout.save(tmp_path / "scene.json")
    page.uncheck("#live")
    tab.open_file(tmp_path / "scene.json")
    return layout


def get_centre(tab, selector):
    return np.array(tab.to_page_point(0.5, 0.5, f"#plan-view {selector}"))


def drag_in_plan(tab, selector, offset):
    """Drag `selector` by the world `offset`. The scale is measured from the camera to its target."""
    tab.wait_until_idle()
    camera = tab.download_layout().camera
    optical_axis = tab.page.get_attribute(".optical-axis", "points").split()
    pixel_length = math.dist(*(tuple(map(float, point.split(","))) for point in optical_axis))
    pixels_per_metre = pixel_length / math.dist(camera.position[:2], camera.look_at[:2])
    start = get_centre(tab, selector)
    tab.drag_pixels(start, start + np.multiply(offset, (1, -1)) * pixels_per_metre)


def assert_boxes_match_projection(tab):
    tab.wait_until_idle()
    stage = tab.page.locator("#stage").bounding_box()
    for box, item in zip(tab.page.locator(".box").all(), tab.download_layout().objects, strict=True):
        x, y, width, height = box.bounding_box().values()
        corners = (np.array([[x, y], [x + width, y + height]]) - (stage["x"], stage["y"])).ravel()
        assert corners / np.tile((stage["width"], stage["height"]), 2) == pytest.approx(item.box, abs=0.003)


def test_plan_view_moves_and_turns_objects_and_camera(tab, page, layout):
    assert tab.download_layout() == layout
    assert_boxes_match_projection(tab)

    drag_in_plan(tab, ".footprint rect", (0.5, 2))
    truck, duck = tab.download_layout().objects
    assert truck.position == pytest.approx((-0.5, 11, 0), abs=0.03) and duck.look_at == "truck"
    tab.drag_pixels(get_centre(tab, ".footprint .knob"), get_centre(tab, ".footprint rect") + np.array([-60, -60]))
    assert tab.download_layout().objects[0].heading == pytest.approx(135, abs=1)
    drag_in_plan(tab, ".camera", (2, -1))
    drag_in_plan(tab, ".target", (0.6, 0))
    camera = tab.download_layout().camera
    assert [*camera.position, *camera.look_at] == pytest.approx([2, -1, 3, 0.6, 8, 0.8], abs=0.03)
    assert_boxes_match_projection(tab)

    page.click("#generate")
    assert tab.displays_expected_image()
    edited, saved = tab.download_layout(), tab.download_file("#save-image")
    for _ in range(4):
        page.click("#undo")
    assert tab.download_layout() == layout
    tab.open_file(saved)
    page.reload()
    assert tab.download_layout() == edited
    assert_boxes_match_projection(tab)


def test_3d_objects_are_edited_on_canvas_and_in_panel(tab, page, layout):
    x0, y0, x1, y1 = layout.objects[0].box
    tab.drag(((x0 + x1) / 2, (y0 + y1) / 2), ((x0 + x1) / 2 + 0.1, (y0 + y1) / 2))
    truck = tab.download_layout().objects[0]
    assert (truck.box[0] + truck.box[2] - x0 - x1) / 2 == pytest.approx(0.1, abs=0.015)
    assert truck.position[1:] == pytest.approx((9, 0), abs=0.01)
    tab.wait_until_idle()
    tab.drag((0.5, 0.91), (0.09, 0.5), "#dial")
    assert tab.download_layout().objects[0].azimuth == pytest.approx(90, abs=2)

    tab.fill_input("position-x", "30")
    expect(page.locator("#objects .problem").first).to_contain_text("outside the frame")
    expect(page.locator(".footprint")).to_have_count(2)
    page.click("#undo")
    page.select_option("#look-at", label="a yellow duck")
    truck, duck = tab.download_layout().objects
    assert abs(subtract_angles(truck.heading, duck.heading)) == pytest.approx(180)

    page.click("#duplicate")
    page.locator("#objects button").first.click()
    page.click("#delete")
    remaining_duck, copy = tab.download_layout().objects
    assert remaining_duck.heading == pytest.approx(duck.heading) and copy.size == truck.size
    page.click("#add")
    assert tab.download_layout().objects[2].position[2] == 0
    assert_boxes_match_projection(tab)


def test_conversion_to_3d_and_back_keeps_boxes_and_azimuths(tab, page):
    page.uncheck("#live")
    page.select_option("#examples", label="Face to face")
    original = tab.download_layout()
    page.click("#toggle-3d")
    expect(page.locator("#plan-view")).to_be_visible()
    converted = tab.download_layout()
    for item, expected in zip(converted.objects, original.objects, strict=True):
        assert item.position[2] == 0 and compute_box_iou(item.box, expected.box) > 0.7
        assert subtract_angles(item.azimuth, expected.azimuth) == pytest.approx(0, abs=3)
    page.click("#toggle-3d")
    expect(page.locator("#plan-view")).to_be_hidden()
    assert tab.download_layout() == converted.to_projection()

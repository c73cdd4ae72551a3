import numpy as np
import pytest

from poseadapter.data.synthetic import random_layout, render
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.meshes import PROXY_NAMES
from poseadapter.rendering.guide import GUIDE_BACKGROUND, describe_orientation, render_guide
from poseadapter.rendering.nouns import find_proxy_name
from poseadapter.rendering.proxies import PROXIES, REAL_COUNTERPARTS
from poseadapter.rendering.proxy_selection import select_proxy, select_proxy_colour

POSED = {"box": [0.125, 0.25, 0.875, 0.75], "azimuth": 0}


def render_objects(*objects, size=96):
    return render_guide(Layout.parse({"objects": objects}), size)


def test_the_schema_names_every_proxy():
    assert {*PROXY_NAMES, *REAL_COUNTERPARTS.values()} == set(PROXIES)


@pytest.mark.parametrize("name", PROXY_NAMES)
def test_a_proxy_fills_its_box_and_has_a_front(name):
    front, back, left, right = (
        render_objects({**POSED, "caption": "a red object", "mesh": name, "azimuth": azimuth, "polar": 10})
        for azimuth in (0, 180, 90, 270)
    )
    rows, columns = np.nonzero(left.coverage)
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (12, 24, 83, 71)
    assert (np.asarray(left.image)[left.coverage == 0] == GUIDE_BACKGROUND).all()

    def compute_mismatch_fraction(a, b):
        return (np.abs(np.asarray(a, int) - np.asarray(b, int)).max(axis=2) > 60).mean()

    assert compute_mismatch_fraction(front.image, back.image) > 0.004
    assert (
        compute_mismatch_fraction(np.fliplr(left.image), right.image)
        < compute_mismatch_fraction(left.image, right.image) / 3
    )


def test_toy_guides_equal_rendered_scenes():
    layout = random_layout(0, 0, 4, 4, depth="random")
    guide = render_guide(layout, 128, toys=True)
    covered = guide.coverage == 1
    assert covered.mean() > 0.1
    assert (np.asarray(guide.image)[covered] == np.asarray(render(layout))[covered]).all()


@pytest.mark.parametrize(("depth", "is_cleared"), [(1, True), (3, False)])
def test_nearer_object_without_proxy_clears_coverage(depth, is_cleared):
    bus = {**POSED, "caption": "a bus", "mesh": "bus", "depth": 2}
    expected = render_objects(bus).coverage
    assert expected[32:48, 32:48].min() == 1
    expected[24:48, 24:48] *= not is_cleared
    assert (
        render_objects(bus, {"caption": "a lamp", "box": [0.25, 0.25, 0.5, 0.5], "depth": depth}).coverage == expected
    ).all()


@pytest.mark.parametrize(
    ("caption", "proxy", "colour"),
    [
        ("a dog bed", "bed", "light grey"),
        ("a man on a white horse", "person", "light grey"),
        ("A black woman in a yellow raincoat", "person", "yellow"),
        ("a black and white cat sleeping on a red sofa", "cat", "black"),
        ("a close-up photo of a shiny, RED sports car.", "car", "red"),
        ("a car with red wheels", "car", "light grey"),
        ("a running dog", "dog", "light grey"),
        ("a gray dog runs", "dog", "grey"),
        ("a dark-green pickup-truck parked outside", "truck", "green"),
        ("a red-haired girl", "person", "light grey"),
        ("a dog sled", None, None),
        ("a bus stop", None, None),
        ("a hot dog", None, None),
        ("teddy_bear", None, None),
        ("a cat-shaped lamp", None, None),
        ("a man's hat", None, None),
        ("two cars", None, None),
        ("一辆卡车", None, None),
        ("...", None, None),
    ],
)
def test_head_noun_selects_proxy(caption, proxy, colour):
    assert find_proxy_name(caption) == proxy
    assert proxy is None or select_proxy_colour(caption, proxy) == colour


@pytest.mark.parametrize(
    ("changes", "proxy"),
    [
        ({}, "car"),
        ({"category": "bus"}, "bus"),
        ({"category": "vehicle"}, "car"),
        ({"category": "bus", "mesh": "van"}, "van"),
        ({"mesh": "none"}, None),
        ({"box": None}, None),
        ({"azimuth": None}, None),
    ],
)
def test_proxy_selection_precedence(changes, proxy):
    assert select_proxy(LayoutObject.parse({"caption": "a taxi", **POSED, **changes}), toys=True) == proxy


def test_describe_orientation():
    def describe_angles(**angles):
        return describe_orientation(LayoutObject.parse({"caption": "a lamp", **angles}))

    assert describe_angles() == ""
    assert describe_angles(azimuth=90) == "in side view, facing left"
    assert describe_angles(azimuth=180, polar=50, rotation=-30).endswith(
        "away from the camera, seen from above, tilted to the right"
    )

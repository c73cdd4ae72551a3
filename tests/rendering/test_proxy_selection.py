import numpy as np
import pytest

from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.meshes import PROXY_NAMES
from poseadapter.rendering.guide import render_guide
from poseadapter.rendering.proxy_selection import find_matching_proxy_name, get_proxy_vertices, select_proxy
from poseadapter.rendering.toys import TOYS

POSED = {"box": [0.1, 0.1, 0.9, 0.9], "azimuth": 40, "polar": 15}


@pytest.mark.parametrize(
    ("caption", "category", "expected"),
    [
        ("a shiny, dark-red sports car parked outside", None, "car"),
        ("a golden retriever", None, "dog"),
        ("a black and white cat looking up", None, "cat"),
        ("a smiling old woman wearing a yellow raincoat", None, "person"),
        ("a silver airliner flying over the sea", None, "plane"),
        ("a red Ferrari", "car", "car"),
        ("a taxi", "vehicle", "car"),
        ("a lion", None, None),
        ("a lion", "cat", None),
        ("a dachshund", None, None),
        ("a dog bed", "bed", None),
        ("an office chair", None, None),
        ("a pickup truck", None, None),
        ("a paper plane", None, None),
        ("a double-decker bus", None, None),
        ("a closed laptop", None, None),
        ("a seated woman", None, None),
        ("a woman sitting in an armchair", None, None),
        ("a man on a white horse", None, None),
        ("a woman, waist up", None, None),
        ("portrait of a judge", "person", None),
        ("a dog runs", None, None),
        ("a sparrow in flight", None, None),
        ("...", None, None),
    ],
)
def test_automatic_proxy_has_the_kind_and_posture_of_the_caption(caption, category, expected):
    assert find_matching_proxy_name(caption, category) == expected


@pytest.mark.parametrize("aspect", [0.5, 1, 2])
@pytest.mark.parametrize(("stretch", "expected"), [(0.79, None), (0.81, "car"), (1.24, "car"), (1.26, None)])
def test_automatic_proxy_is_stretched_by_at_most_a_quarter(aspect, stretch, expected):
    length, _, height = np.ptp(get_proxy_vertices("car"), axis=0)
    box = [0, 0, 0.1 * stretch * length / height / aspect, 0.1]
    item = LayoutObject.parse({"caption": "a car", "box": box, "azimuth": 90})
    assert select_proxy(item, aspect=aspect) == expected
    assert render_guide(Layout(objects=[item]), (int(64 * aspect), 64)).coverage.any() == bool(expected)
    assert select_proxy(item.replace(mesh="car"), aspect=aspect) == "car"


@pytest.mark.parametrize("name", ["person", "car", "dog", "chair", "truck", "plane"])
def test_3d_proxy_depends_on_the_size_and_not_on_the_clipped_box(name):
    def select_for_size(size):
        camera = {"position": [0, 0, 0.5], "look_at": [0, 30, 0.5], "fov": 1}
        layout = Layout.parse({"camera": camera, "objects": [{"caption": name, "position": [0, 30, 0], "size": size}]})
        return select_proxy(layout.objects[0])

    assert select_for_size(None) in (name, f"real_{name}")
    assert select_for_size([1, 1, 1]) is None


@pytest.mark.parametrize("name", TOYS)
def test_toys_are_selected_only_for_toy_models(name):
    item = LayoutObject.parse({"caption": f"a red {name}", **POSED})
    assert select_proxy(item, toys=True) == select_proxy(item.replace(mesh=name), toys=True) == name
    assert select_proxy(item, aspect=None) not in TOYS


@pytest.mark.parametrize(
    ("name", "size"),
    [("dog", (1.2, 0.27, 0.8)), ("chair", (0.5, 0.45, 0.9)), ("truck", (7.5, 2.4, 3.4)), ("plane", (38, 35, 11.8))],
)
def test_real_models_get_real_proportions(name, size):
    proxy = select_proxy(LayoutObject.parse({"caption": "an object", "mesh": name, **POSED}))
    assert np.ptp(get_proxy_vertices(proxy), axis=0) == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("name", sorted({*PROXY_NAMES} - {"duck"}))
def test_proxy_has_no_hue_unless_the_caption_names_a_colour(name):
    def compute_max_chroma(caption, azimuth):
        layout = Layout.parse({"objects": [{"caption": caption, "mesh": name, **POSED, "azimuth": azimuth}]})
        return np.ptp(np.asarray(render_guide(layout, 64).image), axis=2).max()

    assert max(compute_max_chroma(f"a {name}", azimuth) for azimuth in (40, 220)) <= 16
    assert compute_max_chroma(f"a red {name}", 40) > 100


def test_everyday_layouts_get_no_wrong_proxy(shared):
    objects = [item for path in (shared / "layouts/everyday").glob("*.json") for item in Layout.load(path).objects]
    assert {item.caption: proxy for item in objects if (proxy := select_proxy(item))} == {
        "a vintage camera": "camera",
        "a silver DSLR camera": "camera",
        "a golden retriever": "real_dog",
    }

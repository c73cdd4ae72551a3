import json
from itertools import combinations
from random import Random

import jsonschema
import pytest

from poseadapter.layout import Layout, LayoutError, MeshFile


def make_layout(*objects):
    return Layout.parse({"objects": [{"caption": "a car", **item} for item in objects]})


def make_object(bottom, depth=None, left=0.0):
    return {"box": [left, bottom / 3, left + 0.4, bottom], "depth": depth}


@pytest.mark.parametrize(
    ("objects", "order"),
    [
        ([make_object(0.9), make_object(0.5), {}], [2, 1, 0]),
        ([make_object(0.5), make_object(0.5)], [0, 1]),
        ([make_object(0.9, 2), make_object(0.5, 0)], [0, 1]),
        ([make_object(0.9, 1), make_object(0.5, 1)], [1, 0]),
        ([make_object(0.9), make_object(0.5, -3)], [1, 0]),
        # The third overlaps the first alone and ends lower, so it occludes it, regardless of the second box.
        ([make_object(0.5, 1), make_object(0.9, 2, left=0.6), make_object(0.7)], [1, 0, 2]),
    ],
)
def test_depth_order(objects, order):
    assert make_layout(*objects).far_to_near() == order


SOFA, CAT = {"box": [0.05, 0.3, 0.95, 0.9]}, {"box": [0.35, 0.42, 0.6, 0.68]}
COLLAR, TABLE = {"box": [0.4, 0.5, 0.45, 0.55]}, {"box": [0.3, 0.6, 0.7, 1]}


@pytest.mark.parametrize(
    ("objects", "order"),
    [
        ([SOFA, CAT], [0, 1]),
        ([COLLAR, TABLE, CAT, SOFA], [3, 2, 0, 1]),
        ([{"box": [0.35, 0.28, 0.6, 0.68]}, SOFA], [1, 0]),
        ([CAT | {"depth": 2}, SOFA | {"depth": 1}], [0, 1]),
        ([CAT | {"depth": 1}, SOFA | {"depth": 1}], [1, 0]),
        ([CAT, SOFA | {"depth": 2}, TABLE | {"depth": 1}], [1, 0, 2]),
    ],
)
def test_an_enclosed_box_is_in_front_unless_depths_differ(objects, order):
    assert make_layout(*objects).far_to_near() == order


def test_a_depth_without_a_counterpart_is_reported():
    (note,) = make_layout(SOFA, CAT | {"depth": 5}).list_depth_notes()
    assert note.startswith('object 2 ("a car"): its depth (5) is not compared with object 1')
    assert make_layout(SOFA | {"depth": 1}, CAT | {"depth": 5}, {"box": [0, 0, 0.1, 0.1]}).list_depth_notes() == []


def test_explicit_depths_take_precedence():
    random = Random(0)
    for _ in range(100):
        layout = make_layout(*(make_object(random.uniform(0.1, 1), random.choice([None, 0, 1, 2])) for _ in range(6)))
        order = layout.far_to_near()
        depths = [depth for index in order if (depth := layout.objects[index].depth) is not None]
        assert sorted(order) == list(range(6))
        assert all(far >= near for far, near in combinations(depths, 2))


def test_unset_depth_and_mesh_are_not_serialized():
    assert make_layout({}).to_dict() == {"version": 1, "objects": [{"caption": "a car"}]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" Car ", "car"),
        ("NONE", "none"),
        ("models\\Van.GLB", MeshFile("models/Van.GLB")),
        ({"file": "van.obj", "front": "-X", "up": "z"}, MeshFile("van.obj", "-x", "+z")),
    ],
)
def test_mesh_values_are_normalized(value, expected):
    layout = make_layout({"mesh": value, "depth": "0"})
    assert (layout.objects[0].mesh, layout.objects[0].depth) == (expected, 0)
    assert Layout.from_json(layout.to_json()) == layout
    jsonschema.validate(layout.to_dict(), Layout.model_json_schema())


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"depth": "near"}, "depth: 'near' is not a finite number"),
        ({"mesh": "trukc"}, 'Did you mean "truck"'),
        ({"mesh": "van.blend"}, "not a mesh format"),
        ({"mesh": "https://example.invalid/van.glb"}, "never downloaded"),
        ({"mesh": {"front": "-z"}}, 'needs a "file"'),
        ({"mesh": {"file": "van.glb", "up": "+z"}}, "along one axis"),
        ({"mesh": {"file": "van.glb", "up": ""}}, "not an axis"),
        ({"mesh": {"file": "van.glb", "forward": "x"}}, 'unknown key "forward"'),
        ({"mesh": False}, "wrong form"),
    ],
)
def test_invalid_values_report_object_and_cause(item, cause):
    with pytest.raises(LayoutError, match=f"object 1.*{cause}"):
        make_layout(item)


def test_save_rebases_mesh_paths(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/scene.json").write_text(make_layout({"mesh": "van.glb"}).to_json())
    layout = Layout.load(tmp_path / "a/scene.json")
    assert layout.objects[0].mesh.file == (tmp_path / "a/van.glb").resolve().as_posix()
    layout.save(tmp_path / "b/c/copy.json")
    assert json.loads((tmp_path / "b/c/copy.json").read_text())["objects"][0]["mesh"] == "../../a/van.glb"
    assert Layout.load(tmp_path / "b/c/copy.json") == layout


def test_jsonl_input_gets_dataset_hint(tmp_path):
    (tmp_path / "metadata.jsonl").write_text(2 * (json.dumps(make_layout({}).to_dict()) + "\n"))
    with pytest.raises(LayoutError, match=r"several layouts.*dataset's directory") as error:
        Layout.load(tmp_path / "metadata.jsonl")
    assert "double quotes" not in str(error.value)

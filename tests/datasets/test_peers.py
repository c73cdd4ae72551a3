import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from poseadapter import Layout

MIG_YAML = """\
a photo of a red teddy bear and a red teddy bear and a blue bus:
  a red teddy bear:
  - [0.1, 0.2, 0.3, 0.4]
  - [0.5, 0.5, 1.0000001, 0.75]
  coco_id: '12'
  a blue bus:
  - [0, 0, 0.5, 0.25]
"""
INSTANCES = {
    "caption": "a fox by a wall",
    "width": 800,
    "height": 400,
    "annos": [{"bbox": [200, 100, 400, 301], "mask": [], "category_name": "", "caption": "a fox"}],
}


@pytest.fixture
def run_import(cli, tmp_path):
    def run(format_name, name, content=None):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        result = cli("layout", "import", "--format", format_name, tmp_path / name, "--out", tmp_path / "out")
        return result, {path.stem: Layout.load(path) for path in sorted((tmp_path / "out").glob("[!.]*.json"))}

    return run


@pytest.mark.parametrize("name", ["mig.yaml", "mig.json"])
def test_coco_mig_imports_from_yaml_and_json(run_import, name):
    boxes = [(0.1, 0.2, 0.3, 0.4), (0.5, 0.5, 1, 0.75), (0, 0, 0.5, 0.25)]
    labels = ["a red teddy bear", "a red teddy bear", "a blue bus"]
    segments = [{"bbox": box, "label": label} for box, label in zip(boxes, labels, strict=True)]
    scored = {"12": {"caption": MIG_YAML.partition(":")[0], "segment": segments}}
    layout = run_import("coco-mig", name, MIG_YAML if name == "mig.yaml" else scored)[1]["mig_12"]
    assert [(item.caption, item.box) for item in layout.objects] == list(zip(labels, boxes, strict=True))
    assert [(item.category, item.angles) for item in layout.objects[1:]] == [("teddy bear", None), ("bus", None)]
    assert layout.prompt == MIG_YAML.partition(":")[0]


@pytest.mark.parametrize("kind", ["eval", "training"])
def test_layoutsam_imports_eval_and_training_rows(run_import, tmp_path, kind):
    info = {"file_name": "../sa_7.jpg", "width": 2000, "height": 1000}
    row = info | {
        "image": {"bytes": b"", "path": ""},
        "global_caption": "A quay.",
        "bbox_list": "[[0, 250, 500, 1000]]",
    }
    row |= {"region_captions": "['a boat']", "detail_region_captions": '["A fisher\'s boat."]'}
    region = {"bbox": [0, 250, 500, 1000], "description": "a boat", "detail_description": "A fisher's boat."}
    if kind == "training":
        row = {"image_path": "x", "metadata": {"global_caption": "A quay.", "image_info": info, "bbox_info": [region]}}
    pq.write_table(pa.Table.from_pylist([row, row]), tmp_path / "test.parquet")
    layouts = run_import("layoutsam", "test.parquet")[1]
    assert layouts.keys() == {"sa_7", "sa_7-2"}
    [boat] = layouts["sa_7"].objects
    assert (boat.caption, boat.category, boat.box) == ("A fisher's boat.", "a boat", (0, 0.25, 0.25, 1))
    assert (layouts["sa_7"].prompt, layouts["sa_7"].aspect) == ("A quay.", 2)


def test_oribench_bins_convert_to_degrees_and_invalid_case_is_skipped(run_import):
    valid_case = {"prompts": "an owl, and a cat.", "phrases": ["owl", "cat"]}
    valid_case["orientations"] = [[[[317, 90, 90]], [[0, 100, 85]]]]
    result, layouts = run_import("oribench", "multi.json", [valid_case | {"phrases": ["owl"]}, valid_case])
    assert "multi.json, case 1: it does not have an orientation" in result.stderr
    actual = [(item.caption, item.box, item.angles) for item in layouts.pop("multi_0001").objects]
    assert actual == [("an owl", None, (317, 0, 0)), ("a cat", None, (0, 10, -5))] and not layouts


def test_instancediffusion_boxes_are_xywh_and_rerun_preserves_edits(run_import, tmp_path):
    layout = run_import("instancediffusion", "fox.json", INSTANCES)[1]["fox"]
    assert (layout.objects[0].box, layout.aspect, layout.objects[0].category) == ((0.25, 0.25, 0.75, 1), 2, None)
    layout.replace(prompt="edited").save(tmp_path / "out" / "fox.json")
    assert run_import("instancediffusion", "fox.json")[1]["fox"].prompt == "edited"


@pytest.mark.parametrize(
    ("format_name", "content", "message"),
    [
        ("instancediffusion", INSTANCES | {"annos": [{"bbox": [1, 1, 9, 9], "occludes": ""}]}, "OcclusionFormer"),
        ("instancediffusion", INSTANCES | {"annos": [{"bbox": [500, 100, 700, 300]}]}, "leaves the 800 x 400"),
        ("instancediffusion", INSTANCES | {"annos": [{"bbox": [0.1, 0.1, 0.5, 0.5]}]}, "looks like fractions"),
        ("instancediffusion", INSTANCES | {"annos": [{"point": [5, 5], "caption": "a"}]}, "Points"),
        ("instancediffusion", json.dumps(INSTANCES)[:50], "in.json is not valid JSON"),
        ("oribench", INSTANCES, "Check --format"),
        ("coco-mig", INSTANCES, "Check --format"),
        ("layoutsam", {"bbox_list": "print('run')"}, '"bbox_list" is not a list'),
    ],
)
def test_file_in_wrong_format_is_rejected(run_import, format_name, content, message):
    result, layouts = run_import(format_name, "in.json", content)
    assert result.exit_code == 1 and message in result.stderr and not layouts
    assert run_import("instancediffusion", "fox.json", INSTANCES)[0].exit_code == 0

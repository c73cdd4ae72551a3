import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from poseadapter import Layout, LayoutError
from poseadapter.drawing import draw_layout
from poseadapter.layout.overlay import AXIS_COLOURS

DUCK = {"caption": "a yellow duck", "box": [0.25, 0.5, 0.75, 1], "azimuth": 315, "polar": 10}
CANONICAL_LAYOUT = Layout.parse({"objects": [DUCK]})


@pytest.mark.parametrize(
    "change",
    [
        {"azimuth": -45},
        {"azimuth": 675},
        {"azimuth": " Front right "},
        {"azimuth": "front_right"},
        {"azimuth": "315°", "polar": "10"},
        {"caption": " a\N{NO-BREAK SPACE}yellow\n duck "},
        {"rotation": None, "category": None},
        {"rotation": 360},
        {"box": np.array([0.25, 0.5, 0.75, 1.0000001])},
    ],
)
def test_equivalent_inputs_are_normalized(change):
    assert Layout.parse({"objects": [DUCK | change]}) == CANONICAL_LAYOUT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_load_detects_unicode_encoding(tmp_path, encoding):
    text = json.dumps({"objects": [DUCK | {"caption": "un café"}]}, indent=1, ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Layout.load(tmp_path / "a.json").objects[0].caption == "un café"


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"box": [0.5, 0.1, 0.3, 0.2]}, "that is [0.5, 0.1, 0.8, 0.3]"),
        ({"box": [10, 10, 90, 90]}, '"canvas"'),
        ({"box": [-0.1, 0, 0.5, 0.5]}, "leaves the image"),
        ({"box": [0.1, 0.1, 0.1, 0.5]}, "is empty"),
        ({"box": [0.1, 0.1, 0.5]}, "x min, y min, x max, y max"),
        ({"box": ["0,1", 0, 1, 1]}, "not a finite number"),
        ({"azimuth": True}, "not a finite number"),
        ({"azimuth": float("inf")}, "not a finite number"),
        ({"azimuth": "up"}, "front-left"),
        ({"azimuth": None}, 'need an "azimuth"'),
        ({"polar": 91}, "-90 to 90"),
        ({"caption": None}, "missing"),
        ({"category": "a \ud83d"}, "half of a character"),
        ({"caption": 5}, "not text"),
        ({"bbox": [0, 0, 1, 1]}, 'Did you mean "box"'),
    ],
)
def test_invalid_object_error_has_index_and_fix(change, expected_message):
    with pytest.raises(LayoutError) as error:
        Layout.parse({"objects": [DUCK, DUCK | change]}, "scene.json")
    assert [problem.object_index for problem in error.value.problems] == [1]
    assert str(error.value).startswith("scene.json: object 2") and expected_message in str(error.value)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "empty"),
        ("[]", "braces"),
        ('{"objects": {"caption": "a"}}', "square brackets"),
        (
            '{"objects": [{"caption": "a", "azimuth": 1, "azimuth": 2}]}',
            'object 1 ("a"): the key "azimuth" is given twice',
        ),
        ('{"objects": [], "objects": []}', "twice"),
        ('{"objects": [{"caption": "a"},]}', "no comma before"),
        ('{"canvas": [512, 512], "objects": [{"caption": "a", "box": [0, 0, 0.5, 0.5]}]}', "looks like fractions"),
        ('{"canvas": [512, 256], "objects": [{"caption": "a", "box": [0, 0, 99, 300]}]}', "512 x 256 canvas"),
        ('{"version": 2, "new": 1}', "Upgrade"),
        ('{"width": 511.5}', "integer number"),
        (json.dumps({"objects": [DUCK] * 65}), "limit is 64"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
        pytest.param(" " * 2**23, "over 4 MB", id="large"),
        ('{"prompt": "café"}', "UTF-8"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "a.json").write_bytes(text.encode("cp1252"))
    with pytest.raises(LayoutError, match=r"a\.json") as error:
        Layout.load(tmp_path / "a.json")
    assert expected_message in str(error.value)


def test_unset_azimuth_differs_from_zero():
    unset, front = Layout.parse({"objects": [{"caption": "a ball"}, {"caption": "a dog", "azimuth": 0}]}).objects
    assert (unset.angles, unset.box, front.angles) == (None, None, (0, 0, 0))
    assert unset.to_dict() == {"caption": "a ball"}


def test_save_round_trips_without_canvas(tmp_path):
    layout = Layout.parse(
        {"canvas": [800, 400], "objects": [DUCK | {"box": [200, 200, 600, 400]}], "meta": {"a": [1, "\ud83d"]}}
    )
    layout.save(tmp_path / "a.json")
    written = json.loads((tmp_path / "a.json").read_text())
    assert "canvas" not in written and written["version"] == 1 and written["objects"][0]["box"] == DUCK["box"]
    assert Layout.load(tmp_path / "a.json") == layout
    assert layout.compute_size(512) == (720, 368)
    assert layout.replace(width=1024).compute_size(512) == (1024, 512)


def test_the_prompt_joins_captions_and_background():
    layout = Layout.parse({"objects": [DUCK, {"caption": "A boat."}], "background": "on sand"})
    assert layout.full_prompt == "a yellow duck, A boat, on sand"
    assert layout.replace(prompt="toys").full_prompt == "toys"


def test_json_schema_accepts_input_and_output_forms(cli):
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(json.loads(cli("layout", "schema").stdout))
    assert validator.is_valid(CANONICAL_LAYOUT.to_dict())
    assert validator.is_valid({"canvas": [9, 9], "objects": [{"caption": "a", "box": [1, 1, 5, 5], "azimuth": "back"}]})
    assert not validator.is_valid({"objects": [DUCK | {"azimut": 3}]})


@pytest.mark.parametrize(("azimuth", "side"), [("left", -1), ("right", 1)])
def test_front_arrow_follows_azimuth(azimuth, side):
    layout = Layout.parse({"objects": [DUCK | {"azimuth": azimuth}]})
    drawing = np.asarray(draw_layout(layout, Image.new("RGB", (64, 64))))
    red = np.argwhere((drawing == Image.new("RGB", (1, 1), AXIS_COLOURS[0]).getpixel((0, 0))).all(-1))
    assert drawing.shape == (512, 512, 3)
    assert side * (red[:, 1].mean() - 256) > 40


def test_show_never_overwrites(cli, tmp_path):
    CANONICAL_LAYOUT.save(tmp_path / "a.json")
    paths = [cli("layout", "show", tmp_path / "a.json", "--out", tmp_path).stdout.strip() for _ in range(2)]
    assert len(set(paths)) == 2 and Image.open(paths[1]).size == (512, 512)
    assert cli("layout", "show", tmp_path / "a.json", "--out", paths[0]).exit_code == 1


def test_handwritten_files_load_or_report_errors(shared, cli):
    directory = shared / "layouts"
    valid_paths, invalid_paths = sorted(directory.glob("same/*")), sorted(directory.glob("refused/*"))
    assert valid_paths and invalid_paths
    for path in valid_paths:
        assert Layout.load(path) == Layout.load(directory / "clean.json"), path.name
    for path in invalid_paths:
        result = cli("sample", path)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert f"{path.name}: object " in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["dataset", "--help"], ["sample", "bad.json"], ["sample", "cat.json"]]
)
def test_help_and_validation_errors_do_not_import_torch(tmp_path, arguments):
    (tmp_path / "bad.json").write_text("{")
    (tmp_path / "cat.json").write_text('{"objects": [{"caption": "a cat"}]}')
    command = [sys.executable, "-X", "importtime", "-m", "poseadapter", *arguments]
    imported = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert " typer\n" in imported and " torch\n" not in imported and "Traceback" not in imported

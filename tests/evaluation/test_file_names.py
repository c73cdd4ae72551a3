import json

import pytest
from PIL import Image

from poseadapter.data.peers.importing import import_layouts
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.evaluation.file_names import match_images
from poseadapter.io.images import encode_png
from poseadapter.layout import Layout

RED_PROMPT, BLUE_PROMPT = "a photo of a red bus", "a photo of a blue bus"
EDITIONS = {
    "mig.yaml": {RED_PROMPT: {"a red bus": [[0, 0, 1, 1]], "coco_id": "6"}},
    "mig.json": {"6": {"caption": BLUE_PROMPT, "segment": [{"bbox": [0, 0, 1, 1], "label": "blue bus"}]}},
}


@pytest.fixture
def match_file_names(tmp_path):
    def create_and_match(*names):
        (tmp_path / "images").mkdir(exist_ok=True)
        for name in names:
            Image.new("RGB", (8, 8)).save(tmp_path / "images" / name)
        cases = read_benchmark(tmp_path / "layouts").cases
        return {
            case.name: file.name for case, file in zip(cases, match_images(cases, tmp_path / "images"), strict=True)
        }

    return create_and_match


def import_files(directory, format_name, files):
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    import_layouts([directory / name for name in files], format_name, directory / "layouts")


def test_duplicate_samples_are_reported_as_ambiguous(match_file_names, tmp_path):
    Layout(prompt="x").save(tmp_path / "layouts/x.json")
    assert match_file_names("x_seed0-2.png") == {"x": "x_seed0-2.png"}
    with pytest.raises(PoseAdapterError, match=r"x_seed0-2\.png and .*x_seed0\.png both match"):
        match_file_names("x_seed0.png")


def test_origen_file_names_match(match_file_names, tmp_path):
    case = {"prompts": "a bus", "phrases": ["bus"], "orientations": [[[[0, 90, 90]]]]}
    import_files(tmp_path, "oribench", {"single.json": [case] * 2})
    matches = match_file_names("prompt_0.png", "prompt_1.png", "prompt_10.png", "prompt_1_orientation_rendered.png")
    assert matches == {"single_0000": "prompt_0.png", "single_0001": "prompt_1.png"}


def test_migc_file_names_match_by_edition(match_file_names, tmp_path):
    import_files(tmp_path, "coco-mig", EDITIONS)
    matches = match_file_names(
        f"{RED_PROMPT}_420_6.png",
        f"anno_{RED_PROMPT}_420_6.png",
        f"{BLUE_PROMPT}_420_6.png",
        f"{RED_PROMPT}_420_16.png",
    )
    assert matches == {"mig_json_6": f"{BLUE_PROMPT}_420_6.png", "mig_yaml_6": f"{RED_PROMPT}_420_6.png"}
    assert Layout.load(tmp_path / "layouts/mig_json_6.json").objects[0].category == "bus"


def test_images_from_other_edition_are_rejected(match_file_names, tmp_path):
    import_files(tmp_path, "coco-mig", {"mig.json": EDITIONS["mig.json"]})
    with pytest.raises(PoseAdapterError, match=r"mig_6: .* other edition"):
        match_file_names(f"{RED_PROMPT}_420_6.png")
    png_content = encode_png(Image.new("RGB", (8, 8)), {"layout": {"prompt": RED_PROMPT}})
    (tmp_path / "images/mig_6_seed0.png").write_bytes(png_content)
    with pytest.raises(PoseAdapterError, match=r"mig_6_seed0\.png is of another prompt"):
        match_file_names()

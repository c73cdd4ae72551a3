"""PNG records: finding the files that an image depends on, and opening those of earlier releases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from poseadapter.sampling import ModelOptions, Settings, create_record, read_record

TESTBED = Path(__file__).parents[2] / "benchmarks" / "testbed"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a layout, beside a directory for models and other files."""
    for name in "project", "assets":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("scene.json").write_text(json.dumps({"objects": [{"caption": "a vase", "box": [0.1, 0.1, 0.9, 0.9]}]}))
    return tmp_path


@pytest.mark.parametrize("changed", ["model", "lora", "guide"])
def test_png_repeats_until_a_file_that_it_depends_on_changes(cli, miniature, lora_state_dict, project, changed):
    paths = {"model": "../assets/model", "lora": "../assets/style.safetensors", "guide": "../assets/draft.png"}
    shutil.copytree(miniature("sd3"), paths["model"])
    save_file(lora_state_dict, paths["lora"])
    Image.new("RGB", (50, 40), "red").save(paths["guide"])
    options = [part for name, path in paths.items() for part in (f"--{name}", Path(path).resolve())]
    original = Path(cli("sample", "scene.json", *options, "--steps", 2, "--dtype", "float32").stdout.strip())
    assert b"assets" not in original.read_bytes()
    assert Path(cli("sample", original).stdout.strip()).read_bytes() == original.read_bytes()

    if changed == "model":
        shutil.rmtree(Path(paths["model"], "text_encoder_3"))
    elif changed == "lora":
        save_file({name: 2 * weight for name, weight in lora_state_dict.items()}, paths["lora"])
    else:
        Image.new("RGB", (50, 40), "blue").save(paths["guide"])
    result = cli("sample", original)
    assert result.exit_code != 0 and "has changed" in result.stderr and f"--{changed}" in result.stderr


def test_record_omits_the_default_strength_of_a_reference(make_pipe, single_object_layout):
    pipe = make_pipe(family="flux2")
    pipe.unload_pose_adapter()
    for strength in None, 0.5:
        record = create_record(pipe, single_object_layout, Settings(guide_strength=strength), ModelOptions())
        assert record.settings.guide_strength == strength and "a guide image" in record.control


def test_format_2_png_opens_with_no_controlnet_and_reports_its_changed_control(cli, tmp_path):
    path = Path(__file__).with_name("format2_regions.png")
    record = read_record(path)
    assert (record.settings.seed, record.settings.steps, record.settings.guide_strength) == (5, 4, 0.65)
    assert record.options.controlnet == "none" and record.layout.objects[0].caption == "a red truck"
    result = cli("sample", path, "--model", TESTBED, "--out", tmp_path)
    repeated = Path(result.stdout.strip())
    assert "from an earlier release" in result.stderr
    assert (read_record(repeated).layout, read_record(repeated).settings) == (record.layout, record.settings)
    assert np.asarray(Image.open(repeated)).shape == np.asarray(Image.open(path)).shape
    assert "earlier release" not in cli("sample", repeated, "--out", tmp_path).stderr

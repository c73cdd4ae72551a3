"""`poseadapter.evaluate` on pipelines and on layouts in memory, and `--describe-layout`."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
from diffusers import SD3ControlNetModel, SD3Transformer2DModel
from PIL import Image

from poseadapter import Layout, PoseAdapterError, PoseAdapterPipeline, evaluate
from poseadapter.data.dataset import read_dataset
from poseadapter.data.synthetic import render, write_dataset
from poseadapter.evaluation import run
from poseadapter.evaluation.benchmark import Case
from poseadapter.evaluation.layout_description import add_layout_description
from poseadapter.evaluation.metrics import METRICS
from poseadapter.evaluation.results import Report, Scores
from poseadapter.sampling import read_record

TRUCK = {"objects": [{"caption": "a red truck", "box": [0.1, 0.3, 0.8, 0.8], "azimuth": 60}], "background": "on snow"}


@pytest.fixture
def scenes(tmp_path):
    return write_dataset(tmp_path / "scenes", 2, seed=5, max_objects=2)


def test_pipeline_gives_the_images_and_scores_of_the_command(cli, scenes, tmp_path):
    cli(
        "evaluate",
        scenes,
        "--steps",
        2,
        "--seed",
        3,
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--out",
        tmp_path / "cli",
    )
    pipe = PoseAdapterPipeline.demo()
    report, expected = (
        evaluate(pipe, read_dataset(scenes), tmp_path / "api", steps=2, seed=3),
        Report.load(tmp_path / "cli"),
    )
    assert (report.overall, report.subsets, report.breakdowns) == (
        expected.overall,
        expected.subsets,
        expected.breakdowns,
    )
    assert report.objects == expected.objects
    actual_pixels, expected_pixels = (
        Image.open(item.directory / "pictures/images/000001.png").tobytes() for item in (report, expected)
    )
    assert actual_pixels == expected_pixels
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, shift=7.0)
    with pytest.raises(PoseAdapterError, match="scheduler was"):
        evaluate(pipe, scenes, tmp_path / "api", steps=2, seed=3)


def test_report_records_the_controlnet_and_its_options(cli, miniature, scenes, tmp_path):
    transformer = SD3Transformer2DModel.from_pretrained(miniature("sd3"), subfolder="transformer")
    SD3ControlNetModel.from_transformer(transformer, 1, 0, load_weights_from_transformer=False).save_pretrained(
        tmp_path / "cnocs"
    )
    command = ["evaluate", scenes, "--limit", 1, "--model", miniature("sd3"), "--steps", 2, "--out", tmp_path / "out"]
    command += ["--controlnet", tmp_path / "cnocs", "--controlnet-end", 0.5, "--no-regions"]
    assert cli(*command).exit_code == 0
    source = Report.load(tmp_path / "out").data["source"]
    assert (Path(source["controlnet_name"]).name, source["controlnet_end"]) == ("cnocs", 0.5)
    assert (source["regions"], source["describe_layout"], source["control"]) == (False, False, "the ControlNet")
    assert str(tmp_path) not in json.dumps(source)
    assert "regions was False" in cli(*command[:-1]).stderr


def test_images_are_matched_to_layouts_in_memory_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    render(Layout.parse(TRUCK)).save("images/truck.png")
    Image.new("RGB", (128, 128), "white").save("images/<b>empty.png")
    report = evaluate("images", {"truck": TRUCK, "<b>empty": Layout.parse(TRUCK)}, judge="rendered")
    assert (report.overall.acc_ls, report.overall.intervals["acc_ls"], report.overall.fid) == (50, (0, 100), None)
    assert [(row["picture"], row["found"]) for row in report.objects] == [("truck", True), ("<b>empty", False)]
    assert report.subsets["single-front"].object_count == 2
    assert "50.0 <small>[0.0, 100.0]" in report._repr_html_()
    assert report.directory is None and [path.name for path in tmp_path.iterdir()] == ["images"]


def test_scores_have_a_field_for_every_metric():
    assert METRICS.keys() < {item.name for item in fields(Scores)}


@pytest.mark.parametrize(
    ("source", "layouts", "options", "message"),
    [
        (".", TRUCK, {}, r"Write \[layout\]"),
        (".", [], {}, "no layouts"),
        (".", {"../truck": TRUCK}, {}, "relative file name"),
        (".", [TRUCK, {"objects": [{"box": [0, 0, 1, 1]}]}], {}, r"layouts\[1\]"),
        (".", [TRUCK], {"num_inference_steps": 2}, "no option num_inference_steps.* steps"),
        (".", [TRUCK], {"describe_layout": True}, "generate nothing"),
        (".", [TRUCK], {"limit": 0}, "limit >= 1"),
        (".", [TRUCK], {"frame": "wide"}, "got 'wide'"),
        ([Image.new("RGB", (8, 8))], [TRUCK], {}, "got list"),
    ],
)
def test_invalid_arguments_are_rejected(source, layouts, options, message, tmp_path):
    with pytest.raises(PoseAdapterError, match=message):
        evaluate(source, layouts, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_description_names_regions_directions_and_relations():
    objects = [
        {"caption": "a bus", "box": [0.7, 0.6, 1, 0.9], "azimuth": 180},
        {"caption": "a cat.", "box": [0, 0.4, 0.3, 0.6], "azimuth": 0, "depth": 1},
        {"caption": "a dog", "box": [0.2, 0.3, 0.6, 0.7], "azimuth": 95, "depth": 2},
        {"caption": "a kite", "box": [0.8, 0, 1, 0.2]},
        {"caption": "a bird"},
    ]
    assert add_layout_description(Layout.parse({"prompt": "A park.", "objects": objects})).prompt == (
        "A park. A bus is at the bottom right, facing away from the camera. A cat is on the left, facing the camera. "
        "A dog is in the centre, facing left. A kite is at the top right. "
        "A cat is in front of a dog. A dog is to the left of a bus. A bus is below a kite."
    )


def test_description_is_generated_with_and_recorded_but_not_scored(cli, miniature, tmp_path, monkeypatch):
    Layout.parse(TRUCK).save(tmp_path / "layouts/truck.json")
    scored_prompts, score_image = [], run.score_image

    def record_prompt(image, layout, evaluators):
        scored_prompts.append(layout.full_prompt)
        return score_image(image, layout, evaluators)

    monkeypatch.setattr(run, "score_image", record_prompt)
    command = ["evaluate", tmp_path / "layouts", "--judge", "rendered", "--steps", 1, "--out", tmp_path / "out"]
    assert "vocabulary" in cli(*command, "--describe-layout").stderr
    assert cli(*command, "--model", miniature("sd3"), "--describe-layout").exit_code == 0
    expected_prompt = "a red truck, on snow. A red truck is in the centre, facing front-left."
    assert read_record(tmp_path / "out/pictures/truck.png").layout.prompt == expected_prompt
    assert scored_prompts == ["a red truck, on snow"]
    assert json.loads((tmp_path / "out/report.json").read_text())["source"]["describe_layout"] is True
    assert "describe_layout was True" in cli(*command, "--model", miniature("sd3")).stderr


def test_letterboxing_a_tall_3d_layout_equals_widening_its_camera():
    camera = {"position": [0, 0, 1.6], "look_at": [0, 8, 0.8]}
    objects = [{"caption": "a car", "position": [-1, 12, 0], "size": [4, 2, 1.4], "heading": -45}]
    # At an aspect ratio of tan(30) = 0.577, a horizontal field of view of 60 degrees is 90 degrees vertically.
    tall = Layout.parse({"aspect": 3**-0.5, "camera": camera | {"fov": 60}, "objects": objects})
    expected = Layout.parse({"aspect": 1, "camera": camera | {"fov": 90}, "objects": objects})
    actual = Case("tall", tall, None).fit_layout_to_frame(square=True)
    assert actual.camera.fov == pytest.approx(90, abs=1e-3)
    assert actual.objects[0].box == pytest.approx(expected.objects[0].box, abs=1e-4)

"""`dataset generate` with real pipelines. `format2.json` holds the files of a format 2 run that was interrupted."""

import json
from pathlib import Path

import numpy as np
from diffusers import SD3Transformer2DModel
from PIL import Image

from poseadapter.bench.models import build_random_controlnet
from poseadapter.data.dataset import read_dataset
from poseadapter.dataset_generation import job, run
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.io.output_directory import read_job_record


def test_format2_run_resumes(cli, tmp_path):
    for name, text in json.loads(Path(__file__).with_name("format2.json").read_text()).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "images").mkdir()
    Image.new("RGB", (128, 128), "green").save(tmp_path / "images/000000.png")
    options = ["--categories", "truck, duck", "--max-objects", 1, "--steps", 4, "--count", 2]
    assert cli("dataset", "generate", *options, "--out", tmp_path).exit_code == 0
    first, second = read_dataset(tmp_path).rows
    assert (first.objects[0].azimuth, second.objects[0].category) == (251.6, "duck")
    assert Image.open(tmp_path / first.file_name).getcolors() == [(128 * 128, (0, 128, 0))]


def test_controlnet_conditions_3d_scenes_and_is_recorded(cli, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "load_required_evaluators", lambda *_: Evaluators(None, None))
    monkeypatch.setattr(
        job, "verify_images", lambda images, layouts, *_: [layout.to_projection() for layout in layouts]
    )
    transformer = SD3Transformer2DModel.from_pretrained(tiny_backbone, subfolder="transformer")
    build_random_controlnet(transformer).save_pretrained(tmp_path / "controlnet")

    def generate_dataset(controlnet, name):
        options = ["--categories", "car, chair", "--count", 1, "--resolution", 64, "--steps", 2, "--guidance-scale", 1]
        return cli(
            "dataset",
            "generate",
            "--model",
            tiny_backbone,
            "--controlnet",
            controlnet,
            *options,
            "--out",
            tmp_path / name,
        )

    assert generate_dataset(tmp_path / "controlnet", "with").exit_code == 0
    assert generate_dataset("none", "without").exit_code == 0
    assert ["controlnet" in read_job_record(tmp_path / name)["inputs"]["model"] for name in ("with", "without")] == [
        True,
        False,
    ]
    assert not np.array_equal(*(Image.open(tmp_path / name / "images/000000.png") for name in ("with", "without")))
    assert "model.controlnet was" in generate_dataset("none", "with").stderr

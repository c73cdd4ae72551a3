"""Layout accuracy and reproducibility of the bundled demo weights."""

import json
from pathlib import Path

import pytest
import torch

from poseadapter import Layout, PoseAdapterPipeline
from poseadapter.backbones import model_resolver
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.evaluation.scoring import score_image
from poseadapter.sampling import Settings, draw

EXAMPLES = sorted((Path(__file__).resolve().parents[2] / "examples").glob("*.json"))


def test_weights_are_small_and_contain_no_absolute_path():
    files = [path for path in model_resolver.DEMO_DIRECTORY.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 30e6
    assert not [path for path in files if path.suffix == ".json" and ': "/' in path.read_text()]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_match_their_layouts(demo_pipe, path):
    layout, evaluator = Layout.load(path), ToyJudge()
    objects = score_image(draw(demo_pipe, layout, Settings()), layout, Evaluators(evaluator, evaluator))["objects"]
    assert all(item["iou"] > 0.8 and item["facing"] for item in objects), objects


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_unseen_scenes_reach_85_miou_and_accuracy(cli, tmp_path, dtype):
    cli("dataset", "synthetic", "--out", tmp_path / "scenes", "--count", 60, "--seed", 777)
    assert cli("evaluate", tmp_path / "scenes", "--out", tmp_path / "report", "--dtype", dtype).exit_code == 0
    overall = json.loads((tmp_path / "report/report.json").read_text())["overall"]
    assert overall["miou"] >= 85 and overall["acc_22_5"] >= 85


@pytest.mark.slow
def test_train_demo_reproduces_bundled_architecture(cli, tmp_path, demo_pipe):
    settings = "train.steps=2", "train.batch_size=2", "train.compile=false", "validation.every=0"
    result = cli("train-demo", "--out", tmp_path, "--scenes", 32, "--decoder-steps", 2, *settings)
    pipe = PoseAdapterPipeline.from_pretrained(result.stdout.strip())
    pipe.load_pose_adapter(result.stdout.strip())
    assert pipe.defaults == demo_pipe.defaults and pipe.pose_adapter.config.backbone == "demo"
    for name, model in pipe.components.items():
        if isinstance(model, torch.nn.Module):
            assert model.num_parameters() == demo_pipe.components[name].num_parameters(), name
    # The text encoders are never trained, so the recipe gives the bundled ones exactly.
    torch.testing.assert_close(pipe.encode_captions(["a red duck"]), demo_pipe.encode_captions(["a red duck"]))

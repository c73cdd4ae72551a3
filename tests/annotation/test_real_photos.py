import json
import math
import shutil

import pytest
import torch

from poseadapter.annotators.orientation import OrientNetwork
from poseadapter.cli.train import train
from poseadapter.data.dataset import read_dataset
from poseadapter.layout.geometry import compute_box_iou

DETR, SMOLVLM = "facebook/detr-resnet-50", "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT_AND_DOG = "000000219578.jpg"


@pytest.mark.slow
def test_annotated_real_photos_train_for_one_step(shared, cli, tiny_backbone, tmp_path, monkeypatch):
    def run_dataset_command(*arguments):
        result = cli("dataset", *arguments)
        assert result.exit_code == 0, result.stderr

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(OrientNetwork(64, 1, 902).state_dict(), "random.pt")
    (tmp_path / "photos").mkdir()
    shutil.copy(shared / "data/coco/val2017" / CAT_AND_DOG, "photos")
    orientation_options = ["--orientation", "random.pt", "--min-confidence", 0]

    run_dataset_command("coco", shared / "data/coco", "--out", "coco")
    run_dataset_command("annotate", "coco", "--out", "coco-labelled", *orientation_options, "--captioner", "none")
    run_dataset_command("images", "photos", "--out", "mine")
    model_options = ["--detector", DETR, "--captioner", SMOLVLM, *orientation_options]
    run_dataset_command("annotate", "mine", "--out", "mine-labelled", "--categories", "cat, dog", *model_options)

    (row,) = read_dataset("mine-labelled").rows
    (ground_truth,) = (row for row in read_dataset("coco").rows if row.file_name == CAT_AND_DOG)
    assert sorted(item.category for item in row.objects) == ["cat", "dog"]
    for item in row.objects:
        assert (
            max(
                compute_box_iou(item.box, other.box)
                for other in ground_truth.objects
                if other.category == item.category
            )
            > 0.8
        )
        assert item.meta["made_by"] == {"box": DETR, "angles": "random.pt", "caption": SMOLVLM}
        assert item.category in item.caption.lower()
        assert len(item.caption) > len(item.category)
    assert "cat" in row.prompt.lower() or "dog" in row.prompt.lower()

    for dataset in ("coco-labelled", "mine-labelled"):
        overrides = ["data.resolution=64", "data.workers=0", "train.steps=1", "train.batch_size=1", "log.every=1"]
        train([f"backbone.name={tiny_backbone}", f"data.root={dataset}", f"output_dir=run-{dataset}", *overrides])
        metrics = [json.loads(line) for line in (tmp_path / f"run-{dataset}/metrics.jsonl").read_text().splitlines()]
        assert 0 < next(entry["train/loss"] for entry in metrics if "train/loss" in entry) < math.inf

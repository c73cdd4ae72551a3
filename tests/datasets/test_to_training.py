import json
import math

import pytest


@pytest.mark.slow
def test_documented_dataset_commands_produce_trainable_datasets(shared, tiny_backbone, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        ("coco", shared / "data" / "coco", "--out", "data/coco"),
        ("curate", "data/coco", "--out", "data/coco-curated"),
        ("kitti", shared / "data" / "kitti", "--out", "data/kitti"),
        ("images", shared / "data" / "coco" / "val2017", "--out", "data/photos"),
        ("merge", "data/coco-curated", "data/kitti", "data/photos", "--out", "data/all"),
        ("split", "data/all", "--out", "data/split"),
    ):
        assert cli("dataset", *command).exit_code == 0
    overrides = [f"backbone.name={tiny_backbone}", "data.resolution=64", "train.steps=2", "train.batch_size=16"]
    for name in "coco", "split/train":
        output_directory = tmp_path / "runs" / name
        result = cli(
            "train", "experiment=debug", *overrides, f"data.root=data/{name}", f"output_dir={output_directory}"
        )
        assert result.exit_code == 0, result.stderr
        metrics = [json.loads(line) for line in (output_directory / "metrics.jsonl").read_text().splitlines()]
        assert [math.isfinite(entry["train/loss"]) for entry in metrics if "train/loss" in entry] == [True]
        assert (output_directory / "adapter" / "config.json").exists()

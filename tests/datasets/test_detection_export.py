import json

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from poseadapter.data.dataset import read_dataset
from poseadapter.data.detection_export import export_detections
from poseadapter.data.sources.coco import read_coco

TRUCK = {"caption": "a red truck", "category": "truck", "box": [0.25, 0.25, 1, 0.75], "azimuth": 0, "polar": -5.5}
CHAIR = {"caption": "一把椅子", "category": "椅子", "box": [0, 0.5, 0.125, 1], "depth": 3}
ROWS = [
    {"file_name": "a.png", "background": "on grass", "objects": [TRUCK, {"caption": "a bird"}, CHAIR]},
    {"file_name": "trip/a.jpg", "objects": [TRUCK | {"azimuth": 271.25, "rotation": 10}], "meta": {"group": "trip"}},
    {"file_name": "empty.png", "prompt": "nothing is labelled"},
]


def list_labels(row):
    return [(item.caption, item.category, item.box, item.angles, item.depth) for item in row.objects if item.box]


def test_coco_export_loads_in_pycocotools_and_round_trips(make_dataset, cli, tmp_path):
    source, output_directory = make_dataset("data", ROWS), tmp_path / "coco"
    result = cli("dataset", "export", source, "--format", "coco", "--out", output_directory)
    assert result.stdout == f"{output_directory}\n" and "1  objects dropped: no box" in result.stderr
    coco = COCO(output_directory / "annotations/instances_train.json")
    actual = [
        (
            coco.imgs[annotation["image_id"]]["file_name"],
            coco.cats[annotation["category_id"]]["name"],
            annotation["bbox"],
        )
        for annotation in coco.anns.values()
    ]
    assert actual == [
        ("a.png", "truck", [8, 6, 24, 12]),
        ("a.png", "椅子", [0, 12, 4, 12]),
        ("trip_a.jpg", "truck", [8, 6, 24, 12]),
    ]
    predictions = [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 1}
        for annotation in coco.anns.values()
    ]
    scores = COCOeval(coco, coco.loadRes(predictions), "bbox")
    scores.evaluate(), scores.accumulate(), scores.summarize()
    assert scores.stats[0] == pytest.approx(1)

    read_coco(output_directory, tmp_path / "back")
    before, after = read_dataset(source).rows[:2], read_dataset(tmp_path / "back").rows
    assert list(map(list_labels, after)) == list(map(list_labels, before))
    assert [row.full_prompt for row in after] == [row.full_prompt for row in before]
    assert after[1].meta["group"] == "trip" and not after[0].objects[0].meta["provisional"]


def test_real_coco_boxes_round_trip(shared, tmp_path):
    read_coco(shared / "data/coco", tmp_path / "data")
    export_detections(tmp_path / "data", tmp_path / "out", "coco")

    def read_boxes(path):
        coco = COCO(path)
        annotations = (annotation for annotation in coco.anns.values() if not annotation["iscrowd"])
        return sorted(
            (
                coco.imgs[annotation["image_id"]]["file_name"],
                coco.cats[annotation["category_id"]]["name"],
                [round(value, 2) for value in annotation["bbox"]],
            )
            for annotation in annotations
        )

    exported = read_boxes(tmp_path / "out/annotations/instances_train.json")
    assert len(exported) == 127 and exported == read_boxes(shared / "data/coco/annotations/instances_val2017.json")


def test_yolo_export_has_five_columns_shared_classes_and_separate_angle_files(make_dataset, tmp_path):
    make_dataset("split/train", ROWS), make_dataset("split/test", [{"objects": [CHAIR]}])
    export_detections(tmp_path / "split", output_directory := tmp_path / "yolo", "yolo")
    config = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert config == {"train": "images/train", "val": "images/test", "names": {0: "truck", 1: "椅子"}}
    truck, chair = [0, 0.625, 0.5, 0.75, 0.5], [1, 0.0625, 0.75, 0.125, 0.5]
    assert np.loadtxt(output_directory / "labels/train/a.txt").tolist() == [truck, chair]
    assert np.loadtxt(output_directory / "labels/test/000.txt").tolist() == chair
    np.testing.assert_equal(
        np.loadtxt(output_directory / "angles/train/a.txt"), [[*truck, 0, -5.5, 0], [*chair, *[np.nan] * 3]]
    )
    assert np.loadtxt(output_directory / "angles/train/trip_a.txt")[5:].tolist() == [271.25, -5.5, 10]
    assert (output_directory / "images/train/a.png").read_bytes() == (tmp_path / "split/train/a.png").read_bytes()
    assert not (output_directory / "images/train/a.png").samefile(tmp_path / "split/train/a.png")


def test_export_rerun_updates_labels_and_preserves_user_files(make_dataset, tmp_path):
    source, output_directory = make_dataset("data", ROWS), tmp_path / "yolo"
    export_detections(source, output_directory, "yolo")
    (output_directory / "data.yaml").write_text(
        edited_config := (output_directory / "data.yaml").read_text() + "flip_idx: []\n"
    )
    (output_directory / "labels/train.cache").write_text("the trainer's")
    (source / "metadata.jsonl").write_text(json.dumps(ROWS[0] | {"objects": [CHAIR, TRUCK]}))
    export_detections(source, output_directory, "yolo")
    assert [path.name for path in output_directory.glob("*/train/*")].count("a.txt") == 2 and not list(
        output_directory.rglob("trip_a.*")
    )
    assert np.loadtxt(output_directory / "labels/train/a.txt")[:, 0].tolist() == [1, 0]
    assert (output_directory / "data.yaml").read_text() == edited_config and (
        output_directory / "labels/train.cache"
    ).exists()
    with pytest.raises(ValueError, match="another command"):
        export_detections(source, output_directory, "coco")


def test_export_without_boxes_raises(make_dataset, tmp_path):
    with pytest.raises(ValueError, match="no image with a box"):
        export_detections(make_dataset("data", ROWS[2:]), tmp_path / "out", "coco")

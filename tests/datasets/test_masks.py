"""The instance masks of rendered scenes in a COCO export."""

import json

import numpy as np
import pytest

from poseadapter.data.dataset import read_dataset
from poseadapter.data.detection_export import export_detections
from poseadapter.data.review import open_review
from poseadapter.data.sources.coco import read_coco
from poseadapter.data.synthetic import render, write_dataset

SIZE = (96, 64)


def read_annotations(root):
    return json.loads((root / "annotations/instances_train.json").read_text())["annotations"]


def decode_mask(segmentation):
    counts = segmentation["counts"]
    return np.repeat(np.arange(len(counts)) % 2, counts).reshape(segmentation["size"], order="F").astype(bool)


@pytest.mark.parametrize("style", ["day", "dusk"])
def test_masks_are_the_pixels_that_depend_on_each_object(tmp_path, style):
    root = write_dataset(tmp_path / "toys", 3, sizes=[SIZE], style=style, depth="pairs")
    export_detections(root, tmp_path / "coco", "coco")
    annotations = iter(read_annotations(tmp_path / "coco"))
    for row in read_dataset(root).rows:
        masks = []
        for item in row.objects:
            masks.append(decode_mask((annotation := next(annotations))["segmentation"]))
            without_item = row.replace(objects=[other for other in row.objects if other is not item])
            is_changed = np.not_equal(render(row, SIZE, style), render(without_item, SIZE, style)).any(axis=2)
            assert annotation["area"] == masks[-1].sum() > 0.7 * is_changed.sum()  # edge pixels are partly covered
            assert is_changed[masks[-1]].mean() > 0.99
        assert not (masks[0] & masks[1]).any()
    assert read_coco(tmp_path / "coco", tmp_path / "again", split="train").object_count == 6


def test_rejected_object_still_occludes_and_edited_labels_give_no_masks(tmp_path, decide):
    root = write_dataset(tmp_path / "toys", 2, depth="pairs")
    export_detections(root, tmp_path / "before", "coco")
    far_index, near_index = read_dataset(root).rows[0].far_to_near()
    with open_review(root) as review:
        decide(review, 0, near_index, "reject")
        decide(review, 1, 0, box=[0, 0, 0.5, 0.5])
    assert "1  rendered scenes without masks" in export_detections(root, tmp_path / "after", "coco").format_summary()
    expected = read_annotations(tmp_path / "before")[far_index]["segmentation"]
    assert [entry["segmentation"] for entry in read_annotations(tmp_path / "after")] == [expected, [], []]

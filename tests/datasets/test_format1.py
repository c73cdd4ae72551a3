"""Datasets, decisions and ratings that format 1 wrote. `format1.json` holds their files, with images in base64.

In `streets`, the first of three cars was rejected, the third renamed and a cat added. The review of `birds` rejected
the fox and one of two birds, and was killed.
"""

import base64
import json
from dataclasses import replace
from pathlib import Path

import pytest

from poseadapter.data.annotation.annotator import AnnotationConfig
from poseadapter.data.annotation.job import annotate_dataset
from poseadapter.data.dataset import read_dataset
from poseadapter.data.review import open_review
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.evaluation.human.results import ImageRatings

EXPECTED_OBJECTS = [("a car", 0.14), ("a taxi", 0.55), ("cat", 0.35)]


@pytest.fixture
def format1_root(tmp_path):
    for name, content in json.loads(Path(__file__).with_name("format1.json").read_text()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(base64.b64decode(content) if name.endswith(".png") else content.encode())
    return tmp_path


def read_object_summaries(root):
    return [(item.caption, item.box and item.box[0]) for item in read_dataset(root).rows[0].objects]


def test_decisions_apply_to_the_dataset_and_to_its_rebuilds(format1_root):
    assert read_object_summaries(format1_root / "streets") == EXPECTED_OBJECTS
    for output_name in ("streets", "again"):
        read_kitti(format1_root / "kitti", format1_root / output_name)
        assert read_object_summaries(format1_root / output_name) == EXPECTED_OBJECTS


def test_shifted_source_ids_do_not_reassign_decisions(format1_root):
    label_path = format1_root / "kitti/label_2/0.txt"
    label_path.write_text(label_path.read_text().partition("\n")[2])
    assert len(read_kitti(format1_root / "kitti", format1_root / "again").problems["review decisions not applied"]) == 1
    assert read_object_summaries(format1_root / "again") == EXPECTED_OBJECTS


def test_review_resumes_and_preserves_manual_edits(format1_root, decide):
    metadata_path = format1_root / "streets/metadata.jsonl"
    metadata_path.write_text(metadata_path.read_text().replace("a taxi", "a cab"))
    with open_review(format1_root / "streets") as review:
        decide(review, 0, 3, "accept")
        decide(review, 0, 2, "reject")
    assert read_object_summaries(format1_root / "streets") == [("a car", 0.14), ("a cab", 0.55), ("a car", 0.1)]
    read_kitti(format1_root / "kitti", format1_root / "again")
    assert read_object_summaries(format1_root / "again") == [("a car", 0.1), *EXPECTED_OBJECTS[:2]]


def test_ambiguous_decision_is_reported_and_not_applied(format1_root, caplog):
    assert read_object_summaries(format1_root / "birds") == [("a bird", None)] * 2
    assert "fits several objects" in caplog.text


def test_an_annotation_resumes_without_a_model(format1_root):
    for _ in range(2):
        annotate_dataset(
            format1_root / "streets",
            format1_root / "annotated",
            AnnotationConfig(None, None, None),
            load_models=pytest.fail,
        )
        assert read_object_summaries(format1_root / "annotated") == EXPECTED_OBJECTS


def test_ratings_require_matching_layouts(format1_root):
    (case,) = read_benchmark(format1_root / "streets").cases
    assert (
        ImageRatings.read(format1_root / "ratings", [case], [format1_root / "streets/0.png"]).summarise_answers()[
            "rows"
        ][0]["percent"]
        == 50
    )
    rotated_layout = case.layout.replace(objects=[item.replace(azimuth=1) for item in case.layout.objects])
    with pytest.raises(PoseAdapterError, match="other layouts"):
        ImageRatings.read(
            format1_root / "ratings", [replace(case, layout=rotated_layout)], [format1_root / "streets/0.png"]
        )

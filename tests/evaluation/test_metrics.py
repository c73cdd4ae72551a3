from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.evaluation.benchmark import Case
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.intervals import compute_bootstrap_interval
from poseadapter.evaluation.metrics import (
    compute_breakdowns,
    compute_paired_differences,
    summarise_by_subset,
    summarise_metrics,
)
from poseadapter.evaluation.scoring import score_image
from poseadapter.layout import Layout

IMAGE = Image.new("RGB", (40, 20))
TOP_LEFT, BOTTOM_RIGHT = (0.0, 0.0, 0.5, 0.5), (0.5, 0.5, 1.0, 1.0)


def score_with_mocks(objects, predictions, compute_similarities=None):
    """Score `objects` with mock evaluators that return `predictions`, a list of (label, box, angles)."""
    detections = {Detection(label, box, 0.9): Orientation(*angles, 1.0) for label, box, angles in predictions}
    evaluators = Evaluators(
        SimpleNamespace(detect=lambda images, labels: [list(detections)]),
        SimpleNamespace(estimate=lambda images, groups: [[detections[detection] for detection in groups[0]]]),
        compute_similarities and SimpleNamespace(compute_similarities=compute_similarities),
    )
    layout = Layout.parse({"objects": objects})
    return {"subset": Case("a", layout, None).subset, **score_image(IMAGE, layout, evaluators)}


def test_metrics_match_hand_computed_values():
    record = score_with_mocks(
        [
            {"caption": "a red car", "category": "car", "box": TOP_LEFT, "azimuth": 359, "polar": 10, "rotation": 175},
            {"caption": "dog", "box": BOTTOM_RIGHT, "azimuth": 90},
            {"caption": "cat", "box": BOTTOM_RIGHT, "azimuth": 0},
            {"caption": "ball", "box": TOP_LEFT},
        ],
        [
            ("car", (0.0, 0.0, 0.5, 0.4), (1, 16, -175)),  # IoU 0.8
            ("dog", (0.5, 0.5, 1.0, 0.75), (113, -2, 0)),  # IoU 0.5, and 23 degrees off
            ("ball", TOP_LEFT, (77, 0, 0)),
        ],
    )
    summary = summarise_metrics([record])
    assert record["objects"][0]["azimuth_error"] == pytest.approx(2)
    assert record["objects"][2]["iou"] == 0
    expected = {"miou": 57.5, "acc_ls": 50, "acc_22_5": 100 / 3, "found": 75, "polar_error": 4, "rotation_error": 5}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert (summary["n"]["miou"], summary["n"]["acc_22_5"], summary["clip"]) == (4, 3, None)


def test_iou_threshold_is_exclusive_and_angle_tolerance_is_inclusive():
    (row,) = score_with_mocks(
        [{"caption": "car", "box": (0, 0, 1, 0.625), "azimuth": 0}], [("car", (0, 0, 1, 0.375), (22.5, 0, 0))]
    )["objects"]
    assert (row["iou"], row["in_box"], row["facing"]) == (0.6, False, True)


def test_detection_matches_at_most_one_object():
    record = score_with_mocks(
        [{"caption": "car", "box": (0, 0, 0.5, 0.4)}, {"caption": "car", "box": TOP_LEFT}],
        [("car", TOP_LEFT, (0, 0, 0))],
    )
    assert [row["iou"] for row in record["objects"]] == [0, 1]


def test_object_without_box_is_scored_on_orientation_only():
    summary = summarise_metrics([score_with_mocks([{"caption": "car", "azimuth": 10}], [("car", TOP_LEFT, (0, 0, 0))])])
    assert (summary["miou"], summary["acc_22_5"]) == (None, 100)


def test_object_without_orientation_is_excluded_from_angle_accuracy():
    objects = [{"caption": "ball", "box": TOP_LEFT}, {"caption": "car", "box": BOTTOM_RIGHT, "azimuth": 10}]
    summary = summarise_metrics(
        [score_with_mocks(objects, [("ball", TOP_LEFT, (180, 0, 0)), ("car", BOTTOM_RIGHT, (0, 0, 0))])]
    )
    assert (summary["miou"], summary["acc_22_5"]) == (100, 100)


def test_iou_matches_pycocotools():
    mask = pytest.importorskip("pycocotools.mask")
    for corners in np.sort(np.random.default_rng(0).random((30, 2, 2, 2)), axis=2):
        requested_box, detected_box = (tuple(box.ravel().tolist()) for box in corners)
        (row,) = score_with_mocks([{"caption": "car", "box": requested_box}], [("car", detected_box, (0, 0, 0))])[
            "objects"
        ]
        xywh_boxes = [[[*box[0], *(box[1] - box[0])]] for box in corners * (640, 480)]
        assert row["iou"] == pytest.approx(mask.iou(*xywh_boxes, [0])[0, 0])


def test_o_clip_crops_the_detected_box_and_a_miss_scores_zero():
    def compute_similarities(images, texts):
        assert [image.size for image in images] == [(40, 20), (10, 5), (20, 10)]
        assert texts == ["car, dog", "car", "dog"]
        return np.array([[0.35, 0, 0], [0, 0.3, 0.1], [0, 0.25, 0.2]])

    objects = [{"caption": "car", "box": TOP_LEFT}, {"caption": "dog", "box": BOTTOM_RIGHT}]
    summary = summarise_metrics(
        [score_with_mocks(objects, [("car", (0, 0, 0.25, 0.25), (0, 0, 0))], compute_similarities)]
    )
    assert (summary["clip"], summary["o_clip"], summary["leakage"]) == pytest.approx((0.35, 0.15, 50))


def test_subsets_and_breakdowns_average_over_objects():
    def make_car(azimuth):
        return {"caption": "car", "box": TOP_LEFT, "azimuth": azimuth}

    hit = [("car", TOP_LEFT, (90, 0, 0))]
    records = [
        score_with_mocks([make_car(90)], hit),
        score_with_mocks([make_car(270)], []),
        score_with_mocks([make_car(91)], hit),
        score_with_mocks([make_car(180)] * 2, hit),
    ]
    miou = {name: summary["miou"] for name, summary in summarise_by_subset(records).items()}
    assert miou == pytest.approx(
        {"overall": 60, "single-front": 50, "single-back": 100, "single": 200 / 3, "multi": 50}
    )
    tables = compute_breakdowns(records, rendered=False)
    assert tables["view"]["back views"]["acc_22_5"] == pytest.approx(100 / 3)
    assert {name: row["objects"] for name, row in tables["azimuth"].items()} == {"left": 2, "back": 2, "right": 1}
    assert list(tables["box_area"]) == ["15 to 30%"]
    assert {name: row["objects"] for name, row in tables["object_count"].items()} == {"1": 3, "2": 2}


def test_intervals_match_scipy_and_resample_per_image():
    values = np.random.default_rng(1).random(300)
    expected = stats.bootstrap((values,), np.mean, method="percentile", random_state=0).confidence_interval
    assert compute_bootstrap_interval(values, np.ones(300)) == pytest.approx(expected, abs=0.003)
    assert compute_bootstrap_interval(4 * values, np.full(300, 4)) == pytest.approx(
        compute_bootstrap_interval(values, np.ones(300))
    )


def test_paired_interval_detects_difference_when_unpaired_intervals_overlap():
    def make_records(ious):
        return [{"subset": None, "objects": [{"iou": iou}]} for iou in ious]

    base = np.random.default_rng(0).random(50) * 0.9
    worse, better = make_records(base), make_records(base + 0.02)
    assert summarise_metrics(better)["intervals"]["miou"][0] < summarise_metrics(worse)["intervals"]["miou"][1]
    assert summarise_metrics(compute_paired_differences(better, worse))["intervals"]["miou"] == pytest.approx((2, 2))

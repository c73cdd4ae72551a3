import numpy as np
import pytest
from PIL import Image

from poseadapter.annotators.interfaces import Detection
from poseadapter.data.synthetic import KINDS, random_layout, render
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.metrics import summarise_metrics
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.evaluation.scoring import score_image
from poseadapter.layout import Layout

EVALUATOR = ToyJudge()
LEFT, RIGHT = [0.05, 0.3, 0.45, 0.7], [0.55, 0.3, 0.95, 0.7]


def score_images(images, layouts):
    evaluators = Evaluators(EVALUATOR, EVALUATOR)
    return summarise_metrics([score_image(*pair, evaluators) for pair in zip(images, layouts, strict=True)])


def make_layout(*captions):
    objects = zip(captions, (LEFT, RIGHT), strict=False)
    return Layout.parse(
        {"objects": [{"caption": text, "box": box, "azimuth": 50, "polar": 15} for text, box in objects]}
    )


@pytest.fixture(scope="module")
def layouts():
    return [random_layout(77, index) for index in range(60)]


def test_ground_truth_scores_95_and_shuffled_images_score_at_chance(layouts):
    images = [render(layout) for layout in layouts]
    matched_summary = score_images(images, layouts)
    assert matched_summary["miou"] >= 95
    assert matched_summary["acc_22_5"] >= 95
    assert matched_summary["polar_error"] < 4
    assert matched_summary["rotation_error"] < 4
    assert matched_summary["leakage"] < 2
    shuffled = score_images(images[1:] + images[:1], layouts)
    assert shuffled["miou"] < 5
    assert shuffled["acc_22_5"] < 5


def test_random_azimuths_score_at_chance(layouts):
    """Every object is detected, and a random azimuth is within 22.5 degrees with probability 1/8."""
    rng = np.random.default_rng(0)
    requested_layouts = [
        layout.replace(objects=[item.replace(azimuth=rng.uniform(0, 360)) for item in layout.objects])
        for layout in layouts
    ]
    assert 5 < score_images(map(render, layouts), requested_layouts)["acc_22_5"] < 21


def test_scores_are_resolution_invariant(layouts):
    images = [render(layout, 256) for layout in layouts[:12]]
    small, large = (
        score_images([image.resize((side, side)) for image in images], layouts[:12]) for side in (512, 1024)
    )
    assert small["miou"] == pytest.approx(large["miou"], abs=0.7)
    assert small["acc_22_5"] == large["acc_22_5"] == 100


def test_scores_are_robust_to_blur_noise_style_and_aspect_ratio():
    layouts, rng = [random_layout(78, index, aspect=1.5) for index in range(15)], np.random.default_rng(0)
    blurred = [render(layout, (60, 40), "dusk").resize((156, 104), Image.Resampling.BICUBIC) for layout in layouts]
    noisy = [
        Image.fromarray((image + rng.normal(0, 8, (104, 156, 3))).clip(0, 255).astype("uint8")) for image in blurred
    ]
    summary = score_images(noisy, layouts)
    assert summary["miou"] > 90
    assert summary["acc_22_5"] > 90


@pytest.mark.parametrize("kind", KINDS)
def test_toy_matches_only_labels_of_its_kind_and_colour(kind):
    labels = [f"a {colour} {other}" for colour in ("red", "blue") for other in KINDS] + [kind]
    (detections,) = EVALUATOR.detect([render(make_layout(f"a red {kind}"))], [labels])
    assert [detection.label for detection in detections] == [f"a red {kind}", kind]


@pytest.mark.parametrize(
    ("rendered_captions", "binding", "leakage"),
    [
        (("a red truck", "a blue chair"), 100, 0),
        (("a blue truck", "a red chair"), 0, 100),
        (("a red truck", "a red chair"), 50, 50),
        (("a red truck", "a blue truck"), 50, 50),
        (("a red truck", "a green duck"), 50, 0),
        (("a red truck",), 50, 0),
    ],
)
def test_leakage_counts_attributes_of_other_objects(rendered_captions, binding, leakage):
    summary = score_images([render(make_layout(*rendered_captions))], [make_layout("a red truck", "a blue chair")])
    assert (summary["binding"], summary["leakage"], summary["found"]) == (binding, leakage, binding)


def test_duplicate_captions_match_distinct_toys():
    duplicate_layout = make_layout("a red truck", "a red truck")
    assert score_images([render(duplicate_layout)], [duplicate_layout])["acc_ls"] == 100
    assert score_images([render(make_layout("a red truck"))], [duplicate_layout])["found"] == 50


def test_images_without_toys_have_no_detections():
    noise = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype="uint8")
    for image in (
        render(make_layout()),
        Image.new("L", (1, 1)),
        Image.new("RGB", (9, 300), "red"),
        Image.fromarray(noise),
    ):
        assert EVALUATOR.toys(image) == []
        assert EVALUATOR.estimate([image], [[Detection("truck", tuple(LEFT), 1.0)]])[0][0].confidence == 0

"""Outputs of release 0.2.0: an interrupted evaluation of the demo, a rated one, its ratings and a comparison."""

import tarfile
from contextlib import chdir
from pathlib import Path

import pytest

from poseadapter import compare, evaluate
from poseadapter.evaluation.results import Report

SCENES, RATINGS = Path("scenes"), Path("ratings/round")


@pytest.fixture(autouse=True)
def format2_outputs(tmp_path):
    with tarfile.open(Path(__file__).with_name("format2.tar.xz")) as archive:
        archive.extractall(tmp_path)
    with chdir(tmp_path):
        yield


def test_interrupted_evaluation_resumes_and_pairs_with_an_old_report(cli):
    first_image = Path("interrupted/pictures/images/000000.png")
    content = first_image.read_bytes()
    command = ["evaluate", SCENES, "--steps", 2, "--device", "cpu", "--dtype", "float32", "--out", "interrupted"]
    assert "other inputs" in cli(*command, "--seed", 1).stderr
    assert cli(*command).exit_code == 0
    assert first_image.read_bytes() == content
    assert Report.load("interrupted").overall.image_count == 2
    scores = compare(["rated", "interrupted"], "comparison").scores
    assert scores["rated"]["overall"].acc_ls == 100
    assert "rated. Human ratings" in Path("comparison/comparison.html").read_text("utf-8")


def test_ratings_resume_after_review_and_replace_only_their_own_results(rate_images, accept_first_object):
    report = evaluate(None, SCENES, "rated", ratings=[rate_images(SCENES, Path("other/round"), "a", False)])
    assert [results["rows"][0]["percent"] for results in report.data["human"]] == [100, 0]
    accept_first_object(SCENES)
    report = evaluate(None, SCENES, "rated", ratings=[rate_images(SCENES, RATINGS, "b", False)])
    assert [results["rows"][0]["percent"] for results in report.data["human"]] == [50, 0]

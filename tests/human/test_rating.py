import json
from dataclasses import replace

import pytest
from PIL import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.evaluation.human.answers import AnswerStore
from poseadapter.evaluation.human.questions import lock_ratings_directory, make_questions
from poseadapter.evaluation.human.results import ImageRatings, compute_agreement, compute_results
from poseadapter.layout import Layout
from poseadapter.web.rating.session import RatingSession


def create_session(benchmark_directory, task="orientation", limit=None):
    methods = {name: benchmark_directory / name for name in ("ours", "theirs")}
    questions = make_questions(task, read_benchmark(benchmark_directory / "layouts").cases, methods, limit, 0, None)
    with lock_ratings_directory(benchmark_directory / task, task, questions):
        return RatingSession(questions, AnswerStore(benchmark_directory / task))


def answer_all_questions(rating, rater, get_answer=lambda question: True):
    views, view = [], rating.get_next_question(rater)
    while view["key"]:
        views.append(view)
        view = rating.record_answer(rater, view["key"], get_answer(rating.questions[view["key"]]))
    return views


def test_alpha_matches_hand_computed_values():
    # 20 answers, 6 of them yes; 4 of the 10 pairs differ. Alpha = 1 - 19 x 4 / (6 x 14).
    first, second = [0, 1, 0, 0, 0, 0, 0, 0, 1, 0], [1, 1, 1, 0, 0, 1, 0, 0, 0, 0]
    assert compute_agreement(zip(first, second, strict=True)) == pytest.approx((60, 1 - 76 / 84))
    # Three raters on one question contribute one disagreeing pair; the single answer is excluded.
    assert compute_agreement([[1, 1, 0], [0, 0], [1]]) == pytest.approx((60, 1 - 4 * 1 / (2 * 3)))
    assert compute_agreement([[1, 1], [1, 1]]) == (100, None)
    assert compute_agreement([[1], [0]]) == (None, None)


def test_each_oriented_object_gets_nearest_direction_question(benchmark_directory, caption):
    actual = {
        (view["subject"], view["question"]) for view in answer_all_questions(create_session(benchmark_directory), "a")
    }
    expected = {caption: "front", "a dog": "back-left", "a cat": "left", "a bus": "front-right"}
    assert actual == {(subject, f"Is the object facing {direction}?") for subject, direction in expected.items()}


def test_questions_disambiguate_objects_without_boxes(benchmark_directory):
    ducks = [{"caption": "a duck", "azimuth": azimuth} for azimuth in (90, 270, 85)]
    Layout.parse({"objects": [*ducks, {"caption": "a duck", "box": [0, 0, 0.3, 0.3]}]}).save(
        benchmark_directory / "layouts/pair.json"
    )
    views = [
        view for view in answer_all_questions(create_session(benchmark_directory), "a") if "duck" in view["subject"]
    ]
    assert {view["question"] for view in views} == {
        "Is one of them facing left?",
        "Is one of them facing right?",
        "Are at least 2 of them facing left?",
    }
    assert all(
        view["images"][0].endswith("-marked") for view in views
    )  # the overlay excludes the fourth duck by its box
    descriptions = next(
        view["asked"]
        for view in answer_all_questions(create_session(benchmark_directory, "study"), "a")
        if "duck" in str(view["asked"])
    )
    assert descriptions[1] == "2: a duck, anywhere, facing → to your right"


def test_existing_rater_name_requires_resume(benchmark_directory):
    rating = create_session(benchmark_directory)
    first = rating.join("a")
    with pytest.raises(PoseAdapterError, match="rating already"):
        rating.join("a")
    second = rating.record_answer("a", first["key"], True)
    with pytest.raises(PoseAdapterError, match="answered 1 of 8"):
        create_session(benchmark_directory).join("a")
    assert create_session(benchmark_directory).join("a", resume=True) == second


def test_methods_are_hidden_and_shuffled_for_each_rater(benchmark_directory):
    rating = create_session(benchmark_directory, "study")
    views = {rater: answer_all_questions(rating, rater) for rater in "abcd"}
    assert not any(word in json.dumps(views) for word in ("ours", "theirs", ".png", str(benchmark_directory)))
    orders = {tuple(view["key"] for view in rater_views) for rater_views in views.values()}
    assert len(orders) == 4
    assert {len(order) for order in orders} == {2 * (3 + 3 + 3 + 1)}  # the ball has no box and no angles


def test_results_match_hand_computed_values(benchmark_directory, cli):
    rating = create_session(benchmark_directory)
    answer_all_questions(rating, "a", lambda question: question.method == "ours")
    answer_all_questions(rating, "b", lambda question: question.method == "ours" and question.object_index == 0)
    results = json.loads(cli("rate", "results", benchmark_directory / "orientation", "--json").stdout)
    rows = {row["subset"]: row for row in results["ours"]["rows"]}
    percents = {"overall": 87.5, "single": 100, "single-front": 100, "single-back": 100, "multi": 75}
    assert {subset: row["percent"] for subset, row in rows.items()} == percents
    assert [rows["overall"][key] for key in ("items", "answers", "agreement")] == [4, 8, 75]
    assert 75 <= rows["overall"]["low"] < 87.5 < rows["overall"]["high"] <= 100
    assert {row["percent"] for row in results["theirs"]["rows"]} == {0}
    assert results["ours"]["raters"] == 2
    assert "87.5" in cli("rate", "results", benchmark_directory / "orientation").stdout


def test_answers_persist_across_restart_and_can_be_deleted(benchmark_directory):
    rating = create_session(benchmark_directory)
    first = rating.get_next_question("a")
    second = rating.record_answer("a", first["key"], True)
    assert create_session(benchmark_directory).get_next_question("a") == second
    assert create_session(benchmark_directory).record_answer("a", second["previous"], None) == first
    assert all(result["rows"] == [] for result in compute_results(benchmark_directory / "orientation").values())


def test_a_limit_samples_the_same_cases_for_every_method(benchmark_directory):
    questions = create_session(benchmark_directory, limit=2).questions.values()
    first_cases, second_cases = (
        {q.case.name for q in questions if q.method == method} for method in ("ours", "theirs")
    )
    assert first_cases == second_cases
    assert len(first_cases) == 2


def test_ratings_reject_changed_images_and_layouts(benchmark_directory):
    answer_all_questions(create_session(benchmark_directory), "a", lambda question: question.method == "theirs")
    cases = read_benchmark(benchmark_directory / "layouts").cases
    images = [benchmark_directory / f"theirs/{case.name}.png" for case in cases]
    ratings = ImageRatings.read(benchmark_directory / "orientation", cases, images)
    assert ratings.summarise_answers()["rows"][0]["percent"] == 100
    rotated_layout = cases[0].layout.replace(objects=[item.replace(azimuth=77) for item in cases[0].layout.objects])
    with pytest.raises(PoseAdapterError, match=f"other layouts than these: {cases[0].name}"):
        ImageRatings.read(
            benchmark_directory / "orientation", [replace(cases[0], layout=rotated_layout), *cases[1:]], images
        )
    Image.new("RGB", (64, 64)).save(benchmark_directory / "theirs/back.png")
    with pytest.raises(PoseAdapterError, match="other images"):
        ImageRatings.read(benchmark_directory / "orientation", cases, images)
    with pytest.raises(PoseAdapterError, match=r"pictures\.theirs"):
        create_session(benchmark_directory)


@pytest.mark.parametrize("defect", ["missing", "broken", "stretched"])
def test_invalid_image_is_reported_before_rating_starts(benchmark_directory, cli, defect):
    path = benchmark_directory / "ours/pair.png"
    path.unlink()
    if defect == "broken":
        path.write_text("not an image")
    elif defect == "stretched":
        Image.new("RGB", (128, 64)).save(path)
    result = cli(
        "rate",
        "study",
        benchmark_directory / "layouts",
        "--images",
        f"x={benchmark_directory / 'ours'}",
        "--out",
        benchmark_directory / "out",
    )
    assert result.exit_code == 1
    assert "pair" in result.stderr
    assert not (benchmark_directory / "out").exists()

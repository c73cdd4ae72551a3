import pytest

from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.evaluation.human.answers import AnswerStore
from poseadapter.evaluation.human.questions import lock_ratings_directory, make_questions


@pytest.fixture
def rate_images():
    """A function with which `rater` gives the answer `passed` on the orientation of every object in a dataset."""

    def save_answers(dataset_directory, ratings_directory, rater, passed):
        cases, methods = read_benchmark(dataset_directory).cases, {"true": dataset_directory / "images"}
        questions = make_questions("orientation", cases, methods, None, 0, None)
        with lock_ratings_directory(ratings_directory, "orientation", questions):
            for question in questions:
                AnswerStore(ratings_directory).save_answer(rater, question.key, passed)
        return ratings_directory

    return save_answers


@pytest.fixture
def accept_first_object(decide):
    """A function that accepts the first object of a dataset in review, unchanged."""
    from poseadapter.data.review import open_review

    def accept_object(dataset_directory):
        with open_review(dataset_directory) as review:
            decide(review, 0, 0)
        assert read_benchmark(dataset_directory).cases[0].layout.objects[0].meta["review"]["verdict"] == "accept"

    return accept_object

"""The state of a blind rating session. No response contains a method name or a file name."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from PIL.Image import Image

from poseadapter.drawing import draw_layout
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.human.answers import AnswerStore
from poseadapter.evaluation.human.questions import Question
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.images import open_image
from poseadapter.layout import Layout
from poseadapter.web.http_errors import ApiError
from poseadapter.web.rating.presentation import build_overlay_layout, format_question

DISPLAY_SIDE = 768
OVERLAY_SUFFIX = "-marked"

View = dict[str, Any]


class RatingSession:
    """Serves `questions` in a different order to each rater. Raters can work concurrently."""

    def __init__(self, questions: Sequence[Question], answers: AnswerStore) -> None:
        self.questions = {question.key: question for question in questions}
        self.answers = answers
        self._orders: dict[str, list[str]] = {}

    def render_image(self, key: str) -> Image:
        """Return the image of question `key`, with the layout overlay if `key` ends in `OVERLAY_SUFFIX`."""
        question = self._get_question(key.removesuffix(OVERLAY_SUFFIX))
        try:
            image = open_image(question.image)
        except PoseAdapterError:  # its message contains the path, which reveals the method
            raise ApiError(HTTPStatus.NOT_FOUND, "This image can no longer be read.") from None
        return draw_layout(
            build_overlay_layout(question) if key.endswith(OVERLAY_SUFFIX) else Layout.parse({}), image, DISPLAY_SIDE
        )

    def join(self, rater: str, resume: bool = False) -> View:
        """Return the next question for `rater`. A name that is in use is rejected unless `resume` is true."""
        answer_count = len(self.answers.by_rater.get(rater, ()))
        if not resume and (answer_count or rater in self._orders):
            raise ApiError(
                HTTPStatus.CONFLICT,
                f'"{rater}" is rating already, and has answered {answer_count} of {len(self.questions)}. '
                "If that is not you, choose another name.",
            )
        return self.get_next_question(rater)

    def get_next_question(self, rater: str) -> View:
        """Return the first unanswered question of `rater`, their progress and the key of their latest answer."""
        if rater not in self._orders:
            # Sorting by image keeps its questions together, and the sort is stable.
            sort_keys = {key: hash_json([rater, q.case.name, q.image_digest]) for key, q in self.questions.items()}
            self._orders[rater] = sorted(sort_keys, key=sort_keys.__getitem__)
        rater_answers = self.answers.by_rater[rater]
        key = next((key for key in self._orders[rater] if key not in rater_answers), None)
        view = {"rater": rater, "answered": len(rater_answers), "total": len(self.questions), "key": key}
        view["previous"] = next(reversed(rater_answers), None)
        if key is None:
            return view
        question = self.questions[key]
        images = [key + OVERLAY_SUFFIX] if build_overlay_layout(question).objects else []
        if question.object_index is None or not images:  # image-level: also show it without the overlay
            images.insert(0, key)
        return view | format_question(question) | {"images": images}

    def record_answer(self, rater: str, key: str, passed: bool | None) -> View:
        """Save an answer and return the next question. `passed=None` deletes the answer, so it is asked again."""
        self.answers.save_answer(rater, self._get_question(key).key, passed)
        return self.get_next_question(rater)

    def _get_question(self, key: str) -> Question:
        if key not in self.questions:
            raise ApiError(HTTPStatus.NOT_FOUND, "This question is not part of the study. Reload the page.")
        return self.questions[key]

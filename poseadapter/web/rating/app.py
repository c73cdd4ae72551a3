"""The rating page's endpoints. The async ones run on the event loop, which serializes them."""

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Response
from pydantic import AfterValidator, StrictBool

from poseadapter.web.http_errors import RequestBody
from poseadapter.web.rating.session import RatingSession, View
from poseadapter.web.server import build_jpeg_response, create_app

MAX_NAME_LENGTH = 60
MAX_IMAGE_SIDE = 2048


def _normalize_rater_name(name: str) -> str:
    if not 0 < len(name.strip()) <= MAX_NAME_LENGTH:
        raise ValueError(f"expected a name of 1 to {MAX_NAME_LENGTH} characters, got {len(name.strip())}.")
    return name.strip().lower()


class _RaterRequest(RequestBody):
    rater: Annotated[str, AfterValidator(_normalize_rater_name)]


class _JoinRequest(_RaterRequest):
    resume: bool = False


class _QuestionRequest(_RaterRequest):
    key: str


class _AnswerRequest(_QuestionRequest):
    passed: StrictBool


def create_rating_app(session: RatingSession) -> FastAPI:
    app = create_app("PoseAdapter rating", Path(__file__).parent / "page")

    @app.get("/rate/images/{key}")
    def get_image(key: str) -> Response:
        return build_jpeg_response(session.render_image(key), MAX_IMAGE_SIDE)

    @app.post("/rate/join")
    async def join_session(body: _JoinRequest) -> View:
        return session.join(body.rater, body.resume)

    @app.post("/rate/answer")
    async def record_answer(body: _AnswerRequest) -> View:
        return session.record_answer(body.rater, body.key, body.passed)

    @app.post("/rate/undo")
    async def undo_answer(body: _QuestionRequest) -> View:
        return session.record_answer(body.rater, body.key, None)

    return app

"""The review page's endpoints. Each saves its change, then returns the updated view of the image.

They run on the event loop, which serializes them. Changes identify images and objects by ID, because an index can
refer to a different item in another session or dataset.
"""

from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Response
from starlette.concurrency import run_in_threadpool

from poseadapter.data.identity import get_object_id
from poseadapter.data.review import DatasetReview
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image
from poseadapter.web.http_errors import RequestBody
from poseadapter.web.review.views import View, build_next_undecided_view, build_view, hash_labels, read_decoded_size
from poseadapter.web.server import build_jpeg_response, create_app

MAX_IMAGE_SIDE = 4096


class _NextUndecidedRequest(RequestBody):
    image: str | None = None


class _ShowRequest(RequestBody):
    image: str
    by: int = 0
    last: bool = False
    object: str | None = None


class _GoToRequest(RequestBody):
    number: int


class _DecisionRequest(RequestBody):
    image: str
    object: str
    digest: str  # `hash_labels` of the object as the tab displayed it
    verdict: Literal["accept", "reject"] = "accept"
    changes: dict[Literal["box", "angles", "caption"], Any] | None = None


class _AddObjectRequest(RequestBody):
    image: str
    category: str


class _UndoRequest(RequestBody):
    revision: str


def create_review_app(review: DatasetReview) -> FastAPI:
    app = create_app("PoseAdapter review", Path(__file__).parent / "page")

    def find_readable_row(key: str) -> int:
        """Return the row index of image `key`. Raise if it is unreadable, since it then cannot be reviewed."""
        read_decoded_size(review.get_image_path(index := review.find_row_index(key)))
        return index

    @app.get("/review/images/{key}")
    async def get_image(key: str) -> Response:
        path = review.get_image_path(review.find_row_index(key))
        return await run_in_threadpool(lambda: build_jpeg_response(open_image(path), MAX_IMAGE_SIDE))

    @app.post("/review/show")
    async def show_image(body: _ShowRequest) -> View:
        return build_view(review, review.find_row_index(body.image) + body.by, body.object, body.last)

    @app.post("/review/go-to")
    async def go_to_image(body: _GoToRequest) -> View:
        return build_view(review, body.number - 1)

    @app.post("/review/next-open")
    async def show_next_undecided(body: _NextUndecidedRequest) -> View:
        return build_next_undecided_view(review, 0 if body.image is None else review.find_row_index(body.image))

    @app.post("/review/decide")
    async def record_decision(body: _DecisionRequest) -> View:
        index = find_readable_row(body.image)
        if any(
            get_object_id(item) == body.object and hash_labels(item) != body.digest
            for item in review.get_objects(index)
        ):
            raise PoseAdapterError(
                "This object was changed outside this tab. Check its current labels, and decide again."
            )
        revision = review.decide_object(body.image, body.object, body.verdict, body.changes)
        return build_view(review, index, body.object) | {"revision": revision}

    @app.post("/review/add")
    async def add_object(body: _AddObjectRequest) -> View:
        index = find_readable_row(body.image)
        object_id, revision = review.add_object(body.image, body.category)
        return build_view(review, index, object_id) | {"revision": revision}

    @app.post("/review/undo")
    async def undo_decision(body: _UndoRequest) -> View:
        return build_view(review, *review.undo_revision(body.revision))

    return app

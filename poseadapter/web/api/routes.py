"""The API's endpoints."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from poseadapter import planner
from poseadapter.layout import Layout
from poseadapter.web.api import schemas
from poseadapter.web.api.file_routes import add_file_routes
from poseadapter.web.api.jobs import MAX_JOBS, Job
from poseadapter.web.api.reference_page import REFERENCE_URL, add_reference_page
from poseadapter.web.api.service import ModelService
from poseadapter.web.api.upload_store import UploadStore
from poseadapter.web.api.uploads import MAX_BODY_BYTES, MAX_TEMPORARY_BYTES, ImageStore
from poseadapter.web.server import create_app, describe_binary_response

JobName = Annotated[
    str | None,
    Query(pattern=r"^[\w-]{1,64}$", description="A client-defined name, used to poll or cancel this job."),
]


_LAYOUT_RESPONSE: dict[str, Any] = {"response_model": None, "responses": {200: {"model": Layout}}}


def create_api_app(service: ModelService, upload_directory: Path) -> FastAPI:
    """Create an app with only the API routes. It stores no results, and caches uploads in `upload_directory`."""
    app = create_app("PoseAdapter", max_body_bytes=MAX_BODY_BYTES)
    app.get("/", include_in_schema=False)(lambda: RedirectResponse(REFERENCE_URL))
    add_api_routes(app, service, ImageStore(), UploadStore(upload_directory, MAX_TEMPORARY_BYTES))
    return app


def add_api_routes(app: FastAPI, service: ModelService, image_store: ImageStore, upload_store: UploadStore) -> None:
    """Add the /api endpoints and their reference page to `app`. A route's `name` determines its operation ID."""
    jobs = service.jobs

    def validate_request[Body: schemas.SceneRequest, Result](
        body: Body, validate: Callable[[Body], Result]
    ) -> tuple[Body, Result]:
        """Return `body` with its uploads resolved, and the result of `validate` for that."""
        body = body.resolve_uploads(upload_store)
        return body, validate(body)

    async def run_image_job[Body: schemas.SceneRequest](
        request: Request,
        name: str | None,
        image_format: str,
        body: Body,
        validate: Callable[[Body], Any],
        task: Callable[[Body, Job], bytes],
    ) -> Response:
        """Resolve the uploads of `body` and validate it without waiting for other jobs, then queue `task`."""
        async with jobs.register_job(request, name) as job:
            await service.wait_for_pipeline(job)
            with upload_store.hide_paths():
                body, _ = await job.wait(service.validation_executor.submit(validate_request, body, validate))
                content = await job.run(service.generation_executor, partial(task, body))
        location = await run_in_threadpool(image_store.save_result, content, f".{image_format}")
        return Response(
            content, media_type=f"image/{image_format}", headers={"Content-Location": location} if location else {}
        )

    @app.get("/api/model", name="model")
    async def get_model_info() -> schemas.ModelInfo:
        """Return the model's name, its loading state and the queue length."""
        name = service.name if service.has_model else None
        return schemas.ModelInfo(
            model=name,
            instance=service.instance_id,
            ready=service.pipeline_future.done(),
            jobs=len(jobs),
            max_jobs=MAX_JOBS,
        )

    @app.post("/api/generate", name="generate", **describe_binary_response("image/png"))
    async def generate_image(body: schemas.SceneRequest, request: Request, job: JobName = None) -> Response:
        """Generate an image. The PNG embeds its layout and settings, so `poseadapter sample` can reproduce it."""
        return await run_image_job(request, job, "png", body, service.check_scene, service.generate_image)

    @app.post("/api/edit", name="edit", **describe_binary_response("image/png"))
    async def edit_image(body: schemas.EditRequest, request: Request, job: JobName = None) -> Response:
        """Move, rotate, add or remove objects in an image. Other pixels are unchanged."""

        def run_edit(body: schemas.EditRequest, job: Job) -> bytes:
            return service.edit_image(image_store.load_image(body.image), body, job)

        return await run_image_job(request, job, "png", body, service.check_edit, run_edit)

    @app.post("/api/turntable", name="turntable", **describe_binary_response("image/gif"))
    async def generate_turntable(body: schemas.TurntableRequest, request: Request, job: JobName = None) -> Response:
        """Rotate one object with fixed initial noise, and return a GIF."""
        return await run_image_job(request, job, "gif", body, service.check_turntable, service.generate_turntable)

    @app.post("/api/check", name="check")
    async def check_request(body: schemas.SceneRequest) -> schemas.CheckResult:
        """Validate a request as /api/generate does, and return its resolved settings. It bypasses the queue."""
        await service.wait_for_pipeline(job := Job())
        with upload_store.hide_paths():
            _, result = await job.wait(service.validation_executor.submit(validate_request, body, service.check_scene))
        return result

    @app.post("/api/guide", name="guide", **describe_binary_response("image/png"))
    def render_guide(body: schemas.LayoutRequest) -> Response:
        """Render a preview of the guide image: each object's posed proxy on a transparent background."""
        with upload_store.hide_paths():
            png = service.render_guide_preview(body.resolve_uploads(upload_store).layout)
        return Response(png, media_type="image/png")

    async def run_layout_job(request: Request, name: str | None, task: Callable[[Job], Layout]) -> dict[str, Any]:
        async with jobs.register_job(request, name) as job:
            await service.wait_for_pipeline(job)
            return (await job.run(service.auxiliary_executor, task)).to_dict()

    @app.post("/api/plan", name="plan", **_LAYOUT_RESPONSE)
    async def plan_layout(body: schemas.PlanRequest, request: Request, job: JobName = None) -> dict[str, Any]:
        """Generate a layout with a language model."""
        planner.check_instruction(body.instruction)
        return await run_layout_job(request, job, lambda _: service.plan_layout(body.instruction))

    @app.post("/api/detect", name="detect", **_LAYOUT_RESPONSE)
    async def detect_layout(body: schemas.DetectRequest, request: Request, job: JobName = None) -> dict[str, Any]:
        """Detect the objects in an image, and return its layout."""
        return await run_layout_job(
            request, job, lambda _: service.detect_layout(image_store.load_image(body.image), body.categories)
        )

    @app.get("/api/jobs/{name}", name="job_state")
    async def get_job_state(name: str) -> schemas.JobState:
        """Return a job's state and progress. A finished job returns 404."""
        job = jobs.get_job(name)
        return schemas.JobState(state="running" if job.running else "waiting", progress=job.progress)

    @app.delete("/api/jobs/{name}", name="cancel", status_code=HTTPStatus.NO_CONTENT)
    async def cancel_job(name: str) -> None:
        """Cancel a job. The request that created it returns 409."""
        jobs.get_job(name).cancel()

    add_file_routes(app, upload_store)
    add_reference_page(app)

"""The studio's server: the API, the page and the studio-only endpoints."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BeforeValidator, Field
from starlette.concurrency import run_in_threadpool

from poseadapter.io.files import read_json
from poseadapter.layout import Layout
from poseadapter.layout.camera_spec import CameraSpec
from poseadapter.layout.geometry import DIRECTIONS
from poseadapter.layout.meshes import NO_PROXY, PROXY_NAMES
from poseadapter.layout.overlay import BOX_COLOURS
from poseadapter.layout.schema import MAX_OBJECTS
from poseadapter.web.api.jobs import Job
from poseadapter.web.api.routes import add_api_routes
from poseadapter.web.api.schemas import CheckResult, RequestLayout, SceneRequest
from poseadapter.web.api.service import ModelService
from poseadapter.web.api.upload_store import UPLOAD_DIRECTORY_NAME, UploadStore
from poseadapter.web.api.uploads import MAX_BODY_BYTES, MAX_UPLOAD_BYTES, decode_upload
from poseadapter.web.http_errors import RequestBody
from poseadapter.web.server import create_app
from poseadapter.web.studio.depth_order import compute_reordered_depths
from poseadapter.web.studio.files import build_sample_command, load_uploaded_file
from poseadapter.web.studio.preview import render_control_preview
from poseadapter.web.studio.projection import convert_to_3d, project_scene
from poseadapter.web.studio.results import RESULTS_URL_PREFIX, ResultStore

PACKAGE_DIRECTORY = Path(__file__).parent
TOY_SIZE = (1.7, 1.05, 1.3)  # a new 3D object on a miniature, whose toys all have about the same size


class _UploadRequest(RequestBody):
    name: str
    content: str


class _SaveLayoutRequest(RequestBody):
    layout: Annotated[Layout, BeforeValidator(lambda data: Layout.parse(data))]


class _RestackRequest(RequestBody):
    layout: RequestLayout
    object: int
    nearer: bool


class _ProjectRequest(RequestBody):
    camera: CameraSpec
    frame: Layout  # only the keys that set the aspect ratio
    objects: list[dict[str, Any]] = Field(max_length=MAX_OBJECTS)


class _ConvertRequest(RequestBody):
    layout: RequestLayout
    to_3d: bool


def create_studio_app(service: ModelService, output_directory: Path) -> FastAPI:
    """Create the app, which saves images in `output_directory`. Requests are stateless: tabs share only the model."""
    app, result_store = (
        create_app("PoseAdapter studio", PACKAGE_DIRECTORY / "page", MAX_BODY_BYTES),
        ResultStore(output_directory),
    )
    upload_store = UploadStore(output_directory / UPLOAD_DIRECTORY_NAME)
    add_api_routes(app, service, result_store, upload_store)

    @app.get(RESULTS_URL_PREFIX + "{name}", include_in_schema=False)
    def get_result(name: str) -> FileResponse:
        return FileResponse(
            result_store.resolve_path(name), headers={"Cache-Control": "private, max-age=3600, immutable"}
        )

    @app.get("/studio/about", include_in_schema=False)
    def get_config() -> dict[str, Any]:
        examples = read_json(PACKAGE_DIRECTORY / "examples.json")
        example_captions = dict.fromkeys(
            item["caption"] for example in examples for item in example["layout"]["objects"]
        )
        return {
            "model": service.name,
            "planner": service.planner_name,
            "live": service.is_miniature,
            "examples": examples,
            "starters": list(example_captions) if service.is_miniature else ["an object"],
            "starter_size": TOY_SIZE if service.is_miniature else None,
            "captions": service.limits.captions,
            "backgrounds": service.limits.backgrounds,
            "directions": DIRECTIONS,
            "proxies": [NO_PROXY, *sorted(PROXY_NAMES)],
            "box_colours": BOX_COLOURS,
            "max_upload": MAX_UPLOAD_BYTES,
        }

    async def resolve_request(body: SceneRequest) -> SceneRequest:
        """Return `body` with the paths of its uploads, once the pipeline has loaded."""
        await service.wait_for_pipeline(Job())
        return await run_in_threadpool(body.resolve_uploads, upload_store)

    @app.post("/studio/check", include_in_schema=False)
    async def check_scene(body: SceneRequest) -> CheckResult:
        """Validate `body` as /api/check does, but accept an empty layout, such as that of a newly opened photo."""
        return service.check_request(await resolve_request(body))

    @app.post("/studio/preview", include_in_schema=False)
    async def render_preview(body: SceneRequest) -> Response:
        content = await run_in_threadpool(render_control_preview, service, await resolve_request(body))
        return Response(content, media_type="image/png") if content else JSONResponse({})

    @app.post("/studio/open", include_in_schema=False)
    def open_upload(body: _UploadRequest) -> dict[str, Any]:
        return load_uploaded_file(decode_upload(body.content, body.name), body.name, result_store, service.options)

    @app.post("/studio/layout-file", include_in_schema=False)
    def serialize_layout(body: _SaveLayoutRequest) -> dict[str, str]:
        return {"text": body.layout.to_json()}

    @app.get("/studio/command/{name}", include_in_schema=False)
    def get_sample_command(name: str) -> dict[str, str]:
        return {"command": build_sample_command(result_store.resolve_path(name), service.options)}

    @app.post("/studio/restack", include_in_schema=False)
    def reorder_depths(body: _RestackRequest) -> dict[str, list[float | None]]:
        return {"depths": compute_reordered_depths(body.layout, body.object, body.nearer)}

    @app.post("/studio/project", include_in_schema=False)
    def project_draft(body: _ProjectRequest) -> dict[str, Any]:
        return project_scene(body.camera, body.objects, body.frame.image_aspect)

    @app.post("/studio/convert", include_in_schema=False)
    def convert_layout(body: _ConvertRequest) -> dict[str, Any]:
        layout = convert_to_3d(body.layout, service.is_miniature) if body.to_3d else body.layout.to_projection()
        return layout.to_dict()

    return app

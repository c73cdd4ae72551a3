"""The endpoints that need no model: uploads and exports."""

import base64
import re
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Response

from poseadapter.layout.meshes import SUFFIXES
from poseadapter.rendering.exports import export_layout
from poseadapter.web.api import schemas
from poseadapter.web.api.upload_store import UploadStore
from poseadapter.web.api.uploads import check_upload_size, decode_upload, open_uploaded_image
from poseadapter.web.http_errors import ApiError
from poseadapter.web.server import build_jpeg_response, describe_binary_response

PREVIEW_SIDE = 512


def add_file_routes(app: FastAPI, upload_store: UploadStore) -> None:
    """Add /api/uploads and /api/export to `app`."""

    def get_upload_path(sha256: str) -> Path:
        if (path := upload_store.find_path(sha256)) is None:
            raise ApiError(HTTPStatus.NOT_FOUND, f'No upload has the digest "{sha256:.64}". Upload the file again.')
        return path

    @app.post("/api/export", name="export")
    def export_files(body: schemas.ExportRequest) -> schemas.ExportResult:
        """Export a layout as a control image, masks or a prompt. It needs no model, and bypasses the queue."""
        with upload_store.hide_paths():
            # This format opens no file, and its output contains each reference.
            layout = body.layout if body.format == "layout" else body.resolve_uploads(upload_store).layout
            export = export_layout(layout, body.format, body.resolution, body.seed or 0)
        return schemas.ExportResult(
            files=[
                schemas.ExportedFile(name=name, content=base64.b64encode(content).decode(), object=_parse_index(name))
                for name, content in export.files.items()
            ],
            size=layout.compute_size(body.resolution),
            prompt=layout.full_prompt,
            captions=[item.caption for item in layout.objects],
            notes=[upload_store.remove_paths(note) for note in export.notes],
        )

    @app.post("/api/uploads", name="upload")
    def upload_file(body: schemas.UploadRequest) -> schemas.UploadReference:
        """Store a photo, a guide or a mesh. Use the response as an object's `image` or `mesh`, or as a `guide`."""
        content = decode_upload(body.content, body.name)
        companions = [(file.name, decode_upload(file.content, file.name)) for file in body.companions]
        check_upload_size(len(content) + sum(len(data) for _, data in companions), f"{body.name} with its companions")
        name, digest = upload_store.save_upload(body.name, content, companions)
        return schemas.UploadReference(file=name, sha256=digest)

    @app.get("/api/uploads/{sha256}", name="upload_reference")
    def get_upload_reference(sha256: str) -> schemas.UploadReference:
        """Return the reference of an upload, or 404 if this server does not have it."""
        return schemas.UploadReference(file=get_upload_path(sha256).name, sha256=sha256)

    @app.get("/api/uploads/{sha256}/preview", name="upload_preview", **describe_binary_response("image/jpeg"))
    def get_upload_preview(sha256: str) -> Response:
        """Return a thumbnail of an uploaded image, without its metadata."""
        if (path := get_upload_path(sha256)).suffix.lower() in SUFFIXES:
            raise ApiError(HTTPStatus.NOT_FOUND, f'"{path.name}" is a mesh, which has no preview.')
        return build_jpeg_response(open_uploaded_image(path), PREVIEW_SIDE)


def _parse_index(file_name: str) -> int | None:
    """Return the index of the object whose mask is `file_name`, which starts with that object's number from 1."""
    return int(match[0]) - 1 if (match := re.match(r"\d+", file_name)) else None

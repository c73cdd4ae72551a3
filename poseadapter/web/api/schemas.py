"""Request and response bodies. These classes define the OpenAPI schema."""

from dataclasses import asdict, fields
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from poseadapter import editing
from poseadapter.layout import Layout, LayoutError, Problem
from poseadapter.layout.fields import MAX_TEXT_LENGTH
from poseadapter.layout.files import ImageField, ImageFile
from poseadapter.layout.meshes import SUFFIXES
from poseadapter.rendering.exports import MAX_EXPORT_SIDE, ExportFormat
from poseadapter.sampling import ImageRecord, Settings
from poseadapter.sampling.sources import GUIDE
from poseadapter.web.api.upload_store import UploadStore
from poseadapter.web.api.uploads import MAX_COMPANIONS, MAX_PIXELS, MAX_UPLOAD_BYTES
from poseadapter.web.http_errors import RequestBody, attribute_errors_to, build_number_annotations

MAX_FRAMES = 64
MAX_SEQUENCE_LENGTH = 8192


def _parse_request_layout(data: Any) -> Layout:
    layout = Layout.parse(data)
    if layout.file_name is not None:
        raise LayoutError("layout", [Problem("file_name: a request cannot name a file. Remove it.")])
    return layout


# Its files are references to uploads. `UploadStore.resolve_layout` must replace them before anything opens them.
RequestLayout = Annotated[
    Layout,
    BeforeValidator(_parse_request_layout),
    Field(description="The content of a layout file. Each mesh file and `image` is a response of `POST /api/uploads`."),
]
Seed = Annotated[int | None, *build_number_annotations(0, 2**63 - 1, integer=True)]
ImageData = Annotated[str, Field(description="An image file in base64, or a data URL.")]


class UploadReference(BaseModel):
    """A reference to an upload."""

    file: str = Field(description="The name to display and to record in a PNG.")
    sha256: str = Field(description="The digest that identifies the content.")


class LayoutRequest(RequestBody):
    """A `layout`, whose files are references to uploads."""

    layout: RequestLayout

    def resolve_uploads(self, upload_store: UploadStore) -> Self:
        """Return a copy in which each reference to an upload has its path in `upload_store`."""
        resolved: dict[str, Layout | ImageFile] = {}
        for key, value in self:
            with attribute_errors_to(key):
                if isinstance(value, Layout):
                    resolved[key] = upload_store.resolve_layout(value)
                elif isinstance(value, ImageFile):
                    resolved[key] = upload_store.resolve_reference(value)
        return self.model_copy(update=resolved)


class SceneRequest(LayoutRequest):
    """A layout and its sampling settings. An omitted setting uses the model's default."""

    seed: Seed = Field(None, description="Default: 0.")
    steps: Annotated[int | None, *build_number_annotations(1, 1000, integer=True)] = Field(
        None, description="Denoising steps."
    )
    guidance_scale: Annotated[float | None, *build_number_annotations(0)] = Field(
        None, description="Classifier-free guidance."
    )
    negative_prompt: str | None = Field(
        None, max_length=MAX_TEXT_LENGTH, description="The unconditional prompt for CFG."
    )
    adapter_scale: Annotated[float | None, *build_number_annotations()] = Field(
        None, description="0 disables the adapter."
    )
    guide_strength: Annotated[float | None, *build_number_annotations(0, 1)] = Field(
        None, description="0 disables the guide image."
    )
    guide: Annotated[ImageField, WithJsonSchema(UploadReference.model_json_schema())] | None = Field(
        None, description="A response of `POST /api/uploads`: an image that replaces the rendered guide."
    )
    controlnet_end: Annotated[float | None, *build_number_annotations(0, 1)] = Field(
        None, description="The fraction of the steps that use the ControlNet."
    )
    regions: bool | None = Field(
        None, description="Whether each object gets its own caption. Default: true if there is no adapter."
    )
    max_sequence_length: Annotated[int | None, *build_number_annotations(0, MAX_SEQUENCE_LENGTH, integer=True)] = Field(
        None, description="The text length in tokens."
    )

    def to_settings(self) -> Settings:
        """Return the settings of a request that `resolve_uploads` returned."""
        values: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Settings)}
        values["guide"] = self.guide.file if self.guide else None
        return Settings(**values)


def to_request_settings(record: ImageRecord) -> dict[str, Any]:
    """Return the settings of `record` as values of a `SceneRequest`, with its guide as a reference to an upload."""
    values = asdict(record.settings)
    if record.settings.guide is not None:
        values["guide"] = {"file": PureWindowsPath(record.settings.guide).name, "sha256": record.digests.get(GUIDE)}
    return {key: value for key, value in values.items() if key in SceneRequest.model_fields and value is not None}


class EditRequest(SceneRequest):
    """An `image`, its current layout (`before`) and its target layout (`layout`)."""

    image: ImageData
    before: RequestLayout
    margin: Annotated[float | None, *build_number_annotations(0, editing.MAX_MARGIN)] = Field(
        None, description="The padding that is regenerated around each changed box, as a fraction of the image."
    )


class TurntableRequest(SceneRequest):
    """A scene, and the index of the `object` to rotate by 360 degrees."""

    object: Annotated[int, *build_number_annotations(0, integer=True)] = Field(
        0, description="The object's index, from 0."
    )
    frames: Annotated[int, *build_number_annotations(2, MAX_FRAMES, integer=True)] = 16


class ExportRequest(LayoutRequest):
    """A `layout`, and the `format` in which to export it."""

    format: ExportFormat = Field(description="As in `poseadapter layout export`.")
    resolution: Annotated[int, *build_number_annotations(16, MAX_EXPORT_SIDE, integer=True)] = Field(
        1024, description="The side of a square of the same area, unless the layout has a size."
    )
    seed: Seed = Field(None, description="Selects the azimuth of a cuboid whose object has none. Default: 0.")


class PlanRequest(RequestBody):
    """The `instruction` from which a language model generates a layout."""

    instruction: str = Field(examples=["two chairs facing each other"])


class DetectRequest(RequestBody):
    """An `image`, and the `categories` to detect in it."""

    image: ImageData
    categories: list[Annotated[str, Field(max_length=100)]] = Field([], max_length=100, examples=[["car", "dog"]])


class UploadedFile(RequestBody):
    """A file's name and content."""

    name: str = Field(description="The file name. Any directory in it is ignored.")
    content: str = Field(description="The content in base64, or a data URL.")


class UploadRequest(UploadedFile):
    """An image, or a mesh with the files that it depends on."""

    name: str = Field(
        description=f"The file name. A mesh ends in {', '.join(SUFFIXES)}. Any other file is an image of at most "
        f"{MAX_PIXELS // 10**6} megapixels."
    )
    companions: list[UploadedFile] = Field(
        [],
        max_length=MAX_COMPANIONS,
        description=f"A mesh's materials, buffers and textures. An upload totals at most {MAX_UPLOAD_BYTES >> 20} MB.",
    )


class ExportedFile(BaseModel):
    """One file of an export."""

    name: str
    content: str = Field(description="The content in base64.")
    object: int | None = Field(description="The zero-based index of a mask's object. Null for any other file.")


class ExportResult(BaseModel):
    """The files of an export, and the layout's text."""

    files: list[ExportedFile] = Field(description="One file, or the masks of the background and of each box.")
    size: tuple[int, int] = Field(description="The width and height of an exported image.")
    prompt: str
    captions: list[str] = Field(description="One for each object.")
    notes: list[str] = Field(description="What the format omits or substitutes.")


class ModelInfo(BaseModel):
    """The model that this server runs."""

    model: str | None = Field(description="Null if the server was started with `--no-model`.")
    instance: str = Field(description="An identifier that changes when the server restarts, for use in cache keys.")
    ready: bool = Field(description="False while the model loads. Requests wait for it.")
    jobs: int = Field(description="The number of waiting or running jobs.")
    max_jobs: int


class CheckResult(BaseModel):
    """The resolved size, control mode and settings of a request."""

    model: str
    size: tuple[int, int] = Field(description="Width and height.")
    control: str = Field(description='The control mode, such as "regional attention and a guide image".')
    notes: list[str] = Field(description="The limitations of that control mode for this layout.")
    settings: dict[str, int | float] = Field(description="The numeric settings, with the defaults filled in.")


class JobState(BaseModel):
    """A job that has not finished."""

    state: Literal["waiting", "running"]
    progress: float = Field(description="From 0 to 1.")

"""The metadata record in a PNG, from which the image can be reproduced."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
lazy from PIL.Image import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import write_unique_file
from poseadapter.io.hub import is_hub_id
from poseadapter.io.images import encode_png, read_png_record
from poseadapter.layout import Layout
from poseadapter.migrations.image_records import migrate_image_record
from poseadapter.rendering.file_records import identify_files_by_content, record_files, restore_files
from poseadapter.sampling.models import ModelOptions
from poseadapter.sampling.settings import Settings, merge_settings
from poseadapter.sampling.sources import (
    GUIDE,
    MODEL_SOURCES,
    compute_model_digests,
    find_source,
    register_source,
    to_portable_path,
)
lazy from poseadapter.pipeline import PoseAdapterPipeline


class ImageRecord(NamedTuple):
    """The metadata of one image. A PNG stores it without absolute paths."""

    layout: Layout
    settings: Settings
    options: ModelOptions
    digests: Mapping[str, str] = {}  # of each local model and of the guide image, by field name
    edited: bool = False  # whether it derives from another image, so that the record alone cannot reproduce it
    control: str | None = None
    notice: str | None = None  # why a record of an earlier release may not repeat exactly; never stored


def create_record(
    pipe: PoseAdapterPipeline,
    layout: Layout,
    settings: Settings,
    options: ModelOptions,
    edited: bool = False,
    model_digests: Mapping[str, str] | None = None,
) -> ImageRecord:
    """Record what `pipe` generates for `layout` and `settings`, with every default resolved.

    `model_digests` are those of `options` at the time of loading, if the files may have changed since.
    """
    settings, control = settings.with_defaults(pipe), settings.resolve_control(pipe, layout)
    has_default_strength = pipe.pose_adapter is None and settings.guide_strength == pipe.defaults["guide_strength"]
    if control.uses_references and has_default_strength:
        # Repeated with another --model, a reference's default strength would constrain the latents at every step.
        settings = replace(settings, guide_strength=None)
    dtype = str(pipe.transformer.dtype).removeprefix("torch.")
    options = replace(options, dtype=dtype, controlnet=pipe.controlnet_name or options.controlnet)
    digests = dict(compute_model_digests(options) if model_digests is None else model_digests)
    if (guide_digest := register_source(GUIDE, settings.guide)) is not None:
        digests[GUIDE] = guide_digest
    layout = control.complete_layout(layout, settings.seed or 0)
    return ImageRecord(layout, settings, options, digests, edited, control.describe(layout))


def save_image(image: Image, output_directory: str | Path, stem: str, record: ImageRecord) -> Path:
    """Save `image` with its `record` in `output_directory`, named after `stem`. No file is overwritten."""
    return write_unique_file(Path(output_directory), stem, ".png", encode_png_with_record(image, record))


def encode_png_with_record(image: Image, record: ImageRecord, base_names: bool = False) -> bytes:
    """Encode `image` as a PNG that contains `record`, without absolute paths or `meta` fields.

    With `base_names`, the names of meshes, photos and the guide have no directory.
    """
    objects = [item.replace(meta=None) for item in record.layout.objects]
    guide = to_portable_path(record.settings.guide)
    guide = Path(guide).name if guide and base_names else guide
    portable_layout = (identify_files_by_content if base_names else record_files)(
        record.layout.replace(objects=objects, file_name=None, meta=None)
    )
    stored = {
        "layout": portable_layout.to_dict(),
        "settings": asdict(replace(record.settings, guide=guide)),
        "options": asdict(to_portable_options(record.options)),
        "adapter_digest": record.digests.get("adapter"),
        "digests": {kind: digest for kind, digest in record.digests.items() if kind != "adapter"},
        "edited": record.edited,
        "control": record.control,
    }
    return encode_png(image, stored)


def to_portable_options(options: ModelOptions) -> ModelOptions:
    """Return `options` without absolute paths or machine-specific settings."""
    names: dict[str, Any] = {name: to_portable_path(getattr(options, name)) for name in MODEL_SOURCES}
    return replace(options, **names, device=None, offload=False, compile=False, adapter_class=None)


def read_record(path: str | Path) -> ImageRecord:
    """Read the record that `save_image` stored in the PNG at `path`."""
    record = migrate_image_record(read_png_record(path))
    try:
        settings = TypeAdapter(Settings).validate_python(record.get("settings"))
        options = TypeAdapter(ModelOptions).validate_python(record.get("options"))
        digests = TypeAdapter(dict[str, str]).validate_python(record.get("digests", {}))
    except ValidationError:
        raise PoseAdapterError(f"The settings in {path} are damaged. Generate it again from its layout file.") from None
    options = replace(options, adapter_class=None)  # an image must not name code to import
    if adapter_digest := record.get("adapter_digest"):
        digests["adapter"] = str(adapter_digest)
    layout, edited = Layout.parse(record["layout"], str(path)), bool(record.get("edited"))
    return ImageRecord(layout, settings, options, digests, edited, record.get("control"), record.get("notice"))


def read_job(file: Path, settings: Settings, options: ModelOptions) -> ImageRecord:
    """Read a layout `file` with `settings` and `options`, or a PNG's record with those as overrides."""
    if file.suffix.lower() != ".png":
        return ImageRecord(Layout.load(file), settings, options)
    stored = read_record(file)
    changes: dict[str, Any] = {}
    if options.model and not Path(options.model).is_file():
        changes["base_model"] = None  # it applies only to a single file
    if options.adapter or (options.model and stored.options.controlnet == "scenedesigner"):
        changes["controlnet"] = None  # the new model or adapter selects its own default
    for kind in MODEL_SOURCES:
        name = getattr(stored.options, kind)
        is_overridden = kind in changes or getattr(options, kind) is not None
        # A snapshot in the Hub's cache is recorded by its Hub id, which another machine can download.
        if name and kind in stored.digests and not is_overridden and not is_hub_id(name):
            changes[kind] = find_source(kind, name, stored.digests[kind], file)
    if stored.settings.guide is not None and settings.guide is None:
        settings = replace(
            settings, guide=find_source(GUIDE, stored.settings.guide, stored.digests.get(GUIDE, ""), file)
        )
    return stored._replace(
        layout=restore_files(stored.layout, file),
        settings=merge_settings(stored.settings, settings),
        options=merge_settings(replace(stored.options, **changes), options),
    )

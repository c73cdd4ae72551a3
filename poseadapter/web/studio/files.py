"""Loading of uploaded files, and the command that reproduces a studio image."""

import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from poseadapter import sampling
from poseadapter.backbones.model_resolver import DEMO
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import RECORD_KEY, encode_png, open_raw_image, read_png_record
from poseadapter.layout import Layout
from poseadapter.sampling.records import to_portable_options
from poseadapter.sampling.sources import register_source
from poseadapter.web.api.schemas import to_request_settings
from poseadapter.web.api.uploads import as_temporary_file, open_uploaded_image
from poseadapter.web.studio.results import RESULTS_URL_PREFIX, ResultStore


def load_uploaded_file(
    content: bytes, name: str, result_store: ResultStore, server_options: sampling.ModelOptions
) -> dict[str, Any]:
    """Return the `layout` in `content`. An image adds `image`, and a PNG with a record adds `settings` and `notice`."""
    with as_temporary_file(content, name) as path:
        if name.lower().endswith(".json"):
            layout = Layout.from_json(content, name)
            if not layout.full_prompt:
                raise PoseAdapterError(f'{name} describes no scene: it has no "objects", "background" or "prompt".')
            return {"layout": layout.to_dict()}
        image = open_uploaded_image(path)
        with open_raw_image(path) as file:
            record = sampling.read_record(path) if RECORD_KEY in file.info else None
        if record:
            layout, raw_record = record.layout, read_png_record(path)
        else:
            layout, raw_record = Layout.parse({"aspect": image.width / image.height}), None
    # Re-encoding strips GPS metadata.
    saved_name = result_store.save_result(encode_png(image, raw_record), ".png").removeprefix(RESULTS_URL_PREFIX)
    image_info = {
        "name": saved_name,
        "size": image.size,
        "isPhoto": record is None or record.edited,  # generating cannot reproduce either
        "isEdit": bool(record and record.edited),
    }
    return {"layout": layout.to_dict(), "image": image_info} | (
        _read_settings(record, server_options) if record else {}
    )


def _read_settings(record: sampling.ImageRecord, server_options: sampling.ModelOptions) -> dict[str, Any]:
    """Return the `settings` of `record` as input values. Those of another model are omitted, with a `notice`."""
    if not _is_same_model(record, server_options):
        notice = "Another model made this image, so only its layout and seed were loaded."
        record = record._replace(settings=sampling.Settings(seed=record.settings.seed), notice=notice)
    # Numbers are sent as text, because JavaScript would round a 64-bit seed.
    settings = {
        key: value if isinstance(value, bool | dict) else str(value)
        for key, value in to_request_settings(record).items()
        if value is not None
    }
    return {"settings": settings, "notice": record.notice}


def _is_same_model(record: sampling.ImageRecord, server_options: sampling.ModelOptions) -> bool:
    """Return whether `record` names the server's backbone and adapter, from any working directory."""
    options = to_portable_options(server_options)
    names = {Path(item.model or item.adapter or DEMO).name for item in (record.options, options)}
    return len(names) == 1 and (
        record.options.adapter == options.adapter
        or record.digests.get("adapter") == register_source("adapter", server_options.adapter)
    )


def build_sample_command(png_path: Path, server_options: sampling.ModelOptions) -> str:
    """Return the shell command that reproduces `png_path`, with each setting as an explicit, editable option."""
    record = sampling.read_record(png_path)
    if record.edited:
        raise PoseAdapterError("An edited image depends on its source image, so no command can reproduce it.")
    # A record omits the model's path, so use `server_options` when they refer to the same model.
    server_options = replace(server_options, controlnet=server_options.controlnet or record.options.controlnet)
    options = server_options if record.options == to_portable_options(server_options) else record.options
    arguments = ["poseadapter", "sample", str(png_path)]
    for option_group in replace(record.settings, guide=None), options:  # the PNG locates its guide
        for field in fields(option_group):
            if (value := getattr(option_group, field.name)) is not field.default:
                flag = f"--{'no-' * (value is False)}{field.name.replace('_', '-')}"
                arguments += [flag] if isinstance(value, bool) else [flag, str(value)]
    return shlex.join(arguments)

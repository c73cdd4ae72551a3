"""Labels stored with an image directory: caption files, Hugging Face metadata and PoseAdapter's PNG records."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from poseadapter.data.sources.object_table import TableEntry, find_table
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_text
from poseadapter.io.images import has_aspect, has_png_record
from poseadapter.layout import Layout

CAPTION_SUFFIXES = (".txt", ".caption")
METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
_TEXT_KEYS = ("prompt", "text", "caption")
_NUMERIC_TEXT = re.compile(r"[-+.\deE\s]*")
_LABEL_SOURCE = "generated"


def read_caption(path: Path) -> str | None:
    """Return the caption in `path`, or None if the file is blank or only numeric, like a YOLO label file."""
    text = read_text(path)
    return None if _NUMERIC_TEXT.fullmatch(text) else validate_prompt(text, str(path))


def validate_prompt(text: Any, location: str) -> str | None:
    """Return `text` normalised as a layout prompt. A validation error names `location`."""
    return Layout.parse({"prompt": text}, location).prompt


def iter_metadata_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) for each line of `path`: a dict for `metadata.csv`, raw text for `metadata.jsonl`."""
    if path.suffix.lower() == ".csv":
        header, lines = find_table(path)
        yield from ((line.location, dict(zip(header.cells, line.cells, strict=False))) for line in lines)
    else:
        texts = enumerate(re.split(r"\r\n?|\n", read_text(path)), 1)
        yield from ((f"{path}, line {line_number}", text) for line_number, text in texts if text.strip())


def parse_metadata_entry(location: str, record: Any, unused_keys: set[str]) -> TableEntry:
    """Parse the file name and prompt of `record`, and add the names of its other keys to `unused_keys`."""
    try:
        record = json.loads(record) if isinstance(record, str) else record
    except ValueError, RecursionError:
        raise PoseAdapterError(f"{location} is not valid JSON.") from None
    values = {re.sub(r"[\W_]", "", key.lower()): v for key, v in record.items()} if isinstance(record, Mapping) else {}
    if not isinstance(file_name := values.pop("filename", None), str):
        raise PoseAdapterError(f'{location} has no "file_name".')
    text = next((values.pop(key) for key in _TEXT_KEYS if values.get(key)), None)
    unused_keys.update(key for key, value in values.items() if key and value)
    return TableEntry(location, file_name, validate_prompt(text[0] if isinstance(text, list) else text, location))


def read_recorded_layout(path: Path, size: tuple[int, int]) -> Layout | None:
    """Return the layout from which PoseAdapter generated the image at `path`, or None if it has no record.

    Its boxes are the requested positions, so they are provisional until a detector replaces them. Raise if `size`
    does not match the layout's aspect ratio.
    """
    if path.suffix.lower() != ".png" or not has_png_record(path):
        return None
    layout = Layout.load(path)
    width, height = layout.compute_size(round((size[0] * size[1]) ** 0.5), multiple=1)
    if not has_aspect(size, width / height):
        raise PoseAdapterError(f"{path} has been cropped or rotated since generation, so its layout is not used.")
    objects = []
    for item in layout.objects:
        labels = {"caption": item.caption, "box": item.box, "angles": item.angles}
        meta = {
            "made_by": {label: _LABEL_SOURCE for label in labels if labels[label]},
            "provisional": ["box"] * bool(item.box),
        }
        objects.append(item.replace(mesh=None, meta=meta))
    meta = {"made_by": {"prompt": _LABEL_SOURCE}} if layout.prompt or layout.background else {}
    return layout.replace(objects=objects, width=None, height=None, aspect=None, meta=meta)


def find_overlays(files: list[Path]) -> set[Path]:
    """Return the `files` that `sample --overlay` saved next to generated images, with boxes drawn on them."""
    overlay_paths = set()
    for path in files:
        if match := re.fullmatch(r"(.+)_overlay(-\d+)?\.png", path.name):
            with suppress(PoseAdapterError):  # without the matching generated image, it is not an overlay
                if has_png_record(path.with_name(f"{match[1]}.png")):
                    overlay_paths.add(path)
    return overlay_paths

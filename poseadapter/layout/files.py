"""References to the files that a layout names, and the `image` field of an object."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from poseadapter.layout.problems import DUPLICATE_KEY
lazy from poseadapter.io.locations import find_location

MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class FileReference:
    """The path of a file, which is relative to the layout until it is resolved."""

    file: str
    sha256: str | None = field(default=None, kw_only=True)  # Set in PNG records and for uploads: the content's digest.

    def resolve_path(self, directory: Path) -> Self:
        """Return a copy with an absolute path, resolving a relative `file` against `directory`."""
        return replace(self, file=os.path.normpath(directory.resolve() / os.path.expanduser(self.file)))  # noqa: PTH111

    def list_candidates(self, png: Path) -> list[Self]:
        """List the existing files that this reference, recorded in `png`, may denote. Their digests are not checked.

        They are beside `png`, in the working directory, in the studio's uploads, or where the digest was last seen.
        """
        name = Path(self.file).name
        paths: list[Path | None] = [png.parent / name, Path(self.file), Path(name)]
        if self.sha256:
            paths += [png.parent / "uploads" / self.sha256 / name, find_location(self.sha256)]
        return [replace(self, file=str(path)).resolve_path(Path()) for path in paths if path and path.is_file()]

    def locate_near_png(self, png: Path) -> Self:
        """Return the first of `list_candidates`, or `self` if there is none."""
        return next(iter(self.list_candidates(png)), self)

    def make_relative(self, directory: Path) -> Self:
        """Return a copy with a path relative to `directory`, or an absolute path if it is on another drive."""
        path, start = Path(self.resolve_path(Path()).file), directory.resolve()
        return replace(self, file=os.path.relpath(path, start) if path.anchor == start.anchor else str(path))

    def to_json(self) -> str | dict[str, str]:
        """Return the serialized value: only the path if all other fields have their defaults, otherwise a dict."""
        if self == type(self)(self.file):
            return self.file
        data = asdict(self)
        sha256 = data.pop("sha256")  # Stored records have it as the last key.
        return data | ({"sha256": sha256} if sha256 else {})


@dataclass(frozen=True)
class ImageFile(FileReference):
    """A reference photo of an object."""


def parse_file_path(value: str | PurePath) -> str:
    """Validate `value` as a local path, and return it with forward slashes."""
    name = str(value).strip()
    if not 0 < len(name) <= MAX_PATH_LENGTH or re.search("[\x00-\x1f\ud800-\udfff]", name):
        raise ValueError(f"{name!r:.60} is not a file name. Separate directories with forward slashes.")
    if re.match(r"\w{2,}://|data:", name):
        raise ValueError(f"{name!r:.60} is a URL, and files are never downloaded. Save the file beside the layout.")
    return name.replace("\\", "/")


def parse_sha256(value: Any) -> str | None:
    """Validate `value` as a SHA-256 digest or None."""
    if value is not None and not (isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value)):
        raise ValueError('"sha256" is not 64 hexadecimal digits. Remove it.')
    return value


def _parse_image_file(value: Any) -> ImageFile:
    if isinstance(value, ImageFile):
        value = asdict(value)
    data = value if isinstance(value, Mapping) else {"file": value}
    for key, entry in data.items():
        if key not in ImageFile.__dataclass_fields__:
            raise ValueError(f'unknown key "{key!s:.40}". Write the path of a photo, such as "mug.jpg".')
        if entry is DUPLICATE_KEY:
            raise ValueError(f'the key "{key}" is given twice. Keep one.')
    if not isinstance(data.get("file"), str | PurePath):
        raise ValueError(f'{value!r:.40} has the wrong form. Write the path of one photo, such as "mug.jpg".')
    return ImageFile(parse_file_path(data["file"]), sha256=parse_sha256(data.get("sha256")))


_STRING = {"type": "string"}
_RECORD_SCHEMA = {
    "type": "object",
    "properties": {"file": _STRING, "sha256": _STRING},
    "required": ["file"],
    "additionalProperties": False,
}
ImageField = Annotated[
    ImageFile,
    PlainValidator(_parse_image_file),
    PlainSerializer(lambda image: image),
    WithJsonSchema({"anyOf": [_STRING, _RECORD_SCHEMA]}),
]

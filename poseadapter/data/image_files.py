"""Validate, name and copy a dataset's images. Copies are upright and have no location metadata."""

import io
import os
import re
import shutil
import unicodedata
from pathlib import Path, PurePath

from PIL import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.io.containers import (
    JPEG_END,
    JPEG_START,
    is_metadata_free_png,
    is_metadata_free_webp,
    strip_jpeg_metadata,
)
from poseadapter.io.images import get_exif_orientation, has_aspect, open_image, open_raw_image
from poseadapter.io.output_directory import stage_output_file, write_output
from poseadapter.layout import Layout

# Maps a source suffix to the suffix used in a dataset, which holds only widely supported formats.
STORED_SUFFIXES = {
    **{suffix: suffix for suffix in (".jpg", ".jpeg", ".png", ".webp")},
    **dict.fromkeys((".heic", ".heif", ".avif", ".jfif", ".mpo"), ".jpg"),
    **dict.fromkeys((".bmp", ".gif", ".tif", ".tiff"), ".png"),
}
_UNPORTABLE_CHARACTERS = re.compile(r"[\\:\ud800-\udfff]")  # Windows path separators, and non-UTF-8 bytes
_QUALITY = 95
_MAX_NAME_BYTES = 255
_METADATA_FREE_CHECKS = {"PNG": is_metadata_free_png, "WEBP": is_metadata_free_webp}


def copy_image(source: Path, target: Path, link: bool = False, upright: bool = True) -> None:
    """Copy `source` to `target` without its metadata. A file that has none is copied byte for byte.

    `link` uses a hard link where the file system supports one. `upright` applies the EXIF orientation.
    """
    content = _sanitize_image(source, target.suffix, upright)
    if content or not link:
        write_output(target, content or source.read_bytes())
        return
    with stage_output_file(target) as temporary_path:
        if not _try_hard_link(source, temporary_path):
            shutil.copyfile(source, temporary_path)


def copy_unrotated_image(source: Path, target: Path) -> None:
    """Call `copy_image` without applying the EXIF orientation, for a `source` whose header is known to be valid."""
    if (content := source.read_bytes()).startswith(JPEG_START) and (stripped := strip_jpeg_metadata(content)):
        write_output(target, stripped)  # Opening the file with Pillow again would take longer than copying it.
    else:
        copy_image(source, target, upright=False)


def save_pixels(image: Image.Image, target: Path) -> None:
    """Write `image` without metadata, in the format given by the suffix of `target`."""
    write_output(target, _encode_image(image, target.suffix))


def read_sanitized_bytes(path: Path) -> bytes:
    """Return the bytes that `copy_image` would write for `path`."""
    return _sanitize_image(path, path.suffix) or path.read_bytes()


def check_image(path: Path) -> None:
    """Raise if `path` is missing, truncated or not an image."""
    with open_raw_image(path) as image, path.open("rb") as file:
        # Decoding 118,000 JPEGs would take minutes, and a truncated download lacks the end marker.
        file.seek(-len(JPEG_END), os.SEEK_END)
        if image.format != "JPEG" or file.read() != JPEG_END:
            image.load()


def check_canvas(row: Layout, path: str | Path, size: tuple[int, int]) -> None:
    """Raise if `row` has boxes and its aspect ratio differs from that of `size`, the upright size of its image."""
    if row.aspect and any(item.box for item in row.objects) and not has_aspect(size, row.aspect):
        raise PoseAdapterError(
            f'{path} is {size[0]} x {size[1]} when upright, but the "canvas" or "aspect" of its row is '
            f"{row.aspect:.3g} times as wide as high. Measure the boxes on the upright image, and give its size."
        )


class FileNameAllocator:
    """Allocates portable file names that are unique even on a case-insensitive file system."""

    def __init__(self) -> None:
        self._allocated: set[str] = set()

    def allocate_name(self, requested_name: str, source_directory: str = "") -> str:
        """Allocate `requested_name`. On a collision, add `source_directory` as a prefix, and then a numeric suffix."""
        name = PurePath(requested_name)
        if source_directory and _normalize_name(name) in self._allocated:
            prefixed = "_".join([*PurePath(source_directory).parts, name.name])
            name = name.with_name(prefixed) if _count_bytes(prefixed) <= _MAX_NAME_BYTES else name
        candidate, number = _append_to_stem(name, ""), 1
        while (key := _normalize_name(candidate)) in self._allocated:
            number += 1
            candidate = _append_to_stem(name, f"-{number}")
        self._allocated.add(key)
        return candidate.as_posix()

    def allocate_image_name(self, relative_path: PurePath) -> str:
        """Allocate the dataset file name for the image at `relative_path` in its source."""
        suffix = STORED_SUFFIXES.get(source_suffix := relative_path.suffix.lower(), ".jpg")
        name = relative_path.name if suffix == source_suffix else relative_path.stem + suffix
        directory = relative_path.as_posix().rpartition("/")[0]
        return self.allocate_name(_UNPORTABLE_CHARACTERS.sub("_", name), _UNPORTABLE_CHARACTERS.sub("_", directory))


def _normalize_name(name: PurePath) -> str:
    return unicodedata.normalize("NFC", name.as_posix()).casefold()


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _append_to_stem(name: PurePath, stem_ending: str) -> PurePath:
    """Append `stem_ending` to the stem of `name`, truncating the stem to fit `_MAX_NAME_BYTES`."""
    if not stem_ending and _count_bytes(name.name) <= _MAX_NAME_BYTES:
        return name
    stem = name.stem[:_MAX_NAME_BYTES]
    while stem and _count_bytes(stem + stem_ending + name.suffix) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return name.with_name(stem + stem_ending + name.suffix)


def _sanitize_image(path: Path, suffix: str, upright: bool = True) -> bytes | None:
    """Return the image at `path` without metadata, in the format of `suffix`, or None if it needs no change."""
    with open_raw_image(path) as image:
        content = path.read_bytes()
        if image.format in ("JPEG", "MPO"):
            if (not upright or get_exif_orientation(image) == 1) and (stripped := strip_jpeg_metadata(content)):
                return None if stripped == content else stripped
        elif (
            path.suffix.lower() == suffix.lower()
            and image.format in _METADATA_FREE_CHECKS
            and _METADATA_FREE_CHECKS[image.format](content)
        ):
            image.load()
            return None
    # Phones shoot in Display P3. A grey or CMYK profile would not describe the RGB pixels that are written.
    profile = image.info.get("icc_profile") if image.mode.startswith("RGB") else None
    return _encode_image(open_image(path, upright), suffix, profile)


def _encode_image(image: Image.Image, suffix: str, profile: bytes | None = None) -> bytes:
    stripped, buffer = image.copy(), io.BytesIO()
    stripped.info = {}
    image_format = Image.registered_extensions()[STORED_SUFFIXES.get(suffix.lower(), ".jpg")]
    stripped.save(buffer, image_format, quality=_QUALITY, icc_profile=profile)
    return buffer.getvalue()


def _try_hard_link(source: Path, target: Path) -> bool:
    try:
        # A link to a symbolic link would dangle once the dataset is moved.
        target.hardlink_to(source.resolve() if source.is_symlink() else source)
    except OSError:  # a different device, or a file system without hard links
        return False
    return True

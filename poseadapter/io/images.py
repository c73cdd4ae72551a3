"""Image loading with orientation and colour normalisation, and the generation record embedded in PNG files."""

import io
import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from PIL import ExifTags, Image, PngImagePlugin

from poseadapter.errors import PoseAdapterError

RECORD_KEY = "poseadapter"
RECORD_VERSION = 1

if find_spec("pillow_heif"):  # phone photos, with the `dataset` extra
    import pillow_heif

    pillow_heif.register_heif_opener()

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODE_ERRORS = (OSError, EOFError, SyntaxError, TypeError, ValueError, struct.error, Image.DecompressionBombError)


@contextmanager
def open_raw_image(path: str | Path) -> Iterator[Image.Image]:
    """Open `path` with Pillow. Decoding errors inside the block are re-raised as a `PoseAdapterError` naming `path`."""
    try:
        with Image.open(path) as image:
            yield image
    except PoseAdapterError:
        raise
    except FileNotFoundError:
        raise PoseAdapterError(f"{path} is missing.") from None
    except _DECODE_ERRORS as error:
        raise PoseAdapterError(f"{path} cannot be read as an image: {error}") from None


def open_image(path: str | Path, upright: bool = True) -> Image.Image:
    """Load `path` as 8-bit RGB, with transparency composited over white and all metadata removed.

    The EXIF orientation is applied unless `upright` is false.
    """
    with open_raw_image(path) as raw_image:
        return normalize_image(raw_image, upright)


def normalize_image(image: Image.Image, upright: bool = True) -> Image.Image:
    """Return a copy of the open `image` with the conversions of `open_image` applied."""
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails if any other tag has the wrong type.
    transpose = _EXIF_TRANSPOSES.get(get_exif_orientation(image)) if upright else None
    image = _to_rgb(image)
    image.info = {}
    return image if transpose is None else image.transpose(transpose)


def _to_rgb(image: Image.Image) -> Image.Image:
    # Image.convert clips 16-bit values instead of scaling them, and assumes that floats range from 0 to 255.
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif image.mode == "F" and cast(float, image.getextrema()[1]) <= 1:
        image = image.point(lambda value: value * 255 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation still to be applied to the newly opened `image`, from 1 (identity) to 8."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation on load
        return 1
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    try:
        # The PNG class decodes all pixel data to search for EXIF; the base class reads only the header.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DECODE_ERRORS:  # image viewers also ignore corrupt EXIF data
        return 1
    return value if isinstance(value, int) and value in _EXIF_TRANSPOSES else 1


def read_upright_size(path: str | Path) -> tuple[int, int]:
    """Return the width and height of `path` after EXIF orientation, reading only the header."""
    with open_raw_image(path) as image:
        return (image.height, image.width) if get_exif_orientation(image) >= 5 else image.size


def has_aspect(size: tuple[int, int], aspect: float) -> bool:
    """Return whether `size` has the width-to-height ratio `aspect`, within half a 16-pixel token per side."""
    width, height = size
    return math.isclose(width / height, aspect, rel_tol=min(0.13, 8 / width + 8 / height))


def encode_png(image: Image.Image, record: dict[str, Any] | None = None) -> bytes:
    """Encode `image` as PNG, with `record`, if any, as JSON in a text chunk."""
    png_info, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    if record is not None:
        png_info.add_text(RECORD_KEY, json.dumps({"version": RECORD_VERSION, **record}))
    image.save(buffer, "PNG", pnginfo=png_info)
    return buffer.getvalue()


def has_png_record(path: str | Path) -> bool:
    """Return whether the image at `path` contains a generation record of any version."""
    with open_raw_image(path) as image:
        return RECORD_KEY in image.info


def read_png_record(path: str | Path) -> dict[str, Any]:
    """Return the generation record that `encode_png` stored in `path`."""
    with open_raw_image(path) as image:
        record = json.loads(image.info.get(RECORD_KEY, "null"))
    if not isinstance(record, dict) or "layout" not in record:
        raise PoseAdapterError(
            f"{path} carries no layout. Pass a layout file, or a PoseAdapter PNG that no editor has re-saved."
        )
    if record.get("version") != RECORD_VERSION:
        raise PoseAdapterError(f"{path} was written by a newer PoseAdapter. Upgrade to open it.")
    return record

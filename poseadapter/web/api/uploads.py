"""Decoding and size limits for uploaded files."""

import base64
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from PIL.Image import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image, read_upright_size
from poseadapter.web.http_errors import ApiError

MAX_UPLOAD_BYTES = 20 * 2**20
MAX_BODY_BYTES = MAX_UPLOAD_BYTES * 4 // 3 + 2**21  # an upload in base64, and two layouts
MAX_PIXELS = 50_000_000
MAX_COMPANIONS = 32
MAX_TEMPORARY_BYTES = 2**30  # the total size of the uploads that `serve` keeps


def decode_upload(text: str, name: str) -> bytes:
    """Decode `text`, which is base64 or a data URL. `name` identifies the file in errors."""
    try:
        content = base64.b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except ValueError:
        raise PoseAdapterError(f"{name} is not base64. Send the file's content, not its path or URL.") from None
    check_upload_size(len(content), name)
    return content


def check_upload_size(byte_count: int, name: str) -> None:
    """Raise `ApiError` if `byte_count` exceeds `MAX_UPLOAD_BYTES`. `name` identifies the upload."""
    if byte_count > MAX_UPLOAD_BYTES:
        raise ApiError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{name} is too large. The limit is {MAX_UPLOAD_BYTES >> 20} MB."
        )


@contextmanager
def as_temporary_file(content: bytes, name: str) -> Iterator[Path]:
    """Yield a temporary file with `content`. Errors report `name`, since the client does not know the path."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "upload")
        path.write_bytes(content)
        try:
            yield path
        except PoseAdapterError as error:
            raise PoseAdapterError(str(error).replace(str(path), name)) from None


def open_uploaded_image(path: Path) -> Image:
    """Open the image at `path`. Raise before decoding if its header declares more than `MAX_PIXELS`."""
    width, height = read_upright_size(path)
    if width * height > MAX_PIXELS:
        raise PoseAdapterError(f"{path} is {width} x {height}. The limit is {MAX_PIXELS // 10**6} megapixels.")
    return open_image(path)


class ImageStore:
    """Loads request images and saves results. This base class saves nothing; the studio's saves every result."""

    def load_image(self, source: str) -> Image:
        """Load the image from `source`, a request's `image` field."""
        with as_temporary_file(decode_upload(source, "The image"), "The image") as path:
            return open_uploaded_image(path)

    def save_result(self, content: bytes, suffix: str) -> str | None:
        """Save `content` and return its URL path, or return None if results are not stored."""
        return None

"""Storage of the studio's images. The server exposes no other file in the output directory."""

import re
import secrets
from http import HTTPStatus
from pathlib import Path

from PIL.Image import Image

from poseadapter.io.files import write_unique_file
from poseadapter.io.images import open_image
from poseadapter.web.api.uploads import ImageStore
from poseadapter.web.http_errors import ApiError

RESULTS_URL_PREFIX = "/results/"
_FILE_NAME_PATTERN = re.compile(r"studio-[0-9a-f]{16}\.(png|gif)")


class ResultStore(ImageStore):
    """Saves every result in `output_directory`. A request may pass a result's URL path instead of its content."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory

    def load_image(self, source: str) -> Image:
        return (
            open_image(self.resolve_path(source.removeprefix(RESULTS_URL_PREFIX)))
            if source.startswith(RESULTS_URL_PREFIX)
            else super().load_image(source)
        )

    def save_result(self, content: bytes, suffix: str) -> str:
        # A random name avoids collisions, and another user of the machine cannot guess it.
        return (
            RESULTS_URL_PREFIX
            + write_unique_file(self.output_directory, f"studio-{secrets.token_hex(8)}", suffix, content).name
        )

    def resolve_path(self, name: str) -> Path:
        path = self.output_directory / name
        if not _FILE_NAME_PATTERN.fullmatch(name) or path.is_symlink() or not path.is_file():
            message = "That image is not in the studio's output directory. Generate it or open it again."
            raise ApiError(HTTPStatus.NOT_FOUND, message)
        return path

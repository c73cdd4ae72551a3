"""Read a mesh file and its materials, buffers and textures, from the mesh's directory only."""

import hashlib
import io
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote

import numpy as np
from PIL import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import normalize_image
from poseadapter.rendering.mesh_limits import MAX_BYTES, MAX_TEXTURE_PIXELS
from poseadapter.rendering.textures import Texture

MAX_TEXTURE_SIDE = 2048  # Larger textures are scaled down to this.

FileSignature = tuple[int, int, int] | None


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes whenever the file `path` does, or None if it does not exist."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class MeshResolver:
    """The readers' only file access. It records each file's digest, in reading order, and each lost colour source."""

    def __init__(self, path: Path) -> None:
        self.root = path.parent.resolve()
        self.signatures: dict[Path, FileSignature] = {}
        self.digests: list[str] = []
        self.warnings: list[str] = []
        self._byte_count = self._pixel_count = 0

    def read_file(self, path: Path) -> bytes:
        """Return the content of `path`, with text formats converted to valid UTF-8."""
        self.signatures[path] = get_file_signature(path)
        self._byte_count += path.stat().st_size
        if self._byte_count > MAX_BYTES:
            raise PoseAdapterError(
                f"with its textures it is over the limit of {MAX_BYTES // 2**20} MB. Simplify it first."
            )
        content = path.read_bytes()
        self.digests.append(hashlib.sha256(content).hexdigest())
        if path.suffix.lower() in (".obj", ".mtl", ".gltf"):
            return content.decode("utf-8-sig", errors="replace").encode()
        return content

    def read_dependency(self, name: str, is_required: bool = False) -> bytes | None:
        """Return the content of the file that the mesh calls `name`, or None if it is missing and not required."""
        requested = name.strip().strip('"').replace("\\", "/")
        # Exporters escape spaces, write machine-specific absolute paths, and put options before a texture's name.
        candidates = requested, unquote(requested), PurePosixPath(requested).name, requested.rpartition(" ")[2]
        for candidate in (*candidates, PurePosixPath(unquote(requested)).name):
            path = self._match_letter_case(candidate).resolve()
            if path.is_relative_to(self.root):
                if path.is_file():
                    return self.read_file(path)
                self.signatures[path] = None
        if (
            "://" in requested
            or PureWindowsPath(requested).anchor
            or not (self.root / requested).resolve().is_relative_to(self.root)
        ):
            raise PoseAdapterError(
                f"it needs {requested!r:.120}, which is outside its directory. Put that file beside the mesh."
            )
        if is_required:
            raise PoseAdapterError(f"it needs {requested!r:.120}, which is missing. Put that file beside the mesh.")
        self.warnings.append(f"needs {requested!r:.120}, which is missing")
        return None

    def decode_texture(self, content: bytes | None, name: str) -> tuple[Texture | None, Texture | None]:
        """Decode the image `content` of the texture `name`. Return its colours, and its alpha if that is not all 1."""
        if content is None:
            return None, None
        try:
            with Image.open(io.BytesIO(content)) as source:
                source.draft(None, (MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
                image = source.convert("RGBA") if source.has_transparency_data else normalize_image(source, False)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = "is too large" if isinstance(error, Image.DecompressionBombError) else "cannot be decoded"
            self.warnings.append(f"needs the texture {name!r:.120}, which {cause}")
            return None, None
        image.thumbnail((MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
        self._pixel_count += image.width * image.height
        if self._pixel_count > MAX_TEXTURE_PIXELS:
            raise PoseAdapterError(f"its textures have over {MAX_TEXTURE_PIXELS:,} pixels. Scale them down.")
        pixels = np.asarray(image)
        return Texture(pixels[..., :3]), Texture(pixels[..., 3]) if (pixels[..., 3:] < 255).any() else None

    def _match_letter_case(self, name: str) -> Path:
        """Return the path of `name`, ignoring letter case as Windows and macOS do. An exact match takes precedence."""
        path = self.root
        for part in PurePosixPath(name).parts:
            if not (path / part).exists() and path.is_dir() and path.resolve().is_relative_to(self.root):
                matches = (entry.name for entry in path.iterdir() if entry.name.casefold() == part.casefold())
                part = min(matches, default=part)
            path /= part
        return path

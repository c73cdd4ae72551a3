"""Content-addressed storage of uploaded photos, guides and meshes.

A request refers to an upload as a PNG record does: by a digest and a display name. Only the digest selects a file, so
no request can name a path on the server.
"""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutError, MeshFile, Problem
from poseadapter.layout.files import ImageFile
from poseadapter.layout.meshes import SUFFIXES
from poseadapter.rendering.file_records import compute_file_digest
from poseadapter.web.api.uploads import open_uploaded_image

UPLOAD_DIRECTORY_NAME = "uploads"
MAX_NAME_BYTES = 200
_DIGEST_PATTERN = re.compile("[0-9a-f]{64}")


class UploadStore:
    """Stores each upload as `directory`/SHA256/NAME, with its companion files and nothing else in that directory.

    If the total size exceeds `max_bytes`, the least recently used uploads are deleted. None disables eviction.
    """

    def __init__(self, directory: Path, max_bytes: int | None = None) -> None:
        self.directory, self.max_bytes = directory.resolve(), max_bytes
        self._lock = threading.Lock()

    def save_upload(self, name: str, content: bytes, companions: Sequence[tuple[str, bytes]] = ()) -> tuple[str, str]:
        """Validate and store a file and its (name, content) `companions`. Return its stored name and its digest."""
        name, files = _to_base_name(name), [(_to_base_name(key), value) for key, value in companions]
        _check_companion_names(name, [key for key, _ in files])
        files.append((name, content))  # last, so that a mesh is never visible without its companions
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.directory) as staging, self.hide_paths():
            for file_name, file_content in files:
                Path(staging, file_name).write_bytes(file_content)
            path = Path(staging, name)
            if not _is_mesh(name):
                open_uploaded_image(path)
            digest = _compute_digest(path)
            with self._lock:
                (self.directory / digest).mkdir(exist_ok=True)
                for file_name, _ in files:
                    Path(staging, file_name).replace(self.directory / digest / file_name)
                self._evict_uploads()
        return name, digest

    def find_path(self, sha256: str, preferred_name: str = "") -> Path | None:
        """Return the path of the upload with the digest `sha256`, or None. It may be stored under several names."""
        with self._lock:
            if not _DIGEST_PATTERN.fullmatch(sha256) or not (directory := self.directory / sha256).is_dir():
                return None
            os.utime(directory)  # the time of last use
            paths = sorted(path for path in directory.iterdir() if not path.is_symlink())
        # Hidden files come last, because file managers add their own.
        return min(
            paths,
            key=lambda path: (not _is_mesh(path.name), path.name != preferred_name, path.name.startswith(".")),
            default=None,
        )

    def resolve_reference[File: (MeshFile, ImageFile)](self, reference: File) -> File:
        """Return `reference` with the path of its upload. Raise if that is missing, changed or of another type."""
        name = PureWindowsPath(reference.file).name
        path = self.find_path(reference.sha256 or "", name)
        if path is None:
            raise PoseAdapterError(
                f'"{name:.80}" is not uploaded. Open or drop the file in the studio, or attach it in ComfyUI. '
                "In a request, replace its path with the response of POST /api/uploads."
            )
        if _is_mesh(path.name) != isinstance(reference, MeshFile):
            actual, expected = ("a mesh", "an image") if _is_mesh(path.name) else ("an image", "a mesh")
            raise PoseAdapterError(f'Expected {expected}, but the upload "{path.name}" is {actual}.')
        with self.hide_paths():
            if _compute_digest(path) != reference.sha256:
                raise PoseAdapterError(f'The stored copy of "{name:.80}" has changed. Upload the file again.')
        return replace(reference, file=str(path))

    def resolve_layout(self, layout: Layout, source: str = "layout") -> Layout:
        """Return `layout` with the absolute path of each upload. The result must not be sent to a client."""
        resolved, problems = {}, []
        for index, item in enumerate(layout.objects):
            for key, reference in item.files.items():
                try:
                    resolved[reference] = self.resolve_reference(reference)  # type: ignore[type-var]
                except PoseAdapterError as error:
                    problems.append(Problem(f"{key}: {error}", index, item.caption))
        if problems:
            raise LayoutError(source, problems)
        return layout.map_files(resolved.__getitem__)

    def remove_paths(self, text: str) -> str:
        """Return `text` with the path of each upload replaced by the file's name."""
        return re.sub(rf"{re.escape(str(self.directory))}[/\\][.\w]+[/\\]", "", text)

    @contextmanager
    def hide_paths(self) -> Iterator[None]:
        """Re-raise a `PoseAdapterError` that contains the path of an upload, with `remove_paths` applied."""
        try:
            yield
        except PoseAdapterError as error:
            if (message := self.remove_paths(str(error))) != str(error):
                raise PoseAdapterError(message) from None
            raise

    def _evict_uploads(self) -> None:
        if self.max_bytes is None:
            return
        directories = [path for path in self.directory.iterdir() if _DIGEST_PATTERN.fullmatch(path.name)]
        total_bytes = 0
        for directory in sorted(directories, key=lambda path: -path.stat().st_mtime_ns):
            total_bytes += sum(path.stat().st_size for path in directory.iterdir())
            if total_bytes > self.max_bytes:
                shutil.rmtree(directory)


def _is_mesh(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _compute_digest(path: Path) -> str:
    """Return the digest that a PNG record stores for the file at `path`."""
    return compute_file_digest((MeshFile if _is_mesh(path.name) else ImageFile)(str(path)))


def _to_base_name(name: str) -> str:
    """Return the last component of `name`, with the characters that a file system may reject replaced."""
    base_name = re.sub('[\x00-\x1f\ud800-\udfff<>:"|?*]', "_", re.split(r"[/\\]", name)[-1]).strip()
    if not base_name.strip(".") or len(base_name.encode()) > MAX_NAME_BYTES:
        raise PoseAdapterError(f"Expected a file name of 1 to {MAX_NAME_BYTES} bytes, got {name!r:.60}.")
    return base_name


def _check_companion_names(name: str, companion_names: Sequence[str]) -> None:
    if companion_names and not _is_mesh(name):
        raise PoseAdapterError(f'Only a mesh has companions, and "{name}" does not end in {", ".join(SUFFIXES)}.')
    folded_names = [companion.casefold() for companion in companion_names]
    for companion in companion_names:
        if _is_mesh(companion):
            raise PoseAdapterError(f'The companion "{companion}" is another mesh. Upload each mesh separately.')
        if folded_names.count(companion.casefold()) > 1:
            raise PoseAdapterError(f'Two companions are named "{companion}". Export the mesh as one .glb file.')

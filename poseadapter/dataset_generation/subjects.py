"""The subjects of a generated dataset, read from categories, captions or mesh files."""

import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject, MeshFile
from poseadapter.layout.meshes import SUFFIXES
from poseadapter.layout.sizes import Size
from poseadapter.rendering.mesh_files import hash_mesh, load_mesh
from poseadapter.rendering.nouns import extract_head_noun, find_proxy_name, with_article
from poseadapter.rendering.shapes import normalize_vertices

MAX_CAPTIONS_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Subject:
    """An object without a box or angles. If `allows_colour`, each scene may add a colour to its caption."""

    item: LayoutObject
    allows_colour: bool = False

    @cached_property
    def size(self) -> Size | None:
        """The object's `size`, or else its category's. A mesh file is scaled uniformly to the category's diagonal."""
        category_size = self.item.category_size
        if self.item.size or category_size is None or not isinstance(self.item.mesh, MeshFile):
            return self.item.size or category_size
        extents = normalize_vertices(load_mesh(self.item.mesh).corners)[1]
        length, width, height = (extent * math.hypot(*category_size) / math.hypot(*extents) for extent in extents)
        return length, width, height


def from_categories(names: Sequence[str]) -> list[Subject]:
    """Return one subject per distinct noun in `names`."""
    return [_create_subject(name, "--categories") for name in dict.fromkeys(name.lower() for name in names)]


def from_captions(file: Path) -> list[Subject]:
    """Return one subject per line of the text `file`. Its category is the head noun, if that has a proxy."""
    if file.stat().st_size > MAX_CAPTIONS_BYTES:
        raise PoseAdapterError(f"{file} is over 4 MB, too large for a list of captions. Write one caption a line.")
    content = file.read_bytes()
    try:
        lines = list(io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)))
    except UnicodeError:
        raise PoseAdapterError(f"{file} is not Unicode text. Save it as UTF-8, with one caption a line.") from None
    subjects = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith(("{", "[")):
            raise PoseAdapterError(f"{file}, line {line_number} looks like JSON. Write plain text, one caption a line.")
        if line and not line.startswith("#"):
            item = {"caption": line, "category": extract_head_noun(line) if find_proxy_name(line) else None}
            subjects.append(Subject(LayoutObject.parse(item, f"{file}, line {line_number}")))
    if not subjects:
        raise PoseAdapterError(f'{file} contains no captions. Write one a line, such as "a vintage red convertible".')
    return subjects


def from_meshes(directory: Path) -> list[Subject]:
    """Return one subject per mesh under `directory`, named after its subdirectory or, without one, its file.

    A layout file in `directory` may reference a mesh to set its axes, caption and category.
    """
    if not directory.is_dir():
        raise PoseAdapterError(
            f"--meshes {directory} is not a directory. Expected a directory of {', '.join(SUFFIXES)} files."
        )
    directory = directory.resolve()
    layout_meshes = [
        (item, item.mesh.file)
        for file in sorted(directory.glob("[!.]*.json"))
        for item in Layout.load(file).objects
        if isinstance(item.mesh, MeshFile)
    ]
    subjects = [
        Subject(item.replace(box=None, azimuth=None, polar=0, rotation=0, name=None, meta=None))
        for item, _ in layout_meshes
    ]
    used_files = {file for _, file in layout_meshes}
    for path in sorted(directory.rglob("*")):
        parts = path.relative_to(directory).parts
        is_hidden = any(part.startswith(".") for part in parts)
        if path.suffix.lower() in SUFFIXES and path.is_file() and not is_hidden and path.as_posix() not in used_files:
            words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", parts[0] if parts[1:] else path.stem))
            if not words:
                raise PoseAdapterError(
                    f"{path} has no category in its name. Rename it, or move it to a directory such as car/."
                )
            subjects.append(_create_subject(" ".join(words).lower(), str(path), MeshFile(str(path))))
    if not subjects:
        raise PoseAdapterError(f"{directory} contains no meshes. These formats are read: {', '.join(SUFFIXES)}.")
    for subject in subjects:
        if isinstance(subject.item.mesh, MeshFile):
            hash_mesh(subject.item.mesh)  # Reject an invalid mesh before any model loads.
    return subjects


def _create_subject(noun: str, source: str, mesh: MeshFile | None = None) -> Subject:
    category = re.sub("^(an?|the) ", "", noun.replace("_", " "))
    item = LayoutObject.parse({"caption": with_article(category), "category": category, "mesh": mesh}, source)
    return Subject(item, allows_colour=True)

"""Identify a layout's meshes and photos by content digest, so that shared layouts contain no absolute path."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import read_upright_size
from poseadapter.io.locations import register_location
from poseadapter.layout import Layout, LayoutError, MeshFile, Problem
from poseadapter.layout.files import ImageFile
from poseadapter.rendering.mesh_files import hash_mesh


def compute_file_digest(file: MeshFile | ImageFile) -> str:
    """Return the digest that a record stores for `file`. Raise if it is unreadable or differs from `file.sha256`."""
    if isinstance(file, MeshFile):
        return hash_mesh(file)
    restore_hint = "Put the photo that the image was generated with beside the image, or use the layout file."
    if not Path(file.file).is_file():
        hint = restore_hint if file.sha256 else "Use a path relative to the layout file's directory."
        raise PoseAdapterError(f"The photo {file.file} was not found. {hint}")
    read_upright_size(file.file)  # raises if the file is not an image
    if file.sha256 not in (None, digest := hash_file(file.file)):
        raise PoseAdapterError(f"The photo {file.file} has changed. {restore_hint}")
    return digest


def check_files(layout: Layout, source: str = "layout") -> Layout:
    """Return `layout` after verifying that each mesh and photo opens and matches its recorded digest, if any."""
    problems = []
    for index, item in enumerate(layout.objects):
        for file in item.files.values():
            try:
                compute_file_digest(file)
            except PoseAdapterError as error:
                problems.append(Problem(str(error), index, item.caption))
    if problems:
        raise LayoutError(source, problems)
    return layout


def record_files(layout: Layout) -> Layout:
    """Return `layout` for a PNG record, with a digest and a machine-independent path for each mesh and photo."""
    return layout.map_files(_record_file)


def identify_files_by_content(layout: Layout) -> Layout:
    """Return `layout` for fingerprinting: it depends on the content of its files, not on their directories."""
    return layout.map_files(lambda file: replace(file, file=Path(file.file).name, sha256=compute_file_digest(file)))


def restore_files(layout: Layout, png: str | os.PathLike[str]) -> Layout:
    """Locate the meshes and photos of `layout`, recorded in `png`. Raise `LayoutError` if one is missing or changed."""
    return check_files(layout.map_files(lambda file: _locate_unchanged_file(file, Path(png))), str(png))


def _record_file[File: (MeshFile, ImageFile)](file: File) -> File:
    digest = compute_file_digest(file)
    register_location(digest, file.file)
    return replace(file, file=_make_portable_path(file.file), sha256=digest)


def _locate_unchanged_file[File: (MeshFile, ImageFile)](file: File, png: Path) -> File:
    """Return the first candidate that has the recorded digest, or else the first that exists, or else `file`."""
    for candidate in file.list_candidates(png):
        with suppress(PoseAdapterError):
            compute_file_digest(candidate)
            return candidate
    return file.locate_near_png(png)


def _make_portable_path(file: str) -> str:
    """Return `file` relative to the working directory if it is inside it, otherwise its base name."""
    path, working_directory = Path(file).absolute(), Path.cwd()
    exposes_username = working_directory == working_directory.parent or working_directory in Path.home().parents
    is_inside = path.is_relative_to(working_directory) and ".." not in path.parts
    return path.relative_to(working_directory).as_posix() if is_inside and not exposes_username else path.name

"""Load mesh files with their colours and textures, and cache them by content."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.layout import MeshFile
from poseadapter.rendering.mesh_formats.gltf import read_gltf
from poseadapter.rendering.mesh_formats.obj import read_obj
from poseadapter.rendering.mesh_formats.parts import merge_parts
from poseadapter.rendering.mesh_formats.ply import read_off, read_ply
from poseadapter.rendering.mesh_formats.resolver import FileSignature, MeshResolver, get_file_signature
from poseadapter.rendering.mesh_formats.stl import read_stl
from poseadapter.rendering.mesh_limits import check_declared_sizes
from poseadapter.rendering.triangles import TriangleMesh

MAX_CACHED_MESHES = 64  # A layout may have as many objects.
MAX_CACHED_TRIANGLES = 4_000_000

_READERS = {
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".obj": read_obj,
    ".ply": read_ply,
    ".off": read_off,
    ".stl": read_stl,
}


class _CacheEntry(NamedTuple):
    mesh: TriangleMesh  # in the file's coordinate frame
    sha256: str
    signatures: dict[Path, FileSignature]


_cache: OrderedDict[Path, _CacheEntry] = OrderedDict()


def load_mesh(file: MeshFile) -> TriangleMesh:
    """Load the triangles of `file`, rotated into the object frame."""
    mesh = _load_verified(file).mesh
    front, up = (np.eye(3)["xyz".index(axis[1])] * int(f"{axis[0]}1") for axis in (file.front, file.up))
    return replace(mesh, corners=mesh.corners @ np.stack([front, np.cross(up, front), up], axis=1))


def hash_mesh(file: MeshFile) -> str:
    """Return the SHA-256 of `file`, combined with the digests of any external materials and textures."""
    return _load_verified(file).sha256


def _load_verified(file: MeshFile) -> _CacheEntry:
    path = Path(file.file).absolute()
    restore_hint = "Put the mesh that the image was generated with beside the image, or use the layout file."
    if not path.is_file():
        hint = restore_hint if file.sha256 else "Use a path relative to the layout file's directory."
        raise PoseAdapterError(f"The mesh {file.file} was not found. {hint}")
    entry = _cache.pop(path, None)
    if entry is None or any(
        get_file_signature(dependency) != signature for dependency, signature in entry.signatures.items()
    ):
        entry = _parse_mesh(path, file.file)
    _cache[path] = entry
    while (
        len(_cache) > MAX_CACHED_MESHES
        or sum(len(cached.mesh.corners) for cached in _cache.values()) > MAX_CACHED_TRIANGLES
    ):
        _cache.popitem(last=False)
    if file.sha256 not in (None, entry.sha256):
        raise PoseAdapterError(f"The mesh {file.file} has changed, or its materials have. {restore_hint}")
    return entry


@contextmanager
def open_mesh_file(path: Path, name: str) -> Iterator[tuple[bytes, MeshResolver]]:
    """Yield the content of `path` and its resolver. Errors and warnings from the block name the mesh `name`."""
    resolver, suffix = MeshResolver(path), path.suffix.lower()
    try:
        content = resolver.read_file(path)
        check_declared_sizes(content, suffix)
        yield content, resolver
    except PoseAdapterError as error:
        raise PoseAdapterError(f"The mesh {name} cannot be used: {error}") from None
    except Exception as error:  # The parsers raise arbitrary exception types on corrupt input.
        cause = f"it is damaged, or is not a {suffix} file ({type(error).__name__}: {error!s:.120})."
        raise PoseAdapterError(f"The mesh {name} cannot be used: {cause}") from None
    for warning in dict.fromkeys(resolver.warnings):
        print(f"Warning: the mesh {name} {warning}, so it loses colours.", file=sys.stderr)


def _parse_mesh(path: Path, name: str) -> _CacheEntry:
    with open_mesh_file(path, name) as (content, resolver):
        mesh = merge_parts(_READERS[path.suffix.lower()](content, resolver), name)
    corners, digests = mesh.corners - mesh.corners[0, 0], resolver.digests
    mesh = replace(mesh, corners=corners / np.abs(corners).max())
    return _CacheEntry(mesh, hash_json(digests) if digests[1:] else digests[0], resolver.signatures)

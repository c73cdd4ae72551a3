"""Read PLY files, and OFF files, whose body is that of an ASCII PLY file."""

import io
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import meshio
lazy from trimesh.exchange.ply import load_ply

from poseadapter.errors import PoseAdapterError
from poseadapter.rendering.mesh_formats.parts import MeshPart
from poseadapter.rendering.mesh_formats.polygons import triangulate_polygons
from poseadapter.rendering.mesh_formats.resolver import MeshResolver
from poseadapter.rendering.solids import Array

Properties = dict[str, NDArray[Any]]  # One element's values by property name. A list property has a sequence per row.

_COLOUR_NAMES = [("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue")]
_UV_NAMES = [("texture_u", "texture_v"), ("u", "v"), ("s", "t")]


def read_ply(content: bytes, resolver: MeshResolver) -> list[MeshPart]:
    """Return the polygons of the PLY file `content`, with its texture, vertex colours or face colours."""
    header = content[: content.index(b"end_header")]
    if not (match := re.search(rb"element face ([1-9]\d*)", header)):
        return []
    vertex_properties, face_properties = _parse_with_trimesh(content) or _parse_with_meshio(content, header)
    polygons = face_properties.get("vertex_indices", face_properties.get("vertex_index", np.empty(0)))
    if len(polygons) < int(match[1]):
        raise PoseAdapterError(f"it contains {len(polygons):,} of its {int(match[1]):,} faces. Export it again.")
    vertex_indices, corner_counts = _flatten_rows(polygons).astype(np.uint32), np.array(list(map(len, polygons)))
    points = np.column_stack([vertex_properties[axis] for axis in "xyz"]).astype(np.float64)[vertex_indices]
    triangles = triangulate_polygons(points, corner_counts)
    part = MeshPart(points[triangles])
    if (colours := _stack_properties(vertex_properties, _COLOUR_NAMES)) is not None:
        part = replace(part, colours=colours[vertex_indices[triangles]])
    elif (colours := _stack_properties(face_properties, _COLOUR_NAMES)) is not None:
        part = replace(part, colours=np.repeat(colours, corner_counts, axis=0)[triangles])
    if match := re.search(rb"(?i)texturefile (.+)", header):
        name = match[1].decode(errors="replace").strip()
        texture = resolver.decode_texture(resolver.read_dependency(name), name)[0]
        if texture and "texcoord" in face_properties:
            uv = _flatten_rows(face_properties["texcoord"]).astype(np.float64).reshape(-1, 2)[triangles]
            part = MeshPart(part.corners, np.ones(3), uv, texture)
        elif texture and (vertex_uv := _stack_properties(vertex_properties, _UV_NAMES)) is not None:
            part = MeshPart(part.corners, np.ones(3), vertex_uv[vertex_indices[triangles]], texture)
    return [part]


def read_off(content: bytes, resolver: MeshResolver) -> list[MeshPart]:
    """Return the polygons of the OFF file `content`. Trimesh's OFF reader would fill the concave ones."""
    counts, *rows = filter(None, map(bytes.strip, re.sub(rb"#.*", b"", content).split(b"OFF", 1)[1].splitlines()))
    header = (
        b"ply\nformat ascii 1.0\nelement vertex %s\nproperty double x\nproperty double y\nproperty double z\n"
        b"element face %s\nproperty list uint uint vertex_indices\nend_header\n"
    )
    return read_ply(header % tuple(counts.split()[:2]) + b"\n".join(rows), resolver)


def _parse_with_trimesh(content: bytes) -> tuple[Properties, Properties] | None:
    """Return the vertex and face properties, or None if `content` is binary and its faces differ in corner count."""
    try:
        elements = load_ply(io.BytesIO(content), skip_materials=True, fix_texture=False)["metadata"]["_ply_raw"]
    except ValueError as error:
        if "unexpected length" in str(error):
            return None
        raise
    vertices, faces = elements["vertex"]["data"], elements["face"]["data"]
    if isinstance(faces, dict):  # an ASCII file
        return vertices, faces
    # A binary list property is a (length, values) record. Trimesh assumes the first row's length for all rows.
    list_names = [name for name in faces.dtype.names if faces.dtype[name].names]
    if any(np.ptp(faces[name]["f0"]) for name in list_names):
        return None
    face_properties = {name: faces[name]["f1"] if name in list_names else faces[name] for name in faces.dtype.names}
    return {name: vertices[name] for name in vertices.dtype.names}, face_properties


def _parse_with_meshio(content: bytes, header: bytes) -> tuple[Properties, Properties]:
    """Parse a binary file with faces of any corner count. Meshio reads only face indices, and no later element."""
    match = re.search(rb"(?s)(.*element face \d+\s+property list \w+ \w+) vertex_ind\w+\s+(element|$)", header)
    if not match:
        raise PoseAdapterError(
            "it is truncated, or is binary with faces that differ in corner count and have their own colours or UVs. "
            "Export it again with triangles, or as ASCII."
        )
    mesh = meshio.read(io.BytesIO(match[1] + b" vertex_indices\n" + content[len(header) :]), "ply")
    # Meshio reads `uchar` as signed.
    properties = {name: data.view(np.uint8) if data.itemsize == 1 else data for name, data in mesh.point_data.items()}
    polygons = np.fromiter((polygon for block in mesh.cells for polygon in block.data), object)
    return properties | dict(zip("xyz", mesh.points.T, strict=True)), {"vertex_indices": polygons}


def _flatten_rows(rows: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(rows) if rows.ndim == 1 else rows.ravel()


def _stack_properties(properties: Properties, spellings: list[Any]) -> Array | None:
    """Return a column for each name of the first of `spellings` in `properties`. Integers are scaled to [0, 1]."""
    for names in spellings:
        if properties.keys() >= set(names):
            values = np.column_stack([properties[name] for name in names])
            is_integer = values.dtype.kind in "iu" or (len(names) == 3 and values.max() > 2)
            return values / ((65535 if values.dtype == np.uint16 else 255) if is_integer else 1)
    return None

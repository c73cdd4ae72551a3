"""Read STL files."""

import io

lazy import trimesh

from poseadapter.rendering.mesh_formats.parts import MeshPart
from poseadapter.rendering.mesh_formats.resolver import MeshResolver


def read_stl(content: bytes, resolver: MeshResolver) -> list[MeshPart]:
    """Return a part for each solid of the STL file `content`. The format has no colours and names no other file."""
    scene = trimesh.load_scene(io.BytesIO(content), file_type="stl", process=False)
    return [MeshPart(solid.vertices[solid.faces]) for solid in scene.geometry.values()]

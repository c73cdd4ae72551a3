"""Size limits for mesh files, checked from the header before the expensive parse."""

import re
from typing import Any

from poseadapter.errors import PoseAdapterError

MAX_BYTES = 200 * 2**20
MAX_TRIANGLES = 1_000_000
MAX_NODES = 5_000
MAX_NESTING = 100
MAX_TEXTURE_PIXELS = 2**28  # the total, after scaling down

_COUNT_PATTERNS = {".ply": rb"element vertex (\d+).*?element face (\d+)", ".off": rb"OFF(?:\s|#.*?\n)*(\d+)\s+(\d+)"}


def check_size(triangles: int, vertices: int = 0) -> None:
    """Raise `PoseAdapterError` if the count of `triangles` or `vertices` exceeds the rendering limit."""
    for count, limit, unit in ((triangles, MAX_TRIANGLES, "triangles"), (vertices, 3 * MAX_TRIANGLES, "vertices")):
        if count > limit:
            raise PoseAdapterError(f"it has {count:,} {unit} or more, and the limit is {limit:,}. Decimate it first.")


def check_declared_sizes(content: bytes, suffix: str) -> None:
    """Check the sizes declared in `content`, an OBJ, STL, PLY or OFF file according to `suffix`."""
    if suffix == ".obj":
        check_size(content.count(b"\nf ") + content.count(b"\nf\t"), content.count(b"\nv "))
    elif suffix == ".stl":
        binary_face_count = int.from_bytes(content[80:84], "little")
        check_size(binary_face_count if len(content) == 84 + 50 * binary_face_count else content.count(b"endfacet"))
    elif suffix in _COUNT_PATTERNS and (match := re.search(_COUNT_PATTERNS[suffix], content[:8192], re.DOTALL)):
        check_size(int(match[2]), int(match[1]))


def check_gltf_sizes(header: dict[str, Any]) -> None:
    """Check the node hierarchy of the glTF JSON `header`, and its triangle count with every instance included."""
    nodes, accessors = header.get("nodes", []), header.get("accessors", [])
    if len(nodes) > MAX_NODES:
        raise PoseAdapterError(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}. Join its parts first.")
    level = set(range(len(nodes)))
    for _ in range(MAX_NESTING):
        level = {child for index in level for child in nodes[index].get("children", [])}
    if level:
        raise PoseAdapterError(f"its nodes form a loop, or nest over {MAX_NESTING} deep. Join its parts first.")
    children = [child for node in nodes for child in node.get("children", [])]
    if len(children) > len(set(children)):
        raise PoseAdapterError("one of its nodes has two parents, which glTF forbids. Export it again.")

    def get_max_count(*accessor_indices: int | None) -> int:
        return max((accessors[index]["count"] for index in accessor_indices if index is not None), default=1)

    index_count = vertex_count = 0
    for node in (node for node in nodes if "mesh" in node):
        instancing = node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {})
        instance_count = get_max_count(*instancing.get("attributes", {}).values())
        for primitive in header["meshes"][node["mesh"]]["primitives"]:
            positions = primitive["attributes"].get("POSITION")
            index_count += instance_count * get_max_count(primitive.get("indices", positions))
            vertex_count = max(vertex_count, instance_count * get_max_count(positions))
    check_size(index_count // 3, max([vertex_count, *(accessor["count"] for accessor in accessors)]))

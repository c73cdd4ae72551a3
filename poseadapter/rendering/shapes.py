"""The triangles of a proxy, a mesh file or a plain cuboid, in their bounding cuboid's normalized coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from poseadapter.layout import MeshFile
from poseadapter.layout.cuboids import FACE_INDICES, UNIT_CORNERS
from poseadapter.layout.sizes import Size
from poseadapter.rendering.proxies import PROXIES
from poseadapter.rendering.solids import Array, Face
from poseadapter.rendering.triangles import TriangleMesh, compute_triangle_normals
lazy from poseadapter.rendering.mesh_files import load_mesh

_MIN_RELATIVE_EXTENT = 0.01  # gives a planar mesh a cuboid with a volume


@dataclass(frozen=True, eq=False)
class Shape:
    """The F triangles of `mesh`. Those of a built-in shape have `materials`, and are counter-clockwise from outside."""

    mesh: TriangleMesh
    corners: Array  # (F, 3, 3), in [-1, 1]
    materials: tuple[str, ...] | None = None


def load_shape(proxy: str | MeshFile | None) -> Shape:
    """Return the shape of a built-in proxy or a mesh file, or a plain cuboid for None."""
    if not isinstance(proxy, MeshFile):
        return triangulate_proxy(proxy) if proxy else _triangulate_cuboid()
    mesh = load_mesh(proxy)
    return Shape(mesh, normalize_vertices(mesh.corners)[0])


def normalize_vertices(vertices: Array) -> tuple[Array, Size]:
    """Return the (..., 3) `vertices` in their bounding cuboid's normalized coordinates, and that cuboid's size."""
    lower, upper = vertices.reshape(-1, 3).min(axis=0), vertices.reshape(-1, 3).max(axis=0)
    extents = np.maximum(upper - lower, _MIN_RELATIVE_EXTENT * (upper - lower).max())
    length, width, height = extents.tolist()
    return (2 * vertices - lower - upper) / extents, (length, width, height)


@cache
def triangulate_proxy(kind: str) -> Shape:
    """Triangulate the built-in proxy `kind`."""
    return _triangulate_faces(kind, PROXIES[kind]())


@cache
def _triangulate_cuboid() -> Shape:
    faces = [Face(points, points.mean(axis=0), "body") for points in UNIT_CORNERS[FACE_INDICES]]
    return _triangulate_faces("cuboid", faces)


def _triangulate_faces(name: str, faces: Sequence[Face]) -> Shape:
    triangles = [(face, face.points[[0, i - 1, i]]) for face in faces for i in range(2, len(face.points))]
    corners, normals = np.array([points for _, points in triangles]), np.array([face.normal for face, _ in triangles])
    is_clockwise = np.vecdot(compute_triangle_normals(corners), normals) < 0
    corners[is_clockwise] = corners[is_clockwise, ::-1]
    zeros = np.zeros(corners.shape, np.float32)
    mesh = TriangleMesh(name, corners, zeros, zeros[..., :2], np.full(len(corners), -1), [])
    return Shape(mesh, normalize_vertices(corners)[0], tuple(face.material for face, _ in triangles))

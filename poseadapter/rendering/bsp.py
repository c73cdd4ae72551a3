"""Hidden-surface removal: a binary space partition (BSP) gives an exact far-to-near face order for any view."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from poseadapter.rendering.proxies import PROXIES
from poseadapter.rendering.solids import Array, Face

EPSILON = 1e-7


@dataclass(frozen=True)
class BspMesh:
    """The F faces of a proxy, split where necessary so that the painter's algorithm is exact.

    A face's index in the drawing order is linear in the side from which each of the P planes is seen, so traversing
    the tree is one matrix product.
    """

    points: Array  # (V, 3): the vertices of all faces, concatenated
    spans: list[slice]  # each face's rows of `points`
    normals: Array  # (F, 3)
    materials: tuple[str, ...]
    planes: Array  # (P, 3) normals
    shifts: Array  # (F, P): how far a face moves in the order when a plane faces the viewer

    def sort_visible_faces(self, towards_viewer: Array) -> NDArray[np.intp]:
        """Return the indices of the faces whose normals point along `towards_viewer`, farthest first."""
        sides = np.where(self.planes @ towards_viewer > 0, 1.0, -1.0)
        order = np.argsort(self.shifts @ sides, kind="stable")
        return order[(self.normals @ towards_viewer)[order] > 1e-3]


@cache
def build_proxy_mesh(kind: str) -> BspMesh:
    """Build the BSP mesh of the built-in proxy `kind`."""
    faces: list[Face] = []
    nodes: list[tuple[Array, int, int, int, int]] = []

    def partition(group: list[Face]) -> None:
        if not group:
            return
        plane = _select_splitting_plane(group)
        behind, coplanar, in_front = _split_faces(group, plane)
        start = len(faces)
        partition(behind)
        first = len(faces)
        faces.extend(coplanar)  # Input order is preserved, so that decals are drawn over their face.
        last = len(faces)
        partition(in_front)
        nodes.append((plane.normal, start, first, last, len(faces)))

    partition(PROXIES[kind]())
    shifts = np.zeros((len(faces), len(nodes)))
    for column, (_, start, first, last, end) in zip(shifts.T, nodes, strict=True):
        column[start:first] = first - end
        column[first:last] = (first - start) - (end - last)
        column[last:end] = last - start
    ends = np.cumsum([len(face.points) for face in faces]).tolist()
    return BspMesh(
        points=np.concatenate([face.points for face in faces]),
        spans=[slice(end - len(face.points), end) for face, end in zip(faces, ends, strict=True)],
        normals=np.array([face.normal for face in faces]),
        materials=tuple(face.material for face in faces),
        planes=np.array([node[0] for node in nodes]),
        shifts=shifts,
    )


def _select_splitting_plane(faces: list[Face]) -> Face:
    """Return the face whose plane splits the fewest other `faces` and partitions them most evenly."""
    normals = np.array([face.normal for face in faces])
    starts = np.cumsum([0] + [len(face.points) for face in faces[:-1]])
    points = np.concatenate([face.points for face in faces])
    distances = points @ normals.T - (points[starts] * normals).sum(axis=1)
    in_front = np.maximum.reduceat(distances, starts) > EPSILON
    behind = np.minimum.reduceat(distances, starts) < -EPSILON
    cost = 8 * (in_front & behind).sum(axis=0) + np.abs(in_front.sum(axis=0) - behind.sum(axis=0))
    return faces[int(cost.argmin())]


def _split_faces(faces: list[Face], plane: Face) -> tuple[list[Face], list[Face], list[Face]]:
    """Split `faces` into the fragments behind `plane`, coplanar with it and in front of it."""
    behind, coplanar, in_front = [], [], []
    for face in faces:
        distances = (face.points - plane.points[0]) @ plane.normal
        distances[np.abs(distances) <= EPSILON] = 0
        if not distances.any():
            coplanar.append(face)
        if distances.min() < 0:
            behind.append(_clip_face(face, -distances))
        if distances.max() > 0:
            in_front.append(_clip_face(face, distances))
    return behind, coplanar, in_front


def _clip_face(face: Face, distances: Array) -> Face:
    """Clip `face` to the half-space where the signed vertex `distances` are non-negative."""
    if distances.min() >= 0:
        return face
    vertices = []
    for i, point in enumerate(face.points):
        previous_distance, distance = distances[i - 1], distances[i]
        if previous_distance * distance < 0:
            vertices.append(point + (face.points[i - 1] - point) * distance / (distance - previous_distance))
        if distance >= 0:
            vertices.append(point)
    return replace(face, points=np.array(vertices))

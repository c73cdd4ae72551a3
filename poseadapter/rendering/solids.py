"""Polyhedral primitives in the object frame: x is the front, y the object's left and z up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Outline = Sequence[tuple[float, float]]
X, Y, Z = 0, 1, 2


@dataclass(frozen=True)
class Face:
    """A convex polygon, visible only from the side that its unit `normal` points to."""

    points: Array
    normal: Array
    material: str


def make_octagon(u: float, v: float, half_u: float, half_v: float, chamfer_ratio: float = 0.58) -> Outline:
    """Return a rectangle centred on (`u`, `v`), chamfered by `chamfer_ratio` times its shorter half side."""
    corner = chamfer_ratio * min(half_u, half_v)
    quarter = [(half_u, half_v - corner), (half_u - corner, half_v)]
    half = quarter + [(-a, b) for a, b in reversed(quarter)]
    return [(u + a, v + b) for a, b in half + [(-a, -b) for a, b in half]]


def make_rectangle(u0: float, u1: float, v0: float, v1: float) -> Outline:
    """Return the vertices of an axis-aligned rectangle."""
    return [(u0, v0), (u1, v0), (u1, v1), (u0, v1)]


def make_circle(u: float, v: float, radius: float) -> Outline:
    """Return a regular 12-gon of `radius` centred on (`u`, `v`)."""
    angles = [math.radians(15 + 30 * step) for step in range(12)]
    return [(u + radius * math.cos(angle), v + radius * math.sin(angle)) for angle in angles]


def make_loft(axis: int, sections: dict[float, Outline], material: str = "body") -> list[Face]:
    """Return a convex solid through `sections`, keyed by offset along `axis`, whose matching edges are parallel."""
    rings = [_embed_outline(outline, axis, offset) for offset, outline in sections.items()]
    polygons = [rings[0], rings[-1]]
    for low, high in pairwise(rings):
        polygons += list(np.stack([low, np.roll(low, -1, 0), np.roll(high, -1, 0), high], axis=1))
    centre = np.concatenate(rings).mean(axis=0)
    faces = []
    for points in polygons:
        normal = np.cross(points, np.roll(points, -1, axis=0)).sum(axis=0)
        normal *= np.sign(normal @ (points[0] - centre)) / np.linalg.norm(normal)
        faces.append(Face(points, normal, material))
    return faces


def make_prism(axis: int, start: float, end: float, outline: Outline, material: str = "body") -> list[Face]:
    """Extrude the convex `outline` along `axis` from `start` to `end`."""
    return make_loft(axis, {start: outline, end: outline}, material)


def make_cuboid(
    x: tuple[float, float], y: tuple[float, float], z: tuple[float, float], material: str = "body"
) -> list[Face]:
    """Return an axis-aligned cuboid with the ranges `x`, `y` and `z`."""
    return make_prism(X, *x, make_rectangle(*y, *z), material)


def make_ellipsoid(
    centre: tuple[float, float, float], radii: tuple[float, float, float], material: str = "body"
) -> list[Face]:
    """Return a faceted ellipsoid."""
    (x, y, z), (a, b, c) = centre, radii
    equator, cap = make_octagon(x, y, a, b), make_octagon(x, y, 0.55 * a, 0.55 * b)
    return make_loft(Z, {z - c: cap, z - 0.45 * c: equator, z + 0.45 * c: equator, z + c: cap}, material)


def make_bar(
    start: tuple[float, float], end: tuple[float, float], radius: float, y: tuple[float, float], material: str = "body"
) -> list[Face]:
    """Return an oblique cuboid from `start` to `end`, which are (x, z) points, that spans the range `y`."""
    (x0, z0), (x1, z1), scale = start, end, radius / math.dist(start, end)
    dx, dz = (z0 - z1) * scale, (x1 - x0) * scale
    return make_prism(Y, *y, [(x0 - dx, z0 - dz), (x1 - dx, z1 - dz), (x1 + dx, z1 + dz), (x0 + dx, z0 + dz)], material)


def make_ring(x: float, z: float, outer: float, inner: float, half_width: float, material: str = "body") -> list[Face]:
    """Return a ring centred on (`x`, `z`), with its axis along y and the radii `outer` and `inner`."""
    outside, inside = make_circle(x, z, outer), make_circle(x, z, inner)
    segments = [[outside[i - 1], outside[i], inside[i], inside[i - 1]] for i in range(len(outside))]
    return [face for segment in segments for face in make_prism(Y, -half_width, half_width, segment, material)]


def make_decal(axis: int, offset: float, outline: Outline, material: str) -> list[Face]:
    """Return a single face at `offset` along `axis`, whose normal points away from the origin."""
    return [Face(_embed_outline(outline, axis, offset), np.sign(offset) * np.eye(3)[axis], material)]


def assign_material(faces: list[Face], direction: tuple[float, float, float], material: str) -> list[Face]:
    """Set `material` on the faces with normal @ `direction` > 1. A longer `direction` selects a wider cone."""
    return [replace(face, material=material) if face.normal @ direction > 1 else face for face in faces]


def add_mirror_image(faces: list[Face]) -> list[Face]:
    """Return `faces` and their reflection in the plane y = 0."""
    mirror = np.array([1.0, -1.0, 1.0])
    return faces + [Face(face.points * mirror, face.normal * mirror, face.material) for face in faces]


def _embed_outline(outline: Outline, axis: int, offset: float) -> Array:
    return np.insert(np.array(outline, dtype=np.float64), axis, offset, axis=1)

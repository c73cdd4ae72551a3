"""Triangulate planar polygons, including concave ones."""

import numpy as np
from numpy.typing import NDArray
lazy from mapbox_earcut import triangulate_float64

from poseadapter.rendering.mesh_limits import check_size
from poseadapter.rendering.solids import Array


def triangulate_polygons(points: Array, corner_counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Triangulate the polygons whose corners are consecutive runs of `corner_counts` rows of the (C, 3) `points`.

    Return (F, 3) indices of `points`. Convex polygons become fans, and concave ones are ear-clipped.
    """
    check_size(int(np.maximum(corner_counts - 2, 0).sum()))
    starts, triangles = np.cumsum(corner_counts) - corner_counts, [np.empty((0, 3), np.int64)]
    for count in np.unique(corner_counts[corner_counts >= 3]).tolist():
        indices = starts[corner_counts == count, None] + np.arange(count)
        offsets = points[indices] - points[indices[:, :1]]
        fan_normals = np.cross(offsets[:, 1:-1], offsets[:, 2:])
        normals = fan_normals.sum(axis=1)
        # A fan covers the polygon exactly if none of its triangles is flipped.
        is_concave = (np.einsum("ptk,pk->pt", fan_normals, normals) < 0).any(axis=1)
        fan = np.column_stack([np.zeros(count - 2, np.int64), np.arange(1, count - 1), np.arange(2, count)])
        triangles.append(indices[~is_concave][:, fan].reshape(-1, 3))
        for polygon, normal in zip(indices[is_concave], normals[is_concave], strict=True):
            outline = np.ascontiguousarray(np.delete(points[polygon], np.abs(normal).argmax(), axis=1), np.float64)
            triangles.append(polygon[triangulate_float64(outline, np.array([count], np.uint32))].reshape(-1, 3))
    return np.concatenate(triangles)

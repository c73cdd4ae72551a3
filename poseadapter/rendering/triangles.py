"""A depth-buffer rasterizer for triangle meshes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import Angles
from poseadapter.rendering.palette import PROXY_COLOURS
from poseadapter.rendering.renderer import Projection, compute_shading
from poseadapter.rendering.solids import Array
from poseadapter.rendering.textures import Texture

Indices = NDArray[np.int64]

MAX_OVERDRAW = 100  # Maximum ratio of total triangle area to box area. Real meshes stay under 20.
CHUNK_SIZE = 2**18  # Rows or pixels per chunk. Bounds memory and fits the CPU cache.
DEPTH_LEVELS = 2**20


@dataclass(frozen=True)
class TriangleMesh:
    """F triangles in the object frame. They are two-sided, because winding order is inconsistent in real files."""

    name: str
    corners: Array  # (F, 3, 3)
    colours: NDArray[np.float32]  # (F, 3, 3): each corner's RGB from 0 to 1, or NaN to take the caption's colour
    uv: NDArray[np.float32]  # (F, 3, 2), from the texture's bottom left
    texture_indices: Indices  # (F,): an index of `textures`, or -1. A texture multiplies the corners' colours.
    textures: Sequence[Texture]

    def fill_colours(self, colour: str) -> NDArray[np.floating]:
        """Return each corner's RGB from 0 to 255, with the colour named `colour` where the mesh has none."""
        return np.where(np.isnan(self.colours), PROXY_COLOURS[colour], 255 * self.colours)

    def interpolate_colours(
        self, corner_colours: NDArray[np.float32], faces: Indices, weights: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Return the textured (N, 3) colours at the barycentric `weights` of `faces`."""
        rgb = np.einsum("nc,nck->nk", weights, corner_colours[faces])
        texture_indices = self.texture_indices[faces]
        for index in np.unique(texture_indices[texture_indices >= 0]).tolist():
            selected, texture = texture_indices == index, self.textures[index]
            u, v = np.einsum("nc,nck->kn", weights[selected], self.uv[faces[selected]])
            rgb[selected] *= texture.sample_texels(u, v)
        return rgb


class TriangleView(Projection):
    """A triangle mesh projected at `angles`."""

    def __init__(self, mesh: TriangleMesh, angles: Angles) -> None:
        super().__init__(mesh.corners.reshape(-1, 3), angles)
        self.mesh = mesh
        self.nearness = (mesh.corners @ self.matrix[0]).reshape(-1, 3)

    def draw(self, canvas: Image.Image, box: Sequence[float], colour: str) -> None:
        """Draw the mesh into `box` on `canvas`, using `colour` for the faces that have no colour."""
        mesh = self.mesh
        normals = compute_triangle_normals(mesh.corners)
        normals *= (np.sign(normals @ self.matrix[0]) / (np.linalg.norm(normals, axis=1) + 1e-300))[:, None]
        colours = mesh.fill_colours(colour)
        shaded_colours = (colours * compute_shading(normals, self.matrix)[:, None, None]).astype(np.float32)
        left, top, right, bottom = to_pixel_box(box, canvas.size)
        rasterizer = self._create_rasterizer(right - left, bottom - top)
        pixels = np.zeros((rasterizer.height * rasterizer.width, 4), np.uint8)
        for pixel_indices, faces, weights in rasterizer.iter_fragments():
            rgb = mesh.interpolate_colours(shaded_colours, faces, weights)
            pixels[pixel_indices, :3], pixels[pixel_indices, 3] = np.clip(rgb + 0.5, 0, 255), 255
        sprite = Image.fromarray(pixels.reshape(rasterizer.height, rasterizer.width, 4))
        canvas.paste(sprite, (left, top), sprite)

    def render_depth(self, width: int, height: int) -> Array:
        """Return (`height`, `width`) depths in mesh units, larger for nearer points and NaN outside the mesh."""
        rasterizer = self._create_rasterizer(width, height)
        planes = np.vstack([np.einsum("fc,fck->fk", self.nearness, rasterizer.weights), np.full(3, np.nan)])
        return evaluate_planes(planes, rasterizer.compute_face_buffer(), np.arange(width), np.arange(height)[:, None])

    def _create_rasterizer(self, width: int, height: int) -> Rasterizer:
        return Rasterizer(self.points * (width, height), self.nearness, (width, height), self.mesh.name)


class Rasterizer:
    """Rasterizes triangles into an image of `size`. A triangle covers the pixels whose centres it contains.

    `points` are the corners' pixel coordinates, all inside the image. `nearness`, (F, 3), is linear in the image and
    larger for nearer corners. `name` identifies the mesh in errors.
    """

    def __init__(self, points: Array, nearness: Array, size: tuple[int, int], name: str) -> None:
        self.width, self.height = size
        # Pixel centres have integer coordinates here.
        self.x, self.y = (points.reshape(-1, 2) - 0.5).T.reshape(2, -1, 3)
        x1, x2, y1, y2 = (np.roll(values, -step, axis=1) for values in (self.x, self.y) for step in (1, 2))
        area = (x1 * y2 - x2 * y1).sum(axis=1)
        self.faces = np.flatnonzero(np.abs(area) > 1e-9)
        cost = np.abs(area).sum() / 2 + 4 * np.ptp(self.y[self.faces], axis=1).sum()
        if cost > MAX_OVERDRAW * max(self.width * self.height, 10**6):
            raise PoseAdapterError(f"{name} has too many overlapping triangles to render. Simplify the mesh.")
        # Each corner's barycentric weight is linear in the pixel: (F, corner, [per x, per y, constant]).
        self.weights = np.stack([y1 - y2, x2 - x1, x1 * y2 - x2 * y1], axis=2)
        self.weights[self.faces] /= area[self.faces, None, None]
        self.levels = (nearness - nearness.min()) * (DEPTH_LEVELS / (np.ptp(nearness) or 1))

    def iter_fragments(self) -> Iterator[tuple[Indices, Indices, NDArray[np.float32]]]:
        """Yield chunks of flat pixel indices, the nearest triangle at each pixel, and its barycentric weights."""
        nearest = self._compute_depth_buffer()
        covered = np.flatnonzero(nearest >= 0)
        for start in range(0, len(covered), CHUNK_SIZE):
            pixel_indices = covered[start : start + CHUNK_SIZE]
            faces = nearest[pixel_indices] & 0xFFFFFFFF
            y, x = np.divmod(pixel_indices, self.width)
            weights = np.einsum("nck,nk->nc", self.weights[faces], np.column_stack([x, y, np.ones(len(pixel_indices))]))
            yield pixel_indices, faces, weights.astype(np.float32)

    def compute_face_buffer(self) -> NDArray[np.int32]:
        """Return the (H, W) index of the nearest triangle, or -1 for an uncovered pixel."""
        return self._compute_depth_buffer().astype(np.int32).reshape(self.height, self.width)  # keeps the low 32 bits

    def _compute_depth_buffer(self) -> Indices:
        """Return the maximum of `depth level << 32 | triangle index` per pixel, or -1 for an uncovered pixel."""
        nearest = np.full(self.width * self.height, -1, np.int64)
        planes = np.einsum("fc,fck->fk", self.levels, self.weights)
        order = np.argsort(self.y, axis=1)
        xs, ys = np.take_along_axis(self.x, order, 1), np.take_along_axis(self.y, order, 1)
        for range_indices, rows in _expand_ranges(np.ceil(ys[self.faces, 0]), np.ceil(ys[self.faces, 2])):
            faces = self.faces[range_indices]
            (x0, x1, x2), (y0, y1, y2) = xs[faces].T, ys[faces].T
            upper = rows < y1
            long_edge_x = _intersect_scanline(rows, x0, y0, x2, y2)
            short_edge_x = _intersect_scanline(rows, *np.where(upper, [x0, y0, x1, y1], [x1, y1, x2, y2]))
            starts, stops = np.ceil(np.sort([long_edge_x, short_edge_x], axis=0)).clip(0, self.width)
            slope, offset = planes[faces, 0], planes[faces, 1] * rows + planes[faces, 2]
            for spans, columns in _expand_ranges(starts, stops):
                levels = (slope[spans] * columns + offset[spans]).clip(0, DEPTH_LEVELS).astype(np.int64)
                np.maximum.at(nearest, rows[spans] * self.width + columns, levels << 32 | faces[spans])
        return nearest


def compute_triangle_normals(corners: Array) -> Array:
    """Return the unnormalized (F, 3) normals of the triangles `corners`, by the right-hand rule."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def evaluate_planes[Float: np.floating](
    planes: NDArray[Float], faces: NDArray[np.int32], x: NDArray[np.number], y: NDArray[np.number]
) -> NDArray[Float]:
    """Return a * `x` + b * `y` + c at each pixel, where (a, b, c) is the row of `planes` that `faces` selects."""
    a, b, c = np.ascontiguousarray(planes.T)
    indices = faces.astype(np.intp)
    return a[indices] * x + b[indices] * y + c[indices]


def to_pixel_box(box: Sequence[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Convert `box` to integer (left, top, right, bottom) in an image of `size`, covering at least one pixel."""
    left, top, right, bottom = (int(value * side + 0.5) for value, side in zip(box, size * 2, strict=True))
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _intersect_scanline(y: Indices, x0: Array, y0: Array, x1: Array, y1: Array) -> Array:
    """Return the x at which an edge crosses row `y`. Adjacent triangles get the same value, which prevents cracks."""
    return x0 + (x1 - x0) * (y - y0) / (y1 - y0)


def _expand_ranges(starts: Array, stops: Array) -> Iterator[tuple[Indices, Indices]]:
    """Yield chunks of (range index, value) for every integer in each range from `starts` to `stops`."""
    counts = (stops - starts).astype(np.int64)
    ends = np.cumsum(counts)
    shifts = starts.astype(np.int64) - (ends - counts)
    first = 0
    while first < len(counts):
        chunk_start = ends[first] - counts[first]
        last = max(first + 1, int(np.searchsorted(ends, chunk_start + CHUNK_SIZE, side="right")))
        range_indices = np.repeat(np.arange(first, last), counts[first:last])
        yield range_indices, np.arange(chunk_start, ends[last - 1]) + shifts[range_indices]
        first = last

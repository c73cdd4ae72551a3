"""Render shaded shapes that fill their boxes exactly."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.layout.cuboids import FACE_INDICES, UNIT_CORNERS
from poseadapter.layout.geometry import Angles, compute_rotation_matrix
from poseadapter.layout.sizes import Size
from poseadapter.rendering.bsp import build_proxy_mesh
from poseadapter.rendering.palette import (
    BACKGROUNDS,
    COLOURS,
    KINDS,
    PROXY_ACCENTS,
    PROXY_COLOURS,
    STYLES,
    parse_caption,
)
from poseadapter.rendering.solids import Array

SUPERSAMPLING = 3
TRIM_BRIGHTNESS = 0.76  # Wings and tails are the body's colour, darker by this factor.


class Projection:
    """Orthographic projection of `points` at `angles`, normalized to the unit square."""

    def __init__(self, points: Array, angles: Angles) -> None:
        self.matrix = np.asarray(compute_rotation_matrix(*angles))
        points = (self.matrix[1:] * [[1], [-1]]) @ points.T
        points -= points.min(axis=1, keepdims=True)
        self.extent = np.maximum(points.max(axis=1), 1e-9)  # A flat mesh has no extent when seen edge on.
        self.aspect = float(self.extent[0] / self.extent[1])
        self.points = points.T / self.extent

    def compute_pixels(self, box: Sequence[float], size: tuple[int, int]) -> Array:
        """Return the pixel coordinates of the points, scaled to `box`, which is in fractions of `size`."""
        low, high = np.reshape(box, (2, 2)) * size
        # Pillow fills both end pixels of a span, so the last corner lies one pixel inside.
        return np.floor(low + 0.5 + self.points * (high - low - 1))


def compute_shading(normals: Array, object_to_view: Array) -> Array:
    """Return the brightness of faces with the unit, object-frame `normals`."""
    # The light has no lateral component, so rendering commutes with a horizontal flip. Front faces are brighter
    # than back faces, which also distinguishes two faces at the same angle to the light.
    light = 0.18 * object_to_view[0] + 0.26 * object_to_view[2] + (0.15, 0, 0)
    return np.clip(0.72 + normals @ light, 0.52, 1.0)


class ProxyView(Projection):
    """The built-in proxy `kind`, projected at `angles`."""

    def __init__(self, kind: str, angles: Angles) -> None:
        self.kind = kind
        self.mesh = build_proxy_mesh(kind)
        super().__init__(self.mesh.points, angles)
        self.order = self.mesh.sort_visible_faces(self.matrix[0])

    def draw(self, canvas: Image.Image, box: Sequence[float], colour: str) -> None:
        """Draw the shaded proxy into `box` on `canvas`, with the body colour named `colour`."""
        self.draw_faces(canvas, box, self.compute_face_colours(colour))

    def compute_face_colours(self, colour: str) -> list[tuple[int, ...]]:
        """Return the shaded RGB value of each visible face for the body colour `colour`."""
        shading = compute_shading(self.mesh.normals[self.order], self.matrix)
        lit, unlit = compute_face_albedo(self.mesh.materials, colour)
        rgb = unlit[self.order] + lit[self.order] * shading[:, None]
        return list(map(tuple, rgb.astype(int).tolist()))

    def draw_faces(
        self,
        canvas: Image.Image,
        box: Sequence[float],
        fills: Sequence[int | tuple[int, ...]],
    ) -> None:
        """Draw each visible face with its entry of `fills`, scaled to `box`, which is in fractions of `canvas`."""
        corners = self.compute_pixels(box, canvas.size).ravel().tolist()
        polygon, spans = ImageDraw.Draw(canvas).polygon, self.mesh.spans
        for face, fill in zip(self.order.tolist(), fills, strict=True):
            polygon(corners[2 * spans[face].start : 2 * spans[face].stop], fill)

    def render_silhouette(self, box: Sequence[float], side: int) -> NDArray[np.bool_]:
        """Return the (`side`, `side`) mask of the pixels that the proxy covers when drawn into `box`."""
        canvas = Image.new("1", (side, side))
        self.draw_faces(canvas, box, [1] * len(self.order))
        return np.asarray(canvas)


class CuboidView(Projection):
    """A cuboid with the proportions of `size`, projected at `angles`."""

    def __init__(self, size: Size, angles: Angles) -> None:
        super().__init__(UNIT_CORNERS * size, angles)

    def draw(self, canvas: Image.Image, box: Sequence[float], colour: str) -> None:
        """Draw the shaded faces that are turned to the viewer into `box` on `canvas`, in the colour named `colour`."""
        corners, normals = self.compute_pixels(box, canvas.size), UNIT_CORNERS[FACE_INDICES].mean(axis=1)
        fills = np.outer(compute_shading(normals, self.matrix), PROXY_COLOURS[colour]).astype(int).tolist()
        for face in np.flatnonzero(normals @ self.matrix[0] > 1e-3):
            ImageDraw.Draw(canvas).polygon(corners[FACE_INDICES[face]].ravel().tolist(), tuple(fills[face]))


def render(layout: Layout, size: int | tuple[int, int] = 128, style: str = "day") -> Image.Image:
    """Render `layout` at `size` in `style`, drawing its objects from far to near."""
    width, height = (size, size) if isinstance(size, int) else size
    background = layout.background or next(iter(BACKGROUNDS))
    canvas = render_background(background, style, (width * SUPERSAMPLING, height * SUPERSAMPLING)).copy()
    toys = []
    for item in layout.objects:
        colour, kind = parse_caption(item.caption)
        if colour is None or kind is None or item.box is None or item.angles is None:
            raise PoseAdapterError(
                f"Cannot render {item.caption!r}. An object needs a box, an azimuth, a colour "
                f"({', '.join(COLOURS)}) and a kind ({', '.join(KINDS)})."
            )
        toys.append((ProxyView(kind, item.angles), item.box, colour))
    for view, box, colour in (toys[index] for index in layout.far_to_near()):
        view.draw(canvas, box, colour)
    return canvas.reduce(SUPERSAMPLING)


@lru_cache(maxsize=16)
def render_background(background: str, style: str, size: tuple[int, int]) -> Image.Image:
    """Render an empty scene. The result is cached and shared: copy it before drawing on it."""
    for name, choices in ((background, BACKGROUNDS), (style, STYLES)):
        if name not in choices:
            raise PoseAdapterError(f"Cannot render {name!r}. Choose from: {', '.join(choices)}.")
    *tint, strength = STYLES[style]
    top, bottom = (1 - strength) * np.array(BACKGROUNDS[background]) + strength * np.array(tint)
    column = np.linspace(top, bottom, size[1]).round().astype(np.uint8)
    return Image.fromarray(column[:, None]).resize(size, Image.Resampling.NEAREST)


@cache
def compute_face_albedo(materials: tuple[str, ...], colour: str) -> tuple[Array, Array]:
    """Return the component of each face's colour that shading scales, and the constant component."""
    body = np.array(PROXY_COLOURS[colour])
    material_colours = {"body": body, "trim": TRIM_BRIGHTNESS * body, **PROXY_ACCENTS}
    rgb = np.array([material_colours[material] for material in materials], dtype=np.float64)
    # Accents are barely shaded, so that a pale one never fades into the background.
    shading_weight = np.array([[0.3 if material in PROXY_ACCENTS else 1.0] for material in materials])
    return rgb * shading_weight, rgb * (1 - shading_weight)

"""The triangles that every reader returns, and their conversion to one opaque mesh."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.rendering.mesh_limits import check_size
from poseadapter.rendering.solids import Array
from poseadapter.rendering.textures import Texture, WrapMode
from poseadapter.rendering.triangles import TriangleMesh

MIN_VISIBLE_ALPHA = 0.05
MAX_CUTOUT_TRIANGLES = 2**16  # The number of triangles into which the parts with varying alpha are subdivided.

# The barycentric coordinates of the corners of the four triangles between a triangle's corners and edge midpoints.
_SUBDIVISION_WEIGHTS = np.array([[2, 0, 0], [0, 2, 0], [0, 0, 2], [1, 1, 0], [0, 1, 1], [1, 0, 1]])[
    [[0, 3, 5], [3, 1, 4], [5, 4, 2], [3, 4, 5]]
] / np.float64(2)


@dataclass(frozen=True)
class MeshPart:
    """F triangles with one material. `colours`, `alpha` and `uv` need only broadcast to their shapes."""

    corners: Array  # (F, 3, 3)
    colours: Array = field(default_factory=lambda: np.full(3, np.nan))  # (F, 3, 3): sRGB from 0 to 1, or NaN if absent
    uv: Array = field(default_factory=lambda: np.zeros(2))  # (F, 3, 2), from the texture's bottom left
    texture: Texture | None = None
    alpha: Array = field(default_factory=lambda: np.ones(1))  # (F, 3, 1)
    alpha_texture: Texture | None = None
    alpha_cutoff: float | None = None  # None for blending, which is approximated by half of the part's maximum alpha

    @property
    def has_varying_alpha(self) -> bool:
        """Whether the alpha can differ between two points of the part."""
        return self.alpha_texture is not None or bool(np.ptp(self.alpha))

    def with_wrap_modes(self, u_mode: WrapMode, v_mode: WrapMode) -> MeshPart:
        """Return a copy whose textures have the wrap modes `u_mode` and `v_mode`."""
        texture, alpha_texture = (
            texture and Texture(texture.pixels, (u_mode, v_mode)) for texture in (self.texture, self.alpha_texture)
        )
        return replace(self, texture=texture, alpha_texture=alpha_texture)


def convert_linear_to_srgb(colours: Array) -> Array:
    """Apply the sRGB transfer function to linear `colours`."""
    return np.where(colours <= 0.0031308, 12.92 * colours, 1.055 * np.abs(colours) ** (1 / 2.4) - 0.055)


def merge_parts(parts: Sequence[MeshPart], name: str) -> TriangleMesh:
    """Merge the visible triangles of `parts` into the mesh `name`, in the same coordinates.

    Transparent and degenerate triangles are removed, so that they do not count towards the mesh's bounds.
    """
    if not (parts := [part for part in parts if len(part.corners)]):
        raise PoseAdapterError("it contains no triangles. It is truncated, or has only points, lines or hidden nodes.")
    check_size(sum(len(part.corners) for part in parts))
    if not all(np.isfinite(part.corners).all() for part in parts):
        raise PoseAdapterError("some of its vertices are not finite numbers. Export it again.")
    max_triangle_count = MAX_CUTOUT_TRIANGLES // max(1, sum(part.has_varying_alpha for part in parts))
    parts = [_remove_transparent_triangles(part, max_triangle_count) for part in parts]
    textures: dict[Hashable, tuple[int, Texture]] = {}  # Parts share their textures' pixels.
    texture_indices = [
        textures.setdefault((id(texture.pixels), texture.wrap_modes), (len(textures), texture))[0] if texture else -1
        for texture in (part.texture for part in parts)
    ]
    corners = np.concatenate([part.corners for part in parts])
    if not len(corners):
        raise PoseAdapterError("all of its materials are transparent. Raise their alpha.")
    has_area = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]).any(axis=1)
    if not has_area.any():
        raise PoseAdapterError("its triangles have no area. Export it again.")
    return TriangleMesh(
        name,
        corners[has_area],
        np.concatenate([part.colours for part in parts], dtype=np.float32)[has_area],
        np.concatenate([part.uv for part in parts], dtype=np.float32)[has_area],
        np.repeat(texture_indices, [len(part.corners) for part in parts])[has_area],
        [texture for _, texture in textures.values()],
    )


def _remove_transparent_triangles(part: MeshPart, max_triangle_count: int) -> MeshPart:
    """Return the visible triangles of `part`, with `colours` and `uv` at their full shapes.

    A part with varying alpha is first subdivided into at most `max_triangle_count` triangles.
    """
    arrays = part.corners, part.colours, np.nan_to_num(part.uv), part.alpha
    attributes = np.concatenate([np.broadcast_to(a, (len(part.corners), 3, a.shape[-1])) for a in arrays], axis=2)
    while part.has_varying_alpha and 4 * len(attributes) <= max_triangle_count:
        attributes = (_SUBDIVISION_WEIGHTS @ attributes[:, None]).reshape(-1, *attributes.shape[1:])
    u, v, alpha = attributes[..., 6:].mean(axis=1).T
    if part.alpha_texture:
        alpha = alpha * part.alpha_texture.sample_texels(u, v)
    cutoff = max(MIN_VISIBLE_ALPHA, alpha.max() / 2) if part.alpha_cutoff is None else part.alpha_cutoff
    corners, colours, uv, _ = np.split(attributes[alpha >= cutoff], [3, 6, 8], axis=2)
    return replace(part, corners=corners, colours=colours, uv=uv)

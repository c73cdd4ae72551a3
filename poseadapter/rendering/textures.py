"""Mesh textures, and their nearest-neighbour sampling."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class WrapMode(IntEnum):
    """How a texture continues outside [0, 1]. The values are glTF's."""

    REPEAT = 10497
    CLAMP_TO_EDGE = 33071
    MIRRORED_REPEAT = 33648


@dataclass(frozen=True, eq=False)
class Texture:
    """An sRGB image, (H, W, 3), or an opacity map, (H, W), with the wrap modes along u and v."""

    pixels: NDArray[np.uint8]
    wrap_modes: tuple[WrapMode, WrapMode] = (WrapMode.REPEAT, WrapMode.REPEAT)

    def sample_texels(self, u: NDArray[np.floating], v: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return the values, from 0 to 1, at the coordinates `u` and `v`, whose origin is the bottom left."""
        rows = _compute_texel_indices(1 - v, self.pixels.shape[0], self.wrap_modes[1])
        columns = _compute_texel_indices(u, self.pixels.shape[1], self.wrap_modes[0])
        return np.divide(self.pixels[rows, columns], 255, dtype=np.float32)


def _compute_texel_indices(coordinates: NDArray[np.floating], size: int, wrap_mode: WrapMode) -> NDArray[np.int64]:
    indices = np.floor(coordinates * size).astype(np.int64)
    if wrap_mode == WrapMode.CLAMP_TO_EDGE:
        return indices.clip(0, size - 1)
    if wrap_mode == WrapMode.MIRRORED_REPEAT:
        return np.minimum(indices % (2 * size), (-1 - indices) % (2 * size))
    return indices % size

"""Constraints that tie part of the latents to a known image: the guide, or the pixels that an edit preserves."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate


class LatentConstraint(NamedTuple):
    """Target latents for part of the image, applied at every step that ends at or above `min_sigma`."""

    latents: Tensor  # (B, C, h, w), premultiplied by `weight`
    weight: Tensor  # broadcastable to (B, 1, h, w), from 0 (unconstrained) to 1
    min_sigma: float
    covers_canvas: bool = False  # whether `weight` is 1 everywhere, so that the transformer need not run
    # (B, 1, h, w) each: cells that must stay free of objects, and the background cells that fill them.
    clear_mask: Tensor | None = None
    background_mask: Tensor | None = None

    def apply(self, velocity: Tensor, x_t: Tensor, sigma: float) -> Tensor:
        """Redirect `velocity` towards `latents`. Starting from pure noise, `x_t` then follows their forward process."""
        x_0 = x_t.float() - sigma * velocity.float()
        if self.clear_mask is not None and self.background_mask is not None:
            x_0 = torch.lerp(x_0, _fill_from_mask(x_0, self.background_mask), self.clear_mask)
        return ((x_t - self.latents - (1 - self.weight) * x_0) / sigma).to(velocity.dtype)

    def resize(self, size: tuple[int, int]) -> LatentConstraint:
        """Resample `latents` and `weight` to `size` (rows, columns), for a draft at a lower resolution."""
        weight = self.weight.expand_as(self.latents[:, :1])
        latents, weight = adaptive_avg_pool2d(self.latents, size), adaptive_avg_pool2d(weight, size)
        return LatentConstraint(latents, weight, self.min_sigma, self.covers_canvas)


def _fill_from_mask(latents: Tensor, mask: Tensor) -> Tensor:
    """Interpolate the cells of `latents` in `mask` smoothly over the image. An empty mask returns `latents`."""
    weighted, size = torch.cat([latents * mask, mask], dim=1), latents.shape[2:]
    total = 1e-9 * torch.cat([latents, torch.ones_like(mask)], dim=1)
    for level, cell_count in enumerate((8, 4, 2, 1)):
        total = total + interpolate(adaptive_avg_pool2d(weighted, cell_count), size, mode="bilinear") / 8**level
    return total[:, :-1] / total[:, -1:]

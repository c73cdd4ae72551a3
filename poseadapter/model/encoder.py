"""Encoding of captions, boxes and angles into object tokens (section 3.1) and part tokens."""

import math
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn

from poseadapter.model.batch import LayoutBatch

BANDS = 16
GEOMETRY_WIDTH = 256


def build_mlp(*widths: int) -> nn.Sequential:
    """Build linear layers of the sizes `widths`, with SiLU between them and a final LayerNorm."""
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*layers[:-1], nn.LayerNorm(widths[-1]))


def compute_box_features(boxes: Tensor, max_frequency: float) -> Tensor:
    """Convert (..., 4) normalized `boxes` to (..., 128) Fourier features.

    The frequencies increase geometrically from 0.5 to `max_frequency` cycles per image.
    """
    cycles = 0.5 * (2 * max_frequency) ** torch.linspace(0, 1, BANDS, device=boxes.device, dtype=torch.float32)
    phases = 2 * math.pi * boxes.float()[..., None] * cycles
    return torch.cat([phases.sin(), phases.cos()], dim=-1).flatten(-2)


def compute_angle_features(angles: Tensor) -> Tensor:
    """Convert (..., 3) `angles` in degrees to their (..., 6) sines and cosines."""
    radians = angles.float().deg2rad()
    return torch.cat([radians.sin(), radians.cos()], dim=-1)


class ObjectEncoder(nn.Module):
    """Equation 1. A missing box or orientation is replaced by a learned embedding."""

    def __init__(self, caption_width: int, width: int, max_frequency: float) -> None:
        super().__init__()
        self.max_frequency = max_frequency
        self.box = build_mlp(4 * 2 * BANDS, GEOMETRY_WIDTH, GEOMETRY_WIDTH)
        self.angle = build_mlp(6, GEOMETRY_WIDTH, GEOMETRY_WIDTH, GEOMETRY_WIDTH)
        self.unset_box = nn.Parameter(torch.randn(GEOMETRY_WIDTH))
        self.unset_angles = nn.Parameter(torch.randn(GEOMETRY_WIDTH))
        self.fusion = build_mlp(caption_width + 2 * GEOMETRY_WIDTH, width, width)

    def forward(self, batch: LayoutBatch) -> Tensor:
        """Encode `batch` into (B, N, D) object tokens."""
        dtype = self.unset_box.dtype
        box = self.box(compute_box_features(batch.boxes, self.max_frequency).to(dtype))
        angle = self.angle(compute_angle_features(batch.angles).to(dtype))
        box = torch.where(batch.has_box[..., None], box, self.unset_box)
        angle = torch.where(batch.has_angles[..., None], angle, self.unset_angles)
        return self.fusion(torch.cat([batch.captions.to(dtype), box, angle], dim=-1))


class PartTokens(nn.Module):
    """A grid of tokens for each object, which conditions each position in its box separately. Not in the paper.

    With one token, a single object's softmax is 1 throughout its box, so attention cannot locate the object's front.
    """

    def __init__(self, width: int, part_grid: int) -> None:
        super().__init__()
        self.cells = nn.Parameter(torch.randn(part_grid**2, width))
        self.mlp = build_mlp(width, 2 * width, width)

    def forward(self, objects: Tensor) -> Tensor:
        """Expand the (B, N, D) tokens `objects` to (B, N g g, D), with each object's cells in row-major order."""
        return rearrange(self.mlp(objects[:, :, None] + self.cells), "b n cell d -> b (n cell) d")

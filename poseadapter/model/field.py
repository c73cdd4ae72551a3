"""The pose field, which conditions each image token on the object and object-space position that it shows.

It is not in the paper. Attention to one token per object cannot locate the object's front within its box. The field
transforms each image token's viewing ray into the coordinate frames of the objects whose boxes cover the token, and
alpha-composites their features from near to far.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from poseadapter.backbones.latents import Grid
from poseadapter.model.batch import LayoutBatch
from poseadapter.model.encoder import build_mlp
from poseadapter.model.masks import compute_box_coverage

# K: each token uses only this many of the nearest boxes that cover it, so the cost is independent of the object count.
MAX_OVERLAPS = 3
RAY_DEPTHS = (0.7, 0.0, -0.7)  # sample offsets towards the viewer, for an object that fills the unit ball
BANDS = 3
_COORDINATE_COUNT = 2 + 3 * len(RAY_DEPTHS)


def find_nearest_objects(batch: LayoutBatch, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the indices of the objects that cover each token of `grid`, nearest first, and a validity mask.

    Both are (B, L, K). An object of `batch` with no box is excluded, and acts only through the attention streams.
    """
    inside = compute_box_coverage(batch.boxes, grid) & (batch.present & batch.has_box)[:, None]
    nearness, indices = torch.where(inside, batch.nearness[:, None], -1).topk(min(MAX_OVERLAPS, inside.shape[2]))
    return indices, nearness >= 0


def compute_ray_coordinates(boxes: Tensor, rotations: Tensor, grid: Grid) -> Tensor:
    """Return (B, L, K, 11) coordinates: each token's (u, v) in a box, then three ray points in object space.

    `boxes` is (B, L, K, 4) and `rotations` is (B, L, K, 3, 3). Within a box, u increases rightwards and v upwards,
    from -1 to 1.
    """
    rows, columns = ((torch.arange(count, device=boxes.device) + 0.5) / count for count in grid)
    y, x = (centres.flatten()[:, None] for centres in torch.meshgrid(rows, columns, indexing="ij"))
    x0, y0, x1, y1 = boxes.float().unbind(-1)
    # A token's centre can lie many box widths from a tiny box.
    u = ((2 * x - x0 - x1) / (x1 - x0).clamp(min=1e-6)).clamp(-2, 2)[..., None]
    v = ((y0 + y1 - 2 * y) / (y1 - y0).clamp(min=1e-6)).clamp(-2, 2)[..., None]
    towards, right, up = rotations.float().unbind(-2)  # no matrix product, which autocast would round
    return torch.cat([u, v, *(z * towards + u * right + v * up for z in RAY_DEPTHS)], dim=-1)


def compute_log_sizes(boxes: Tensor, grid: Grid) -> Tensor:
    """Return the (..., 2) log width and height of `boxes`, in units of a quarter of the root of the image area."""
    aspect_scale = math.sqrt(grid[1] / grid[0])
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    return (4 * torch.stack([width * aspect_scale, height / aspect_scale], dim=-1).clamp(min=0.01)).log()


def compute_fourier_features(coordinates: Tensor) -> Tensor:
    """Concatenate `coordinates` with their sines and cosines at `BANDS` octaves, from 0.25 cycles per unit."""
    phases = torch.cat([coordinates * (math.pi / 2 * 2**band) for band in range(BANDS)], dim=-1)
    return torch.cat([coordinates, phases.sin(), phases.cos()], dim=-1)


def compute_compositing_weights(opacity: Tensor) -> Tensor:
    """Convert the (B, L, K) `opacity`, nearest first, to alpha-compositing weights: opacity times transmittance."""
    weights, transmittance = [], torch.ones_like(opacity[..., 0])
    for alpha in opacity.unbind(-1):  # `cumprod` would synchronize with the device in the backward pass
        weights.append(transmittance * alpha)
        transmittance = transmittance - weights[-1]
    return torch.stack(weights, dim=-1)


class FieldLayer(nn.Module):
    """A residual SwiGLU layer, whose input the object's caption scales and shifts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 32 * math.ceil(width / 24)  # about 4/3 of the width
        self.modulation = nn.Linear(width, 2 * width)
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, features: Tensor, captions: Tensor, indices: Tensor) -> Tensor:
        scale, shift = self.modulation(captions).chunk(2, dim=-1)
        normed = layer_norm(features, features.shape[-1:])
        gate, value = self.up(normed * _gather_objects(1 + scale, indices) + _gather_objects(shift, indices)).chunk(
            2, -1
        )
        return features + self.down(silu(gate) * value)


class PoseField(nn.Module):
    """Maps captions and poses to a feature vector for each image token. The output is 0 outside the boxes.

    It is conditioned on the caption and not on the object token, so that the learned shape is independent of the pose.
    """

    def __init__(self, caption_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.caption = build_mlp(caption_width, width, width)
        self.identity = nn.Linear(width, width, bias=False)
        self.place = nn.Linear(_COORDINATE_COUNT * (1 + 2 * BANDS) + 9 + 2, width)
        self.layers = nn.ModuleList(FieldLayer(width) for _ in range(layers))
        self.opacity = nn.Linear(width, 1)

    def forward(self, batch: LayoutBatch, grid: Grid) -> Tensor:
        """Return the (B, L, F) field of `batch` on the token grid `grid`."""
        indices, covered = find_nearest_objects(batch, grid)
        # Without angles the matrix and the ray's points are all 0, which no real pose gives.
        rotations = _gather_objects((batch.rotations * batch.has_angles[..., None, None]).flatten(2), indices)
        boxes = _gather_objects(batch.boxes, indices)
        rays = compute_fourier_features(compute_ray_coordinates(boxes, rotations.unflatten(-1, (3, 3)), grid))
        geometry = torch.cat([rays, 2 * rotations, 2 * compute_log_sizes(boxes, grid)], dim=-1)

        dtype = self.place.weight.dtype
        captions = self.caption(batch.captions.to(dtype))
        features = self.place(geometry.to(dtype)) + _gather_objects(self.identity(captions), indices)
        for layer in self.layers:
            features = layer(features, captions, indices)
        features = layer_norm(features, features.shape[-1:])
        weights = compute_compositing_weights(self.opacity(features)[..., 0].sigmoid() * covered)
        return (weights[..., None] * features).sum(dim=2)


def _gather_objects(values: Tensor, indices: Tensor) -> Tensor:
    """Gather the (B, N, C) per-object `values` at the (B, L, K) `indices`, giving (B, L, K, C)."""
    offsets = torch.arange(len(values), device=values.device)[:, None, None] * values.shape[1]
    return nn.functional.embedding(indices + offsets, values.flatten(0, 1))

"""Attention masks from image tokens to adapter tokens (equation 2)."""

import torch
from einops import rearrange
from torch import Tensor

from poseadapter.attention.streams import Mask
from poseadapter.backbones.latents import Grid
from poseadapter.model.batch import LayoutBatch

_BORDER_TOLERANCE = 1e-4  # in cells: a box that ends on a cell's border, up to rounding, does not enter that cell


def compute_box_coverage(boxes: Tensor, grid: Grid) -> Tensor:
    """Return a (B, L, N) mask of the tokens of `grid` that overlap each of the (B, N, 4) `boxes`.

    Every box covers at least one token.
    """

    def compute_axis_coverage(low: Tensor, high: Tensor, count: int) -> Tensor:
        first = (low * count + _BORDER_TOLERANCE).floor().clamp(max=count - 1)
        last = torch.maximum((high * count - _BORDER_TOLERANCE).floor(), first)
        cells = torch.arange(count, device=boxes.device)[:, None]
        return (cells >= first[:, None]) & (cells <= last[:, None])

    x0, y0, x1, y1 = boxes.float().unbind(-1)
    rows, columns = compute_axis_coverage(y0, y1, grid[0]), compute_axis_coverage(x0, x1, grid[1])
    return rearrange(rows[:, :, None] & columns[:, None], "b y x n -> b (y x) n")


def compute_part_bias(boxes: Tensor, grid: Grid, part_grid: int) -> Tensor:
    """Return the (B, L, N, g g) bias: -2 times the squared distance from each token to each part, in part spacings.

    The `part_grid` x `part_grid` part centres span each of `boxes` from edge to edge. For `part_grid=1` the bias is 0.
    """

    def compute_squared_distances(low: Tensor, high: Tensor, count: int) -> Tensor:
        centres = (torch.arange(count, device=boxes.device)[:, None] + 0.5) / count
        position = (centres - low[:, None]) / (high - low).clamp(min=1e-6)[:, None]
        # A token's centre can lie many box widths from a tiny box. The clamp keeps its bias finite in float16.
        position = position.clamp(-0.5, 1.5) * (part_grid - 1)
        return (position[..., None] - torch.arange(part_grid, device=boxes.device)) ** 2

    x0, y0, x1, y1 = boxes.float().unbind(-1)
    vertical = rearrange(compute_squared_distances(y0, y1, grid[0]), "b y n i -> b y 1 n i 1")
    horizontal = rearrange(compute_squared_distances(x0, x1, grid[1]), "b x n j -> b 1 x n 1 j")
    return rearrange(-2 * (vertical + horizontal), "b y x n i j -> b (y x) n (i j)")


def build_local_mask(batch: LayoutBatch, grid: Grid, part_grid: int) -> Mask:
    """Build equation 2's mask for `batch` on `grid`. An object with no box uses the full image as its box."""
    full_image_box = torch.arange(4, device=batch.boxes.device) // 2  # 0, 0, 1, 1, with no blocking copy
    boxes = torch.where(batch.has_box[..., None], batch.boxes, full_image_box)
    inside = compute_box_coverage(boxes, grid) & batch.present[:, None]
    bias = compute_part_bias(boxes, grid, part_grid).masked_fill(~inside[..., None], -torch.inf)
    return _build_mask(rearrange(bias, "b l n part -> b 1 l (n part)"))


def build_global_mask(batch: LayoutBatch) -> Mask:
    """Build the global stream's mask for `batch`, which masks only the padding."""
    return _build_mask(torch.where(batch.present, 0.0, -torch.inf)[:, None, None])


def _build_mask(bias: Tensor) -> Mask:
    active = bias.isfinite().any(dim=-1, keepdim=True)
    return Mask(bias.masked_fill(~active, 0.0), active.float())

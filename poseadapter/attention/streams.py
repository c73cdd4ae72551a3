"""The adapter's keys and values for each block, and the attention to them (equations 3 to 5)."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Mask(NamedTuple):
    """An attention bias, and the query rows that have at least one unmasked key.

    A softmax over a fully masked row is NaN, so such rows are unmasked in `bias` and zeroed by `active`.
    """

    bias: Tensor  # (B, 1, L or 1, M)
    active: Tensor  # (B, 1, L or 1, 1): 1 or 0


class Stream(NamedTuple):
    """The keys and values of one stream in one block. Equation 6's lambda and gamma are folded into `values`."""

    keys: Tensor  # (B, H, M, d)
    values: Tensor  # (B, H, M, d)
    mask: Mask

    def compute_attention(self, query: Tensor) -> Tensor:
        """Return softmax(Q K^T / sqrt(d) + bias) V (equation 3) for the (B, H, L, d) `query`."""
        keys, values, bias, active = (tensor.to(query.dtype) for tensor in (self.keys, self.values, *self.mask))
        return scaled_dot_product_attention(query, keys, values, bias) * active


class BlockControl(NamedTuple):
    """The adapter's output for one block. Every field is optional."""

    local_stream: Stream | None = None
    global_stream: Stream | None = None
    residual: Tensor | None = None  # (B, L, H d): the pose field, added to the image tokens before the block

    @property
    def has_streams(self) -> bool:
        """Whether the block attends to either stream."""
        return self.local_stream is not None or self.global_stream is not None


class Control(NamedTuple):
    """The adapter's output for B layouts. It is independent of the timestep, so it is computed once per image."""

    blocks: tuple[BlockControl, ...]
    image_token_count: int
    batch_size: int

"""Exact masked attention with no sequence-by-sequence mask.

Regional attention has a few classes of queries, and the queries of one class attend to the same keys. Each class gets
an unmasked attention call on its own keys, which fused kernels accept. The shapes of those calls depend on the layout,
so a compiled block makes one call instead, with the mask encoded in extra feature dimensions.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from poseadapter.devices import disable_cudnn_attention

type AttentionFunction = Callable[..., Tensor]  # (query, key, value, attn_mask=, scale=), all (B, S, H, d)

_CLASS_MULTIPLE = 16  # layouts whose class counts round up to the same multiple share a compiled graph
_HEAD_SIZE_MULTIPLE = 8  # required by the fused CUDA kernels
_MASKED_LOGIT = -3e4  # finite in float16, since it is multiplied by zeros; its softmax weight underflows to 0


class MaskRule(Enum):
    """How a block applies regional attention. Every rule masks padding."""

    PADDING = auto()  # the regions are ignored
    CAPTIONS = auto()  # each text is restricted to its region, and all image tokens attend to each other
    CAPTIONS_AND_BOXES = auto()  # as `CAPTIONS`, and the boxes are also masked from each other


class AttentionCall(NamedTuple):
    """The attention of one class of queries to its keys. An index of None selects every token."""

    rows: tuple[int, int]  # start and stop of the batch rows
    query_indices: Tensor | None
    key_indices: Tensor | None
    key_bias: Tensor | None  # (1, 1, 1, K): the log of each selected key's count
    reused_key_count: int  # the number of leading `key_indices` that equal those of the previous call


class SparseMask(NamedTuple):
    """An additive attention mask over S tokens, with one row for each of C classes of queries."""

    query_classes: Tensor  # (B, S)
    class_bias: Tensor  # (B, C, S): the log of each key's count, which is -inf for a masked key
    calls: tuple[AttentionCall, ...]
    has_static_shapes: bool  # whether the shapes of `calls` are independent of the layout

    @classmethod
    def from_counts(
        cls, query_classes: np.ndarray, key_counts: np.ndarray, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """Create a mask for tensors of `dtype`, without synchronising with `device`.

        Args:
            query_classes: (B, S), the class of each query.
            key_counts: (B, C, S), the number of identical tokens that each key represents for a class; 0 masks it.
        """
        dtype = torch.promote_types(dtype, torch.float32)
        calls = tuple(_plan_calls(query_classes, key_counts, device, dtype))
        has_static_shapes = len(calls) == 1 and bool(key_counts.all())
        if (class_count := key_counts.shape[1]) > 1:
            key_counts = np.pad(key_counts, ((0, 0), (0, -class_count % _CLASS_MULTIPLE), (0, 0)))
        class_bias = _upload(key_counts, device, dtype).log()
        return cls(_upload(query_classes, device), class_bias, calls, has_static_shapes)

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """Return the equivalent (B, 1, S or 1, S) additive mask."""
        bias = self.class_bias.to(dtype)
        if bias.shape[1] > 1:
            bias = bias.gather(1, self.query_classes[:, :, None].expand(-1, -1, bias.shape[2]))
        return bias[:, None]

    def compute_attention(self, attend: AttentionFunction, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the masked attention of (B, S, H, d) tensors. `query` may omit trailing tokens."""
        if self.has_static_shapes:
            (selected,) = _gather_keys(self.calls, key, value)
            return _run_call(attend, self.calls[0], query, *selected)
        if missing_count := key.shape[1] - query.shape[1]:
            query = pad(query, (0, 0, 0, 0, 0, missing_count))
            return self.compute_attention(attend, query, key, value)[:, :-missing_count]
        if torch.compiler.is_compiling():
            return self._attend_with_mask_features(attend, query, key, value)
        output = value.new_empty(value.shape)
        gather = _gather_keys if torch.is_grad_enabled() else _gather_keys_into_buffer
        with disable_cudnn_attention() if query.is_cuda else nullcontext():
            for call, selected in zip(self.calls, gather(self.calls, key, value), strict=True):
                indices = slice(None) if call.query_indices is None else call.query_indices
                output[slice(*call.rows), indices] = _run_call(attend, call, query, *selected).to(output.dtype)
        return output

    def _attend_with_mask_features(
        self, attend: AttentionFunction, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Append a one-hot class to each query, and its bias for every class to each key. Their product is the mask."""
        head_count, head_size = query.shape[2:]
        key_features = (self.class_bias.mT * head_size**0.5).clamp(min=_MASKED_LOGIT)
        key_features = pad(key_features, (0, -key_features.shape[2] % _HEAD_SIZE_MULTIPLE))
        query_features = self.query_classes[:, :, None] == torch.arange(key_features.shape[2], device=query.device)
        query, key = (
            torch.cat([heads, features.to(heads.dtype)[:, :, None].expand(-1, -1, head_count, -1)], dim=3)
            for heads, features in ((query, query_features), (key, key_features))
        )
        value = pad(value, (0, key_features.shape[2]))  # flash attention requires equal head sizes
        return attend(query, key, value, scale=head_size**-0.5)[..., :head_size]


def uses_key_bias(device: torch.device) -> bool:
    """Return whether merged keys get a bias on `device`. On CUDA they are repeated, since flash accepts no bias."""
    return device.type != "cuda"


def _plan_calls(
    query_classes: np.ndarray, key_counts: np.ndarray, device: torch.device, dtype: torch.dtype
) -> Iterator[AttentionCall]:
    """Yield one call for each distinct set of keys. Consecutive batch rows with equal masks share their calls."""
    token_indices = np.arange(query_classes.shape[1])

    def upload_indices(indices: np.ndarray) -> Tensor | None:
        return None if np.array_equal(indices, token_indices) else _upload(indices, device)

    for _, run in groupby(
        range(len(key_counts)), lambda row: (query_classes[row].tobytes(), key_counts[row].tobytes())
    ):
        rows = list(run)
        classes, class_counts = query_classes[rows[0]], key_counts[rows[0]]
        equivalent_classes: dict[bytes, list[int]] = {}
        for index in np.unique(classes):
            equivalent_classes.setdefault(class_counts[index].tobytes(), []).append(index)
        # The keys that most calls use come first, and similar calls are adjacent, so that they share a long prefix.
        call_classes = sorted(equivalent_classes.values(), key=lambda item: -np.count_nonzero(class_counts[item[0]]))
        use_counts = np.count_nonzero([class_counts[members[0]] for members in call_classes], axis=0)
        key_order, previous_keys = np.argsort(-use_counts, kind="stable"), token_indices[:0]
        for members in call_classes:
            counts, bias = class_counts[members[0], key_order], None
            if uses_key_bias(device) and counts.max() > 1:
                keys = key_order[counts > 0]
                bias = _upload(counts[counts > 0], device, dtype).log().view(1, 1, 1, -1)
            else:
                keys = key_order.repeat(counts)
            length = min(len(keys), len(previous_keys))
            reused_count = int((keys[:length] == previous_keys[:length]).cumprod().sum())
            query_indices, key_indices = upload_indices(np.isin(classes, members).nonzero()[0]), upload_indices(keys)
            yield AttentionCall((rows[0], rows[-1] + 1), query_indices, key_indices, bias, reused_count)
            previous_keys = previous_keys if key_indices is None else keys


def _gather_keys(calls: Sequence[AttentionCall], key: Tensor, value: Tensor) -> Iterator[list[Tensor]]:
    """Yield the keys and the values of each of `calls`."""
    for call in calls:
        yield [_select_tokens(tokens, call.rows, call.key_indices) for tokens in (key, value)]


def _gather_keys_into_buffer(calls: Sequence[AttentionCall], key: Tensor, value: Tensor) -> Iterator[list[Tensor]]:
    """As `_gather_keys`, but overwrite one pair of buffers, and copy only what differs from the previous call."""
    row_count = max(call.rows[1] - call.rows[0] for call in calls)
    length = max(0 if call.key_indices is None else len(call.key_indices) for call in calls)
    # Each head is contiguous, which the CPU kernel reads faster.
    buffers = [item.new_empty(row_count, item.shape[2], length, item.shape[3]).transpose(1, 2) for item in (key, value)]
    for call in calls:
        selected = [tokens[slice(*call.rows)] for tokens in (key, value)]
        if call.key_indices is not None:
            start, views = (
                call.reused_key_count,
                [item[: len(selected[0]), : len(call.key_indices)] for item in buffers],
            )
            for tokens, view in zip(selected, views, strict=True):
                view[:, start:] = tokens.index_select(1, call.key_indices[start:])
            selected = views
        yield selected


def _run_call(attend: AttentionFunction, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return the attention of the queries of `call` to `key` and `value`, which hold only its own keys."""
    bias = None if call.key_bias is None else call.key_bias.to(query.dtype)
    return attend(_select_tokens(query, call.rows, call.query_indices), key, value, attn_mask=bias)


def _select_tokens(tokens: Tensor, rows: tuple[int, int], indices: Tensor | None) -> Tensor:
    tokens = tokens[rows[0] : rows[1]]
    return tokens if indices is None else tokens.index_select(1, indices)


def _upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    # CUDA stages pageable memory before it returns. MPS may read the source later, after it has been freed.
    return torch.from_numpy(array).to(dtype).to(device, non_blocking=device.type == "cuda")

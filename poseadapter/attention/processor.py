"""The attention processor that each family extends, and the wrapper for users' own processors."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from poseadapter.attention.sparse import SparseMask
from poseadapter.attention.streams import BlockControl
from poseadapter.errors import PoseAdapterError

type Processor = Callable[..., Tensor | tuple[Tensor, Tensor]]

_BACKEND_ATTRIBUTES = "_attention_backend", "_parallel_config"


class BlockConditioning(NamedTuple):
    """The layout conditioning of one block in one forward pass."""

    control: BlockControl
    mask: SparseMask | Tensor | None  # that of regional attention, or else the stock `attention_mask`
    rows: tuple[int, int]  # start and stop of the batch rows that `control` applies to
    image_tokens: tuple[int, int]  # start and stop of the image tokens in the block's `hidden_states`

    def select_image_tokens(self, tokens: Tensor) -> Tensor:
        """Return a view of the controlled rows and image tokens of the (B, S, ...) `tokens`."""
        return tokens[self.rows[0] : self.rows[1], self.image_tokens[0] : self.image_tokens[1]]


def add_adapter_attention(attended: Tensor, query: Tensor, layout: BlockConditioning) -> Tensor:
    """Add the attention of the image tokens to both streams (equations 4 to 6).

    Args:
        attended: (B, S, H d), the block's own attention before its output projection. It is modified in place when
            gradients are disabled.
        query: (B, S, H, d), the normalised query before any rotary embedding.
        layout: The streams, whose values already hold lambda and gamma.
    """
    if not layout.control.has_streams:
        return attended
    local_stream, global_stream, _ = layout.control
    query = layout.select_image_tokens(query).transpose(1, 2).to(attended.dtype)
    local_attention: Any = 0 if local_stream is None else local_stream.compute_attention(query)  # equation 4
    global_attention = 0 if global_stream is None else global_stream.compute_attention(query)  # equation 5
    # Equation 6: attended + lambda (gamma local + global).
    attended = attended.clone() if torch.is_grad_enabled() else attended
    layout.select_image_tokens(attended).add_((local_attention + global_attention).transpose(1, 2).flatten(2))
    return attended


class LayoutAttnProcessor(ABC):
    """Replaces the stock processor `original`, to which it delegates every call that has no `layout`."""

    stock_classes: ClassVar[tuple[type, ...]]  # the processors whose computation `__call__` reproduces

    def __init__(self, original: Processor) -> None:
        self.original = original

    @abstractmethod
    def __call__(self, attn: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Compute the attention layer's output, given the stock arguments and `layout: BlockConditioning | None`."""

    def is_unconditioned(self, attn: Any) -> bool:
        """Return whether `attn` receives its block's `layout` argument but must ignore it."""
        return False

    def list_positional_names(self, attn: Any) -> list[str]:
        """List the arguments that `attn` may pass to its processor by position."""
        return ["hidden_states"]

    def compute_query(self, attn: Any, hidden_states: Tensor) -> Tensor:
        """Return the (B, S, H, d) normalised query of `hidden_states`, before any rotary embedding."""
        return project_heads(hidden_states, attn.to_q, attn.heads, attn.norm_q)

    def project_output(self, attn: Any, attended: Tensor) -> Tensor:
        """Apply the output projection of the image tokens to the (B, S, H d) `attended`."""
        return attn.to_out[0](attended)

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: SparseMask | Tensor | None) -> Tensor:
        """Return the (B, S, H d) attention of (B, S, H, d) tensors, on the attention backend of `original`."""
        backend, parallel_config = (getattr(self.original, name, None) for name in _BACKEND_ATTRIBUTES)
        attend = partial(dispatch_attention_fn, backend=backend, parallel_config=parallel_config)
        if isinstance(mask, SparseMask):
            attended = mask.compute_attention(attend, query, key, value)
        else:
            attended = attend(query, key, value, mask)
        return attended.flatten(2).to(query.dtype)


def project_heads(tokens: Tensor, projection: nn.Module, head_count: int, norm: nn.Module | None = None) -> Tensor:
    """Project the (B, S, D) `tokens` to (B, S, H, d), and apply `norm` to each head."""
    heads = projection(tokens).unflatten(-1, (head_count, -1))
    return heads if norm is None else norm(heads).to(heads.dtype)


class CustomProcessorWrapper:
    """Runs a user's own processor `original` with a dense `attention_mask`, and adds equation 6 to its output.

    The output projection is affine, so the streams can be projected separately. That recomputes the query and costs
    about 5% more FLOPs than `LayoutAttnProcessor`, whose projections `family_processor` supplies.
    """

    def __init__(self, family_processor: LayoutAttnProcessor) -> None:
        self.original, self.family_processor = family_processor.original, family_processor
        self.is_mask_verified = False
        # Diffusers passes only the keyword arguments that the signature of `processor.__call__` names.
        original_call = self.original.__call__  # type: ignore[operator]
        names = dict.fromkeys([*inspect.signature(original_call).parameters, "layout"])
        call = partial(type(self).__call__, self)
        vars(call)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        vars(self)["__call__"] = call

    def __call__(
        self, attn: Any, *args: Any, layout: BlockConditioning | None = None, **kwargs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        positional_names = self.family_processor.list_positional_names(attn)[: len(args)]
        arguments = dict(zip(positional_names, args, strict=True)) | kwargs

        def call_original(**changes: Tensor | None) -> tuple[Tensor, ...]:
            positional, keywords = split_arguments(arguments | changes, positional_names)
            output = self.original(attn, *positional, **keywords)
            return output if isinstance(output, tuple) else (output,)

        if isinstance(arguments.get("attention_mask"), BlockConditioning):
            layout = arguments["attention_mask"]
        if layout is None or self.family_processor.is_unconditioned(attn):
            return self.original(attn, *args, **kwargs)
        mask = layout.mask
        dense_mask = mask.to_dense(arguments["hidden_states"].dtype) if isinstance(mask, SparseMask) else mask
        output, *text_output = call_original(attention_mask=dense_mask)
        if isinstance(mask, SparseMask) and not self.is_mask_verified:
            if torch.equal(output, call_original(attention_mask=None)[0]):
                raise PoseAdapterError(
                    f"Regional attention requires a processor that applies `attention_mask`, but "
                    f"{type(self.original).__name__} ignores it. Use the stock processor."
                )
            self.is_mask_verified = True
        if layout.control.has_streams:
            query = self.family_processor.compute_query(attn, arguments["hidden_states"])
            zeros = torch.zeros_like(query).flatten(2)
            project = partial(self.family_processor.project_output, attn)
            bias = project(zeros[:1, :1])
            output = output + (project(add_adapter_attention(zeros, query, layout)) - bias)
        return (output, text_output[0]) if text_output else output


def split_arguments(
    arguments: dict[str, Any], positional_names: Sequence[str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split named `arguments` into the values of `positional_names` and the remaining keyword arguments."""
    keywords = {name: value for name, value in arguments.items() if name not in positional_names}
    return tuple(arguments[name] for name in positional_names), keywords

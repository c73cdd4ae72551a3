"""Installing layout attention on a stock transformer.

The conditioning of a pass is an argument: `joint_attention_kwargs["layout"]` holds one `BlockConditioning` for each
injection point. A pre-hook on each block selects the block's own entry and adds the pose field, outside the compiled
region, so that blocks of one kind share a graph.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from poseadapter.attention.processor import (
    BlockConditioning,
    CustomProcessorWrapper,
    LayoutAttnProcessor,
    Processor,
    split_arguments,
)
from poseadapter.attention.sparse import MaskRule

_HOOKS = "_layout_hooks"


class InjectionPoint(NamedTuple):
    """A block that receives layout conditioning. Its first argument holds the image tokens, unless `is_text_only`."""

    block: nn.Module
    attentions: tuple[nn.Module, ...]  # every attention layer to which the block forwards the conditioning
    follows_text: bool = False  # whether the text tokens precede the image tokens in its attention's input
    is_text_only: bool = False
    mask_rule: MaskRule = MaskRule.CAPTIONS


def get_original_processor(attention: Any) -> Processor:
    """Return the processor that `attention` has without layout attention."""
    processor = attention.processor
    return processor.original if isinstance(processor, LayoutAttnProcessor | CustomProcessorWrapper) else processor


def install_layout_attention(
    transformer: nn.Module, points: Sequence[InjectionPoint], processor_class: type[LayoutAttnProcessor]
) -> None:
    """Install `processor_class` and the hooks on the `points` of `transformer`, where they are missing."""
    for attention in (attention for point in points for attention in point.attentions):
        if (original := get_original_processor(attention)) is attention.processor:
            processor = processor_class(original)
            # A processor that is a module stays registered, so that its weights are still moved and saved.
            is_stock = type(original) in processor_class.stock_classes
            vars(attention)["processor"] = processor if is_stock else CustomProcessorWrapper(processor)
    if _HOOKS not in vars(transformer):
        vars(transformer)[_HOOKS] = _BlockHooks(transformer, points)


@contextmanager
def restore_stock_attention(transformer: nn.Module, points: Sequence[InjectionPoint]) -> Iterator[None]:
    """On exit, remove any layout attention that was installed on `transformer` within the context."""
    was_installed = _HOOKS in vars(transformer)
    try:
        yield
    finally:
        if not was_installed and _HOOKS in vars(transformer):
            for handle in vars(transformer).pop(_HOOKS).handles:
                handle.remove()
            for attention in (attention for point in points for attention in point.attentions):
                original = get_original_processor(attention)
                vars(attention).pop("processor", None)
                if not isinstance(original, nn.Module):
                    vars(attention)["processor"] = original


class _BlockHooks:
    """The hooks that give each block of `points` its own `BlockConditioning`."""

    def __init__(self, transformer: nn.Module, points: Sequence[InjectionPoint]) -> None:
        self.current_pass: Sequence[BlockConditioning] | None = None
        self.passes_by_rotary_embedding = WeakIdKeyDictionary()
        self.handles = [
            transformer.register_forward_pre_hook(self.start_pass, with_kwargs=True),
            transformer.register_forward_hook(self.finish_pass, always_call=True),
        ]
        parameter_names = {
            block_class: list(inspect.signature(block_class.forward).parameters)[1:]
            for block_class in {type(point.block) for point in points}
        }
        for index, point in enumerate(points):
            hook = partial(self.prepare_block_arguments, index, parameter_names[type(point.block)])
            self.handles.append(point.block.register_forward_pre_hook(hook, with_kwargs=True))

    def start_pass(self, _transformer: nn.Module, _args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.current_pass = (kwargs.get("joint_attention_kwargs") or {}).get("layout")

    def finish_pass(self, *_: Any) -> None:
        self.current_pass = None

    def prepare_block_arguments(
        self, index: int, names: Sequence[str], _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Replace the conditioning of the pass by that of block `index`, whose parameters have `names`."""
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if "joint_attention_kwargs" in names:
            attention_kwargs = arguments.get("joint_attention_kwargs") or {}
            if "layout" not in attention_kwargs:
                return None
            layout = attention_kwargs["layout"][index]
            arguments["joint_attention_kwargs"] = attention_kwargs | {"layout": layout}
        else:
            # Z-Image's blocks take no keyword arguments, so the conditioning replaces their mask.
            if (blocks := self.find_pass(arguments["freqs_cis"])) is None:
                return None
            layout = blocks[index]
            arguments["attn_mask"] = layout._replace(mask=arguments["attn_mask"]) if layout.mask is None else layout
        if (residual := layout.control.residual) is not None:
            arguments[names[0]] = tokens = arguments[names[0]].clone()
            if tokens.shape[1] == residual.shape[1]:  # the block concatenates any text tokens itself
                layout = layout._replace(image_tokens=(0, tokens.shape[1]))
            layout.select_image_tokens(tokens).add_(residual)
        return split_arguments(arguments, names[: len(args)])

    def find_pass(self, rotary_embedding: Tensor) -> Sequence[BlockConditioning] | None:
        """Return the conditioning of the pass that created `rotary_embedding`.

        Gradient checkpointing runs a block again after its pass has finished, with the same tensor arguments.
        """
        if self.current_pass is None:
            return self.passes_by_rotary_embedding.get(rotary_embedding)
        if torch.is_grad_enabled():
            self.passes_by_rotary_embedding[rotary_embedding] = self.current_pass
        return self.current_pass

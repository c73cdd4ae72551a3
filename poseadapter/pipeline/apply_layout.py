"""`apply_layout`: layouts for a stock pipeline, or for a user's own denoising loop."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import Tensor

from poseadapter.backbones.denoiser import ForwardArguments, PassConditioning
from poseadapter.backbones.families import get_backbone
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.patching import patch_attributes
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.text_encoding import TextOptions, select_text_encoders
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutLike
from poseadapter.model.regions import SHARED_GROUP
from poseadapter.pipeline.conditioning import encode_layouts
from poseadapter.pipeline.config import ensure_list, iter_prompts, parse_layouts
from poseadapter.pipeline.control_mode import ControlMode
from poseadapter.pipeline.layout_conditioning import LayoutConditioning
from poseadapter.pipeline.loaders import AdapterSource, use_adapter
from poseadapter.pipeline.text_encoder import CachedTextEncoder

logger = logging.getLogger(__name__)

_MAX_CACHED_PASSES = 4


@contextmanager
def apply_layout(
    pipe: DiffusionPipeline,
    layout: LayoutLike | Sequence[LayoutLike],
    adapter: AdapterSource | None = None,
    adapter_scale: float = 1.0,
    prompt_embeds: Tensor | list[Tensor] | None = None,
) -> Iterator[None]:
    """Apply `layout` to every image that `pipe`, a diffusers pipeline of a supported family, generates in the context.

    Args:
        layout: One layout, or one per prompt.
        adapter: A model, a directory or a Hub id. Without one, regional attention positions the captions.
        adapter_scale: The adapter's strength.
        prompt_embeds: The prompt's embeddings, required when the transformer is called directly. The layout applies to
            the batch rows that hold them, in any position, and never to those of the negative prompt.
    """
    layouts, transformer, pipeline_class = parse_layouts(layout), pipe.transformer, type(pipe)
    with nullcontext() if adapter is None else use_adapter(pipe, adapter) as model:
        mode = ControlMode.resolve(model, adapter_scale, None, 0.0, 0.0, bool(pipe.config.get("vocabulary")))
        for note in dict.fromkeys(note for item in layouts for note in mode.iter_notes(item)):
            logger.warning(note)
        if any(item.image for scene in layouts for item in scene.objects):
            logger.warning('apply_layout ignores "image". To use the photos, call PoseAdapterPipeline on FLUX.2 klein.')
        interceptor = _PassInterceptor(pipe, mode, layouts, prompt_embeds)

        @wraps(pipeline_class.__call__)
        def call_with_layout(_: DiffusionPipeline, *args: Any, **kwargs: Any) -> Any:
            return interceptor.call_pipeline(pipeline_class.__call__, *args, **kwargs)

        members = {"__call__": call_with_layout, "__module__": pipeline_class.__module__}
        pipe.__class__ = type(pipeline_class.__name__, (pipeline_class,), members)
        denoiser = interceptor.backbone.denoiser
        try:
            # This is a hook because offloading replaces the transformer's `forward`.
            with (
                denoiser.restore_stock_attention(transformer),
                transformer.register_forward_pre_hook(interceptor.add_layout, with_kwargs=True, prepend=True),
            ):
                denoiser.install_layout_attention(transformer)
                yield
            interceptor.check_layout_applied()
        finally:
            pipe.__class__ = pipeline_class


class _PassInterceptor:
    """Adds the layouts to the rows of each forward pass that hold the prompt's embeddings."""

    def __init__(
        self,
        pipe: DiffusionPipeline,
        mode: ControlMode,
        layouts: Sequence[Layout],
        prompt_embeds: Tensor | list[Tensor] | None,
    ) -> None:
        self.pipe, self.backbone, self.mode, self.layouts = pipe, get_backbone(pipe), mode, layouts
        # A copy, since `call_pipeline` patches the `encode_prompt` of `pipe` itself.
        self.encoder = CachedTextEncoder(self.backbone.text, select_text_encoders(pipe))
        self.prompt = None if prompt_embeds is None else self.backbone.text.from_prompt_embeds(prompt_embeds)
        self.text_options = TextOptions(self.backbone.recipe.defaults["max_sequence_length"], can_extend=True)
        self.encoded_layouts: dict[tuple[Grid, int], LayoutConditioning] = {}  # by grid and row count
        # By the identity of the text tensors, which each entry keeps alive.
        self.passes: dict[tuple[Any, ...], tuple[list[Tensor], PassConditioning | None]] = {}

    def call_pipeline(self, stock_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `stock_call`. The prompt's embeddings are its `prompt_embeds`, or else the first that it encodes."""
        if kwargs.get("layout") is not None:
            raise PoseAdapterError("apply_layout already gives this pipeline a layout. Omit layout=.")
        arguments = inspect.signature(stock_call).bind(self.pipe, *args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        prompts, negatives = (ensure_list(arguments.get(name) or "") for name in ("prompt", "negative_prompt"))
        embeds, encode_prompt, text = arguments.get("prompt_embeds"), self.pipe.encode_prompt, self.backbone.text
        if embeds is None and set(prompts) & set(negatives):
            raise PoseAdapterError("The prompt is empty, or equals the negative one. Pass prompt=layout.full_prompt.")
        options = self.text_options
        texts = list(iter_prompts(arguments))
        if (length := arguments.get("max_sequence_length")) is not None:
            options = TextOptions(length)
        elif (length := text.resolve_batch_length(self.pipe, texts, options)) > options.max_sequence_length:
            kwargs["max_sequence_length"] = length

        def record_prompt(*args: Any, **kwargs: Any) -> Any:
            encoded = encode_prompt(*args, **kwargs)
            self.prompt = self.prompt or text.from_prompt_embeds(encoded[0])
            return encoded

        state: dict[str, Any] = {
            "prompt": None if embeds is None else text.from_prompt_embeds(embeds),
            "text_options": options,
            "passes": {},
            "encoded_layouts": {},
        }
        with patch_attributes(
            [(self.pipe, "encode_prompt", record_prompt), *((self, *item) for item in state.items())]
        ):
            output = stock_call(self.pipe, *args, **kwargs)
            self.check_layout_applied()
            return output

    def check_layout_applied(self) -> None:
        """Raise if the transformer ran, but no pass received the layout."""
        if self.passes and not self.encoded_layouts:
            raise PoseAdapterError("No row of any pass held the prompt's embeddings, so the layout had no effect.")

    def add_layout(
        self, transformer: ModelMixin, args: tuple[Any, ...], kwargs: ForwardArguments
    ) -> tuple[tuple[()], ForwardArguments] | None:
        """Add the layout to the arguments of `transformer`. This is a forward pre-hook."""
        denoiser = self.backbone.denoiser
        arguments = inspect.signature(type(transformer).forward).bind(None, *args, **kwargs).arguments
        del arguments["self"]
        text, grid, reference_count = denoiser.parse_arguments(transformer, arguments)
        # Loops pass the same tensors at every step. Comparing their values synchronises with the GPU, so it is cached.
        text_tensors = ensure_list(arguments[denoiser.text_argument])
        key = (grid, reference_count, *map(id, text_tensors))
        if key not in self.passes:
            if len(self.passes) >= _MAX_CACHED_PASSES:
                del self.passes[next(iter(self.passes))]
            self.passes[key] = text_tensors, self._build_pass(text, grid, reference_count)
        if (conditioning := self.passes[key][1]) is None:
            return None
        if conditioning.masks is not None:
            arguments = denoiser.replace_text(arguments, replace(conditioning.text, pooled=text.pooled))
        return (), denoiser.add_layout(transformer, conditioning, arguments)

    def _build_pass(self, text: TextEmbeddings, grid: Grid, reference_count: int) -> PassConditioning | None:
        if self.prompt is None:
            raise PoseAdapterError(
                "`prompt_embeds` is required when the transformer is called directly: it identifies the conditional "
                "batch rows. Use apply_layout(pipe, layout, prompt_embeds=...)."
            )
        rows, prompts = text.split_rows(), [row.tokens.to(text.tokens) for row in self.prompt.split_rows()]
        matches = [index for index, row in enumerate(rows) if any(torch.equal(row.tokens, p) for p in prompts)]
        if not matches:
            return None
        if matches[-1] - matches[0] >= len(matches) or len(matches) % len(self.layouts):
            raise PoseAdapterError(
                f"Expected the prompt in consecutive batch rows, a multiple of the {len(self.layouts)} layouts, got "
                f"rows {matches}."
            )
        if (grid, len(matches)) not in self.encoded_layouts:
            layouts = [layout for layout in self.layouts for _ in range(len(matches) // len(self.layouts))]
            with torch.no_grad():
                self.encoded_layouts[grid, len(matches)] = encode_layouts(
                    self.backbone, self.encoder, self.mode, layouts, grid, self.text_options
                )
        groups = [torch.full((reference_count,), SHARED_GROUP)] if reference_count else []
        return self.encoded_layouts[grid, len(matches)].build_pass(self.backbone.denoiser, rows, matches[0], groups)

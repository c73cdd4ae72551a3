"""How a family encodes prompts and captions."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from poseadapter.backbones.text import TextEmbeddings
from poseadapter.errors import PoseAdapterError

logger = logging.getLogger(__name__)


class TextEncoders(Protocol):
    """The text components of a stock pipeline. The numbered ones exist only in families that have them."""

    tokenizer: PreTrainedTokenizerBase
    tokenizer_2: PreTrainedTokenizerBase
    tokenizer_3: PreTrainedTokenizerBase
    text_encoder: PreTrainedModel
    text_encoder_2: PreTrainedModel
    text_encoder_3: PreTrainedModel
    tokenizer_max_length: int
    components: Mapping[str, Any]
    config: Mapping[str, Any]
    _execution_device: torch.device

    def encode_prompt(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Encode prompts, with the stock pipeline's signature."""


def select_text_encoders(pipe: DiffusionPipeline, excluded: Iterable[str] = ()) -> TextEncoders:
    """Return a view of the text components of `pipe` in which those named in `excluded` are None."""
    encoders = copy.copy(pipe)
    vars(encoders).update(dict.fromkeys(excluded))
    return encoders


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts. `texts_2` and `texts_3` go to the second and third text encoder, and default to `texts`."""

    texts: tuple[str, ...]
    texts_2: tuple[str, ...] | None = None
    texts_3: tuple[str, ...] | None = None

    def split_rows(self) -> list[Prompts]:
        """Split the batch into single prompts."""
        columns = self.texts, self.texts_2 or self.texts, self.texts_3 or self.texts
        return [Prompts((first,), (second,), (third,)) for first, second, third in zip(*columns, strict=True)]


@dataclass(frozen=True)
class TextOptions:
    """The stock pipelines' options for text encoding. A family ignores those that its pipeline lacks."""

    max_sequence_length: int
    clip_skip: int | None = None
    lora_scale: float | None = None
    output_layers: tuple[int, ...] | None = None  # `text_encoder_out_layers`
    can_extend: bool = False  # whether a text longer than `max_sequence_length` is encoded whole, or else truncated


class TextEncoding(ABC):
    """The text encoding of one family. It is stateless, so each method takes the `encoders`."""

    caption_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)  # the components that `encode_captions` runs
    optional_components: ClassVar[tuple[str, ...]] = ()  # the components that `--no-t5` omits
    max_token_count: ClassVar[int | None] = None  # the longest text that the model accepts

    @abstractmethod
    def encode_batch(self, encoders: TextEncoders, prompts: Prompts, options: TextOptions) -> TextEmbeddings:
        """Encode `prompts` as the stock pipeline does, truncated to `options.max_sequence_length`."""

    @abstractmethod
    def count_tokens(self, encoders: TextEncoders, texts: Sequence[str]) -> list[int]:
        """Return the smallest `max_sequence_length` that holds each of `texts`."""

    def resolve_lengths(self, encoders: TextEncoders, texts: Sequence[str], options: TextOptions) -> list[int]:
        """Return the `max_sequence_length` of each of `texts`. Raise if one is extended beyond `max_token_count`."""
        if not options.can_extend or not texts:
            return [options.max_sequence_length] * len(texts)
        counts, limit = self.count_tokens(encoders, texts), self.max_token_count
        if limit is not None and max(counts) > limit:
            raise PoseAdapterError(
                f'The text "{texts[counts.index(max(counts))]:.40}..." has {max(counts)} tokens, but this model '
                f"accepts {limit}. Shorten it, or truncate it with --max-sequence-length {options.max_sequence_length} "
                "(max_sequence_length= in Python, backbone.max_sequence_length in training)."
            )
        return [max(count, options.max_sequence_length) for count in counts]

    def resolve_batch_length(self, encoders: TextEncoders, texts: Sequence[str], options: TextOptions) -> int:
        """Return the `max_sequence_length` for a stock pipeline's call, which pads all `texts` to one length."""
        return max(self.resolve_lengths(encoders, texts, options), default=options.max_sequence_length)

    def encode_prompts(self, encoders: TextEncoders, prompts: Prompts, options: TextOptions) -> TextEmbeddings:
        """Encode `prompts`. Each row has its own length, so it does not depend on the rest of the batch."""
        lengths = self.resolve_lengths(encoders, prompts.texts_3 or prompts.texts, options)
        if len(set(lengths)) == 1:
            return self.encode_batch(encoders, prompts, replace(options, max_sequence_length=lengths[0]))
        return TextEmbeddings.stack([self.encode_prompts(encoders, row, options) for row in prompts.split_rows()])

    def encode_texts(self, encoders: TextEncoders, texts: Sequence[str], max_sequence_length: int) -> TextEmbeddings:
        """Encode `texts` as prompts, with the default options."""
        return self.encode_prompts(encoders, Prompts(tuple(texts)), TextOptions(max_sequence_length))

    @abstractmethod
    def encode_regions(
        self, encoders: TextEncoders, captions: Sequence[str], options: TextOptions
    ) -> list[TextEmbeddings]:
        """Encode each of `captions` separately and without its padding, for regional attention.

        Of `options`, only `max_sequence_length` and `can_extend` apply.
        """

    @abstractmethod
    def encode_captions(self, encoders: TextEncoders, captions: Sequence[str]) -> Tensor:
        """Encode `captions` to the (N, C) vectors that an adapter takes (section 3.1)."""

    def warn_on_truncation(
        self, encoders: TextEncoders, texts: Sequence[str], kind: str, options: TextOptions | None = None
    ) -> None:
        """Log each of `texts` that an encoder truncates. `kind` is "prompt" or "caption".

        `options` is None for an adapter's captions, to which `max_sequence_length` does not apply.
        """
        if options is None or options.can_extend or not (texts := list(dict.fromkeys(filter(None, texts)))):
            return
        for text, count in zip(texts, self.count_tokens(encoders, texts), strict=True):
            if count > options.max_sequence_length:
                logger.warning(
                    f'The {kind} "{text:.40}" has {count} tokens, and was truncated to {options.max_sequence_length}. '
                    f"To use all of it, pass --max-sequence-length {count} (max_sequence_length= in Python)."
                )

    def from_prompt_embeds(self, prompt_embeds: Any, pooled_prompt_embeds: Tensor | None = None) -> TextEmbeddings:
        """Wrap the stock pipeline's `prompt_embeds` and `pooled_prompt_embeds`."""
        return TextEmbeddings(prompt_embeds, pooled_prompt_embeds)

    def to_prompt_embeds(self, prompt: TextEmbeddings, negative: TextEmbeddings | None = None) -> dict[str, Any]:
        """Return the embeddings, by argument name, that the stock pipeline passes to `callback_on_step_end`."""
        return {"prompt_embeds": prompt.tokens}

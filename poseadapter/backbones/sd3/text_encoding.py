"""SD3's text encoding: two CLIP encoders and an optional T5."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import StableDiffusion3Pipeline
from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings, get_unpadded_token_counts
from poseadapter.backbones.text_encoding import Prompts, TextEncoders, TextEncoding, TextOptions
from poseadapter.errors import PoseAdapterError

logger = logging.getLogger(__name__)

_TRUNCATION_PHRASES = "CLIP can only", "Token indices sequence length", "truncated because `max_sequence_length`"


class SD3TextEncoding(TextEncoding):
    caption_encoders = "text_encoder", "text_encoder_2"
    optional_components = "text_encoder_3", "tokenizer_3"
    max_token_count = 512  # the stock pipeline's limit for T5

    def encode_batch(self, encoders: TextEncoders, prompts: Prompts, options: TextOptions) -> TextEmbeddings:
        with _suppress_truncation_warnings():
            tokens, _, pooled, _ = encoders.encode_prompt(
                *(list(texts or prompts.texts) for texts in (prompts.texts, prompts.texts_2, prompts.texts_3)),
                do_classifier_free_guidance=False,
                clip_skip=options.clip_skip,
                max_sequence_length=options.max_sequence_length,
                lora_scale=options.lora_scale,
            )
        return TextEmbeddings(tokens, pooled)

    def count_tokens(self, encoders: TextEncoders, texts: Sequence[str]) -> list[int]:
        """Count T5's tokens. `max_sequence_length` does not apply to CLIP."""
        if encoders.text_encoder_3 is None:
            return [0] * len(texts)
        return [len(ids) for ids in encoders.tokenizer_3(list(texts), verbose=False).input_ids]

    def encode_regions(
        self, encoders: TextEncoders, captions: Sequence[str], options: TextOptions
    ) -> list[TextEmbeddings]:
        """Each caption represents as many tokens as a prompt, so both guidance branches attend to equal lengths."""
        clip_length = encoders.tokenizer_max_length
        clip_counts, clip_2_counts = (
            [len(ids) for ids in tokenizer(list(captions), verbose=False).input_ids]
            for tokenizer in (encoders.tokenizer, encoders.tokenizer_2)
        )
        # CLIP is causal, so padding beyond one token after the longest caption would change nothing.
        encoders = copy.copy(encoders)
        encoders.tokenizer_max_length = t5_start = min(clip_length, max(*clip_counts, *clip_2_counts) + 1)
        options = TextOptions(options.max_sequence_length, can_extend=options.can_extend)
        rows, regions = self.encode_prompts(encoders, Prompts(tuple(captions)), options).split_rows(), []
        for row, clip_count, t5_count in zip(rows, clip_counts, self.count_tokens(encoders, captions), strict=True):
            t5_counts = get_unpadded_token_counts(t5_count, row.tokens.shape[1] - t5_start, t5_start)
            regions.append(row.select_tokens(get_unpadded_token_counts(clip_count, clip_length) | t5_counts))
        return regions

    def encode_captions(self, encoders: TextEncoders, captions: Sequence[str]) -> Tensor:
        if encoders.text_encoder is None or encoders.text_encoder_2 is None:
            raise PoseAdapterError("Object captions require both CLIP text encoders. Load the pipeline with them.")
        pooled, max_length = [], encoders.tokenizer_max_length
        clip_models = (encoders.tokenizer, encoders.text_encoder), (encoders.tokenizer_2, encoders.text_encoder_2)
        for tokenizer, encoder in clip_models:
            # CLIP is causal and pools at the end token, so padding beyond the longest caption would change nothing.
            batch = tokenizer(list(captions), padding=True, truncation=True, max_length=max_length, return_tensors="pt")
            pooled.append(encoder(batch.input_ids.to(encoders._execution_device)).text_embeds)
        return torch.cat(pooled, dim=-1)

    def warn_on_truncation(
        self, encoders: TextEncoders, texts: Sequence[str], kind: str, options: TextOptions | None = None
    ) -> None:
        super().warn_on_truncation(encoders, texts, kind, options)
        tokenizer, limit = encoders.tokenizer, encoders.tokenizer_max_length - 2
        for text in dict.fromkeys(texts if tokenizer is not None else ()):
            if truncated := tokenizer(text, add_special_tokens=False, verbose=False).input_ids[limit:]:
                t5_count = self.count_tokens(encoders, [text])[0]
                fits_t5 = options is not None and 0 < t5_count <= self.resolve_batch_length(encoders, [text], options)
                logger.warning(
                    f'CLIP reads {limit} tokens, so this {kind} was truncated before "{tokenizer.decode(truncated)}".'
                    + (" T5 receives all of it." if fits_t5 else "")
                    + (" Each object still has its own caption." if kind == "prompt" else "")
                )

    def to_prompt_embeds(self, prompt: TextEmbeddings, negative: TextEmbeddings | None = None) -> dict[str, Any]:
        batch = TextEmbeddings.stack([prompt] if negative is None else [negative, prompt])
        return {"prompt_embeds": batch.tokens, "pooled_prompt_embeds": batch.pooled}


@contextmanager
def _suppress_truncation_warnings() -> Iterator[None]:
    """Filter the libraries' truncation warnings, of which one prompt raises four. `warn_on_truncation` logs one."""

    def should_log(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in _TRUNCATION_PHRASES)

    logger_names = StableDiffusion3Pipeline.__module__, "transformers.tokenization_utils_base"
    for name in logger_names:
        logging.getLogger(name).addFilter(should_log)
    try:
        yield
    finally:
        for name in logger_names:
            logging.getLogger(name).removeFilter(should_log)

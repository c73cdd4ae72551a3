"""Z-Image's text encoding: Qwen3, with rows of unequal length."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings, average_tokens, find_chat_spans
from poseadapter.backbones.text_encoding import Prompts, TextEncoders, TextEncoding, TextOptions


class ZImageTextEncoding(TextEncoding):
    max_token_count = 1504  # the last multiple of 32 that leaves the image one of the 1,536 rotary positions

    def encode_batch(self, encoders: TextEncoders, prompts: Prompts, options: TextOptions) -> TextEmbeddings:
        # The stock pipeline drops the padding, so none is encoded beyond the longest prompt.
        length = min(max(self.count_tokens(encoders, prompts.texts)), options.max_sequence_length)
        rows, _ = encoders.encode_prompt(
            list(prompts.texts), do_classifier_free_guidance=False, max_sequence_length=length
        )
        return self.from_prompt_embeds(rows)

    def count_tokens(self, encoders: TextEncoders, texts: Sequence[str]) -> list[int]:
        return [span.stop for span in find_chat_spans(encoders.tokenizer, texts, thinking=True)]

    def encode_regions(
        self, encoders: TextEncoders, captions: Sequence[str], options: TextOptions
    ) -> list[TextEmbeddings]:
        return self.encode_prompts(encoders, Prompts(tuple(captions)), options).split_rows()

    def encode_captions(self, encoders: TextEncoders, captions: Sequence[str]) -> Tensor:
        spans = find_chat_spans(encoders.tokenizer, captions, thinking=True)
        return average_tokens(self.encode_texts(encoders, captions, max(span.stop for span in spans)), spans)

    def from_prompt_embeds(self, prompt_embeds: Any, pooled_prompt_embeds: Tensor | None = None) -> TextEmbeddings:
        return TextEmbeddings.stack([TextEmbeddings(row[None]) for row in prompt_embeds])

    def to_prompt_embeds(self, prompt: TextEmbeddings, negative: TextEmbeddings | None = None) -> dict[str, Any]:
        return {"prompt_embeds": [row.tokens[0] for row in prompt.split_rows()]}

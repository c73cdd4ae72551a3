"""FLUX.2 klein's text encoding: three hidden layers of Qwen3."""

from collections.abc import Sequence

from torch import Tensor
from transformers import Qwen3ForCausalLM

from poseadapter.backbones.patching import AttributePatch, patch_attributes
from poseadapter.backbones.text import TextEmbeddings, average_tokens, find_chat_spans, get_unpadded_token_counts
from poseadapter.backbones.text_encoding import Prompts, TextEncoders, TextEncoding, TextOptions

OUTPUT_LAYERS = 9, 18, 27  # the stock pipeline's `text_encoder_out_layers`


class Flux2TextEncoding(TextEncoding):
    def encode_batch(self, encoders: TextEncoders, prompts: Prompts, options: TextOptions) -> TextEmbeddings:
        layers = options.output_layers or OUTPUT_LAYERS
        with patch_attributes(_skip_unused_layers(encoders.text_encoder, layers)):
            tokens, _ = encoders.encode_prompt(
                list(prompts.texts), max_sequence_length=options.max_sequence_length, text_encoder_out_layers=layers
            )
        return TextEmbeddings(tokens)

    def count_tokens(self, encoders: TextEncoders, texts: Sequence[str]) -> list[int]:
        return [span.stop for span in find_chat_spans(encoders.tokenizer, texts, thinking=False)]

    def encode_regions(
        self, encoders: TextEncoders, captions: Sequence[str], options: TextOptions
    ) -> list[TextEmbeddings]:
        counts, lengths = self.count_tokens(encoders, captions), self.resolve_lengths(encoders, captions, options)
        # The encoder is causal, so padding beyond one token after the longest caption would change nothing.
        rows = self.encode_texts(encoders, captions, min(max(counts) + 1, max(lengths))).split_rows()
        return [
            row.select_tokens(get_unpadded_token_counts(count, length))
            for row, count, length in zip(rows, counts, lengths, strict=True)
        ]

    def encode_captions(self, encoders: TextEncoders, captions: Sequence[str]) -> Tensor:
        spans = find_chat_spans(encoders.tokenizer, captions, thinking=False)
        return average_tokens(self.encode_texts(encoders, captions, max(span.stop for span in spans)), spans)


def _skip_unused_layers(encoder: Qwen3ForCausalLM, output_layers: Sequence[int]) -> list[AttributePatch]:
    """Return patches that skip the logits of `encoder`, and its layers after the last of `output_layers`."""
    if encoder is None or min(output_layers) < 0:
        return []
    unused = [*encoder.model.layers[max(output_layers) :], encoder.lm_head]
    return [(layer, "forward", lambda tokens, *_, **__: tokens) for layer in unused]

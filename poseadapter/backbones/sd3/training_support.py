"""SD3's LoRA targets and prompt cache format."""

from collections.abc import Sequence

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.training_support import TrainingSupport


class SD3TrainingSupport(TrainingSupport):
    lora_targets = "attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"
    saved_activations = 24, 46.8

    def serialize_text(self, pipe: DiffusionPipeline, row: TextEmbeddings) -> dict[str, Tensor]:
        """Omit the zeros that pad CLIP's tokens to T5's width, and those that replace an absent T5."""
        assert row.pooled is not None
        length = pipe.tokenizer_max_length
        width = pipe.text_encoder.config.hidden_size + pipe.text_encoder_2.config.hidden_size
        entry = {"clip": row.tokens[0, :length, :width], "pooled": row.pooled[0]}
        return entry | ({} if pipe.text_encoder_3 is None else {"t5": row.tokens[0, length:]})

    def deserialize_texts(
        self, pipe: DiffusionPipeline, entries: Sequence[dict[str, Tensor]], max_sequence_length: int, merge: bool
    ) -> TextEmbeddings:
        length, width = entries[0]["clip"].shape
        is_merged = merge and "t5" not in entries[0] and max_sequence_length > 1
        default_length = 1 if is_merged else max_sequence_length
        lengths = tuple(length + (len(entry["t5"]) if "t5" in entry else default_length) for entry in entries)
        shape = len(entries), max(lengths), pipe.transformer.config.joint_attention_dim
        tokens = entries[0]["clip"].new_zeros(shape)
        for row, entry in zip(tokens, entries, strict=True):
            row[:length, :width] = entry["clip"]
            if "t5" in entry:
                row[length : length + len(entry["t5"])] = entry["t5"]
        repeats = np.array([[1] * length + [max_sequence_length]] * len(entries)) if is_merged else None
        pooled = torch.stack([entry["pooled"] for entry in entries])
        return TextEmbeddings(tokens, pooled, lengths if len(set(lengths)) > 1 else None, repeats)


TRAINING_SUPPORT = SD3TrainingSupport()

"""Text embeddings, in one format for every family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, eq=False)
class TextEmbeddings:
    """B encoded prompts, padded to T tokens."""

    tokens: Tensor  # (B, T, text width)
    pooled: Tensor | None = None  # (B, C), in families that have a pooled embedding
    lengths: tuple[int, ...] | None = None  # the unpadded length of each row; None means T
    repeats: np.ndarray | None = None  # (B, T): the number of identical tokens that each represents; None means 1

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def row_lengths(self) -> tuple[int, ...]:
        """The number of tokens in each row."""
        return self.lengths or (self.tokens.shape[1],) * len(self)

    def split_rows(self) -> list[Self]:
        """Split the batch into single rows without padding."""
        return [
            type(self)(
                self.tokens[row : row + 1, :length],
                None if self.pooled is None else self.pooled[row : row + 1],
                None,
                None if self.repeats is None else self.repeats[row : row + 1, :length],
            )
            for row, length in enumerate(self.row_lengths)
        ]

    @classmethod
    def stack(cls, texts: Sequence[Self]) -> Self:
        """Stack the rows of all `texts` into one batch."""
        rows = [row for text in texts for row in text.split_rows()]
        lengths = tuple(row.tokens.shape[1] for row in rows)
        repeats = None
        if any(row.repeats is not None for row in rows):
            repeats = np.ones((len(rows), max(lengths)), dtype=int)
            for index, row in enumerate(rows):
                repeats[index, : lengths[index]] = row.get_repeats()[0]
        return cls(
            pad_sequence([row.tokens[0] for row in rows], batch_first=True),
            None if rows[0].pooled is None else torch.cat([row.pooled for row in rows if row.pooled is not None]),
            lengths if len(set(lengths)) > 1 else None,
            repeats,
        )

    def concatenate(self, others: Sequence[Self]) -> Self:
        """Append the tokens of the single rows `others` to this single row."""
        parts = [self, *others]
        has_repeats = any(part.repeats is not None for part in parts)
        repeats = np.concatenate([part.get_repeats() for part in parts], axis=1) if has_repeats else None
        return type(self)(torch.cat([part.tokens.to(self.tokens) for part in parts], dim=1), self.pooled, None, repeats)

    def select_tokens(self, counts: dict[int, int]) -> Self:
        """Select tokens of this single row. `counts` maps each position to the number of tokens that it represents."""
        repeats = np.array([list(counts.values())])
        return type(self)(self.tokens[:, list(counts)], self.pooled, None, repeats)

    def get_repeats(self) -> np.ndarray:
        """Return `repeats`, or ones if it is None."""
        return np.ones(self.tokens.shape[:2], dtype=int) if self.repeats is None else self.repeats

    def to(self, device: torch.device | str) -> Self:
        """Move every tensor to `device`."""
        pooled = None if self.pooled is None else self.pooled.to(device)
        return type(self)(self.tokens.to(device), pooled, self.lengths, self.repeats)


def get_unpadded_token_counts(length: int, padded_length: int, start: int = 0) -> dict[int, int]:
    """Return `select_tokens` counts for `length` tokens from `start`, and one token for the rest of `padded_length`.

    A model that attends to its padding was trained with the padding's share of the attention, so that share is kept.
    """
    counts = dict.fromkeys(range(start, start + min(length, padded_length)), 1)
    return counts | ({start + length: padded_length - length} if length < padded_length else {})


def find_chat_spans(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str], thinking: bool) -> list[range]:
    """Return, for each of `prompts` in the chat template, the positions from its first token to the template's last."""

    def tokenize_chat(prompt: str) -> list[int]:
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
        return tokenizer(text, verbose=False).input_ids

    pairs = zip(tokenize_chat("a"), tokenize_chat("b"), strict=False)
    start = next(index for index, (first, second) in enumerate(pairs) if first != second)
    return [range(start, len(tokenize_chat(prompt))) for prompt in prompts]


def average_tokens(text: TextEmbeddings, spans: Sequence[range]) -> Tensor:
    """Average each row of `text` over its span, to (B, text width). Normalising first limits outlier tokens."""
    tokens = layer_norm(text.tokens.float(), text.tokens.shape[-1:])
    means = [row[span.start : span.stop].mean(0) for row, span in zip(tokens, spans, strict=True)]
    return torch.stack(means).to(text.tokens.dtype)


def count_prefix_tokens(tokenizer: PreTrainedTokenizerBase, prefixes: Sequence[str]) -> list[int]:
    """Return the number of tokens up to the end of each of `prefixes` in the chat template, or 0 for an empty one."""
    closing, *spans = find_chat_spans(tokenizer, ["", *prefixes], thinking=False)
    return [span.stop - len(closing) if prefix else 0 for prefix, span in zip(prefixes, spans, strict=True)]

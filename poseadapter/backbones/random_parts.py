"""Tokenizers, text encoders and VAEs of the real classes at configurable sizes, for models with random weights."""

import string
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from diffusers import AutoencoderKL
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    Qwen2Tokenizer,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3Model,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

# Each of these is one token, so that a benchmark's captions are as long as they would be on a real model.
WORDS = "a red blue yellow green cyan magenta truck chair duck plane boat dog on grass sand snow facing the".split()  # noqa: SIM905
_VAE_SIZES = {"full": ((128, 256, 512, 512), 2), "small": ((32, 32, 64, 64), 1), "tiny": ((8, 8, 8, 8), 1)}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)


def _build_bpe_merges(words: Sequence[str], end: str) -> list[tuple[str, str]]:
    """Return BPE merges that build each of `words` from right to left.

    With the end-of-word suffix `end`, no merge applies inside another word.
    """
    merges: dict[tuple[str, str], None] = {}
    for word in words:
        tails = list(accumulate(reversed(word), lambda tail, letter: letter + tail, initial=end))[1:]
        merges |= {(tail[0], tail[1:]): None for tail in tails[1:]}
    return list(merges)


def build_clip_tokenizer(words: Sequence[str] = WORDS, length: int = 77) -> CLIPTokenizer:
    """Build a CLIP tokenizer of maximum `length` with one token for each of `words`, and characters for others."""
    symbols, merges = string.ascii_lowercase + string.digits + string.punctuation, _build_bpe_merges(words, "</w>")
    tokens = [*symbols, *(symbol + "</w>" for symbol in symbols), *map("".join, merges)]
    vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=length)


def build_clip(tokenizer: CLIPTokenizer, width: int, layers: int, mlp_ratio: int = 4) -> CLIPTextModelWithProjection:
    """Build a CLIP text encoder for `tokenizer`, whose feed-forward size is `mlp_ratio` times `width`."""
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=mlp_ratio * width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModelWithProjection(config).eval()


def build_t5(width: int, intermediate_size: int, layers: int) -> tuple[T5EncoderModel, T5Tokenizer]:
    """Build a T5 encoder of hidden size `width`, and a tokenizer that splits unknown words into characters."""
    pieces = [*"▁,", *string.ascii_letters, *(f"▁{word}" for word in WORDS)]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in pieces)]
    config = T5Config(
        d_model=width,
        d_ff=intermediate_size,
        num_layers=layers,
        num_heads=max(1, width // 64),
        vocab_size=32128 if width == 4096 else len(vocab),
        feed_forward_proj="gated-gelu",
    )
    return T5EncoderModel(config), T5Tokenizer(vocab=vocab, extra_ids=0)


def build_qwen_tokenizer() -> Qwen2Tokenizer:
    """Build a byte-level tokenizer with Qwen3's chat template."""
    merges = _build_bpe_merges(["user", "assistant", "think", *(f"Ġ{word}" for word in WORDS)], "")
    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"])
    vocab = {token: index for index, token in enumerate(tokens)}
    special_tokens = ["<|im_start|>", "<|im_end|>"]
    return Qwen2Tokenizer(vocab=vocab, merges=merges, chat_template=_CHAT_TEMPLATE, extra_special_tokens=special_tokens)


def build_qwen(width: int, intermediate_size: int, layers: int, *, with_head: bool) -> Any:
    """Build a Qwen3 model, with a language model head if `with_head`. A `width` of 2560 selects Qwen3-4B's shape."""
    is_full_size = width == 2560
    config = Qwen3Config(
        vocab_size=151936 if is_full_size else 512,
        hidden_size=width,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=32 if is_full_size else 2,
        num_key_value_heads=8 if is_full_size else 1,
        head_dim=128 if is_full_size else width // 2,
        tie_word_embeddings=True,
    )
    return (Qwen3ForCausalLM if with_head else Qwen3Model)(config)


def build_vae(size: str, vae_class: Any = AutoencoderKL, **options: Any) -> Any:
    """Build a `vae_class` of the named `size` with a downsampling factor of 8. `options` override its config."""
    widths, layers = _VAE_SIZES[size]
    return vae_class(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=widths,
        layers_per_block=layers,
        norm_num_groups=min(32, widths[0] // 2),
        **{"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False} | options,
    )

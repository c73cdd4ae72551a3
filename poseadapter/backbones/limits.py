"""Validation of image sizes and prompts against a backbone's config files, without loading its weights."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from poseadapter.backbones.families import DEFAULT_BACKBONE, identify_family
from poseadapter.backbones.model_resolver import TRANSFORMER, read_local_index
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.layout import Layout

_ROTARY_MAX_SIDE_TOKENS = 512  # for a transformer with no position embedding table


def get_max_side_tokens(transformer_config: Mapping[str, Any]) -> int:
    """Return the maximum number of tokens per image side that `transformer_config` allows."""
    return transformer_config.get("pos_embed_max_size") or _ROTARY_MAX_SIDE_TOKENS


def compute_supported_size(
    size: tuple[int, int], resolution: int, token_size: int, max_side_tokens: int
) -> tuple[int, int]:
    """Return a size with the aspect ratio of `size` and an area of about `resolution` squared.

    Each side is a multiple of `token_size` pixels, and is limited to `max_side_tokens` tokens.
    """
    scale = min(resolution / math.sqrt(size[0] * size[1]), token_size * max_side_tokens / max(size))
    width, height = (max(1, round(side * scale / token_size)) * token_size for side in size)
    return width, height


def check_size(size: tuple[int, int], token_size: int, max_side_tokens: int, resolution: int | None = None) -> None:
    """Raise unless each side of `size` is a multiple of `token_size` pixels and at most `max_side_tokens` tokens.

    The error suggests a size near `size`, unless `size` is far from the model's native `resolution`.
    """
    if any(side % token_size or side > token_size * max_side_tokens for side in size):
        requested_side = round(math.sqrt(size[0] * size[1]))
        suggestion = compute_supported_size(
            size,
            requested_side if not resolution or 0.7 < requested_side / resolution < 1.2 else resolution,
            token_size,
            max_side_tokens,
        )
        raise PoseAdapterError(
            f"This model cannot generate {size[0]} x {size[1]}: width and height must be multiples of "
            f"{token_size}, up to {token_size * max_side_tokens}. Try {suggestion[0]} x {suggestion[1]}."
        )


def read_size_limits(backbone: str) -> tuple[int, int]:
    """Return the token size in pixels and the maximum tokens per side of `backbone`.

    For a hub id, return the most permissive limits of any family.
    """
    if not (index := read_local_index(backbone)):
        return 16, _ROTARY_MAX_SIDE_TOKENS
    identify_family(backbone, index)
    transformer, vae = (read_json(Path(backbone, name, "config.json")) for name in (TRANSFORMER, "vae"))
    # A token is 2 x 2 latent cells, whether the transformer or the pipeline patchifies them.
    token_size = max(2, transformer.get("patch_size", 2)) * 2 ** (len(vae["block_out_channels"]) - 1)
    return token_size, get_max_side_tokens(transformer)


def split_words(text: str) -> list[str]:
    """Split `text` into lowercase words and symbols, dropping commas and full stops."""
    return re.findall(r"\w+|[^\w\s.,]", text.lower())


def check_vocabulary(texts: Iterable[str], vocabulary: Sequence[str] | None) -> None:
    """Raise if `texts` contain words outside `vocabulary`, which the backbone would silently misinterpret."""
    if not vocabulary:
        return
    unknown = {word: text for text in texts for word in split_words(text) if word not in vocabulary}
    if unknown:
        examples = [f'"{word:.30}" (in "{text:.60}")' for word, text in list(unknown.items())[:5]]
        raise PoseAdapterError(
            f"This miniature model cannot generate {', '.join(examples)}. It knows only these "
            f"words: {', '.join(vocabulary)}. For free text, use a real model such as Stable Diffusion 3.5: "
            f"--model {DEFAULT_BACKBONE} (backbone.name in training)."
        )


def reject_photos(layout: Layout) -> None:
    """Raise if an object of `layout` has a photo, for a model that takes no reference images."""
    if item := next((item for item in layout.objects if item.image is not None), None):
        raise PoseAdapterError(
            f'The "image" of "{item.caption:.60}" requires FLUX.2 klein, the only family that takes reference images. '
            "Use --model black-forest-labs/FLUX.2-klein-4B, or remove the key."
        )

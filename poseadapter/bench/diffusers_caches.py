"""Diffusers' step caches, configured to run in pipelines that do not support them."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from diffusers.hooks import (
    FirstBlockCacheConfig,
    HookRegistry,
    TaylorSeerCacheConfig,
    apply_first_block_cache,
    apply_taylorseer_cache,
)
from diffusers.hooks.hooks import CacheContext, _set_cache_context

from poseadapter.model.compiling import get_blocks

# The default patterns match nothing in Z-Image, and elsewhere leave the feed-forward layers to run at every step.
_CACHED_LAYER_PATTERN = r"(\w*blocks|layers|\w*refiner)\.\d+\.(attn2?|attention|ff|ff_context|feed_forward)"


def copy_with_shared_weights(transformer: Any) -> Any:
    """Return a copy of `transformer` that shares its weights, so that its layers can be hooked or replaced."""
    return deepcopy(transformer, {id(tensor): tensor for tensor in (*transformer.parameters(), *transformer.buffers())})


def with_taylorseer(transformer: Any, interval: int, warm_up: int = 3, lite: bool = False) -> Any:
    """Return a copy of `transformer` that computes `warm_up` steps and then one step in `interval`.

    If `lite` is true, only the transformer's output is extrapolated.
    """
    cached = _copy_for_caching(transformer)
    options = {"use_lite_mode": True} if lite else {"cache_identifiers": [_CACHED_LAYER_PATTERN]}
    config = TaylorSeerCacheConfig(interval, warm_up, taylor_factors_dtype=transformer.dtype, **options)
    apply_taylorseer_cache(cached, config)
    return cached


def with_first_block_cache(transformer: Any, threshold: float) -> Any:
    """Return a copy of `transformer` that skips later blocks while the first's output changes by under `threshold`.

    In diffusers 0.44 the cache raises on klein's two block types, and on the name of Z-Image's first argument.
    """
    cached = _copy_for_caching(transformer)
    apply_first_block_cache(cached, FirstBlockCacheConfig(threshold))
    return cached


def reset_cache(transformer: Any) -> None:
    """Reset the cache state of `transformer` before a new image. Only klein's pipeline does this itself."""
    HookRegistry.check_if_exists_or_initialize(transformer).reset_stateful_hooks()
    _set_cache_context(transformer, CacheContext("batch"))


def _copy_for_caching(transformer: Any) -> Any:
    cached = copy_with_shared_weights(transformer)
    last_block = get_blocks(cached)[-1]
    if getattr(last_block, "context_pre_only", False):  # it returns None for the text, on which the caches fail
        last_block.forward = partial(_forward_with_text, last_block.forward)
    return cached


def _forward_with_text(forward: Callable[..., Any], **arguments: Any) -> Any:
    return arguments["encoder_hidden_states"], forward(**arguments)[1]

"""Choose which encoder outputs to cache, check the disk space for them, and fill the caches."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from torch import Tensor

from poseadapter.backbones.families import load_training_support
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.training.config import CacheConfig
from poseadapter.training.encoders import Encoders, split_into_chunks
from poseadapter.training.examples import Example
from poseadapter.training.memory import GB
from poseadapter.training.tensor_cache import CacheEntry, TensorCache

logger = logging.getLogger(__name__)

_KEY_FUNCTIONS: dict[str, Callable[[Any], str]] = {"latents": attrgetter("image_key"), "captions": str, "prompts": str}
_SHARD_BYTES = 64e6  # bounds the work lost in a crash, and is the unit of work distributed among ranks


class CacheKeys(NamedTuple):
    """The distinct inputs that a run passes to its encoders."""

    latents: list[Example]  # sorted by size
    captions: list[str]
    prompts: list[str]

    @classmethod
    def from_views(cls, views: Iterable[Example]) -> Self:
        """Collect the inputs of `views`, plus the empty string that dropout substitutes for text."""
        images, captions, prompts = {}, {"": None}, {"": None}
        for view in views:
            images[view.row.content_hash, view.window, view.row.size, view.flip] = view._replace(items=())
            captions.update((item.caption, None) for item in view.items)
            prompts[view.prompt] = None
        return cls(sorted(images.values(), key=attrgetter("row.size")), list(captions), list(prompts))


class CachePlan:
    """The caches that `config` enables under `root`, and the size of their missing entries.

    The constructor logs the required disk space, and raises if it is not available.
    """

    def __init__(self, encoders: Encoders, keys: CacheKeys, root: Path, config: CacheConfig) -> None:
        self.encoders, self.keys = encoders, keys
        backbone, transformer = encoders.backbone, encoders.pipe.transformer
        mean_length = fmean(map(len, keys.prompts))
        typical_prompt = min(keys.prompts, key=lambda text: abs(len(text) - mean_length))
        with encoders.on_device(encoders.get_modules("prompts")):
            prompts = encoders.encode_prompts(list(dict.fromkeys([typical_prompt, max(keys.prompts, key=len)])))
        # The maximum text and image token counts of one sample.
        self.text_tokens = (
            load_training_support(backbone.name)
            .deserialize_texts(encoders.pipe, prompts, encoders.text_length, True)
            .tokens.shape[1]
        )
        max_pixels = max(math.prod(view.row.size) for view in keys.latents)
        self.image_tokens = max_pixels // backbone.get_token_size(encoders.pipe) ** 2
        element_counts = {
            "latents": backbone.denoiser.get_latent_channels(transformer)
            * backbone.denoiser.get_patch_size(transformer) ** 2
            * self.image_tokens,
            "captions": backbone.denoiser.get_shape(transformer).caption_width,
            "prompts": sum(tensor.numel() for tensor in prompts[0].values()),
        }
        self._entry_bytes = {kind: count * encoders.dtype.itemsize for kind, count in element_counts.items()}

        enabled = {"latents": config.latents, "captions": config.captions, "prompts": config.prompts}
        if (
            config.prompts == "auto"
            and (prompt_gb := len(keys.prompts) * self._entry_bytes["prompts"] / GB) > config.max_prompt_gb
        ):
            enabled["prompts"] = False
            logger.info(
                f"Prompts are encoded during training. With cache.prompts=true, they take {prompt_gb:,.0f} GB of disk."
            )
        self.caches = {
            kind: TensorCache(root, kind, _describe_encoder(encoders, kind))
            for kind, is_enabled in enabled.items()
            if is_enabled
        }
        self.missing_bytes = {
            kind: self._entry_bytes[kind] * sum(_KEY_FUNCTIONS[kind](item) not in cache for item in getattr(keys, kind))
            for kind, cache in self.caches.items()
        }
        _check_disk_space(root, self.missing_bytes)

    def fill(self, workers: int = 1) -> None:
        """Encode missing entries, reading images on `workers` threads, and attach the caches. Call on every rank."""
        encoders, keys = self.encoders, self.keys
        for kind in filter(self.missing_bytes.get, self.caches):
            cache, shard_size = self.caches[kind], max(1, min(4096, int(_SHARD_BYTES // self._entry_bytes[kind])))
            with encoders.on_device(encoders.get_modules(kind)), ThreadPoolExecutor(max(1, workers)) as pool:
                if kind == "latents":
                    buckets = [list(views) for _, views in groupby(keys.latents, attrgetter("row.size"))]
                    chunks = (chunk for bucket in buckets for chunk in split_into_chunks(bucket, min(shard_size, 512)))
                    cache.fill(chunks, _KEY_FUNCTIONS[kind], partial(_encode_readable_images, encoders, pool))
                else:
                    cache.fill(
                        split_into_chunks(getattr(keys, kind), shard_size), str, partial(_encode_texts, encoders, kind)
                    )
        encoders.use_caches(self.caches)


def _describe_encoder(encoders: Encoders, kind: str) -> list[object]:
    """Return everything besides its key that an entry of `kind` depends on. Its hash names the cache directory."""
    pipe, modules, dtype = encoders.pipe, encoders.get_modules(kind), str(encoders.dtype)
    # Two families may use the same encoder but read different hidden layers.
    family_details: list[object] = [encoders.backbone.name]
    if kind == "latents":
        details: list[object] = [pipe.vae.config.get("shift_factor"), pipe.vae.config.get("scaling_factor")]
    else:
        tokenizers = [
            getattr(pipe, name.replace("text_encoder", "tokenizer")) for name in encoders.component_names[kind]
        ]
        has_optional = len(tokenizers) > len(encoders.component_names["captions"])
        details = [(tokenizer.get_vocab(), tokenizer.pad_token_id) for tokenizer in tokenizers]
        details += [getattr(pipe, "tokenizer_max_length", None), encoders.text_length * has_optional]
        family_details += [tokenizers[0].chat_template, encoders.text_length * (kind == "prompts")]
        family_details += ["untruncated"] if encoders.extends_prompts and kind == "prompts" else []
    return [compute_weights_fingerprint(*modules), dtype, details, family_details]


def _check_disk_space(root: Path, required_bytes: dict[str, int]) -> None:
    if not (total_bytes := sum(required_bytes.values())):
        return
    root.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(root).free
    breakdown = ", ".join(f"{kind} {size / GB:,.2f}" for kind, size in required_bytes.items())
    message = (
        f"The caches need {total_bytes / GB:,.2f} GB ({breakdown}) in {root}, which has {free_bytes / GB:,.1f} GB free."
    )
    if total_bytes > free_bytes:
        raise PoseAdapterError(
            f"{message} Choose another disk with cache.dir=DIR, or set cache.prompts=false or cache.latents=false."
        )
    logger.info(message)


def _encode_texts(encoders: Encoders, kind: str, texts: Sequence[str]) -> tuple[Sequence[str], list[CacheEntry]]:
    return texts, (encoders.encode_prompts if kind == "prompts" else encoders.encode_captions)(texts)


def _encode_readable_images(
    encoders: Encoders, pool: ThreadPoolExecutor, views: Sequence[Example]
) -> tuple[list[Example], list[CacheEntry]]:
    def load_pixels(view: Example) -> Tensor | None:
        try:
            return view.load_pixels()
        except PoseAdapterError as error:
            logger.warning(f"{error} It will be skipped.")
            return None

    loaded = [
        (view, pixels) for view, pixels in zip(views, pool.map(load_pixels, views), strict=True) if pixels is not None
    ]
    entries = encoders.encode_pixels([pixels for _, pixels in loaded]) if loaded else []
    return [view for view, _ in loaded], entries

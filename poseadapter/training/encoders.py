"""The frozen encoders, which convert examples to a `Batch`, either live (during training) or from caches."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from poseadapter.backbones.families import load_training_support
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.text_encoding import Prompts, TextOptions
from poseadapter.errors import PoseAdapterError
from poseadapter.model import LayoutBatch
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.config import ObjectiveConfig
from poseadapter.training.examples import Example
from poseadapter.training.objective import Batch, sample_noise
from poseadapter.training.tensor_cache import CacheEntry, TensorCache

logger = logging.getLogger(__name__)

_MAX_BATCH_PIXELS = 4 * 512**2
_MAX_TEMPLATE_TOKENS = 64  # bounds the tokens that a chat template adds to a prompt
_MAX_BATCH_TOKENS = 4096


def split_into_chunks[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Split `items` into consecutive chunks of at most `size`."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def list_text_encoders(pipe: PoseAdapterPipeline) -> list[str]:
    """Return the component names of the text encoders that are loaded in `pipe`."""
    return sorted(
        name for name, component in pipe.components.items() if "text_encoder" in name and component is not None
    )


class Encoders:
    """The VAE and text encoders of `pipe`. Outputs are cast to `dtype`, whether or not they are cached."""

    def __init__(
        self,
        pipe: PoseAdapterPipeline,
        text_length: int,
        dtype: torch.dtype,
        device: torch.device,
        object_count_multiple: int = 1,
    ) -> None:
        self.object_count_multiple = object_count_multiple  # layouts are padded to a multiple of this
        self.pipe, self.backbone, self.text_length = pipe, pipe.backbone, text_length
        self.dtype, self.device = dtype, device
        self.extends_prompts = False  # whether prompts longer than `text_length` are encoded whole
        load_training_support(self.backbone.name).trim_encoders(pipe)
        self.caches: dict[str, TensorCache] = {}
        self.lock = threading.RLock()  # tokenizers are not thread-safe, and concurrent encoding needs more GPU memory
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._empty_prompt: list[CacheEntry] = []
        # The names of the pipeline components that produce each kind of output.
        self.component_names = {
            "latents": ["vae"],
            "captions": [*self.backbone.text.caption_encoders],
            "prompts": list_text_encoders(pipe),
        }

    def check_prompt_lengths(self, prompts: Sequence[str], can_extend: bool) -> None:
        """Encode any of `prompts` that exceed `text_length` whole if `can_extend`. Otherwise, log their count."""
        # A token has at least one byte, so short prompts need no tokenizing.
        candidates = [text for text in prompts if len(text.encode()) + _MAX_TEMPLATE_TOKENS > self.text_length]
        counts = self.backbone.text.count_tokens(self.pipe, candidates) if candidates else []
        long_prompts = [text for text, count in zip(candidates, counts, strict=True) if count > self.text_length]
        if long_prompts and can_extend:
            self.backbone.text.resolve_lengths(self.pipe, long_prompts, TextOptions(self.text_length, can_extend=True))
            self.extends_prompts = True
        elif long_prompts:
            logger.warning(
                f"{len(long_prompts)} of {len(prompts)} prompts are truncated to backbone.max_sequence_length="
                f"{self.text_length} tokens. The longest has {max(counts)}."
            )

    def get_modules(self, *kinds: str) -> list[Any]:
        """Return the encoders that produce the output `kinds`."""
        return list(dict.fromkeys(getattr(self.pipe, name) for kind in kinds for name in self.component_names[kind]))

    def get_live_modules(self) -> list[Any]:
        """Return the encoders whose outputs are not cached, and which therefore run during training."""
        return self.get_modules(*(kind for kind in self.component_names if kind not in self.caches))

    @contextmanager
    def on_device(self, modules: Sequence[Any]) -> Iterator[None]:
        """Move `modules` to the training device for the duration of the context, then offload them again."""
        offloaded_modules = [module for module in dict.fromkeys(modules) if module.device.type != self.device.type]
        cpu_weights = [(weight, weight.data) for module in offloaded_modules for weight in module.parameters()]
        for module in offloaded_modules:
            module.to(self.device)
        try:
            yield
        finally:
            for weight, data in cpu_weights:  # the weights are frozen, so no device-to-host copy is needed
                weight.data = data
            for module in offloaded_modules:
                module.to("cpu")

    @contextmanager
    def _enter_encoding_context(self) -> Iterator[None]:
        """Take the lock and disable autograd. On a GPU, use a separate stream that overlaps with the step."""
        with self.lock, torch.no_grad(), nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield

    def use_caches(self, caches: dict[str, TensorCache]) -> None:
        """Read outputs from `caches`, by kind. If prompts are cached, free prompt-only encoders such as T5."""
        self.caches = caches
        if "prompts" in caches:
            for name in set(self.component_names["prompts"]) - set(self.component_names["captions"]):
                setattr(self.pipe, name, None)
            self.component_names["prompts"] = []

    def encode_pixels(self, pixels: Sequence[Tensor]) -> list[CacheEntry]:
        """Return the normalized latents of `pixels`, which are (3, H, W) uint8 images of one size."""
        vae, entries = self.pipe.vae, []
        for chunk in split_into_chunks(pixels, max(1, _MAX_BATCH_PIXELS // pixels[0][0].numel())):
            with self._enter_encoding_context():
                images = torch.stack(list(chunk)).to(self.device).to(vae.dtype) / 127.5 - 1
                entries += [
                    {"latents": row} for row in self.backbone.latents.encode_images(vae, images).to("cpu", self.dtype)
                ]
        return entries

    def encode_prompts(self, prompts: Sequence[str]) -> list[CacheEntry]:
        """Encode `prompts` into cache entries, from which `get_prompt_embeddings` builds the embeddings."""
        entries, options = [], TextOptions(self.text_length, can_extend=self.extends_prompts)
        for chunk in split_into_chunks(prompts, max(1, _MAX_BATCH_TOKENS // max(32, self.text_length))):
            with self._enter_encoding_context():
                for row in self.backbone.text.encode_prompts(self.pipe, Prompts(tuple(chunk)), options).split_rows():
                    stored = load_training_support(self.backbone.name).serialize_text(self.pipe, row)
                    entries.append({name: values.to("cpu", self.dtype, copy=True) for name, values in stored.items()})
        return entries

    def encode_captions(self, captions: Sequence[str]) -> list[CacheEntry]:
        """Encode each of the object `captions` into one pooled embedding."""
        with self._enter_encoding_context():
            embeddings = [self.pipe.encode_captions(chunk) for chunk in split_into_chunks(captions, 128)]
            return [{"pooled": row} for row in torch.cat(embeddings).to("cpu", self.dtype)]

    def _read_cache(self, kind: str, keys: Sequence[str]) -> list[CacheEntry] | None:
        return [self.caches[kind][key] for key in keys] if kind in self.caches else None

    def _encode_unique_prompts(self, prompts: Sequence[str]) -> list[CacheEntry]:
        """Encode each distinct prompt once. The empty prompt that dropout produces is encoded once per run."""
        self._empty_prompt = self._empty_prompt or self.encode_prompts([""])
        unique_prompts = list(dict.fromkeys(filter(None, prompts)))
        entries = dict(
            zip(["", *unique_prompts], self._empty_prompt + self.encode_prompts(unique_prompts), strict=True)
        )
        return [entries[prompt] for prompt in prompts]

    def get_prompt_embeddings(self, prompts: Sequence[str], merge: bool = False) -> TextEmbeddings:
        """Return the stock pipeline's embeddings of `prompts`. `merge` merges identical padding into one token."""
        entries = self._read_cache("prompts", prompts) or self._encode_unique_prompts(prompts)
        return load_training_support(self.backbone.name).deserialize_texts(self.pipe, entries, self.text_length, merge)

    def get_caption_embeddings(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Return the embedding of each distinct object caption in `examples`."""
        captions = list(dict.fromkeys(item.caption for example in examples for item in example.items))
        entries = (self._read_cache("captions", captions) or self.encode_captions(captions)) if captions else []
        return {caption: entry["pooled"] for caption, entry in zip(captions, entries, strict=True)}

    def build_layout_batch(self, examples: Sequence[Example]) -> LayoutBatch:
        """Convert the objects of `examples` to tensors."""
        layouts = [example.to_layout() for example in examples]
        width = self.backbone.denoiser.get_shape(self.pipe.transformer).caption_width
        return LayoutBatch.from_layouts(
            layouts, self.get_caption_embeddings(examples), width, self.object_count_multiple
        )

    def fetch(self, example: Example) -> Tensor:
        """Return the cached latents of `example`, or its pixels if latents are not cached. Thread-safe."""
        if "latents" not in self.caches:
            return example.load_pixels()
        try:
            return self.caches["latents"][example.image_key]["latents"].clone()
        except KeyError:
            raise PoseAdapterError(f"{example.row.path} could not be read when the latents were cached.") from None

    def build_batch(self, examples: Sequence[Example], fetched: Sequence[Tensor], objective: ObjectiveConfig) -> Batch:
        """Build a CPU batch from `examples` of one size and `fetched`, the result of `fetch` for each."""
        if "latents" not in self.caches:
            fetched = [entry["latents"] for entry in self.encode_pixels(fetched)]
        latents = torch.stack(list(fetched))
        noise, sigma = zip(
            *(sample_noise(example.seed, latents.shape[1:], objective) for example in examples), strict=True
        )
        prompts = self.get_prompt_embeddings([example.prompt for example in examples], merge=True)
        return Batch(latents, torch.stack(noise), torch.stack(sigma), prompts, self.build_layout_batch(examples))

"""A bounded cache of text embeddings, shared by prompts, negative prompts and captions across calls."""

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from weakref import ref

import torch
from diffusers import ModelMixin
from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings

MAX_CACHE_BYTES = 2**30  # about 400 prompts of SD3.5 with T5, or 130 of klein, in bfloat16


class EmbeddingCache:
    """A least-recently-used cache in CPU memory. An entry is valid while the models that computed it are unchanged."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.max_bytes, self.byte_count = max_bytes, 0
        self._entries: OrderedDict[tuple[Hashable, Hashable], TextEmbeddings] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.max_bytes,)  # a copy starts empty, since the keys refer to the original's models

    def get_or_encode[Text: Hashable](
        self,
        texts: Sequence[Text],
        options: Hashable,
        models: Iterable[ModelMixin | None],
        device: torch.device,
        encode: Callable[[list[Text]], Sequence[TextEmbeddings]],
    ) -> list[TextEmbeddings]:
        """Return the single-row embedding of each of `texts` on `device`, calling `encode` for those not cached.

        `options` and `models` are everything else that determines an embedding.
        """
        uses_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        autocast_dtype = uses_autocast and torch.get_autocast_dtype(device.type)
        context = options, device, autocast_dtype, *(_get_model_state(model) for model in models if model is not None)
        embeddings, missing = {}, []
        for text in dict.fromkeys(texts):
            if (context, text) in self._entries:
                self._entries.move_to_end((context, text))
                embeddings[text] = self._entries[context, text].to(device)
            else:
                missing.append(text)
        # Rounding depends on the batch. A CPU gains little from batching, so its images repeat bit for bit instead.
        for batch in [[text] for text in missing] if device.type == "cpu" else [missing] * bool(missing):
            for text, embedding in zip(batch, encode(batch), strict=True):
                embeddings[text] = embedding
                if None not in context:
                    self._store((context, text), embedding)
        return [embeddings[text] for text in texts]

    def clear(self, keep: Container[Hashable] = ()) -> None:
        """Remove every embedding, except those of the texts in `keep`."""
        for key in [key for key in self._entries if key[1] not in keep]:
            self.byte_count -= self._entries.pop(key).tokens.nbytes

    def _store(self, key: tuple[Hashable, Hashable], embedding: TextEmbeddings) -> None:
        def copy_to_cpu(tensor: Tensor) -> Tensor:
            device = "meta" if tensor.is_meta else "cpu"  # FLOP counting has no values to copy
            return tensor.detach().to(device, copy=True)  # a view would keep its entire batch alive

        pooled = None if embedding.pooled is None else copy_to_cpu(embedding.pooled)
        self._entries[key] = TextEmbeddings(copy_to_cpu(embedding.tokens), pooled, None, embedding.repeats)
        self.byte_count += embedding.tokens.nbytes
        while self.byte_count > self.max_bytes:
            self.byte_count -= self._entries.popitem(last=False)[1].tokens.nbytes


def is_cacheable(model: ModelMixin) -> bool:
    """Return whether changes to `model` are detectable. Fusing a LoRA changes weights but not their version."""
    return "_hf_peft_config_loaded" not in vars(model) and not model.training


def _get_model_state(model: ModelMixin) -> Hashable | None:
    if not is_cacheable(model):
        return None
    version = sum(0 if weight.is_inference() else weight._version for weight in model.parameters())
    return ref(model), model.dtype, version

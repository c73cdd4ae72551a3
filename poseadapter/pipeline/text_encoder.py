"""Text encoding through the embedding cache."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from weakref import ref

from torch import Tensor

from poseadapter.backbones.limits import check_vocabulary
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.text_encoding import Prompts, TextEncoders, TextEncoding, TextOptions
from poseadapter.pipeline.embedding_cache import EmbeddingCache

type PromptRow = tuple[str, str, str]  # one prompt's text for the first, second and third encoder

# Bounds the activation memory of a text encoder. Offloaded encoders are loaded again for each batch.
_MAX_PROMPT_BATCH_SIZE = 64


@dataclass(frozen=True)
class CachedTextEncoder:
    """Encodes each distinct text once, with a family's `encoding` and a pipeline's `encoders`."""

    encoding: TextEncoding
    encoders: TextEncoders
    cache: EmbeddingCache = field(default_factory=EmbeddingCache)

    def encode_prompts(self, batches: Sequence[Prompts], options: TextOptions) -> list[list[TextEmbeddings]]:
        """Encode `batches` together, so that offloaded encoders are loaded once. Return the single rows of each."""

        def encode(rows: list[PromptRow]) -> list[TextEmbeddings]:
            self.encoding.warn_on_truncation(self.encoders, [row[0] for row in rows], "prompt", options)
            chunks = (
                Prompts(*zip(*chunk, strict=True)) for chunk in batched(rows, _MAX_PROMPT_BATCH_SIZE, strict=False)
            )
            return [
                row
                for chunk in chunks
                for row in self.encoding.encode_prompts(self.encoders, chunk, options).split_rows()
            ]

        rows = [
            row
            for batch in batches
            for row in zip(batch.texts, batch.texts_2 or batch.texts, batch.texts_3 or batch.texts, strict=True)
        ]
        embeddings = iter(self._get_or_encode(rows, ("prompt", options), encode))
        return [[next(embeddings) for _ in batch.texts] for batch in batches]

    def encode_regions(self, captions: Sequence[str], options: TextOptions) -> list[TextEmbeddings]:
        """Encode each of `captions` without its padding, for regional attention."""

        def encode(missing: list[str]) -> list[TextEmbeddings]:
            self._check_captions(missing, options)
            return self.encoding.encode_regions(self.encoders, missing, options)

        return self._get_or_encode(captions, ("region", options), encode)

    def encode_captions(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """Map each of `captions` to its vector for the adapter, on the CPU."""

        def encode(missing: list[str]) -> list[TextEmbeddings]:
            self._check_captions(missing)
            return TextEmbeddings(self.encoding.encode_captions(self.encoders, missing)[:, None]).split_rows()

        distinct = list(dict.fromkeys(captions))
        vectors = TextEmbeddings.stack(self._get_or_encode(distinct, "caption", encode)).tokens[:, 0].cpu()
        return dict(zip(distinct, vectors, strict=True))

    def _check_captions(self, captions: Sequence[str], options: TextOptions | None = None) -> None:
        check_vocabulary(captions, self.encoders.config.get("vocabulary"))
        self.encoding.warn_on_truncation(self.encoders, captions, "caption", options)

    def _get_or_encode[Text: Hashable](
        self, texts: Sequence[Text], options: Hashable, encode: Callable[[list[Text]], Sequence[TextEmbeddings]]
    ) -> list[TextEmbeddings]:
        components = {name: item for name, item in self.encoders.components.items() if item is not None}
        models = [model for name, model in components.items() if name.startswith("text_encoder")]
        tokenizer_states = tuple(
            (ref(tokenizer), len(tokenizer.added_tokens_decoder))
            for name, tokenizer in components.items()
            if name.startswith("tokenizer")
        )
        options = options, tokenizer_states, getattr(self.encoders, "tokenizer_max_length", None)
        return self.cache.get_or_encode(texts, options, models, self.encoders._execution_device, encode)

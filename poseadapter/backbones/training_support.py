"""What training requires of a model family."""

from collections.abc import Sequence
from typing import ClassVar

from diffusers import DiffusionPipeline
from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings


class TrainingSupport:
    """The LoRA targets, activation memory and prompt cache format of one family."""

    lora_targets: ClassVar[tuple[str, ...]]
    # The activations that a block saves for the backward pass, in multiples of its input: when it is frozen, and when
    # it or a LoRA trains. `benchmarks/training_memory.py` measures them on a CPU; CUDA's autocast adds about a tenth.
    saved_activations: ClassVar[tuple[float, float]] = 40, 70

    def trim_encoders(self, pipe: DiffusionPipeline) -> None:
        """Free the text encoder layers of `pipe` whose outputs prompt encoding never reads."""

    def serialize_text(self, pipe: DiffusionPipeline, row: TextEmbeddings) -> dict[str, Tensor]:
        """Return the cache entry of one encoded prompt, `row`."""
        return {"tokens": row.tokens[0]}

    def deserialize_texts(
        self, pipe: DiffusionPipeline, entries: Sequence[dict[str, Tensor]], max_sequence_length: int, merge: bool
    ) -> TextEmbeddings:
        """Restore a batch from cache `entries`, without running a model. `merge` merges its padding tokens."""
        return TextEmbeddings.stack([TextEmbeddings(entry["tokens"][None]) for entry in entries])

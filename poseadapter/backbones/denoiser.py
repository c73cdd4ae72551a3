"""How to call a family's transformer.

Every family has the same convention. Latents are (B, C, h, w), normalised as its transformer takes them. The noise
level `sigma` runs from 1 (pure noise) to 0, and the velocity is noise minus data.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from diffusers import ModelMixin
from torch import Tensor

from poseadapter.attention.installation import (
    InjectionPoint,
    get_original_processor,
    install_layout_attention,
    restore_stock_attention,
)
from poseadapter.attention.processor import BlockConditioning, LayoutAttnProcessor
from poseadapter.attention.sparse import MaskRule, SparseMask, uses_key_bias
from poseadapter.attention.streams import BlockControl, Control
from poseadapter.backbones.latents import Grid, ReferenceTokens
from poseadapter.backbones.patching import AttributePatch
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.errors import PoseAdapterError

type ForwardArguments = dict[str, Any]  # keyword arguments of a transformer's `forward`
# Returns the mask of a block, given its `mask_rule` and `is_text_only`, or None if it needs no mask.
type AttentionMasks = Callable[[MaskRule, bool], SparseMask | None]


class AdapterShape(NamedTuple):
    """The dimensions of a transformer that an adapter must match."""

    blocks: int
    heads: int
    head_size: int
    caption_width: int


@dataclass(frozen=True)
class PassConditioning:
    """Every input of one forward pass, except the noisy latents and their noise level."""

    text: TextEmbeddings
    control: Control | None = None
    first_row: int = 0  # the first batch row that `control` applies to
    masks: AttentionMasks | None = None
    references: ReferenceTokens | None = None


class Denoiser(ABC):
    """The transformer of one family. It is stateless, so each method takes the `transformer`."""

    processor_class: ClassVar[type[LayoutAttnProcessor]]
    text_argument: ClassVar[str] = "encoder_hidden_states"  # the parameter of `forward` that holds the text
    text_first: ClassVar[bool] = False  # whether text tokens precede image tokens in joint attention
    # If set, batch rows may differ in length, and the transformer pads the image and the text to this multiple.
    row_padding: ClassVar[int | None] = None

    @abstractmethod
    def get_shape(self, transformer: ModelMixin) -> AdapterShape:
        """Return the dimensions that an adapter for `transformer` must have."""

    @abstractmethod
    def list_injection_points(self, transformer: ModelMixin) -> list[InjectionPoint]:
        """List the joint image-text blocks in order, followed by any text-only blocks."""

    @abstractmethod
    def get_patch_size(self, transformer: ModelMixin) -> int:
        """Return the number of latent cells along one side of an image token."""

    def get_latent_channels(self, transformer: ModelMixin) -> int:
        """Return the channel count C of the latents."""
        return transformer.config.in_channels

    @abstractmethod
    def predict_velocity(
        self, transformer: ModelMixin, x_t: Tensor, sigma: Tensor, conditioning: PassConditioning, **options: Any
    ) -> Tensor:
        """Predict the velocity at `x_t`, whose rows have the (B,) noise levels `sigma`.

        `options` are further arguments of the transformer. Implementations pass them through `prepare_arguments`.
        """

    @abstractmethod
    def build_text_arguments(self, text: TextEmbeddings) -> ForwardArguments:
        """Return the arguments of the transformer that hold `text`."""

    @abstractmethod
    def parse_arguments(self, transformer: ModelMixin, arguments: ForwardArguments) -> tuple[TextEmbeddings, Grid, int]:
        """Return the text, the token grid and the reference token count in a stock pipeline's `arguments`."""

    def replace_text(self, arguments: ForwardArguments, text: TextEmbeddings) -> ForwardArguments:
        """Return a stock pipeline's `arguments` with `text`, which may be longer, in place of their own."""
        return arguments | self.build_text_arguments(text)

    def merge_padding_tokens(self, transformer: ModelMixin, text: TextEmbeddings) -> TextEmbeddings:
        """Merge identical trailing padding tokens of `text` into one token weighted by their count."""
        return text

    def create_pass_patches(self, transformer: ModelMixin, branch_count: int, grid: Grid) -> list[AttributePatch]:
        """Create patches that skip redundant work in passes with one text and `branch_count` copies of the latents."""
        return []

    def prepare_arguments(
        self, transformer: ModelMixin, conditioning: PassConditioning, options: Mapping[str, Any]
    ) -> ForwardArguments:
        """Return the transformer's text and layout arguments for `conditioning`, merged with `options`."""
        return self.add_layout(transformer, conditioning, {**options, **self.build_text_arguments(conditioning.text)})

    def add_layout(
        self, transformer: ModelMixin, conditioning: PassConditioning, arguments: ForwardArguments
    ) -> ForwardArguments:
        """Add the control and masks of `conditioning` to `arguments`, and install the processors that read them.

        The processors stay installed, since gradient checkpointing needs them in the backward pass. Within
        `restore_stock_attention` they are removed on exit.
        """
        points = self.install_layout_attention(transformer)
        control, masks = conditioning.control, conditioning.masks
        if masks is not None and uses_key_bias(conditioning.text.tokens.device):
            _check_backend_supports_masks(points)
        rows = conditioning.first_row, conditioning.first_row + (control.batch_size if control else 0)
        blocks = []
        for index, point in enumerate(points):
            start = conditioning.text.tokens.shape[1] if point.follows_text else 0
            block_control = BlockControl() if control is None or point.is_text_only else control.blocks[index]
            mask = None if masks is None else masks(point.mask_rule, point.is_text_only)
            image_tokens = start, start + (control.image_token_count if control else 0)
            blocks.append(BlockConditioning(block_control, mask, rows, image_tokens))
        attention_kwargs = (arguments.get("joint_attention_kwargs") or {}) | {"layout": tuple(blocks)}
        return arguments | {"joint_attention_kwargs": attention_kwargs}

    def install_layout_attention(self, transformer: ModelMixin) -> list[InjectionPoint]:
        """Install `processor_class` on `transformer` if it is missing, and return the injection points."""
        points = self.list_injection_points(transformer)
        install_layout_attention(transformer, points, self.processor_class)
        return points

    def restore_stock_attention(self, transformer: ModelMixin) -> AbstractContextManager[None]:
        """Return a context that leaves `transformer` with the processors and hooks that it had on entry."""
        return restore_stock_attention(transformer, self.list_injection_points(transformer))


def _check_backend_supports_masks(points: Sequence[InjectionPoint]) -> None:
    for point in points:
        processor = get_original_processor(point.attentions[0])
        backend = str(getattr(processor, "_attention_backend", None) or "native").lower()
        if "native" not in backend or "flash" in backend:
            raise PoseAdapterError(
                f"Regional attention requires an attention backend that accepts a mask, but {type(processor).__name__} "
                f"uses {backend}. Use the native backend."
            )

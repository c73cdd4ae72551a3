"""Encoded layouts, and the conditioning of a forward pass that applies them to some batch rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from torch import Tensor

from poseadapter.attention.streams import Control
from poseadapter.backbones.denoiser import Denoiser, PassConditioning
from poseadapter.backbones.latents import Grid, ReferenceTokens
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.layout import Layout
from poseadapter.model.regions import (
    MASKED_GROUP,
    SHARED_GROUP,
    GroupedText,
    append_region_captions,
    compute_attention_masks,
)


@dataclass(frozen=True)
class LayoutConditioning:
    """The adapter's output and the regional caption embeddings, with one batch row per layout."""

    layouts: Sequence[Layout]
    grid: Grid
    control: Control | None = None
    region_captions: Sequence[Sequence[TextEmbeddings]] | None = None  # for each layout, one per object
    caption_multiple: int = 1  # the multiple to which a row's caption tokens are padded
    instruction_lengths: Sequence[int] | None = None  # for each layout, the leading prompt tokens that all attend to

    @property
    def is_active(self) -> bool:
        """Whether the layouts change a forward pass."""
        return self.control is not None or self.region_captions is not None

    def build_pass(
        self,
        denoiser: Denoiser,
        texts: Sequence[TextEmbeddings],
        first_row: int | None,
        reference_groups: Sequence[Tensor] = (),
        references: ReferenceTokens | None = None,
    ) -> PassConditioning:
        """Build the conditioning of a forward pass with one of `texts` in each row.

        The layouts apply from `first_row`, or to no row if it is None. `reference_groups` holds the attention groups of
        the reference tokens, and is repeated over the rows: `SHARED_GROUP`, `MASKED_GROUP`, or n for the photo of the
        nth object. A row without regions attends to every unmasked reference.
        """
        references_by_row = cycle(reference_groups or [None])
        rows = [GroupedText(text, reference_groups=next(references_by_row)) for text in texts]
        for index, row in enumerate(rows):
            if (
                first_row is not None
                and self.region_captions is not None
                and 0 <= index - first_row < len(self.layouts)
            ):
                rows[index] = self._add_regions(row, index - first_row)
            elif (groups := row.reference_groups) is not None:
                rows[index] = row._replace(reference_groups=groups.where(groups == MASKED_GROUP, SHARED_GROUP))
        text = TextEmbeddings.stack([row.text for row in rows])
        masks = compute_attention_masks(denoiser, rows, text, self.grid[0] * self.grid[1], text.tokens.dtype)
        return PassConditioning(text, None if first_row is None else self.control, first_row or 0, masks, references)

    def _add_regions(self, row: GroupedText, layout_index: int) -> GroupedText:
        """Append the captions of layout `layout_index` to `row`, and assign every token to its group."""
        assert self.region_captions is not None
        layout, captions = self.layouts[layout_index], self.region_captions[layout_index]
        grouped = append_region_captions(row.text, layout, captions, self.grid, self.caption_multiple)
        if self.instruction_lengths is not None and grouped.text_groups is not None:
            grouped.text_groups[: min(self.instruction_lengths[layout_index], row.text.tokens.shape[1])] = SHARED_GROUP
        if (groups := row.reference_groups) is not None:
            for number, item in enumerate(layout.objects, 1):
                if not item.box:  # its caption is in group 0
                    groups = groups.masked_fill(groups == number, 0)
        return grouped._replace(reference_groups=groups)

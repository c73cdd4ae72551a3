"""Regional attention: only the image tokens in an object's box attend to its caption.

Every token belongs to a group. Group 0 holds the prompt and the image tokens outside the boxes, and group n holds the
caption, the box and the reference photo of object n. A token attends to its own group and to `SHARED_GROUP`, and image
tokens also attend to each other. Under `MaskRule.CAPTIONS_AND_BOXES`, two boxes exchange information only through
the tokens outside them. Shared tokens attend to what the image tokens of group 0 do.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poseadapter.attention.sparse import MaskRule, SparseMask
from poseadapter.backbones.denoiser import AttentionMasks, Denoiser
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.layout import Layout
from poseadapter.model.masks import compute_box_coverage

MASKED_GROUP = -1  # the group of padding tokens
SHARED_GROUP = -2  # the group that every token attends to: an instruction, the guide and the user's reference images


class GroupedText(NamedTuple):
    """The text of one image, and the group of each token. None means that every token is in group 0."""

    text: TextEmbeddings
    text_groups: Tensor | None = None  # (T,)
    image_groups: Tensor | None = None  # (L,)
    reference_groups: Tensor | None = None  # (R,)


def assign_token_groups(layout: Layout, grid: Grid) -> Tensor:
    """Return the (L,) group of each image token. Where boxes overlap, the nearer object has the token."""
    groups = torch.zeros(grid[0] * grid[1], dtype=torch.long)
    boxes = {index + 1: box for index in layout.far_to_near() if (box := layout.objects[index].box)}
    if not boxes:
        return groups
    corners = torch.tensor([list(boxes.values())])
    half_cell = 0.5 / torch.tensor([grid[1], grid[0]])
    centers = (corners[..., :2] + corners[..., 2:]) / 2
    inset = torch.minimum(corners[..., :2] + half_cell, centers), torch.maximum(corners[..., 2:] - half_cell, centers)
    touches, contains_center = (compute_box_coverage(box, grid)[0].T for box in (corners, torch.cat(inset, dim=-1)))
    for coverage in touches, contains_center:  # a box that contains a token's centre beats a nearer one that touches it
        for group, is_inside in zip(boxes, coverage, strict=True):
            groups[is_inside] = group
    return groups


def append_region_captions(
    prompt: TextEmbeddings, layout: Layout, captions: Sequence[TextEmbeddings], grid: Grid, multiple: int = 1
) -> GroupedText:
    """Append the encoded `captions` of `layout` to the single row `prompt`, padded to a `multiple` of tokens.

    An object with no box shares the prompt's group.
    """
    groups = [0, *(number if item.box else 0 for number, item in enumerate(layout.objects, 1))]
    if padding_length := -sum(caption.tokens.shape[1] for caption in captions) % multiple:
        groups.append(MASKED_GROUP)
        captions = [*captions, TextEmbeddings(prompt.tokens[:, :1].expand(-1, padding_length, -1))]
    lengths = [text.tokens.shape[1] for text in (prompt, *captions)]
    text_groups = torch.tensor(groups).repeat_interleave(torch.tensor(lengths))
    return GroupedText(prompt.concatenate(captions), text_groups, assign_token_groups(layout, grid))


def compute_attention_masks(
    denoiser: Denoiser, rows: Sequence[GroupedText], text: TextEmbeddings, image_token_count: int, dtype: torch.dtype
) -> AttentionMasks | None:
    """Compute the masks of `rows`, whose stacked embeddings are `text`. Return None if stock attention is correct.

    `image_token_count` excludes reference tokens. The masks are computed on the host, once for each rule in use.
    """
    has_regions = any(row.image_groups is not None for row in rows)
    has_padding = (text.lengths is not None and not denoiser.row_padding) or any(
        row.reference_groups is not None and MASKED_GROUP in row.reference_groups for row in rows
    )
    if not has_regions and not has_padding and text.repeats is None:
        return None
    device, multiple = text.tokens.device, denoiser.row_padding or 1
    images = _tabulate_tokens([(row.image_groups, np.ones(image_token_count)) for row in rows], True, multiple)
    texts = _tabulate_tokens([(row.text_groups, row.text.get_repeats()[0]) for row in rows], False, multiple)
    tables = [images]
    if references := [row.reference_groups for row in rows if row.reference_groups is not None]:
        tables.append(_tabulate_tokens([(groups, np.ones(len(groups))) for groups in references], False))
    joint = np.concatenate([texts, *tables] if denoiser.text_first else [*tables, texts], axis=2)

    @cache
    def get_mask(rule: MaskRule, is_text_only: bool) -> SparseMask | None:
        query_classes, key_counts = _classify_queries(
            texts if is_text_only else joint, rule if has_regions else MaskRule.PADDING
        )
        is_unmasked = (key_counts == 1).all()
        return None if is_unmasked else SparseMask.from_counts(query_classes, key_counts, device, dtype)

    return get_mask


def _tabulate_tokens(rows: Sequence[tuple[Tensor | None, np.ndarray]], is_image: bool, multiple: int = 1) -> np.ndarray:
    """Return (3, B, S): each token's group, whether it is an image token, and the count that it represents.

    `rows` holds the groups and the counts of each row. The transformer pads each row to `multiple` with tokens that it
    attends to, and pads the batch with tokens that it masks.
    """
    lengths = [len(counts) + -len(counts) % multiple for _, counts in rows]
    table = np.zeros((3, len(rows), max(lengths)), dtype=np.int32)
    table[1], table[2] = is_image, 1
    for index, (groups, counts) in enumerate(rows):
        table[0, index, : len(counts)] = 0 if groups is None else groups.numpy()
        table[0, index, lengths[index] :] = MASKED_GROUP
        table[2, index, : len(counts)] = counts
    return table


def _classify_queries(tokens: np.ndarray, rule: MaskRule) -> tuple[np.ndarray, np.ndarray]:
    """Return the arguments of `SparseMask.from_counts` for the (3, B, S) table `tokens`.

    Class 2n holds the text and photo tokens of group n, and class 2n + 1 its image tokens.
    """
    groups, is_image, counts = tokens
    counts = np.where(groups == MASKED_GROUP, 0, counts)
    if rule is MaskRule.PADDING:
        return np.zeros_like(groups), counts[:, None]
    query_classes = 2 * groups.clip(min=0) + (is_image | (groups == SHARED_GROUP))
    query_groups, is_image_query = np.divmod(np.arange(query_classes.max() + 1)[:, None], 2)
    key_groups, is_image_pair = groups[:, None], (is_image_query & is_image[:, None]) == 1
    if rule is MaskRule.CAPTIONS_AND_BOXES:
        is_image_pair &= (query_groups == 0) | (key_groups == 0)
    is_allowed = (key_groups == query_groups) | (key_groups == SHARED_GROUP) | is_image_pair
    return query_classes, is_allowed * counts[:, None]

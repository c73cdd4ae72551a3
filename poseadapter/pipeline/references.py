"""Reference images of an editing model: the user's own, the guide, and the objects' photos."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from poseadapter.backbones.latents import ReferenceTokens
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image
from poseadapter.model.regions import MASKED_GROUP, SHARED_GROUP
from poseadapter.pipeline.autoencoding import ImageCodec
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.instructions import get_guide_number, get_photo_numbers
from poseadapter.rendering.guide import render_clay


class ReferenceConditioning(NamedTuple):
    """Reference tokens, and the attention group of each token for each image."""

    tokens: ReferenceTokens
    groups: Sequence[Tensor]  # (R,) for each image; see `LayoutConditioning.build_pass`


class _Reference(NamedTuple):
    number: int  # from 1, as the instruction names it
    latents: Tensor  # (1, C, h, w)
    group: int
    is_guide: bool = False


def encode_references(
    codec: ImageCodec, config: SamplingConfig
) -> tuple[ReferenceConditioning | None, ReferenceConditioning | None]:
    """Encode the references of each image of `config`. Return them with the guide, and without it."""
    mode, cache = config.control, dict[Hashable, Tensor]()

    def encode(key: Hashable, load: Callable[[], Image]) -> Tensor:
        if key not in cache:
            cache[key] = codec.encode_reference(load())
        return cache[key]

    def check_image(image: Image, name: str) -> Image:
        try:
            return codec.image_processor.check_image_input(image)
        except ValueError as error:
            raise PoseAdapterError(f"{name}: {error}") from None

    rows = []
    for image_index, layout in enumerate(config.image_layouts):
        row = [
            _Reference(number, encode(id(image), partial(check_image, image, "image")), SHARED_GROUP)
            for number, image in enumerate(config.reference_images, 1)
        ]
        if (number := get_guide_number(mode, layout)) is not None:
            if mode.has_guide_image:
                guide = config.guide_images[image_index]
                latents = encode(id(guide), partial(guide.resize, config.size, Resampling.LANCZOS))
            else:
                latents = encode(id(layout), partial(render_clay, layout, config.size, mode.is_toy_model))
            row.append(_Reference(number, latents, SHARED_GROUP, is_guide=True))
        for index, number in get_photo_numbers(mode, layout).items():
            photo = layout.objects[index].image
            assert photo is not None
            latents = encode(photo.file, lambda file=photo.file: check_image(open_image(file), file))  # type: ignore[misc]
            row.append(_Reference(number, latents, index + 1))
        rows.append(row)
    without_guide = [[reference for reference in row if not reference.is_guide] for row in rows]
    return _collate(codec, rows), _collate(codec, without_guide)


def _collate(codec: ImageCodec, rows: Sequence[Sequence[_Reference]]) -> ReferenceConditioning | None:
    """Batch the references of `rows`. The rows share their position ids, so each masks the slots that it lacks."""
    by_slot = [{(reference.number, reference.latents.shape): reference for reference in row} for row in rows]
    tokens, positions, groups = [], [], []
    for slot in sorted({slot for row in by_slot for slot in row}):
        padding = torch.zeros_like(next(row[slot].latents for row in by_slot if slot in row))
        latents = torch.cat([row[slot].latents if slot in row else padding for row in by_slot])
        slot_tokens, slot_positions = codec.latent_format.to_reference_tokens(latents, slot[0])
        tokens.append(slot_tokens)
        positions.append(slot_positions)
        slot_groups = torch.tensor([row[slot].group if slot in row else MASKED_GROUP for row in by_slot])
        groups.append(slot_groups[:, None].expand(-1, len(slot_positions)))
    if not tokens:
        return None
    return ReferenceConditioning(
        ReferenceTokens(torch.cat(tokens, 1), torch.cat(positions)), list(torch.cat(groups, 1))
    )

"""Training examples: a row after cropping, flipping and the modality dropout of section 3.4."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poseadapter.io.images import open_image
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box
from poseadapter.training import transforms
from poseadapter.training.config import DataConfig, DropoutConfig
from poseadapter.training.rows import Row

_NO_ANGLES = {"azimuth": None, "polar": 0.0, "rotation": 0.0}


class Example(NamedTuple):
    """A cropped and optionally flipped view of a row's image, with its conditions and noise seed."""

    row: Row
    window: Box
    flip: bool
    prompt: str
    items: tuple[LayoutObject, ...]
    seed: int = 0

    @property
    def image_key(self) -> str:
        """The cache key of the pixels: content hash, crop window, size and flip."""
        return f"{self.row.content_hash} {self.window} {self.row.size} {self.flip}"

    def load_pixels(self) -> Tensor:
        """Load the transformed image as a (3, H, W) uint8 tensor."""
        image = transforms.transform_image(open_image(self.row.path), self.window, self.row.size, self.flip)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def to_layout(self) -> Layout:
        """Return the conditions as a layout. Validation is skipped, since a dropped caption is the empty string."""
        width, height = self.row.size
        return Layout.model_construct(prompt=self.prompt, objects=list(self.items), width=width, height=height)


def make_view(row: Row, flip: bool = False, window: Box | None = None) -> Example:
    """Return `row` cropped to `window` (default: `row.window`) and mirrored if `flip`, without dropout."""
    window = window or row.window
    items = tuple(transforms.move_item(item, window, flip) for item in row.items)
    return Example(row, window, flip, transforms.swap_side_words(row.prompt) if flip else row.prompt, items)


def iter_views(rows: Iterable[Row]) -> Iterator[Example]:
    """Yield every view of `rows` that `sample_example` can return, ignoring dropout and random crops."""
    for row in rows:
        yield make_view(row)
        if row.may_flip:
            yield make_view(row, flip=True)


def sample_example(row: Row, data: DataConfig, dropout: DropoutConfig, rng: np.random.Generator) -> Example:
    """Sample a view of `row` and apply `dropout`. Dropped text is "", the default negative prompt."""
    seed = int(rng.integers(2**63))
    objects = row.items
    flip_draw, everything_draw, prompt_draw, captions_draw, layout_draw, *object_draws = rng.random(
        5 + 2 * len(objects)
    ).tolist()
    window = row.window
    if data.random_crop < 1:
        window = transforms.sample_crop_window(
            window, [item.box for item in objects if item.box], data.random_crop, rng
        )
    view = make_view(row, row.may_flip and flip_draw < 0.5, window)
    if everything_draw < dropout.everything:
        return view._replace(prompt="", items=(), seed=seed)
    items = tuple(
        item.model_copy(
            update=({"caption": ""} if captions_draw < dropout.captions else {})
            | ({"box": None} if box_draw < dropout.box else {})
            | (_NO_ANGLES if angles_draw < dropout.angles else {})
        )
        for item, box_draw, angles_draw in zip(view.items, object_draws[::2], object_draws[1::2], strict=True)
    )
    return view._replace(
        prompt="" if prompt_draw < dropout.prompt else view.prompt,
        items=() if layout_draw < dropout.layout else items,
        seed=seed,
    )

"""Layouts as padded tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_rotation_matrix


@dataclass
class LayoutBatch:
    """B layouts, padded to N objects each. Geometry is float32 whatever the model's dtype."""

    captions: Tensor  # (B, N, C) the text encoder's vector for each caption
    boxes: Tensor  # (B, N, 4) fractions; ignored where `has_box` is false
    angles: Tensor  # (B, N, 3) degrees; ignored where `has_angles` is false
    rotations: Tensor  # (B, N, 3, 3) the angles as object-to-view matrices
    nearness: Tensor  # (B, N) each object's index in `Layout.far_to_near`
    present: Tensor  # (B, N) bool; false for padding
    has_box: Tensor  # (B, N) bool
    has_angles: Tensor  # (B, N) bool

    @classmethod
    def from_layouts(
        cls, layouts: Sequence[Layout], embeddings: Mapping[str, Tensor], width: int, multiple: int = 1
    ) -> Self:
        """Collate `layouts` on the CPU, padding N to a multiple of `multiple`.

        `embeddings` maps each caption to a vector of size `width`.
        """
        max_objects = max(1, *(len(layout.objects) for layout in layouts))
        padded_count = -(-max_objects // multiple) * multiple
        rows = [[*layout.objects, *[None] * (padded_count - len(layout.objects))] for layout in layouts]
        present = torch.tensor([[item is not None for item in row] for row in rows])
        captions = torch.zeros(len(rows), padded_count, width)
        if vectors := [embeddings[item.caption] for layout in layouts for item in layout.objects]:
            captions[present] = torch.stack(vectors).to(captions)
        angles = [[(item and item.angles) or (0.0, 0.0, 0.0) for item in row] for row in rows]
        orders = [[*layout.far_to_near(), *range(len(layout.objects), padded_count)] for layout in layouts]
        return cls(
            captions=captions,
            boxes=torch.tensor([[(item and item.box) or (0.0, 0.0, 1.0, 1.0) for item in row] for row in rows]),
            angles=torch.tensor(angles),
            rotations=torch.from_numpy(
                np.array([[compute_rotation_matrix(*item_angles) for item_angles in row] for row in angles])
            ).float(),
            nearness=torch.tensor(orders).argsort(),
            present=present,
            has_box=torch.tensor([[bool(item and item.box) for item in row] for row in rows]),
            has_angles=torch.tensor([[bool(item and item.angles) for item in row] for row in rows]),
        )

    def to(self, device: torch.device | str) -> Self:
        """Return a copy of the batch on `device`."""
        return type(self)(**{name: tensor.to(device) for name, tensor in vars(self).items()})

"""The adapter, which computes the keys and values that `poseadapter.attention` injects.

Shapes use one legend: B images, N objects, M adapter tokens, L image tokens, D token width, C caption width,
H attention heads, d head size, and F field width.

- `batch`: layouts as tensors
- `encoder`: object tokens (equation 1), and their part tokens
- `scene`: scene tokens (section 3.2)
- `masks`: the layout mask (equation 2)
- `field`: the pose field, which is beyond the paper
- `adapter`: all the weights, and the keys and values of equations 4 and 5
- `regions`: regional attention, which needs no adapter
- `maps`: each object's attention maps
- `transfer`: initialising a changed architecture from an adapter's weights
"""

from poseadapter.model.adapter import PoseAdapterModel
from poseadapter.model.batch import LayoutBatch
from poseadapter.model.maps import attention_maps
from poseadapter.model.masks import compute_box_coverage

__all__ = [
    "LayoutBatch",
    "PoseAdapterModel",
    "attention_maps",
    "compute_box_coverage",
]

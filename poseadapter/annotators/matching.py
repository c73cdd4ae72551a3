"""One-to-one matching of target objects to detections."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from poseadapter.annotators.interfaces import Detection
from poseadapter.layout.geometry import Box, compute_box_iou

# Small enough that a detection's score only breaks ties in IoU.
_SCORE_WEIGHT = 1e-6


def match_detections(
    targets: Sequence[tuple[str, Box | None]],
    detections: Sequence[Detection],
    min_iou: float = 0.0,
) -> list[Detection | None]:
    """Assign each (label, box) in `targets` a distinct detection with that label, or None.

    The assignment maximises the total IoU. With `min_iou` 0, a non-overlapping detection still matches. A target
    without a box gets the highest-scoring unassigned detection. A box reported under several labels is one detection.
    """
    columns = {box: column for column, box in enumerate(dict.fromkeys(d.box for d in detections))}
    weights = np.zeros((len(targets), len(columns)))
    candidates = {}
    for row, (label, box) in enumerate(targets):
        for detection in detections:
            iou = 0.0 if box is None else compute_box_iou(box, detection.box)
            if detection.label == label and (box is None or iou >= min_iou):
                candidates[row, columns[detection.box]] = detection
                weights[row, columns[detection.box]] = iou + _SCORE_WEIGHT * (1 + detection.score)
    assignment = dict(zip(*linear_sum_assignment(weights, maximize=True), strict=True))
    return [candidates.get((row, assignment.get(row, -1))) for row in range(len(targets))]

"""Scene fitting from pixels alone, exposed as a detector and an orientation estimator."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy import ndimage

from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.rendered.fitting import FitTarget, Toy, refine_toy, search_toy
from poseadapter.evaluation.rendered.segmentation import (
    IMAGE_SIZE,
    Mask,
    Segmentation,
    compute_bounding_box,
    segment_image,
)
from poseadapter.layout.geometry import Box, compute_box_iou
from poseadapter.rendering.palette import KINDS, parse_caption

MAX_TOYS = 12
REFIT_SCORE_THRESHOLD = 0.97  # Below this score, the search is repeated after the neighbours are fitted.


class ToyJudge:
    """A `Detector` and an `OrientationEstimator` for rendered toys.

    Labels only filter the fitted toys, so a red duck is never detected as "a red truck".
    """

    name = "rendered-toys-v1"

    def __init__(self, threshold: float = 0.6) -> None:
        self.threshold = threshold

    def check_labels(self, labels: Iterable[str]) -> None:
        """Raise if one of `labels` contains no toy kind."""
        for label in labels:
            if parse_caption(label)[1] is None:
                raise PoseAdapterError(
                    f"The evaluator of rendered scenes cannot detect {label!r}. Expected one of: {', '.join(KINDS)}. "
                    "For anything else, use --judge photo."
                )

    def toys(self, image: Image.Image) -> list[Toy]:
        """Return the toys in `image` whose score is at least `threshold`, by descending score."""
        return [toy for toy in fit_scene(image) if toy.score >= self.threshold]

    def detect(self, images: Sequence[Image.Image], labels: Sequence[Sequence[str]]) -> list[list[Detection]]:
        """Return the toys in each image that match a label's kind and, if it specifies one, its colour."""
        return [
            [
                Detection(label, toy.box, toy.score)
                for toy in self.toys(image)
                for label in dict.fromkeys(names)
                if toy.matches_caption(label)
            ]
            for image, names in zip(images, labels, strict=True)
        ]

    def estimate(
        self, images: Sequence[Image.Image], detections: Sequence[Sequence[Detection]]
    ) -> list[list[Orientation]]:
        """Return the angles of the toy in each detection's box, with confidence 0 if there is none."""

        def get_orientation(toys: list[Toy], detection: Detection) -> Orientation:
            toy = find_toy_in_box(toys, detection.box)
            return Orientation(*toy.angles, toy.score) if toy else Orientation(0.0, 0.0, 0.0, 0.0)

        return [
            [get_orientation(self.toys(image), detection) for detection in group]
            for image, group in zip(images, detections, strict=True)
        ]


def find_toy_in_box(toys: Sequence[Toy], box: Box, min_iou: float = 0.3) -> Toy | None:
    """Return the toy with the highest IoU with `box`, or None if none reaches `min_iou`."""
    return max(
        (t for t in toys if compute_box_iou(t.box, box) >= min_iou),
        key=lambda t: compute_box_iou(t.box, box),
        default=None,
    )


def fit_scene(image: Image.Image) -> tuple[Toy, ...]:
    """Fit toys to the patches of `image`, by descending score. Adjacent toys of one colour are fitted as one."""
    return _fit_pixels(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC).tobytes())


@lru_cache(maxsize=64)  # `detect` and `estimate` share one fit.
def _fit_pixels(pixel_bytes: bytes) -> tuple[Toy, ...]:
    segmentation = segment_image(
        np.frombuffer(pixel_bytes, np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE, 3).astype(np.float32)
    )
    toys: list[Toy] = []
    object_masks: list[Mask] = []
    pending_patches = list(segmentation.patches)
    while pending_patches and len(toys) < MAX_TOYS:
        patch = pending_patches.pop(0)
        # Occlusion can split one toy into several patches.
        related_patches = [
            other for other in pending_patches if (other.colour, other.cluster) == (patch.colour, patch.cluster)
        ]
        merged_mask = np.any([patch.mask, *(other.mask for other in related_patches)], axis=0)
        ignore_mask = np.any(list(segmentation.colour_masks.values()), axis=0) & ~merged_mask
        target = FitTarget(segmentation, patch.colour, merged_mask, ignore_mask)
        toy = search_toy(
            target, list(dict.fromkeys([compute_bounding_box(patch.mask), compute_bounding_box(merged_mask)]))
        )
        silhouette = toy.render_mask()
        covered_patches = [other for other in related_patches if silhouette[other.mask].mean() > 0.3]
        pending_patches = [other for other in pending_patches if other not in covered_patches]
        toys.append(toy)
        object_masks.append(np.any([patch.mask, *(other.mask for other in covered_patches)], axis=0))
    for index in sorted(range(len(toys)), key=lambda index: -toys[index].score):
        toys[index] = _refit_with_occlusion(
            segmentation, toys[index], object_masks[index], toys[:index] + toys[index + 1 :]
        )
    return tuple(sorted(toys, key=lambda toy: -toy.score))


def _refit_with_occlusion(segmentation: Segmentation, toy: Toy, object_mask: Mask, other_toys: list[Toy]) -> Toy:
    """Refit `toy`, using the silhouettes of `other_toys` to assign the light and dark accent pixels."""
    if not any(compute_box_iou(toy.box, other.box) for other in other_toys):
        return toy
    body_mask = segmentation.body_masks[toy.colour] & object_mask
    ignore_mask = np.any([other.render_mask() for other in other_toys], axis=0)
    ignore_mask |= np.any(list(segmentation.body_masks.values()), axis=0)
    ignore_mask = ndimage.binary_dilation(ignore_mask & ~body_mask) & ~body_mask
    target = FitTarget(segmentation, toy.colour, object_mask | toy.render_mask(), ignore_mask)
    toy = refine_toy(target, toy, iterations=3)
    if toy.score < REFIT_SCORE_THRESHOLD:
        return min(
            toy,
            search_toy(
                target, [toy.box, compute_bounding_box(body_mask), compute_bounding_box(object_mask & ~ignore_mask)]
            ),
            key=lambda toy: toy.error,
        )
    return toy

"""Fitting of a toy's kind, box and angles to an image region by minimising the rendering error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from poseadapter.evaluation.rendered.segmentation import IMAGE_SIZE, Mask, Pixels, Segmentation
from poseadapter.evaluation.rendered.templates import (
    BOX_IN_WINDOW,
    COARSE_SIZE,
    FINE_SIZE,
    MARGIN,
    POSES,
    render_sprite,
    render_templates,
)
from poseadapter.layout.geometry import Angles, Box, compute_box_area, subtract_angles, wrap_azimuth
from poseadapter.rendering.palette import parse_caption
from poseadapter.rendering.renderer import ProxyView

MIN_SIDE = 0.08
MAX_CANDIDATES = 4  # distinct candidates refined per patch
MAX_CANDIDATE_ERROR_RATIO = 2.0  # relative to the lowest candidate error
FINITE_DIFFERENCE_STEP = 5.0  # degrees
_PADDING = round(IMAGE_SIZE * MARGIN) + 1
_BOX_OFFSETS = [step * side for side in np.diag([-1, -1, 1, 1]) for step in (-0.12, 0.12, 0.3)]


@dataclass(frozen=True)
class Toy:
    """A detected toy. `box` is amodal: it includes occluded parts.

    `error` is the squared residual after rendering it. `score` is the fraction of the error that rendering it removes.
    """

    colour: str
    kind: str
    box: Box
    angles: Angles
    error: float = np.inf
    score: float = 0.0

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.kind}"

    def matches_caption(self, caption: str) -> bool:
        """Return whether the toy has the kind in `caption` and, if one is specified, the colour."""
        return parse_caption(caption) in ((self.colour, self.kind), (None, self.kind))

    def render_mask(self) -> Mask:
        """Render the amodal silhouette."""
        return ProxyView(self.kind, self.angles).render_silhouette(self.box, IMAGE_SIZE)


class FitTarget:
    """The pixels to fit with one toy of `colour`: the image without the other toys' pixels in `ignore_mask`."""

    def __init__(self, segmentation: Segmentation, colour: str, object_mask: Mask, ignore_mask: Mask) -> None:
        self.colour = colour
        self.background_colour = segmentation.background[np.nonzero(object_mask)[0], 0].mean(axis=0)
        # The weight is stored in the alpha channel, so that one resize pools colours and weights together.
        layers = np.dstack([segmentation.pixels, np.full((IMAGE_SIZE, IMAGE_SIZE), 255)]) * ~ignore_mask[..., None]
        padded = np.pad(layers.astype(np.uint8), ((_PADDING, _PADDING), (_PADDING, _PADDING), (0, 0)))
        self.image = Image.frombytes("RGBa", padded.shape[:2], padded.tobytes())
        self.energies = (
            ((segmentation.pixels - self.background_colour) ** 2).sum(axis=-1)
            * (object_mask & ~ignore_mask)
            / IMAGE_SIZE**2
        )
        self.energy = float(self.energies.sum()) + 1e-6

    def compute_outside_error(self, box: Box) -> float:
        """Return the squared error of the object's pixels outside the window of `box`."""
        x0, y0, x1, y1 = np.rint(_compute_window_bounds(box)).clip(0).astype(int)
        return self.energy - float(self.energies[y0:y1, x0:x1].sum())

    def sample_window(self, box: Box, grid_size: int) -> tuple[Pixels, Pixels]:
        """Return each grid cell's difference from the background (N, 3) and its image area (N,); N = `grid_size`²."""
        pooled = self.image.resize(
            (grid_size, grid_size), Image.Resampling.BILINEAR, tuple(_compute_window_bounds(box) + _PADDING)
        )
        layers = np.frombuffer(pooled.tobytes(), np.uint8).reshape(-1, 4).astype(np.float32)
        coverage = layers[:, 3] / 255
        area = compute_box_area(box) * ((1 + 2 * MARGIN) / grid_size) ** 2
        return layers[:, :3] / np.maximum(coverage, 1e-3)[:, None] - self.background_colour, coverage * area


def search_toy(target: FitTarget, boxes: Sequence[Box]) -> Toy:
    """Search every kind and pose near `boxes`, refine the best candidates, and return the lowest-error toy."""
    candidates = [refine_toy(target, toy, iterations=2) for toy in _find_coarse_candidates(target, boxes)]
    min_error = min(toy.error for toy in candidates)
    refined_candidates = [refine_toy(target, toy, iterations=4) for toy in candidates if toy.error <= 1.3 * min_error]
    return min(refined_candidates, key=lambda toy: toy.error)


def refine_toy(target: FitTarget, toy: Toy, iterations: int) -> Toy:
    """Run up to `iterations` Gauss-Newton steps on the four box edges and three angles of `toy`."""
    toy, sprite, residual, weights = _compute_residual(target, toy)
    for _ in range(iterations):
        jacobian = _compute_jacobian(target, toy, sprite)
        weighted = jacobian * weights
        hessian = weighted @ jacobian.T
        step = np.linalg.solve(hessian + np.diag(0.02 * hessian.diagonal() + 1e-3), weighted @ residual)
        # Sharp edges make the linearisation underestimate the step, so the larger scale is tried first.
        for step_scale in (1.5, 0.6):
            trial = _compute_residual(target, _apply_step(toy, step_scale * step))
            if trial[0].error < toy.error:
                break
        else:
            break
        toy, sprite, residual, weights = trial
    return toy


def _find_coarse_candidates(target: FitTarget, initial_boxes: Sequence[Box]) -> list[Toy]:
    """Return the best templates that differ in kind or azimuth, each with its best box."""
    layers = render_templates(target.colour)
    # Maps template channels to the difference from the background. It is applied to the smaller operand of a product.
    contrast = np.hstack([np.eye(3), -target.background_colour[:, None] / 255]).astype(np.float32)
    energies = np.concatenate([np.square(contrast @ part).sum(axis=1) for part in np.array_split(layers, 36)])

    def compute_gains(boxes: Sequence[Box]) -> Pixels:
        """Return the error reduction of each template in each of `boxes`, with shape (poses, boxes)."""
        observed, weights = map(np.array, zip(*(target.sample_window(box, COARSE_SIZE) for box in boxes), strict=True))
        weighted = (observed * weights[..., None] @ contrast).transpose(0, 2, 1).reshape(len(boxes), -1)
        return 2 * (layers.reshape(len(POSES), -1) @ weighted.T) - energies @ weights.T

    boxes = [_shift_box_edges(box, np.zeros(4)) for box in initial_boxes]
    gain_table, best_box_index = compute_gains(boxes), -1
    for _ in range(3):
        if best_box_index == (best_box_index := int(gain_table.max(axis=0).argmax())):
            break
        shifted_boxes = [_shift_box_edges(boxes[best_box_index], offset) for offset in _BOX_OFFSETS]
        boxes, gain_table = boxes + shifted_boxes, np.hstack([gain_table, compute_gains(shifted_boxes)])

    best_gains = gain_table.max(axis=1)
    observed, weights = target.sample_window(boxes[int(gain_table.max(axis=0).argmax())], COARSE_SIZE)
    errors = max(weights @ (observed**2).sum(axis=1), 1.02 * best_gains.max()) - best_gains
    candidates: list[Toy] = []
    for index in np.argsort(errors)[:80]:
        if len(candidates) == MAX_CANDIDATES or (
            candidates and errors[index] > MAX_CANDIDATE_ERROR_RATIO * errors.min()
        ):
            break
        kind, angles = POSES[index]
        if all(toy.kind != kind or abs(subtract_angles(toy.angles[0], angles[0])) > 30 for toy in candidates):
            candidates.append(Toy(target.colour, kind, boxes[gain_table[index].argmax()], angles))
    return candidates


def _compute_residual(target: FitTarget, toy: Toy) -> tuple[Toy, Pixels, Pixels, Pixels]:
    """Return `toy` with its error and score, its sprite, the flattened residual and the residual weights."""
    sprite = render_sprite(toy.kind, toy.colour, toy.angles, target.background_colour)
    observed, weights = target.sample_window(toy.box, FINE_SIZE)
    residual, weights = observed.ravel() - (sprite - target.background_colour).ravel(), weights.repeat(3)
    error = float(weights @ residual**2) + target.compute_outside_error(toy.box)
    return replace(toy, error=error, score=1 - error / target.energy), sprite, residual, weights


def _compute_jacobian(target: FitTarget, toy: Toy, sprite: Pixels) -> Pixels:
    """Return the derivatives of `sprite` by each box edge (in box sizes) and each angle (in degrees)."""
    span = FINE_SIZE * (BOX_IN_WINDOW[2] - BOX_IN_WINDOW[0])
    coordinates = ((np.arange(FINE_SIZE, dtype=np.float32) + 0.5) - FINE_SIZE * BOX_IN_WINDOW[0]) / span
    x, y = coordinates[None, :, None], coordinates[:, None, None]
    gradient_y, gradient_x = (-span * gradient for gradient in np.gradient(sprite, axis=(0, 1)))
    angle_derivatives = [
        (render_sprite(toy.kind, toy.colour, tuple(toy.angles + delta), target.background_colour) - sprite)
        / FINITE_DIFFERENCE_STEP
        for delta in FINITE_DIFFERENCE_STEP * np.eye(3)
    ]
    return np.array(
        [gradient_x * (1 - x), gradient_y * (1 - y), gradient_x * x, gradient_y * y, *angle_derivatives]
    ).reshape(7, -1)


def _compute_window_bounds(box: Box) -> Pixels:
    """Return `box` plus its margin, in pixels."""
    width, height = box[2] - box[0], box[3] - box[1]
    return (np.array(box) + MARGIN * np.array([-width, -height, width, height])) * IMAGE_SIZE


def _apply_step(toy: Toy, step: Pixels) -> Toy:
    azimuth, polar, rotation = (toy.angles + step[4:].clip(-12, 12)).tolist()
    angles = wrap_azimuth(azimuth), min(max(polar, -90), 90), rotation
    return replace(toy, box=_shift_box_edges(toy.box, step[:4].clip(-0.15, 0.15)), angles=angles)


def _shift_box_edges(box: Box, shifts: ArrayLike) -> Box:
    """Move each edge of `box` by `shifts`, in fractions of its width or height, and clamp it to the image."""
    x0, y0, x1, y1 = (box + np.asarray(shifts) * ([box[2] - box[0], box[3] - box[1]] * 2)).tolist()
    x0, y0 = (min(max(low, 0.0), 1 - MIN_SIDE) for low in (x0, y0))
    return x0, y0, min(max(x1, x0 + MIN_SIDE), 1.0), min(max(y1, y0 + MIN_SIDE), 1.0)

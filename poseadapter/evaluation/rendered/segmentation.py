"""Segmentation of an image into background and patches of one body colour."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from poseadapter.layout.geometry import Box
from poseadapter.rendering.palette import ACCENTS, BACKGROUNDS, COLOURS, STYLES
from poseadapter.rendering.renderer import render_background

Pixels = NDArray[np.floating]
Mask = NDArray[np.bool_]

IMAGE_SIZE = 96  # Every image is resized to this side length before evaluation.
MIN_PATCH_PIXELS = 40
_ACCENT, _BACKGROUND = len(COLOURS), len(COLOURS) + 1


@dataclass(frozen=True, eq=False)
class Patch:
    """A connected component of one colour, with its nearest accent pixels. Adjacent patches share a `cluster`."""

    colour: str
    mask: Mask
    cluster: int


@dataclass(frozen=True)
class Segmentation:
    """An (IMAGE_SIZE, IMAGE_SIZE, 3) image, its estimated background, and its patches by descending area."""

    pixels: Pixels
    background: Pixels
    body_masks: dict[str, Mask]  # pixels classified as this colour
    colour_masks: dict[str, Mask]  # body pixels plus their nearest accent pixels
    patches: list[Patch]


def segment_image(pixels: Pixels) -> Segmentation:
    """Find the coloured patches of an image."""
    background = _estimate_background(pixels)
    classes = _classify_pixels(pixels, background)
    # Morphological opening removes the thin lines of blended colour at the boundary between two colours.
    body_masks = {name: ndimage.binary_opening(classes == i, np.ones((3, 3))) for i, name in enumerate(COLOURS)}
    foreground = ndimage.binary_opening(classes != _BACKGROUND, np.ones((2, 2)))
    nearest_indices = ndimage.distance_transform_edt(
        ~np.any(list(body_masks.values()), axis=0), return_distances=False, return_indices=True
    )
    colour_masks = {name: body[tuple(nearest_indices)] & foreground for name, body in body_masks.items() if body.any()}
    clusters, _ = ndimage.label(ndimage.binary_dilation(foreground))
    patches = []
    for name, mask in colour_masks.items():
        component_labels, count = ndimage.label(ndimage.binary_dilation(mask))
        for component_id in range(1, count + 1):
            component = mask & (component_labels == component_id)
            if component.sum() >= MIN_PATCH_PIXELS and (component & body_masks[name]).any():
                patches.append(Patch(name, component, int(clusters[component][0])))
    return Segmentation(
        pixels, background, body_masks, colour_masks, sorted(patches, key=lambda patch: -patch.mask.sum())
    )


def compute_bounding_box(mask: Mask) -> Box:
    """Return the normalised bounding box of `mask`."""
    rows, columns = np.nonzero(mask)
    return (
        columns.min() / IMAGE_SIZE,
        rows.min() / IMAGE_SIZE,
        (columns.max() + 1) / IMAGE_SIZE,
        (rows.max() + 1) / IMAGE_SIZE,
    )


def _estimate_background(pixels: Pixels) -> Pixels:
    """Return the built-in background closest to `pixels`, corrected by the median colour offset."""
    candidates = np.array(
        [render_background(*names, (1, IMAGE_SIZE)) for names in product(BACKGROUNDS, STYLES)], dtype=np.float32
    )
    errors = pixels[::3, ::3] - candidates[:, ::3]
    distances = np.linalg.norm(errors, axis=-1)
    best_index = np.quantile(distances, 0.25, axis=(1, 2)).argmin()
    inlier_mask = distances[best_index] <= np.quantile(distances[best_index], 0.25) + 15
    return candidates[best_index] + np.median(errors[best_index][inlier_mask], axis=0)


def _classify_pixels(pixels: Pixels, background: Pixels) -> NDArray[np.intp]:
    """Return the class of each pixel's nearest palette colour, including blends from shading and blur."""
    background_colour = background.mean(axis=(0, 1))
    light, dark, orange = (np.array(ACCENTS[name]) for name in ("light", "dark", "orange"))
    accents = [
        light,
        0.88 * light,
        dark,
        orange,
        0.86 * orange,
        (dark + background_colour) / 2,
        (orange + background_colour) / 2,
    ]
    palette = [(_ACCENT, rgb) for rgb in accents]
    for index, body in enumerate(np.array(list(COLOURS.values()))):
        shades = [shade * body for shade in (0.42, 0.55, 0.7, 0.85, 1.0)]
        palette += [(index, rgb) for rgb in (*shades, 0.5 * body + 0.4 * background_colour, 0.5 * body + 0.45 * light)]
    classes = np.array([index for index, _ in palette])
    palette_colours = np.array([rgb for _, rgb in palette], dtype=np.float32)
    distances = pixels.reshape(-1, 3) @ (-2 * palette_colours.T) + (palette_colours**2).sum(axis=1)
    nearest = distances.argmin(axis=1).reshape(IMAGE_SIZE, IMAGE_SIZE)
    is_background = ((pixels - background) ** 2).sum(axis=-1) < ((pixels - palette_colours[nearest]) ** 2).sum(axis=-1)
    return np.where(is_background, _BACKGROUND, classes[nearest])

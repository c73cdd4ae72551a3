"""Cropping of images to object boxes."""

import math

from PIL.Image import Image

from poseadapter.layout.geometry import Box


def crop_image(image: Image, box: Box) -> Image:
    """Crop `image` to the normalised `box`, rounding outwards so that the result is never empty."""
    x0, y0, x1, y1 = (fraction * side for fraction, side in zip(box, image.size * 2, strict=True))
    return image.crop((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))

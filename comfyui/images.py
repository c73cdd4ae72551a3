"""Conversion between PNG files and ComfyUI's tensors, whose values range from 0 to 1."""

import io
import math

import numpy as np
import torch
from PIL import Image

# A PNG of this size is always within the server's upload limit, which that of a 12-megapixel photo exceeds.
MAX_PIXEL_COUNT = 2048**2


def decode_png(content: bytes, mode: str = "RGB") -> torch.Tensor:
    """Decode `content` as an IMAGE of shape (1, H, W, 3), or with `mode` "L" as a MASK of shape (1, H, W)."""
    with Image.open(io.BytesIO(content)) as image:
        return torch.from_numpy(np.array(image.convert(mode), np.float32) / 255)[None]


def encode_png(images: torch.Tensor, input_name: str) -> bytes:
    """Encode the only image of the IMAGE batch `images`, downscaled to at most `MAX_PIXEL_COUNT` pixels.

    `input_name` identifies it in errors.
    """
    if len(images) != 1:
        raise ValueError(f"Expected one image as `{input_name}`, got a batch of {len(images)}.")
    image = Image.fromarray(images[0].float().clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8).numpy())
    if (scale := math.sqrt(MAX_PIXEL_COUNT / (image.width * image.height))) < 1:
        image = image.resize((math.floor(image.width * scale), math.floor(image.height * scale)))
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()

"""Conversions between pixels, the transformer's latents and the stock pipeline's latents."""

from typing import ClassVar, NamedTuple

from diffusers import ModelMixin
from diffusers.image_processor import VaeImageProcessor
from PIL.Image import Image
from torch import Tensor

Grid = tuple[int, int]  # rows and columns of image tokens


class ReferenceTokens(NamedTuple):
    """R tokens of reference images, which an editing model attends to beside the generated image."""

    tokens: Tensor  # (B, R, C)
    positions: Tensor  # (R, axes)


class LatentFormat:
    """The latent format of one family. The defaults suit an `AutoencoderKL` with unpacked latents."""

    downscale_factor: ClassVar[int] = 1  # VAE cells along one side of a latent cell
    supports_references: ClassVar[bool] = False

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        """Encode (B, 3, H, W) `pixels` in [-1, 1] to the mode of the posterior, whose variance is negligible."""
        return (vae.encode(pixels).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor

    def to_vae_latents(self, vae: ModelMixin, latents: Tensor) -> Tensor:
        """Convert `latents` to the input of `vae.decode`."""
        return latents / vae.config.scaling_factor + vae.config.shift_factor

    def to_output_latents(self, vae: ModelMixin, latents: Tensor) -> Tensor:
        """Convert `latents` to what the stock pipeline returns for `output_type="latent"`."""
        return latents

    def pack(self, latents: Tensor) -> Tensor:
        """Convert `latents` to what the stock pipeline passes to `callback_on_step_end`."""
        return latents

    def unpack(self, packed: Tensor, grid: Grid) -> Tensor:
        """Invert `pack` for an image with the token `grid`."""
        return packed

    def preprocess_reference(self, processor: VaeImageProcessor, image: Image) -> Tensor:
        """Resize a reference `image` as the stock pipeline does, to (1, 3, H, W). Requires `supports_references`."""
        raise NotImplementedError

    def to_reference_tokens(self, latents: Tensor, number: int) -> ReferenceTokens:
        """Convert `latents` to the tokens of reference image `number`, from 1. Requires `supports_references`."""
        raise NotImplementedError

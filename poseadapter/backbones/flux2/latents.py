"""FLUX.2's latent format: 2 x 2 patches in the channels, normalised by the VAE's batch norm."""

import torch
from diffusers import AutoencoderKLFlux2
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from einops import rearrange
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from poseadapter.backbones.latents import Grid, LatentFormat, ReferenceTokens

_MAX_REFERENCE_AREA = 1024**2
_REFERENCE_SPACING = 10  # between the first position coordinates of consecutive images


class Flux2LatentFormat(LatentFormat):
    downscale_factor = 2
    supports_references = True

    def encode_images(self, vae: AutoencoderKLFlux2, pixels: Tensor) -> Tensor:
        latents = pixel_unshuffle(vae.encode(pixels).latent_dist.mode(), self.downscale_factor)
        mean, std = _get_statistics(vae, latents)
        return (latents - mean) / std

    def to_vae_latents(self, vae: AutoencoderKLFlux2, latents: Tensor) -> Tensor:
        mean, std = _get_statistics(vae, latents)
        return pixel_shuffle(latents * std + mean, self.downscale_factor)

    def to_output_latents(self, vae: AutoencoderKLFlux2, latents: Tensor) -> Tensor:
        return self.to_vae_latents(vae, latents)

    def pack(self, latents: Tensor) -> Tensor:
        return rearrange(latents, "b c h w -> b (h w) c")

    def unpack(self, packed: Tensor, grid: Grid) -> Tensor:
        return rearrange(packed, "b (h w) c -> b c h w", h=grid[0])

    def preprocess_reference(self, processor: Flux2ImageProcessor, image: Image) -> Tensor:
        if image.width * image.height > _MAX_REFERENCE_AREA:
            image = processor._resize_to_target_area(image, _MAX_REFERENCE_AREA)
        token_size = processor.config.vae_scale_factor
        width, height = (side // token_size * token_size for side in image.size)
        return processor.preprocess(image, height=height, width=width, resize_mode="crop")

    def to_reference_tokens(self, latents: Tensor, number: int) -> ReferenceTokens:
        positions = create_position_ids(latents)
        positions[:, 0] = _REFERENCE_SPACING * number
        return ReferenceTokens(self.pack(latents), positions)


def create_position_ids(latents: Tensor) -> Tensor:
    """Return the (L, 4) image index, row, column and text position of each token of `latents`."""
    return pad(torch.cartesian_prod(*(torch.arange(side, device=latents.device) for side in latents.shape[2:])), (1, 1))


def _get_statistics(vae: AutoencoderKLFlux2, latents: Tensor) -> tuple[Tensor, Tensor]:
    std = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.to(latents)[:, None, None], std.to(latents)[:, None, None]

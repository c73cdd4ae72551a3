"""Encoding images to latents, and decoding latents to the pipeline's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.image_processor import VaeImageProcessor
from PIL.Image import Image
from torch import Tensor

from poseadapter.backbones.families import get_backbone
from poseadapter.backbones.latents import LatentFormat
from poseadapter.errors import PoseAdapterError

type PipelineImages = list[Image] | np.ndarray | Tensor


@dataclass(frozen=True)
class ImageCodec:
    """A pipeline's VAE and image processor, with the latent format of its family."""

    latent_format: LatentFormat
    vae: ModelMixin
    image_processor: VaeImageProcessor
    device: torch.device

    @classmethod
    def from_pipeline(cls, pipe: DiffusionPipeline) -> Self:
        """Collect the components of `pipe`."""
        return cls(get_backbone(pipe).latents, pipe.vae, pipe.image_processor, pipe._execution_device)

    def encode_images(self, images: Sequence[Image]) -> Tensor:
        """Encode RGB `images` of one size to float32 latents."""
        latents = []
        for image in images:  # one at a time, since a VAE's activations exceed the transformer's
            pixels = torch.from_numpy(np.array(image)[None]).to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
            latents.append(self.latent_format.encode_images(self.vae, pixels.to(self.vae.dtype)))
        return torch.cat(latents).float()

    def encode_reference(self, image: Image) -> Tensor:
        """Encode a reference `image` to (1, C, h, w), at the size that the stock pipeline gives it."""
        pixels = self.latent_format.preprocess_reference(self.image_processor, image)
        return self.latent_format.encode_images(self.vae, pixels.to(self.device, self.vae.dtype))

    def decode_latents(self, latents: Tensor, output_type: str) -> PipelineImages:
        """Decode `latents` to the stock pipeline's `output_type`."""
        if output_type == "latent":
            return self.latent_format.to_output_latents(self.vae, latents)
        vae_latents = self.latent_format.to_vae_latents(self.vae, latents.to(self.vae.dtype))
        pixels = self.vae.decode(vae_latents, return_dict=False)[0]
        if not pixels.isfinite().all():  # it would be saved as a black image
            raise PoseAdapterError(
                f"The model's output is not finite in {pixels.dtype}. Use bfloat16 or float32, omit fp8, or lower the "
                "guidance and adapter scales."
            )
        return self.image_processor.postprocess(pixels, output_type=output_type)

"""What sampling requires of a model family."""

from dataclasses import dataclass

from diffusers import DiffusionPipeline, ModelMixin
from diffusers.utils import BaseOutput

from poseadapter.backbones.denoiser import Denoiser
from poseadapter.backbones.latents import LatentFormat
from poseadapter.backbones.recipe import SamplingRecipe
from poseadapter.backbones.text_encoding import TextEncoding


@dataclass(frozen=True)
class Backbone:
    """One model family: its diffusers classes, and one stateless object for each stage of sampling."""

    name: str
    pipeline_class: type[DiffusionPipeline]  # the stock text-to-image pipeline
    output_class: type[BaseOutput]
    transformer_class: type[ModelMixin]
    denoiser: Denoiser
    text: TextEncoding
    latents: LatentFormat
    recipe: SamplingRecipe
    supports_float16: bool = False  # whether the published weights give finite activations in float16

    def get_token_size(self, pipe: DiffusionPipeline) -> int:
        """Return the number of pixels along one side of an image token of `pipe`."""
        return pipe.vae_scale_factor * self.latents.downscale_factor * self.denoiser.get_patch_size(pipe.transformer)

"""Stable Diffusion 3 and 3.5."""

from diffusers import SD3Transformer2DModel, StableDiffusion3Pipeline
from diffusers.pipelines.stable_diffusion_3.pipeline_output import StableDiffusion3PipelineOutput

from poseadapter.backbones.latents import LatentFormat
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.sd3.denoiser import SD3Denoiser
from poseadapter.backbones.sd3.recipe import SD3Recipe
from poseadapter.backbones.sd3.text_encoding import SD3TextEncoding
lazy from poseadapter.backbones.sd3.layer_names import ORIGINAL_LAYER_NAMES
lazy from poseadapter.backbones.sd3.model_factory import MODEL_FACTORY
lazy from poseadapter.backbones.sd3.training_support import TRAINING_SUPPORT

__all__ = ["BACKBONE", "MODEL_FACTORY", "ORIGINAL_LAYER_NAMES", "TRAINING_SUPPORT"]

BACKBONE = Backbone(
    name="sd3",
    pipeline_class=StableDiffusion3Pipeline,
    output_class=StableDiffusion3PipelineOutput,
    transformer_class=SD3Transformer2DModel,
    denoiser=SD3Denoiser(),
    text=SD3TextEncoding(),
    latents=LatentFormat(),
    recipe=SD3Recipe(),
    supports_float16=True,
)

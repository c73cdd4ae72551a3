"""Z-Image and Z-Image Turbo."""

from diffusers import ZImagePipeline, ZImageTransformer2DModel
from diffusers.pipelines.z_image.pipeline_output import ZImagePipelineOutput

from poseadapter.backbones.latents import LatentFormat
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.z_image.denoiser import ZImageDenoiser
from poseadapter.backbones.z_image.recipe import ZImageRecipe
from poseadapter.backbones.z_image.text_encoding import ZImageTextEncoding
lazy from poseadapter.backbones.z_image.layer_names import ORIGINAL_LAYER_NAMES
lazy from poseadapter.backbones.z_image.model_factory import MODEL_FACTORY
lazy from poseadapter.backbones.z_image.training_support import TRAINING_SUPPORT

__all__ = ["BACKBONE", "MODEL_FACTORY", "ORIGINAL_LAYER_NAMES", "TRAINING_SUPPORT"]

BACKBONE = Backbone(
    name="z-image",
    pipeline_class=ZImagePipeline,
    output_class=ZImagePipelineOutput,
    transformer_class=ZImageTransformer2DModel,
    denoiser=ZImageDenoiser(),
    text=ZImageTextEncoding(),
    latents=LatentFormat(),
    recipe=ZImageRecipe(),
)

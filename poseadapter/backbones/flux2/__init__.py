"""FLUX.2 klein."""

from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel
from diffusers.pipelines.flux2.pipeline_output import Flux2PipelineOutput

from poseadapter.backbones.flux2.denoiser import Flux2Denoiser
from poseadapter.backbones.flux2.latents import Flux2LatentFormat
from poseadapter.backbones.flux2.recipe import Flux2Recipe
from poseadapter.backbones.flux2.text_encoding import Flux2TextEncoding
from poseadapter.backbones.protocol import Backbone
lazy from poseadapter.backbones.flux2.layer_names import ORIGINAL_LAYER_NAMES
lazy from poseadapter.backbones.flux2.model_factory import MODEL_FACTORY
lazy from poseadapter.backbones.flux2.training_support import TRAINING_SUPPORT

__all__ = ["BACKBONE", "MODEL_FACTORY", "ORIGINAL_LAYER_NAMES", "TRAINING_SUPPORT"]

BACKBONE = Backbone(
    name="flux2",
    pipeline_class=Flux2KleinPipeline,
    output_class=Flux2PipelineOutput,
    transformer_class=Flux2Transformer2DModel,
    denoiser=Flux2Denoiser(),
    text=Flux2TextEncoding(),
    latents=Flux2LatentFormat(),
    recipe=Flux2Recipe(),
    supports_float16=True,
)

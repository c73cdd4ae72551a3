"""FLUX.2 klein's LoRA targets, and the text encoder layers that training can free."""

from diffusers import DiffusionPipeline
from torch import nn

from poseadapter.backbones.flux2.text_encoding import OUTPUT_LAYERS
from poseadapter.backbones.training_support import TrainingSupport


class Flux2TrainingSupport(TrainingSupport):
    lora_targets = "attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "attn.to_qkv_mlp_proj"
    saved_activations = 24, 40

    def trim_encoders(self, pipe: DiffusionPipeline) -> None:
        model = pipe.text_encoder.model  # only its last hidden state passes through its norm
        model.layers = model.layers[: max(OUTPUT_LAYERS)]
        model.norm, pipe.text_encoder.lm_head = nn.Identity(), nn.Identity()


TRAINING_SUPPORT = Flux2TrainingSupport()

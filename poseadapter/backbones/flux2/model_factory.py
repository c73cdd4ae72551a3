"""FLUX.2 klein components at full and reduced sizes."""

from typing import Any

from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2Transformer2DModel

from poseadapter.backbones import random_parts
from poseadapter.backbones.model_factory import ModelFactory


class Flux2ModelFactory(ModelFactory):
    # "full" is klein 4B. The text encoder needs 28 layers, since the pipeline reads the 27th.
    sizes = {
        "full": {"double": 5, "single": 20, "heads": 24, "head_size": 128, "qwen": (2560, 9728, 36), "vae": "full"},
        "small": {"double": 2, "single": 5, "heads": 6, "head_size": 64, "qwen": (128, 512, 28), "vae": "small"},
        "tiny": {"double": 1, "single": 2, "heads": 2, "head_size": 16, "qwen": (16, 16, 28), "vae": "tiny"},
    }

    def create_components(self, size: dict[str, Any], **transformer_options: Any) -> dict[str, Any]:
        config = {
            "num_layers": size["double"],
            "num_single_layers": size["single"],
            "num_attention_heads": size["heads"],
            "attention_head_dim": size["head_size"],
            "joint_attention_dim": 3 * size["qwen"][0],
            "axes_dims_rope": (size["head_size"] // 4,) * 4,
            "guidance_embeds": False,
        }
        quantising = {"use_quant_conv": True, "use_post_quant_conv": True}
        return {
            "transformer": Flux2Transformer2DModel(**config | transformer_options),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
            "vae": random_parts.build_vae(size["vae"], AutoencoderKLFlux2, latent_channels=32, **quantising),
            "text_encoder": random_parts.build_qwen(*size["qwen"], with_head=True),
            "tokenizer": random_parts.build_qwen_tokenizer(),
        }


MODEL_FACTORY = Flux2ModelFactory()

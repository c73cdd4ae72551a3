"""Stable Diffusion 3.5 components at full and reduced sizes."""

from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel

from poseadapter.backbones import random_parts
from poseadapter.backbones.model_factory import ModelFactory


class SD3ModelFactory(ModelFactory):
    # clip: each encoder's width and layers. t5: width, feed-forward width and layers. "full" is SD3.5 Medium.
    sizes = {
        "full": {"blocks": 24, "dual": 13, "heads": 24, "clip": ((768, 12), (1280, 32)), "t5": (4096, 10240, 24)}
        | {"vae": "full", "head_size": 64, "table": 384},
        "small": {"blocks": 6, "dual": 3, "heads": 6, "clip": ((192, 3), (320, 8)), "t5": (1024, 2560, 6)}
        | {"vae": "small", "head_size": 64, "table": 96},
        "tiny": {"blocks": 3, "dual": 1, "heads": 2, "clip": ((16, 2), (16, 2)), "t5": (48, 32, 1)}
        | {"vae": "tiny", "head_size": 16, "table": 96},
    }

    def create_components(self, size: dict[str, Any], **transformer_options: Any) -> dict[str, Any]:
        tokenizer, (t5, t5_tokenizer) = random_parts.build_clip_tokenizer(), random_parts.build_t5(*size["t5"])
        config = {
            "num_layers": size["blocks"],
            "dual_attention_layers": tuple(range(size["dual"])),
            "num_attention_heads": size["heads"],
            "attention_head_dim": size["head_size"],
            "caption_projection_dim": size["heads"] * size["head_size"],
            "joint_attention_dim": size["t5"][0],
            "pooled_projection_dim": sum(width for width, _ in size["clip"]),
            "pos_embed_max_size": size["table"],
            "qk_norm": "rms_norm",
        }
        return {
            "transformer": SD3Transformer2DModel(**config | transformer_options),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
            "vae": random_parts.build_vae(size["vae"], scaling_factor=1.5305, shift_factor=0.0609),
            "text_encoder": random_parts.build_clip(tokenizer, *size["clip"][0]),
            "text_encoder_2": random_parts.build_clip(tokenizer, *size["clip"][1]),
            "text_encoder_3": t5,
            "tokenizer": tokenizer,
            "tokenizer_2": tokenizer,
            "tokenizer_3": t5_tokenizer,
        }


MODEL_FACTORY = SD3ModelFactory()

"""Z-Image components at full and reduced sizes."""

from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, ZImageTransformer2DModel

from poseadapter.backbones import random_parts
from poseadapter.backbones.model_factory import ModelFactory


class ZImageModelFactory(ModelFactory):
    sizes = {
        "full": {"blocks": 30, "refiners": 2, "heads": 30, "head_size": 128, "qwen": (2560, 9728, 36), "vae": "full"},
        "small": {"blocks": 6, "refiners": 1, "heads": 6, "head_size": 64, "qwen": (256, 1024, 6), "vae": "small"},
        "tiny": {"blocks": 3, "refiners": 1, "heads": 2, "head_size": 16, "qwen": (16, 16, 2), "vae": "tiny"},
    }

    def create_components(self, size: dict[str, Any], **transformer_options: Any) -> dict[str, Any]:
        eighth = size["head_size"] // 8
        config = {
            "dim": size["heads"] * size["head_size"],
            "n_layers": size["blocks"],
            "n_refiner_layers": size["refiners"],
            "n_heads": size["heads"],
            "n_kv_heads": size["heads"],
            "cap_feat_dim": size["qwen"][0],
            "axes_dims": [2 * eighth, 3 * eighth, 3 * eighth],
            "axes_lens": [1536, 512, 512],
        }
        return {
            "transformer": ZImageTransformer2DModel(**config | transformer_options),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
            "vae": random_parts.build_vae(size["vae"], scaling_factor=0.3611, shift_factor=0.1159),
            "text_encoder": random_parts.build_qwen(*size["qwen"], with_head=False),
            "tokenizer": random_parts.build_qwen_tokenizer(),
        }


MODEL_FACTORY = ZImageModelFactory()

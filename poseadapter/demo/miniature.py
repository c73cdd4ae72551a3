"""An untrained miniature of SD3.5, which uses the real classes and is small enough to train on a CPU."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel

from poseadapter.backbones import random_parts
from poseadapter.data.synthetic import BACKGROUNDS, COLOURS, KINDS
from poseadapter.model.codec import PatchCodec
from poseadapter.pipeline import PoseAdapterPipeline

RESOLUTION = 128
TEXT_TOKENS = 24
TEXT_WIDTH = 64
VOCABULARY = ["a", *COLOURS, *KINDS, *dict.fromkeys(word for name in BACKGROUNDS for word in name.split())]
DEFAULTS = {"num_inference_steps": 8, "guidance_scale": 1.5, "max_sequence_length": 0, "resolution": RESOLUTION}


def build_miniature(codec: PatchCodec, heads: int = 4, blocks: int = 5, seed: int = 0) -> PoseAdapterPipeline:
    """Build a pipeline with `codec` as its VAE, and a transformer of `blocks` blocks with `heads` attention heads.

    The CLIP encoders are never trained: random weights already distinguish the words of the small vocabulary.
    """
    torch.manual_seed(seed)
    tokenizer = random_parts.build_clip_tokenizer(VOCABULARY, TEXT_TOKENS)
    transformer = SD3Transformer2DModel(
        sample_size=RESOLUTION // 8,
        in_channels=codec.config.latent_channels,
        out_channels=codec.config.latent_channels,
        num_layers=blocks,
        num_attention_heads=heads,
        attention_head_dim=64,
        caption_projection_dim=heads * 64,
        joint_attention_dim=2 * TEXT_WIDTH,
        pooled_projection_dim=2 * TEXT_WIDTH,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    torch.nn.init.zeros_(transformer.proj_out.weight)
    return PoseAdapterPipeline(
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=codec,
        text_encoder=random_parts.build_clip(tokenizer, TEXT_WIDTH, layers=2, mlp_ratio=2),
        tokenizer=tokenizer,
        text_encoder_2=random_parts.build_clip(tokenizer, TEXT_WIDTH, layers=2, mlp_ratio=2),
        tokenizer_2=tokenizer,
        call_defaults=DEFAULTS,
        vocabulary=VOCABULARY,
    )

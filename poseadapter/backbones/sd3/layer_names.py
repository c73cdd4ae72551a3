"""Layer names of the original Stable Diffusion 3.5 checkpoints, which LoRAs from other tools use."""

ORIGINAL_LAYER_NAMES = {
    r"^transformer_blocks": "joint_blocks",
    r"(attn2?)\.to_[qkv]": r"x_block.\1.qkv",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"attn\.add_[qkv]_proj": "context_block.attn.qkv",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"ff\.net": "x_block.mlp",
    r"ff_context\.net": "context_block.mlp",
    r"mlp\.0\.proj": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"pos_embed": "x_embedder",
    r"time_text_embed\.timestep_embedder": "t_embedder",
    r"time_text_embed\.text_embedder": "y_embedder",
    r"linear_1": "mlp.0",
    r"linear_2": "mlp.2",
    r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"proj_out": "final_layer.linear",
}

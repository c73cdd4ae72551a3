"""Layer names of the original FLUX.2 klein checkpoints, which LoRAs from other tools use."""

ORIGINAL_LAYER_NAMES = {
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"attn\.to_[qkv]$": "img_attn.qkv",
    r"attn\.add_[qkv]_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.to_qkv_mlp_proj": "linear1",
    r"attn\.to_out": "linear2",
    r"ff\.": "img_mlp.",
    r"ff_context\.": "txt_mlp.",
    r"linear_in": "0",
    r"linear_out": "2",
    r"x_embedder": "img_in",
    r"context_embedder": "txt_in",
    r"time_guidance_embed\.timestep_embedder": "time_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"proj_out": "final_layer.linear",
}

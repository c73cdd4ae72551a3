"""Builders of checkpoints and LoRAs in the formats of other tools."""

import re
from collections import defaultdict

import torch

from poseadapter.backbones.families import get_backbone, load_original_layer_names

RANK, ALPHA = 3, 7.5
NON_LORA_KEY_PATTERNS = {
    "sd3": {
        r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
        r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
    },
    "flux2": {
        r"(double_blocks.\d+\.)attn\.norm_added_": r"\1txt_attn.norm.",
        r"(double_blocks.\d+\.)attn\.norm_": r"\1img_attn.norm.",
        r"attn\.norm_": "norm.",
        r"norm\.q\.weight": "norm.query_norm.scale",
        r"norm\.k\.weight": "norm.key_norm.scale",
    },
    "z-image": {r"norm_([qk])": r"\1_norm"},
}


def to_original_state_dict(transformer):
    """Return the state dict of `transformer` in the original checkpoint format."""
    backbone, fused = get_backbone(transformer), defaultdict(list)
    for key, weight in sorted(transformer.state_dict().items(), key=lambda item: item[0].replace("_q", "_a")):
        layer, _, last = key.rpartition(".")
        if layer and type(transformer.get_submodule(layer.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous":
            weight = weight.roll(len(weight) // 2, 0)
        for pattern, replacement in load_original_layer_names(backbone.name).items():
            layer = re.sub(pattern, replacement, layer)
        key = f"{layer}.{last}".lstrip(".").replace("x_embedder.pos_embed", "pos_embed")
        for pattern, replacement in NON_LORA_KEY_PATTERNS[backbone.name].items():
            key = re.sub(pattern, replacement, key)
        fused[key].append(weight)
    return {key: torch.cat(parts) for key, parts in fused.items()}


def build_random_lora(weights):
    """Return A and B for every matrix in `weights`, and the merged weights W + (alpha / rank) B A."""
    generator, pairs, changed = torch.Generator().manual_seed(0), {}, dict(weights)
    for key, weight in weights.items():
        if key.endswith(".weight") and weight.dim() > 1 and "embedding" not in key:
            down = torch.randn(RANK, *weight.shape[1:], generator=generator) / 20
            up = torch.randn(len(weight), RANK, generator=generator) / 20
            pairs[key.removesuffix(".weight")] = down, up.reshape(*up.shape, *[1] * (weight.dim() - 2))
            changed[key] = weight + ALPHA / RANK * (up @ down.flatten(1)).view_as(weight)
    return pairs, changed


def format_lora_keys(pairs, prefix, down="lora_down", up="lora_up", alpha=True):
    state = {}
    for layer, (a, b) in pairs.items():
        name = prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)
        state |= {f"{name}.{down}.weight": a, f"{name}.{up}.weight": b if alpha else b * ALPHA / RANK}
        state |= {f"{name}.alpha": torch.tensor(ALPHA)} if alpha else {}
    return state

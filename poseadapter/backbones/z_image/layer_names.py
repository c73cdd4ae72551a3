"""Layer names of the original Z-Image checkpoints, which LoRAs from other tools use."""

ORIGINAL_LAYER_NAMES = {r"to_[qkv]": "qkv", r"to_out\.0": "out", r"all_(\w+)\.2-1": r"\1"}

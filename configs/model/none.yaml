# @package _global_
# No adapter: train the backbone (backbone.train=true) or its LoRA on text alone.
model: null

# @package _global_
# SD3.5 Large. It needs 40 GB a GPU, or 32 GB with cache.prompts=true.
backbone:
  name: stabilityai/stable-diffusion-3.5-large
train:
  micro_batch: 2

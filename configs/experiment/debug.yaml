# @package _global_
# The real trainer on a few rendered scenes and the bundled miniature. It needs only output_dir.
defaults:
  - override /model: parts

backbone:
  name: demo
data:
  synthetic: 24
  resolution: null
  workers: 0
train:
  steps: 12
  batch_size: 4
optim:
  lr:
    encoder: 1.0e-3
    adapter: 1.0e-3
    gates: 1.0e-2
  warmup_steps: 2
checkpoint:
  every: 4
validation:
  every: 6
  holdout: 0.2
  pictures: 2
log:
  every: 2

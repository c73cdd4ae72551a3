# @package _global_
# The bundled miniature: its backbone and adapter, trained together from scratch on rendered scenes.
defaults:
  - override /model: parts

precision: bf16
model:
  scene_layers: 1
  max_frequency: 8.0
backbone:
  name: demo
  train: true
data:
  resolution: 128
  aspects: [1.0, 1.286, 0.778, 1.429, 0.7, 1.833, 0.545]
  workers: 0
dropout:
  everything: 0.08
  prompt: 0.05
  captions: 0.02
  layout: 0.04
  box: 0.03
  angles: 0.04
train:
  steps: 10000
  batch_size: 32
  micro_batch: 64
  gradient_checkpointing: 0
  compile: true
optim:
  lr:
    encoder: 2.0e-3
    adapter: 2.0e-3
    gates: 2.0e-2
    backbone: 2.0e-3
  betas: [0.9, 0.95]
  warmup_steps: 100
  decay_fraction: 0.4
  muon: '^adapter\.(scene|parts|projections)\.|transformer_blocks\.\d+\.(attn2?\.to_(q|k|v|out)|ff)\.'
cache:
  prompts: true
checkpoint:
  every: 500
validation:
  every: 1000

# @package _global_
# The pose field on one 24 GB GPU, in 200,000 samples, with short prompts and everything cached.
defaults:
  - override /model: field

model:
  width: 512
  scene_layers: 1
backbone:
  max_sequence_length: 64
dropout:
  prompt: 0.05
  captions: 0.02
  box: 0.02
  angles: 0.04
objective:
  logit_mean: 2.2           # higher noise levels than the paper's, since high noise levels determine the layout
  logit_std: 1.5            # covers low noise levels too, where guidance would amplify adapter errors into artifacts
train:
  steps: 12500
  batch_size: 16
  micro_batch: 4
optim:
  lr:
    encoder: 5.0e-4
    adapter: 3.0e-4
    gates: 3.0e-3
    field: 1.5e-3
  betas: [0.9, 0.95]
  warmup_steps: 200
  decay_fraction: 0.5
  muon: '^adapter\.(scene\.|parts\.mlp|projections\.|field\.(caption|identity|place|layers)|field_outputs\.)'
cache:
  prompts: true
validation:
  every: 1000
  holdout: 0.01

# @package _global_
# `quick` at the test bed's size and learning rates, in 20,000 samples. Run it from a checkout, which has the test bed.
defaults:
  - quick
  - _self_

model:
  width: 256
  max_frequency: 8.0
backbone:
  name: ./benchmarks/testbed
  max_sequence_length: null
data:
  resolution: null
  workers: 0
train:
  steps: 1250
  micro_batch: 64
  gradient_checkpointing: 0
optim:
  lr:
    encoder: 2.0e-3
    adapter: 2.0e-3
    gates: 2.0e-2
    field: 6.0e-3
  warmup_steps: 20
checkpoint:
  every: 250
validation:
  every: 250

# @package _global_
# Fine-tune init_from on a few hundred photos. Add backbone.lora.rank=16 for a new style.
init_from: ???
backbone:
  name: null
  t5: null
data:
  resolution: null
train:
  steps: 1000
  batch_size: 8
optim:
  warmup_steps: 50
  decay_fraction: 0.5
checkpoint:
  every: 100
validation:
  every: 100
  holdout: 0.1
log:
  every: 10

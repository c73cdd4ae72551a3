# @package _global_
# The miniature's second stage: learning rate decay to zero, lower dropout, and additional scenes without objects.
defaults:
  - demo
  - _self_

seed: 1
dropout:
  everything: 0.05
  prompt: 0.03
  captions: 0.01
  layout: 0.02
  box: 0.02
  angles: 0.03
train:
  steps: 4000
optim:
  warmup_steps: 20
  decay_fraction: 1.0

# @package _global_
# Table 5: without the shift towards high noise.
objective:
  logit_mean: 0.0

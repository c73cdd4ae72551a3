# @package _global_
# Table 5: without the box mask loss.
objective:
  box_weight: 1.0

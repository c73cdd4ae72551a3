# @package _global_
# Table 5: without both training strategies.
defaults: [no_box_loss, no_t_shift]

# @package _global_
# Table 5, the full method: the defaults.

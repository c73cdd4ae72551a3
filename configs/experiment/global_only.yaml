# @package _global_
# Table 5: the global stream alone.
model:
  local_stream: false

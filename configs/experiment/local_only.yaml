# @package _global_
# Table 5: the local stream alone.
model:
  global_stream: false

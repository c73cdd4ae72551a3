# @package _global_
# The paper's recipe on one 24 GB GPU: the batch of 24 in eight micro-batches, which leaves memory for other processes.
train:
  micro_batch: 3

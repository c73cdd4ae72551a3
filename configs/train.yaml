# The paper's recipe (section 5). docs/training.md explains each key and lists the values that the paper leaves open.
defaults:
  - _self_
  - model: paper
  - experiment: null

output_dir: null
seed: 0
init_from: null             # an adapter directory, a checkpoint, a hub id or "demo"; its architecture replaces `model`
init_partial: null          # true applies `model` to init_from's architecture, and keeps the weights whose shapes match
precision: auto             # bf16 on CUDA, fp32 elsewhere; trainable weights are always float32
device: auto                # or cpu

backbone:
  name: stabilityai/stable-diffusion-3.5-medium   # null inherits from init_from
  base_model: null          # if name is a single-file checkpoint: the model that supplies its text encoders and VAE
  train: false
  allow_distilled: false    # a step-distilled model is rejected unless this is true
  t5: true                  # null inherits from init_from; a backbone that has no T5 trains without
  max_sequence_length: null # prompt tokens (T5's on SD3.5); null inherits from init_from, then the backbone
  lora:
    rank: 0                 # 0 trains no LoRA
    targets: null           # layer names; null selects the family's attention projections

data:
  root: null
  weight: 1.0               # the sampling weight of data.root among the sources
  sources: {}               # more datasets: +data.sources.NAME.root=DIR +data.sources.NAME.weight=0.5
  synthetic: 0              # if no dataset is set, render this many scenes to train on
  resolution: 512           # null inherits from init_from, then the backbone
  aspects: [1.0]            # buckets of width over height, each with the area of the square
  min_visible: 0.3          # an object with a smaller visible fraction after cropping is removed from the layout
  random_crop: 1.0          # the smallest side of a random crop, as a fraction of the fixed crop's; 1 is off
  flip: true
  sided_captions: keep      # text with "left" or "right": `keep` the row unflipped, or flip it and `swap` the words
  rebalance: 0.0            # 0 keeps the azimuths as they are; 1 weights each direction by its inverse frequency
  workers: 4                # loader threads; 0 loads in the training thread
  max_unreadable: 10        # this many consecutive unreadable images stop the run

dropout:
  everything: 0.05          # this and `layout` apply only if the backbone or a LoRA trains
  prompt: 0.1
  captions: 0.1
  layout: 0.0
  box: 0.05
  angles: 0.1

objective:
  box_weight: 3.0
  logit_mean: 1.0
  logit_std: 1.0
  loss: null                # MODULE.FUNCTION replaces equation 7; see docs/changing-the-method.md

train:
  epochs: 60
  steps: null               # overrides epochs
  batch_size: 24            # global, summed over all ranks
  micro_batch: 4            # the maximum number of samples in one forward pass
  gradient_checkpointing: auto   # the fraction of blocks to recompute, or auto for as few as memory allows
  compile: false            # compile each block
  max_nonfinite: 10         # this many non-finite steps among the last 100 stop the run

optim:
  lr:
    encoder: 3.0e-5
    adapter: 1.5e-5
    gates: 1.0e-3
    backbone: 1.0e-5
    lora: 1.0e-4
    field: null             # the pose field, apart from its outputs, which are `adapter`'s; null inherits from `encoder`
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  warmup_steps: 500
  decay_fraction: 0.0       # the final fraction of the run, over which the learning rates decay linearly to zero
  muon: null                # a regular expression: matrices whose names match use Muon

cache:
  dir: null                 # by default <output_dir>/cache; runs may share one
  latents: true
  captions: true
  prompts: auto             # true, false, or auto: cache them if they take at most max_prompt_gb
  max_prompt_gb: 40
  lookahead: 512            # samples encoded each time offloaded encoders move to the GPU; 0 disables offloading

checkpoint:
  every: 500
  keep: 3
  milestone_every: 50000    # these are never pruned; 0 keeps none

validation:
  every: 2000               # 0 turns validation off
  root: null                # a dataset to validate on
  holdout: 0.0              # or this fraction of the training rows; with neither, validation uses training rows
  rows: 96                  # the maximum number of rows to validate on, and to hold out
  pictures: 4               # the number of validation images

log:
  every: 50
  trackers: [tensorboard]

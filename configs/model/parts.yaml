# Each object becomes a 4 x 4 grid of part tokens, from which the local stream can locate the object's front.
defaults: [paper, _self_]

part_grid: 4
gate_init: 1.0

# The paper's architecture. Any other PoseAdapterModel setting can be added: +model.scene_layers=2
part_grid: 1
gate_init: 0.0
local_stream: true
global_stream: true

# The paper's streams plus the pose field, which encodes the object and object part at each image token.
defaults: [paper, _self_]

gate_init: 1.0
field_width: ${oc.select:model.width,512}   # model.width, if a preset sets it
field_layers: 3
control_blocks: null        # the indices of the controlled blocks, such as [0,2,4,6]; null is all

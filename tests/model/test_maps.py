"""Attention maps, compared with the outputs of the attention streams."""

import numpy as np
import pytest
import torch
from PIL import Image

from poseadapter import Layout
from poseadapter.drawing import draw_attention
from poseadapter.model import LayoutBatch, attention_maps

LAYOUT = Layout.parse(
    {"objects": [{"caption": "a", "box": [0, 0, 0.5, 0.5]}, {"caption": "b", "box": [0.25, 0.25, 1, 0.75]}]}
)


@pytest.mark.parametrize("family", ["sd3", "flux2", "z-image"])
def test_recording_maps_does_not_change_the_image(make_pipe, family):
    pipe = make_pipe(family=family, adapter={"field_width": 8, "part_grid": 2})

    def generate():
        generator = torch.Generator().manual_seed(0)
        return pipe(layout=LAYOUT, num_inference_steps=2, output_type="latent", generator=generator).images

    with attention_maps(pipe.pose_adapter) as maps:
        with_maps = generate()
    assert torch.equal(with_maps, generate()) and not pipe.pose_adapter._forward_hooks
    boxes = torch.zeros(1, 2, 4, 4, dtype=torch.bool)
    boxes[0, 0, :2, :2] = boxes[0, 1, 1:3, 1:] = True
    assert torch.equal(maps["local"] > 0, boxes) and torch.equal(maps["field"] > 0, boxes)
    torch.testing.assert_close(maps["local"].sum(1), boxes.any(1).float())
    torch.testing.assert_close(maps["global"].sum(1), torch.ones(1, 4, 4))


def test_map_equals_the_attention_weight_of_each_object(tiny_pipe):
    adapter = tiny_pipe.pose_adapter
    batch = LayoutBatch.from_layouts([LAYOUT], {name: torch.randn(32) for name in "ab"}, 32, multiple=4)
    query = 3 * torch.randn(1, 2, 6, 16)
    with attention_maps(adapter) as maps:
        stream = adapter(batch, (2, 3)).blocks[1].global_stream
        stream.values.copy_(torch.eye(4, 16))  # so the output's nth channel is the nth object's weight
        attended = stream.compute_attention(query)
    torch.testing.assert_close(maps["global"][0], attended[0].mean(0).T[:2].view(2, 2, 3))


def test_panel_brightness_follows_each_objects_map():
    maps = torch.tensor([[[0.0, 0], [0, 1]], [[0, 0], [1, 0]]])
    sheet = np.asarray(draw_attention(LAYOUT, Image.new("RGB", (256, 256), "white"), maps))
    assert sheet.shape == (256, 512, 3) and sheet[240, 20::128, 0].tolist() == [51, 255, 255, 51]

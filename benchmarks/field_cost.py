"""The pose field's share of an image's time at full size: SD3.5 Medium's shapes, random weights, 64 objects.

    python benchmarks/field_cost.py [--resolution 512]

It times the field, one block's addition of it, and one of the cheaper kind of block. An image is the field once, and
then 24 blocks for each of 28 guided steps. The times are CPU time, and the minimum of three interleaved runs.
"""

import argparse
import time

import torch
from diffusers.models.attention import JointTransformerBlock

from poseadapter import Layout
from poseadapter.model import LayoutBatch
from poseadapter.model.field import PoseField

BLOCKS, WIDTH, STEPS, FIELD, TEXT = 24, 1536, 28, 512, 333

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resolution", type=int, default=512)
side = parser.parse_args().resolution // 16
torch.set_grad_enabled(False)

layout = Layout.parse({"objects": [{"caption": "a", "box": [0, 0, 1, 1], "azimuth": azimuth} for azimuth in range(64)]})
batch = LayoutBatch.from_layouts([layout], {"a": torch.randn(2048)}, 2048)
field, output = PoseField(2048, FIELD, 3), torch.nn.Linear(FIELD, WIDTH, bias=False)
block = JointTransformerBlock(WIDTH, 24, 64, qk_norm="rms_norm")
image, text, pooled = torch.randn(2, side**2, WIDTH), torch.randn(2, TEXT, WIDTH), torch.randn(2, WIDTH)
residual = output(features := field(batch, (side, side)))
stages = {
    "field": lambda: field(batch, (side, side)),
    "output": lambda: output(features),
    "addition": lambda: image.clone()[1:].add_(residual),
    "block": lambda: block(image, text, pooled),
}
seconds = dict.fromkeys(stages, float("inf"))
for _ in range(3):
    for name, stage in stages.items():
        start = time.process_time()
        stage()
        seconds[name] = min(seconds[name], time.process_time() - start)
added = seconds["field"] + BLOCKS * (seconds["output"] + STEPS * seconds["addition"])
print(", ".join(f"{name} {1000 * value:,.1f} ms" for name, value in seconds.items()))
print(f"The field adds {added / (BLOCKS * STEPS * seconds['block']):.2%} to the blocks' time.")

"""The layouts, images, meshes and checkpoints that `interfaces.py` uses."""

import json
import math
import shutil
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
import trimesh
from diffusers import SD3Transformer2DModel
from PIL import Image
from safetensors.torch import save_file

from poseadapter.backbones.model_resolver import DEMO_ADAPTER
from poseadapter.io.user_code import import_user_object
from poseadapter.model.transfer import transfer_adapter_weights
from poseadapter.rendering.palette import KINDS

TESTBED = Path(__file__).resolve().parent / "testbed"
COLOURS = "red", "blue", "yellow", "green", "cyan"  # coprime with the number of kinds, for 30 distinct captions
ADAPTER_CLASS = "models.MyAdapter"
ADAPTER_SOURCE = """
from dataclasses import replace
from diffusers.configuration_utils import register_to_config
from poseadapter import PoseAdapterModel

class MyAdapter(PoseAdapterModel):
    @register_to_config
    def __init__(self, gain: float = 2.0, **kwargs):
        super().__init__(**kwargs)

    def forward(self, batch, grid, scale=1.0):
        return super().forward(replace(batch, captions=self.config.gain * batch.captions), grid, scale)
"""


class InputSize(NamedTuple):
    """The dimensions of one set of inputs. The test bed was trained on none of them."""

    object_count: int
    image_size: tuple[int, int]
    export_size: tuple[int, int]
    photo_size: tuple[int, int]
    image_count: int  # of a turntable, an evaluation or a generated dataset
    layout_count: int  # of a directory that is exported
    step_count: int  # of a training run
    subdivisions: int  # of an icosphere, which has 20 * 4 ** subdivisions triangles


INPUT_SIZES = {
    "small": InputSize(2, (112, 80), (400, 304), (640, 480), 2, 3, 2, 2),
    "large": InputSize(40, (240, 176), (1920, 1088), (4000, 3000), 6, 200, 100, 6),
}


def build_layout(object_count, size):
    """Return a grid of `object_count` toys in an image of `size`."""
    side = math.ceil(object_count**0.5)
    corners = [(index % side / side, index // side / side) for index in range(object_count)]
    toys = [
        {
            "caption": f"a {COLOURS[index % 5]} {KINDS[index % 6]}",
            "box": [x, y, x + 0.98 / side, y + 0.98 / side],
            "azimuth": 50 * index,
        }
        for index, (x, y) in enumerate(corners)
    ]
    return {"objects": toys, "background": "on sand", "width": size[0], "height": size[1]}


def build_3d_layout(object_count, size):
    """Return `object_count` toys in a grid on the ground, under a camera that sees them all."""
    side, layout = math.ceil(object_count**0.5), build_layout(object_count, size)
    toys = [
        {
            "caption": item["caption"],
            "position": [2 * (index % side) - side + 1, 2 * (index // side), 0],
            "size": [1.2, 0.8, 0.8],
            "heading": 50 * index,
        }
        for index, item in enumerate(layout["objects"])
    ]
    return layout | {"objects": toys, "camera": {"position": [0, -3 * side, 2 * side], "look_at": [0, side - 1, 0]}}


def update_first_object(layout, **changes):
    return layout | {"objects": [layout["objects"][0] | changes, *layout["objects"][1:]]}


def write_photo(path, size):
    """Write smoothed noise, which compresses about as well as a photo."""
    noise = np.random.default_rng(0).integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(path)


def write_gltf_scene(path, object_count, subdivisions):
    """Write a camera and a row of spheres, with 20 * 4 ** `subdivisions` triangles in the first."""
    scene = trimesh.Scene()
    for index in range(object_count):
        sphere = trimesh.creation.icosphere(2 if index else subdivisions).apply_translation([3 * index, 1, 0])
        scene.add_geometry(sphere, node_name=f"ball {index}")
    scene.set_camera(distance=6 * object_count)
    scene.export(path)


def write_kitti_frames(root, frame_count):
    """Write `frame_count` copies of a frame with one car, in the directory structure of KITTI's object benchmark."""
    texts = {
        "label_2": "Car 0 0 -1.57 560 170 680 260 1.5 1.6 4 0 1.6 14 -1.57\n",
        "calib": "P2: 720 0 620 0 0 720 180 0 0 0 1 0\n",
    }
    for name in "image_2", *texts:
        (root / name).mkdir(parents=True)
    write_photo(root / "frame.png", (1242, 375))
    for index in range(frame_count):
        shutil.copy(root / "frame.png", root / f"image_2/{index:06d}.png")
        for name, text in texts.items():
            (root / f"{name}/{index:06d}.txt").write_text(text)


def write_adapter_subclass(directory):
    """Write the module of `ADAPTER_CLASS` to the working directory, and the demo's adapter as an instance of it."""
    Path("models.py").write_text(ADAPTER_SOURCE)
    adapter_class = import_user_object(ADAPTER_CLASS, "adapter_class", "")
    transfer_adapter_weights(DEMO_ADAPTER, adapter_class).adapter.save_pretrained(directory)


def write_open_vocabulary_model(directory):
    """Copy the test bed without its vocabulary, so that commands treat it as a real model."""
    index_path = shutil.copytree(TESTBED, Path(directory)) / "model_index.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"vocabulary": None}))


def write_transformer_variants(gguf_path, float8_path, lora_path):
    """Write the test bed's transformer with its blocks' matrices in Q4_0 and in float8, and a LoRA of those."""
    weights = SD3Transformer2DModel.from_pretrained(TESTBED / "transformer", dtype=torch.float32).state_dict()
    matrix_keys = {key for key, weight in weights.items() if key.startswith("transformer_blocks") and weight.ndim == 2}
    lora, generator = {}, torch.Generator().manual_seed(0)
    for key in sorted(matrix_keys):
        row_count, column_count = weights[key].shape
        for name, shape in ("lora_A", (4, column_count)), ("lora_B", (row_count, 4)):
            lora[f"transformer.{key.removesuffix('weight')}{name}.weight"] = (
                torch.randn(shape, generator=generator) / 100
            )
    save_file(lora, lora_path)
    save_file(weights | {key: weights[key].to(torch.float8_e4m3fn) for key in matrix_keys}, float8_path)
    writer = gguf.GGUFWriter(gguf_path, "sd3")
    for key, weight in weights.items():
        tensor_type = gguf.GGMLQuantizationType["Q4_0" if key in matrix_keys else "F32"]
        writer.add_tensor(key, gguf.quantize(weight.numpy(), tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

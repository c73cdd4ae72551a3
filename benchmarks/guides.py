"""The CPU time to read a mesh and render its guide, and to render built-in proxies: python benchmarks/guides.py"""

import tempfile
import time
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from poseadapter.layout import Layout
from poseadapter.rendering.guide import render_guide


def time_guide(objects):
    start = time.process_time()
    render_guide(Layout.parse({"objects": [{"azimuth": 40, "polar": 35, **item} for item in objects]}), 1024)
    return time.process_time() - start


def build_textured_sphere():
    """Build a displaced sphere of about 200,000 triangles with a noise texture."""
    ball = trimesh.creation.uv_sphere(count=(318, 158))
    ball.vertices *= 1 + 0.08 * np.sin(14 * ball.vertices).prod(axis=1, keepdims=True)
    texture = Image.fromarray(np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8))
    ball.visual = trimesh.visual.TextureVisuals(uv=ball.vertices[:, :2], image=texture)
    return ball


if __name__ == "__main__":
    ball = build_textured_sphere()
    print(f"{len(ball.faces):,} triangles, filling 1024 x 1024")
    with tempfile.TemporaryDirectory() as directory:
        for suffix in ".glb", ".obj", ".stl":
            ball.export(file := Path(directory, f"ball{suffix}"))
            objects = [{"caption": "a ball", "box": [0, 0, 1, 1], "mesh": file}]
            print(f"{suffix}: {time_guide(objects):.2f} s with reading, {time_guide(objects):.2f} s again")
    nouns = ["person", "car", "bicycle", "horse"]
    objects = [
        {"caption": noun, "mesh": noun, "box": [i / 5, i / 8, i / 5 + 0.4, i / 8 + 0.6]} for i, noun in enumerate(nouns)
    ]
    print(f"four proxies: {time_guide(objects):.2f} s with building, {time_guide(objects):.2f} s again")

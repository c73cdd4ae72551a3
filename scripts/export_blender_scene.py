"""Export the Blender scene of the glTF import tests, and render each camera's instance map with Cycles.

Run it with a Python that has `bpy` and `pillow`: python scripts/export_blender_scene.py tests/rendering/blender_scene
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import bpy
import numpy as np
from PIL import Image

RESOLUTION = 480, 320
OBJECT_NAMES = "Monkey", "RedCar.001", "traffic_cone", "Ring"  # In an instance map, they have the values 1 to 4.


def add_object(name: str, primitive: str, options: dict[str, Any] | None = None, **properties: Any) -> Any:
    """Add a mesh `primitive` with `options`, and set the object's `properties`. `rotation` is in degrees."""
    getattr(bpy.ops.mesh, f"primitive_{primitive}_add")(**options or {})
    item = bpy.context.object
    item.name, item.rotation_euler = name, np.radians(properties.pop("rotation", (0, 0, 0)))
    for key, value in properties.items():
        setattr(item, key, value)
    return item


def add_camera(name: str, location: tuple[float, ...], rotation: tuple[float, ...], focal_length: float) -> Any:
    """Add a perspective camera. `rotation` is in degrees, and `focal_length` in millimetres."""
    bpy.ops.object.camera_add(location=location, rotation=[math.radians(angle) for angle in rotation])
    camera = bpy.context.object
    camera.name, camera.data.lens = name, focal_length
    return camera


def build_scene() -> list[Any]:
    """Build objects that are tilted, mirrored, parented, occluded and cut by the frame. Return the cameras."""
    bpy.ops.wm.read_factory_settings(use_empty=True)
    add_object("Floor", "plane", {"size": 60})
    add_object("Monkey", "monkey", location=(-1.8, -1, 1.2), rotation=(15, -10, 30), scale=(-0.9, 0.9, 0.9))
    car = add_object("RedCar.001", "cube", location=(0.5, 2, 0.5), rotation=(0, 0, -60), scale=(0.9, 2.1, 0.5))
    add_object("Cabin", "cube", parent=car, location=(0, 0.2, 1.6), scale=(0.8, 0.5, 0.6))
    cone = add_object("traffic_cone", "cone", {"vertices": 12}, location=(1.6, -2, 0.7), scale=(0.5, 0.5, 0.7))
    cone["caption"] = "an orange traffic cone"
    ring_options = {"major_segments": 16, "minor_segments": 6}
    add_object("Ring", "torus", ring_options, location=(4, 0.5, 1.2), rotation=(70, 0, -20))
    add_object("Crate", "cube", location=(0, -25, 1))  # behind both cameras
    bpy.ops.object.light_add(type="SUN")
    return [add_camera("Front", (0, -10, 2.5), (82, 0, 0), 45), add_camera("Dutch", (6, -6, 6), (56, 9, 42), 30)]


def assign_index_materials() -> None:
    """Make each object emit its value in the instance map, divided by 8."""
    for item in bpy.data.objects:
        if item.type == "MESH":
            name = (item.parent or item).name
            material = bpy.data.materials.new(item.name)
            emission = material.node_tree.nodes.new("ShaderNodeEmission")
            emission.inputs["Color"].default_value = [
                (("", *OBJECT_NAMES).index(name) if name in OBJECT_NAMES else 0) / 8
            ] * 3 + [1]
            material.node_tree.links.new(emission.outputs[0], material.node_tree.nodes["Material Output"].inputs[0])
            item.data.materials.append(material)


def render_instance_map(camera: Any) -> Image.Image:
    """Render one sample at each pixel centre through `camera`, with no colour management."""
    scene = bpy.context.scene
    scene.camera, scene.render.engine, scene.render.dither_intensity = camera, "CYCLES", 0
    scene.cycles.samples, scene.cycles.filter_width, scene.cycles.use_denoising = 1, 0.01, False
    scene.view_settings.view_transform = "Raw"
    with tempfile.TemporaryDirectory() as directory:
        scene.render.filepath = str(Path(directory, "render.png"))
        bpy.ops.render.render(write_still=True)
        with Image.open(scene.render.filepath) as image:
            return Image.fromarray(np.round(np.asarray(image)[..., 0] / 255 * 8).astype(np.uint8))


if __name__ == "__main__":
    output_directory, cameras = Path(sys.argv[1]).resolve(), build_scene()
    output_directory.mkdir(parents=True, exist_ok=True)
    bpy.context.scene.render.resolution_x, bpy.context.scene.render.resolution_y = RESOLUTION
    bpy.ops.export_scene.gltf(
        filepath=str(output_directory / "scene.glb"),
        export_cameras=True,
        export_lights=True,
        export_extras=True,
        export_normals=False,
        export_texcoords=False,
    )
    assign_index_materials()
    for scene_camera in cameras:
        render_instance_map(scene_camera).save(output_directory / f"scene-{scene_camera.name}.png", optimize=True)

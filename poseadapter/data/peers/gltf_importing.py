"""Convert glTF scenes to 3D layout files, with a mesh file for each object."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poseadapter.data.building import DatasetBuildStats
from poseadapter.data.image_files import FileNameAllocator
from poseadapter.data.peers.gltf_scenes import GltfScene, read_gltf_scene
from poseadapter.data.peers.importing import make_file_stem
from poseadapter.errors import PoseAdapterError
from poseadapter.io.output_directory import lock_output_directory, remove_outputs, write_output
from poseadapter.layout import Layout, LayoutError
from poseadapter.layout.fields import CAMERA_NAME
from poseadapter.rendering.mesh_formats.glb_writer import encode_glb


def import_gltf_scenes(files: Sequence[Path], output_directory: Path) -> DatasetBuildStats:
    """Write a layout for each camera of `files`, and the objects' meshes, to `output_directory`.

    Importing the same files again, after they have changed, updates the directory.
    """
    stats, file_names, outputs = DatasetBuildStats(), FileNameAllocator(), dict[str, bytes]()
    for path in files:
        if not path.is_file() or path.suffix.lower() not in (".glb", ".gltf"):
            raise PoseAdapterError(f"{path} is not a .glb or .gltf file. In Blender, use File > Export > glTF 2.0.")
        scene, objects = read_gltf_scene(path), []
        stats.notes += [f"{path}: {note}" for note in scene.notes]
        for name, item in zip(_list_unique_names(scene), scene.objects, strict=True):
            mesh_name = file_names.allocate_name(f"meshes/{make_file_stem(f'{path.stem}-{name}')}.glb")
            outputs[mesh_name] = encode_glb(item.mesh)
            objects.append({"name": name, **item.fields, "mesh": mesh_name})
        for camera_name, camera_fields in scene.cameras:
            source, stem = (
                (f"{path}, {camera_name}", f"{path.stem}-{camera_name}")
                if scene.cameras[1:]
                else (str(path), path.stem)
            )
            with stats.record_errors("cameras skipped"):
                layout = stats.count_row(_build_layout(camera_fields, objects, source, stats.notes))
                outputs[file_names.allocate_name(f"{make_file_stem(stem)}.json")] = layout.to_json().encode()
    if not stats.row_count:
        raise PoseAdapterError(stats.format_summary())
    inputs = {"format": "gltf", "outputs": hashlib.sha256(b"".join(outputs.values())).hexdigest()}
    with lock_output_directory(output_directory, "layout import", inputs, may_change=["outputs"], sources=files):
        for name, content in outputs.items():
            write_output(output_directory / name, content)
        remove_outputs(output_directory, keep=outputs)
    return stats


def _list_unique_names(scene: GltfScene) -> list[str]:
    """Return the objects' node names, with a number appended to one that is repeated or reserved."""
    names = [CAMERA_NAME]
    for item in scene.objects:
        name = base_name = item.mesh.name.strip()
        number = 1
        while name in names:
            name = f"{base_name} {(number := number + 1)}"
        names.append(name)
    return names[1:]


def _build_layout(
    camera_fields: dict[str, Any], objects: list[dict[str, Any]], source: str, notes: list[str]
) -> Layout:
    """Return the layout of those `objects` that are valid for the camera. Add a note to `notes` for each other one."""
    layout, visible_objects = Layout.parse(camera_fields, source), []
    for item in objects:
        try:
            layout.replace(objects=[item])
            visible_objects.append(item)
        except LayoutError as error:
            notes.append(f"{source}: {item['name']!r} is left out: {error.problems[0].message}")
    if not visible_objects:
        raise PoseAdapterError(f"{source}: no object is in the camera's view. Move the camera, or export the objects.")
    return Layout.parse(camera_fields | {"objects": visible_objects}, source)

"""Read the cameras and top-level objects of a glTF scene, such as one blocked out in Blender."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import convert_world_rotation_to_angles
from poseadapter.rendering.mesh_files import open_mesh_file
from poseadapter.rendering.mesh_formats.gltf import GltfEvaluator
from poseadapter.rendering.mesh_formats.gltf_document import GltfDocument
from poseadapter.rendering.mesh_formats.parts import merge_parts
from poseadapter.rendering.nouns import with_article
from poseadapter.rendering.shapes import normalize_vertices
from poseadapter.rendering.solids import Array
from poseadapter.rendering.triangles import TriangleMesh

_GLTF_TO_WORLD = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # glTF has y up. The world has z up, as in Blender.
_OBJECT_AXES = [2, 0, 1]  # A glTF model's front is +z, its left +x and its top +y.
_DIGITS = 6
_MAX_GROUND_THICKNESS = 1e-3  # relative to its width
_MAX_UPRIGHT_TILT = 80  # degrees


@dataclass(frozen=True)
class SceneObject:
    """A top-level node: its keys in a layout, and its mesh in its own frame with glTF's axes."""

    fields: dict[str, Any]
    mesh: TriangleMesh


@dataclass(frozen=True)
class GltfScene:
    """The objects of a scene, the layout keys of each camera by name, and notes about what was omitted."""

    objects: list[SceneObject]
    cameras: list[tuple[str, dict[str, Any]]]
    notes: list[str]


def read_gltf_scene(path: Path) -> GltfScene:
    """Read the default scene of the `.glb` or `.gltf` file `path`. An object includes the meshes of its children."""
    scene, world_points = GltfScene([], [], []), []
    with open_mesh_file(path, str(path)) as (content, resolver):
        document = GltfDocument(content, resolver)
        evaluator = GltfEvaluator(document)
        for root in document.list_root_nodes():
            _add_cameras(scene, document, root)
            name = str(document.nodes[root].get("name") or f"object {root + 1}")
            if parts := list(evaluator.iter_parts(root)):
                try:
                    mesh = merge_parts(parts, name)
                except PoseAdapterError as error:
                    scene.notes.append(f"{name!r} is left out: {error}")
                    continue
                scene.objects.append(_create_object(document, root, mesh))
                world_points.append(mesh.corners.reshape(-1, 3) @ _GLTF_TO_WORLD.T)
    if not scene.cameras:
        raise PoseAdapterError(
            f"{path} has no perspective camera. In Blender's glTF export, select Include > Data > Cameras."
        )
    objects = []
    for item, points in zip(scene.objects, world_points, strict=True):
        if _is_ground(points, [other for other in world_points if other is not points]):
            scene.notes.append(f"{item.mesh.name!r} is left out, as the ground: it is a plane under all other objects.")
            continue
        objects.append(item)
        if max(abs(item.fields.get(key, 0)) for key in ("pitch", "roll")) > _MAX_UPRIGHT_TILT:
            scene.notes.append(
                f"{item.mesh.name!r} has a pitch or roll over {_MAX_UPRIGHT_TILT} degrees. If it looks upright, apply "
                "its rotation in Blender (Object > Apply > Rotation) while it faces -Y."
            )
    return replace(scene, objects=objects)


def _add_cameras(scene: GltfScene, document: GltfDocument, root: int) -> None:
    for index in document.iter_visible_nodes(root):
        if "camera" not in (node := document.nodes[index]):
            continue
        name = str(node.get("name") or f"camera {index + 1}")
        if (lens := document.json["cameras"][node["camera"]].get("perspective")) is None:
            scene.notes.append(f"The camera {name!r} is left out: it is orthographic.")
            continue
        _, up, backward, position = (_GLTF_TO_WORLD @ document.compute_world_transform(index)[:3]).T
        aspect = lens.get("aspectRatio", 1)
        camera = {
            "position": _round_values(position),
            "look_at": _round_values(position - backward / np.linalg.norm(backward)),
            "up": _round_values(up / np.linalg.norm(up)),
            "fov": round(math.degrees(2 * math.atan(aspect * math.tan(lens["yfov"] / 2))), _DIGITS),
        }
        scene.cameras.append((name, {"camera": camera, "aspect": round(aspect, _DIGITS)}))


def _create_object(document: GltfDocument, index: int, mesh: TriangleMesh) -> SceneObject:
    """Fit a cuboid, oriented as node `index`, to `mesh`, which is in the scene's coordinates."""
    rotation = _extract_rotation(document.compute_world_transform(index)[:3, :3])
    corners = mesh.corners @ rotation
    centre = (corners.min(axis=(0, 1)) + corners.max(axis=(0, 1))) / 2
    size = normalize_vertices(corners[..., _OBJECT_AXES])[1]
    base_centre = centre - (0, size[2] / 2, 0)
    heading, pitch, roll = _round_values(
        convert_world_rotation_to_angles(_GLTF_TO_WORLD @ rotation[:, _OBJECT_AXES]), 3
    )
    extras = document.nodes[index].get("extras")
    custom_properties = extras if isinstance(extras, dict) else {}
    fields = {
        "caption": _convert_name_to_caption(mesh.name),
        "position": _round_values(_GLTF_TO_WORLD @ rotation @ base_centre),
        "size": _round_values(size),
        "heading": heading,
        "pitch": pitch,
        "roll": roll,
    } | {key: custom_properties[key] for key in ("caption", "category") if key in custom_properties}
    return SceneObject(fields, replace(mesh, corners=corners - base_centre))


def _extract_rotation(matrix: Array) -> Array:
    """Return the rotation of the 3 x 3 `matrix`. A reflection is taken as left-right, and stays in the mesh."""
    if np.linalg.det(matrix) < 0:
        matrix = matrix * (-1, 1, 1)
    left, _, right = np.linalg.svd(matrix)
    # With a zero scale, the sign of the last singular vector is arbitrary.
    return left * (1, 1, np.linalg.det(left @ right)) @ right


def _is_ground(points: Array, other_objects: list[Array]) -> bool:
    """Return whether the world `points` form a horizontal plane that is under the centres of all `other_objects`."""
    lower, upper = points.min(axis=0), points.max(axis=0)
    if upper[2] - lower[2] > _MAX_GROUND_THICKNESS * (upper - lower)[:2].min() or not other_objects:
        return False
    centres = np.array([(other.min(axis=0) + other.max(axis=0)) / 2 for other in other_objects])
    return bool((centres >= lower - 1e-6).all() and (centres <= upper)[:, :2].all())


def _convert_name_to_caption(name: str) -> str:
    """Convert a node name such as "RedCar.001" or "red_car" to "a red car"."""
    words = re.sub(r"[._ ]\d+$", "", name)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_]+", " ", words).strip().lower() or "object"
    return with_article(words) if words.isascii() else words


def _round_values(values: Any, digits: int = _DIGITS) -> list[float]:
    return (np.round(values, digits) + 0.0).tolist()

"""Evaluate glTF nodes in their default pose: morph targets, skins, instances and base colours."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
lazy from trimesh.util import triangle_fans_to_faces, triangle_strips_to_faces

from poseadapter.rendering.mesh_formats.gltf_document import GltfDocument, JsonObject, compose_transform, get_extension
from poseadapter.rendering.mesh_formats.parts import MeshPart, convert_linear_to_srgb
from poseadapter.rendering.mesh_formats.resolver import MeshResolver
from poseadapter.rendering.solids import Array
from poseadapter.rendering.textures import WrapMode

TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = 4, 5, 6


def read_gltf(content: bytes, resolver: MeshResolver) -> list[MeshPart]:
    """Return a part for each visible primitive in the default scene of the `.gltf` or `.glb` file `content`."""
    document = GltfDocument(content, resolver)
    evaluator = GltfEvaluator(document)
    return [part for root in document.list_root_nodes() for part in evaluator.iter_parts(root)]


class GltfEvaluator:
    """Converts the nodes of `document` to parts in the scene's coordinates. Each image is decoded once."""

    def __init__(self, document: GltfDocument) -> None:
        self.document = document
        self._decode_texture = cache(document.resolver.decode_texture)

    def iter_parts(self, root: int) -> Iterator[MeshPart]:
        """Yield a part for each triangle primitive of node `root` and its visible descendants."""
        for index in self.document.iter_visible_nodes(root):
            if "mesh" not in (node := self.document.nodes[index]):
                continue
            mesh = self.document.json["meshes"][node["mesh"]]
            for primitive in mesh["primitives"]:
                if "POSITION" in primitive["attributes"] and primitive.get("mode", TRIANGLES) >= TRIANGLES:
                    yield self._evaluate_primitive(index, primitive, node.get("weights", mesh.get("weights", [])))

    def _evaluate_primitive(self, node_index: int, primitive: JsonObject, morph_weights: list[float]) -> MeshPart:
        attributes = {
            name: self._read_morphed_attribute(primitive, name, morph_weights)
            for name in primitive["attributes"]
            if name.startswith(("POSITION", "COLOR_0", "TEXCOORD_", "JOINTS_", "WEIGHTS_"))
        }
        node, vertex_count = self.document.nodes[node_index], len(attributes["POSITION"])
        points = np.column_stack([attributes["POSITION"], np.ones(vertex_count)])
        if "skin" in node and "JOINTS_0" in attributes:  # The joints replace the node's own transform.
            instances = self._apply_skin(self.document.json["skins"][node["skin"]], points, attributes)[None]
        else:
            instances = points @ (self.document.compute_world_transform(node_index) @ self._read_instances(node)).mT
        faces = self._read_faces(primitive, vertex_count)
        part = MeshPart(instances[:, faces, :3].reshape(-1, 3, 3))
        faces = np.tile(faces, (len(instances), 1))
        material = self.document.json["materials"][primitive["material"]] if "material" in primitive else None
        return self._apply_material(part, material, attributes, faces) if len(faces) else part

    def _read_morphed_attribute(self, primitive: JsonObject, name: str, morph_weights: list[float]) -> Array:
        values = self.document.read_accessor(primitive["attributes"][name])
        if name.startswith(("COLOR_", "WEIGHTS_")) and values.dtype.kind == "u":  # Some exporters omit `normalized`.
            values = values / np.iinfo(values.dtype).max
        values = values.astype(np.float64)
        for target, weight in zip(primitive.get("targets", []), morph_weights, strict=False):
            if weight and name in target:
                displacements = self.document.read_accessor(target[name])
                values[:, : displacements.shape[1]] += weight * displacements
        return values

    def _read_faces(self, primitive: JsonObject, vertex_count: int) -> NDArray[np.int64]:
        indices = np.arange(vertex_count)
        if "indices" in primitive:
            indices = self.document.read_accessor(primitive["indices"])[:, 0].astype(np.int64)
        if (mode := primitive.get("mode", TRIANGLES)) == TRIANGLES:
            return indices.reshape(-1, 3)
        return {TRIANGLE_STRIP: triangle_strips_to_faces, TRIANGLE_FAN: triangle_fans_to_faces}[mode]([indices])

    def _read_instances(self, node: JsonObject) -> Array:
        """Return the (N, 4, 4) transforms of the instances of `node`, relative to it."""
        accessors = get_extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
        names = [name for name in ("translation", "rotation", "scale") if name.upper() in accessors]
        rows = zip(*(self.document.read_accessor(accessors[name.upper()]) for name in names), strict=True)
        return np.array([compose_transform(**dict(zip(names, row, strict=True))) for row in rows] or [np.eye(4)])

    def _apply_skin(self, skin: JsonObject, points: Array, attributes: dict[str, Array]) -> Array:
        """Move the homogeneous (V, 4) `points` by linear blend skinning."""
        matrices = np.array([self.document.compute_world_transform(joint) for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            matrices = (
                matrices
                @ self.document.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT[: len(matrices)]
            )
        skinned = np.zeros_like(points)
        for name in filter(lambda name: name.startswith("JOINTS_"), attributes):
            weights = attributes[name.replace("JOINTS_", "WEIGHTS_")]
            for joints, joint_weights in zip(attributes[name].T.astype(np.int64), weights.T, strict=True):
                skinned += joint_weights[:, None] * np.matvec(matrices[joints], points)
        return np.divide(skinned, skinned[:, 3:], out=points, where=skinned[:, 3:] > 0)

    def _apply_material(
        self, part: MeshPart, material: JsonObject | None, attributes: dict[str, Array], faces: NDArray[np.int64]
    ) -> MeshPart:
        """Colour `part` by `material` and its vertex colours. With neither, it keeps the caption's colour."""
        if material is None and "COLOR_0" not in attributes:
            return part
        material = material or {}
        factor, texture_info = _select_base_colour(material)
        rgba = np.array(factor, np.float64)
        if (vertex_colours := attributes.get("COLOR_0")) is not None:
            rgba = rgba * np.pad(vertex_colours, ((0, 0), (0, 4 - vertex_colours.shape[1])), constant_values=1)[faces]
        if texture_info:
            part = self._apply_texture(part, texture_info, attributes, faces)
        if part.texture or not texture_info or (rgba[..., :3] < 1).any():  # A lost texture leaves no colour.
            part = replace(part, colours=convert_linear_to_srgb(rgba[..., :3]))
        if (alpha_mode := material.get("alphaMode", "OPAQUE")) == "OPAQUE":
            return replace(part, alpha_texture=None)
        cutoff = material.get("alphaCutoff", 0.5) if alpha_mode == "MASK" else None
        return replace(part, alpha=rgba[..., 3:], alpha_cutoff=cutoff)

    def _apply_texture(
        self, part: MeshPart, texture_info: JsonObject, attributes: dict[str, Array], faces: NDArray[np.int64]
    ) -> MeshPart:
        document, transform = self.document, get_extension(texture_info, "KHR_texture_transform")
        definition = document.json["textures"][texture_info["index"]]
        sources = [definition, *definition.get("extensions", {}).values()]
        image_index = next((source["source"] for source in sources if "source" in source), None)
        uv = attributes.get(f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}")
        if image_index is None or uv is None:
            document.resolver.warnings.append(f"lacks the image or the UVs of texture {texture_info['index']}")
            return part
        image = document.json["images"][image_index]
        name = image.get("uri", "data:")
        name = image.get("name", f"image {image_index}") if name.startswith("data:") else name
        texture, alpha_texture = self._decode_texture(document.images[image_index], name)
        cosine, sine = math.cos(transform.get("rotation", 0)), math.sin(transform.get("rotation", 0))
        uv = uv * transform.get("scale", 1) @ [[cosine, -sine], [sine, cosine]] + transform.get("offset", 0)
        sampler = document.json["samplers"][definition["sampler"]] if "sampler" in definition else {}
        part = replace(part, uv=(uv * (1, -1) + (0, 1))[faces], texture=texture, alpha_texture=alpha_texture)
        return part.with_wrap_modes(*(WrapMode(sampler.get(key, WrapMode.REPEAT)) for key in ("wrapS", "wrapT")))


def _select_base_colour(material: JsonObject) -> tuple[list[float], JsonObject | None]:
    """Return the linear RGBA factor and the texture that colour `material`. A black one shows its emission."""
    properties, prefix = material.get("pbrMetallicRoughness", {}), "baseColor"
    if specular_glossiness := get_extension(material, "KHR_materials_pbrSpecularGlossiness"):
        properties, prefix = specular_glossiness, "diffuse"
    *rgb, alpha = properties.get(f"{prefix}Factor", [1, 1, 1, 1])
    if not any(rgb) and any(emission := material.get("emissiveFactor", [])):
        return [*emission, alpha], material.get("emissiveTexture")
    return [*rgb, alpha], properties.get(f"{prefix}Texture")

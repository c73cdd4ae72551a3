"""A glTF 2.0 document: its JSON, its accessors as arrays, and its node hierarchy."""

import base64
import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from trimesh.transformations import quaternion_matrix

from poseadapter.errors import PoseAdapterError
from poseadapter.rendering.mesh_formats.resolver import MeshResolver
from poseadapter.rendering.mesh_limits import check_gltf_sizes
from poseadapter.rendering.solids import Array

JsonObject = dict[str, Any]

SUPPORTED_EXTENSIONS = {
    *("EXT_mesh_gpu_instancing", "EXT_texture_avif", "EXT_texture_webp", "KHR_materials_pbrSpecularGlossiness"),
    *("KHR_mesh_quantization", "KHR_node_visibility", "KHR_texture_transform"),
    *("KHR_lights_punctual", "KHR_materials_unlit"),  # These affect only lighting, and a guide has its own.
}
_COMPRESSION_EXTENSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_COMPONENT_TYPES = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}


def get_extension(owner: JsonObject, name: str) -> JsonObject:
    """Return the properties that the extension `name` adds to `owner`, which are empty if it adds none."""
    return owner.get("extensions", {}).get(name, {})


def compose_transform(translation: Any = (0, 0, 0), rotation: Any = (0, 0, 0, 1), scale: Any = (1, 1, 1)) -> Array:
    """Return the 4 x 4 matrix that applies `scale`, the (x, y, z, w) quaternion `rotation`, and `translation`."""
    matrix = quaternion_matrix(np.roll(rotation, 1)) * [*scale, 1]
    matrix[:3, 3] = translation
    return matrix


class GltfDocument:
    """The `.gltf` or `.glb` file `content`, with the buffers and images that it names."""

    def __init__(self, content: bytes, resolver: MeshResolver) -> None:
        binary_chunk = b""
        if content.startswith(b"glTF"):
            json_end = 20 + struct.unpack_from("<I", content, 12)[0]
            content, binary_chunk = content[20:json_end], content[json_end + 8 :]
        self.json: JsonObject = json.loads(content)
        self.resolver = resolver
        self._check_compatibility()
        check_gltf_sizes(self.json)
        self._buffers = [
            self._read_uri(buffer["uri"], is_required=True) if "uri" in buffer else binary_chunk
            for buffer in self.json.get("buffers", [])
        ]
        # Every image is read, in order, because the digest in a stored PNG covers them all.
        self.images = [self._read_image(image) for image in self.json.get("images", [])]
        self.nodes: list[JsonObject] = self.json.get("nodes", [])
        self._parents = {child: index for index, node in enumerate(self.nodes) for child in node.get("children", [])}
        self._world_transforms: dict[int, Array] = {}

    def read_accessor(self, index: int) -> NDArray[Any]:
        """Return the (count, components) values of an accessor, with its sparse values and normalization applied."""
        accessor = self.json["accessors"][index]
        shape = accessor["count"], _COMPONENT_COUNTS[accessor["type"]]
        values = self._read_array(accessor, shape, accessor["componentType"])
        if sparse := accessor.get("sparse"):
            rows = self._read_array(sparse["indices"], (sparse["count"], 1), sparse["indices"]["componentType"])
            values[rows[:, 0]] = self._read_array(sparse["values"], (len(rows), shape[1]), accessor["componentType"])
        return np.maximum(values / np.iinfo(values.dtype).max, -1) if accessor.get("normalized") else values

    def list_root_nodes(self) -> list[int]:
        """Return the top-level nodes of the default scene, or of the whole file if it has no scene."""
        if scenes := self.json.get("scenes"):
            return list(dict.fromkeys(scenes[self.json.get("scene", 0)].get("nodes", [])))
        return [index for index in range(len(self.nodes)) if index not in self._parents]

    def iter_visible_nodes(self, root: int) -> Iterator[int]:
        """Yield `root` and its descendants, except hidden nodes and theirs."""
        if get_extension(self.nodes[root], "KHR_node_visibility").get("visible", True):
            yield root
            for child in self.nodes[root].get("children", []):
                yield from self.iter_visible_nodes(child)

    def compute_world_transform(self, index: int) -> Array:
        """Return the 4 x 4 matrix from the coordinates of node `index` to those of the scene."""
        if index not in self._world_transforms:
            node = self.nodes[index]
            matrix = compose_transform(**{key: node[key] for key in node.keys() & {"translation", "rotation", "scale"}})
            if "matrix" in node:
                matrix = np.reshape(node["matrix"], (4, 4)).T
            if index in self._parents:
                matrix = self.compute_world_transform(self._parents[index]) @ matrix
            self._world_transforms[index] = matrix
        return self._world_transforms[index]

    def _check_compatibility(self) -> None:
        if not (version := str(self.json.get("asset", {}).get("version", "2.0"))).startswith("2"):
            raise PoseAdapterError(f"it is glTF version {version:.20}. Export it again as glTF 2.0.")
        if unsupported := set(self.json.get("extensionsRequired", [])) - SUPPORTED_EXTENSIONS:
            remedy = "compression" if unsupported <= _COMPRESSION_EXTENSIONS else "unsupported extensions"
            names = ", ".join(sorted(unsupported))
            raise PoseAdapterError(f"it requires {names:.200}, which is not supported. Export it without {remedy}.")

    def _read_uri(self, uri: str, is_required: bool = False) -> bytes | None:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        return self.resolver.read_dependency(uri, is_required)

    def _read_image(self, image: JsonObject) -> bytes | None:
        if image.get("mimeType") == "image/ktx2":
            return b""  # undecodable
        return bytes(self._read_view(image["bufferView"])) if "bufferView" in image else self._read_uri(image["uri"])

    def _read_view(self, index: int) -> memoryview:
        view = self.json["bufferViews"][index]
        return memoryview(self._buffers[view["buffer"]] or b"")[view.get("byteOffset", 0) :][: view["byteLength"]]

    def _read_array(self, source: JsonObject, shape: tuple[int, int], component_type: int) -> NDArray[Any]:
        """Copy an array from the `bufferView` of `source`. Without one, the array is zero."""
        dtype = np.dtype(_COMPONENT_TYPES[component_type])
        if "bufferView" not in source:
            return np.zeros(shape, dtype)
        stride = self.json["bufferViews"][source["bufferView"]].get("byteStride") or shape[1] * dtype.itemsize
        view = np.frombuffer(self._read_view(source["bufferView"]), np.uint8)[source.get("byteOffset", 0) :]
        if stride < 0 or (shape[0] - 1) * stride + shape[1] * dtype.itemsize > len(view):
            raise ValueError(f"an accessor exceeds buffer view {source['bufferView']}")
        return np.ndarray(shape, dtype, view, strides=(stride, dtype.itemsize)).copy()

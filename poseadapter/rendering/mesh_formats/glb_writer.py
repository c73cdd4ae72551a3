"""Write a triangle mesh as a self-contained GLB file."""

import json
import struct
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.io.images import encode_png
from poseadapter.rendering.mesh_formats.gltf_document import JsonObject
from poseadapter.rendering.textures import Texture
from poseadapter.rendering.triangles import TriangleMesh

_FLOAT_COMPONENT = 5126


def encode_glb(mesh: TriangleMesh) -> bytes:
    """Encode `mesh`, whose corners are in glTF's axes, with a primitive per texture and one for uncoloured faces."""
    builder, primitives = _GlbBuilder(), []
    is_uncoloured = np.isnan(mesh.colours).any(axis=(1, 2))
    linear_colours = np.where(mesh.colours <= 0.04045, mesh.colours / 12.92, ((mesh.colours + 0.055) / 1.055) ** 2.4)
    if is_uncoloured.any():
        primitives.append({"attributes": {"POSITION": builder.add_accessor(mesh.corners[is_uncoloured])}})
    for texture_index in np.unique(mesh.texture_indices[~is_uncoloured]).tolist():
        arrays: dict[str, NDArray[Any]] = {"POSITION": mesh.corners, "COLOR_0": linear_colours}
        primitive: JsonObject = {}
        if texture_index >= 0:
            arrays["TEXCOORD_0"] = mesh.uv * (1, -1) + (0, 1)
            primitive["material"] = builder.add_material(mesh.textures[texture_index])
        faces = ~is_uncoloured & (mesh.texture_indices == texture_index)
        primitive["attributes"] = {name: builder.add_accessor(array[faces]) for name, array in arrays.items()}
        primitives.append(primitive)
    builder.add_entry("meshes", {"primitives": primitives})
    builder.add_entry("scenes", {"nodes": [builder.add_entry("nodes", {"name": mesh.name, "mesh": 0})]})
    return builder.encode()


class _GlbBuilder:
    """Accumulates the top-level lists of a glTF document, and its binary buffer."""

    def __init__(self) -> None:
        self.lists: dict[str, list[JsonObject]] = defaultdict(list)
        self.buffer = bytearray()

    def add_entry(self, list_name: str, entry: JsonObject) -> int:
        self.lists[list_name].append(entry)
        return len(self.lists[list_name]) - 1

    def add_view(self, content: bytes) -> int:
        view = {"buffer": 0, "byteOffset": len(self.buffer), "byteLength": len(content)}
        self.buffer += content + bytes(-len(content) % 4)
        return self.add_entry("bufferViews", view)

    def add_accessor(self, array: NDArray[Any]) -> int:
        rows = array.reshape(-1, array.shape[-1]).astype("<f4")
        layout = {"componentType": _FLOAT_COMPONENT, "type": f"VEC{rows.shape[1]}", "count": len(rows)}
        bounds = {"min": rows.min(axis=0).tolist(), "max": rows.max(axis=0).tolist()}
        return self.add_entry("accessors", {"bufferView": self.add_view(rows.tobytes()), **layout, **bounds})

    def add_material(self, texture: Texture) -> int:
        view = self.add_view(encode_png(Image.fromarray(texture.pixels)))
        source = self.add_entry("images", {"bufferView": view, "mimeType": "image/png"})
        sampler = self.add_entry("samplers", dict(zip(("wrapS", "wrapT"), texture.wrap_modes, strict=True)))
        texture_info = {"index": self.add_entry("textures", {"source": source, "sampler": sampler})}
        return self.add_entry("materials", {"pbrMetallicRoughness": {"baseColorTexture": texture_info}})

    def encode(self) -> bytes:
        document = {"asset": {"version": "2.0"}, "scene": 0, "buffers": [{"byteLength": len(self.buffer)}]}
        text = json.dumps(document | self.lists).encode()
        chunks = {b"JSON": text + b" " * (-len(text) % 4), b"BIN\0": bytes(self.buffer)}
        body = b"".join(struct.pack("<I4s", len(content), kind) + content for kind, content in chunks.items())
        return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body

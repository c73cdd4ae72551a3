"""The `mesh` field of an object: a built-in proxy name, "none" or a mesh file."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from poseadapter.layout.files import FileReference, parse_file_path, parse_sha256
from poseadapter.layout.problems import DUPLICATE_KEY

NO_PROXY = "none"
PROXY_NAMES = (
    *("person", "animal", "horse", "dog", "cat", "bird", "duck", "fish"),
    *("car", "van", "truck", "bus", "train", "bicycle", "motorcycle", "plane", "boat"),
    *("chair", "sofa", "bench", "bed", "laptop", "screen", "camera", "shoe", "house"),
)
SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off")
AXES = ("+x", "-x", "+y", "-y", "+z", "-z")


@dataclass(frozen=True)
class MeshFile(FileReference):
    """A mesh file, and which of its axes point to the object's front and top. The defaults follow glTF."""

    front: str = "+z"
    up: str = "+y"


def get_mesh_name(mesh: str | MeshFile | None) -> str | None:
    """Return the proxy name, or the base name of the mesh file."""
    return Path(mesh.file).name if isinstance(mesh, MeshFile) else mesh


def _parse_mesh(value: Any) -> str | MeshFile:
    if isinstance(value, MeshFile):
        value = asdict(value)
    if isinstance(value, Mapping):
        return _parse_mesh_file(value)
    if isinstance(value, PurePath) or (isinstance(value, str) and re.search(r"[./\\]", value)):
        return _parse_mesh_file({"file": value})
    if not isinstance(value, str):
        raise ValueError(f'{value!r:.40} has the wrong form. Write a name such as "car", "van.glb" or "{NO_PROXY}".')
    name = value.strip().lower()
    if name not in (*PROXY_NAMES, NO_PROXY):
        suggestions = get_close_matches(name[:40], (*PROXY_NAMES, NO_PROXY), n=1)
        hint = (
            f'Did you mean "{suggestions[0]}"?'
            if suggestions
            else f"Choose from {', '.join(PROXY_NAMES)}, or {NO_PROXY}."
        )
        raise ValueError(f'"{value:.40}" is not a built-in proxy. {hint} A file needs its suffix, as in "van.glb".')
    return name


def _parse_mesh_file(data: Mapping[str, Any]) -> MeshFile:
    for key, value in data.items():
        if key not in MeshFile.__dataclass_fields__:
            raise ValueError(f'unknown key "{key!s:.40}". Use "file", "front" and "up".')
        if value is DUPLICATE_KEY:
            raise ValueError(f'the key "{key}" is given twice. Keep one.')
    front, up = _parse_axis(data, "front"), _parse_axis(data, "up")
    if front[1] == up[1]:
        raise ValueError(f'"front" is {front} and "up" is {up}, which lie along one axis. Set both, to different axes.')
    return MeshFile(_parse_file_name(data.get("file")), front, up, sha256=parse_sha256(data.get("sha256")))


def _parse_file_name(value: Any) -> str:
    if not isinstance(value, str | PurePath):
        raise ValueError('it needs a "file", such as {"file": "van.glb", "front": "-z", "up": "+y"}.')
    if not (name := parse_file_path(value)).lower().endswith(SUFFIXES):
        raise ValueError(f"{name!r:.60} is not a mesh format that can be read. Use {', '.join(SUFFIXES)}.")
    return name


def _parse_axis(data: Mapping[str, Any], key: str) -> str:
    if (value := data.get(key)) is None:
        return getattr(MeshFile, key)
    text = str(value).replace(" ", "").replace("\u2212", "-").lower()
    axis = text if text[:1] in "+-" else f"+{text}"
    if axis not in AXES:
        raise ValueError(f'"{key}" is {value!r:.20}, which is not an axis. Write one of {", ".join(AXES)}.')
    return axis


_FILE_SCHEMA = {"type": "string", "pattern": r"\.\w+$"}
_SCHEMA = {
    "anyOf": [
        {"enum": [*PROXY_NAMES, NO_PROXY]},
        _FILE_SCHEMA,
        {
            "type": "object",
            "properties": {
                "file": _FILE_SCHEMA,
                "front": {"enum": [*AXES]},
                "up": {"enum": [*AXES]},
                "sha256": {"type": "string"},
            },
            "required": ["file"],
            "additionalProperties": False,
        },
    ]
}
MeshField = Annotated[
    str | MeshFile, PlainValidator(_parse_mesh), PlainSerializer(lambda mesh: mesh), WithJsonSchema(_SCHEMA)
]

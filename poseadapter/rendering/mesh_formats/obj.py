"""Read Wavefront OBJ files with trimesh, after rewriting the face statements that it misreads."""

import io
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
lazy from trimesh.exchange.obj import load_obj, parse_mtl

from poseadapter.rendering.mesh_formats.parts import MeshPart, convert_linear_to_srgb
from poseadapter.rendering.mesh_formats.polygons import triangulate_polygons
from poseadapter.rendering.mesh_formats.resolver import MeshResolver
from poseadapter.rendering.solids import Array
from poseadapter.rendering.textures import WrapMode

_TEXTURE_OPTION = re.compile(r"-(o|s|t|mm|bm|boost|texres|clamp|blend[uv]|cc)((?: (?:on|off|-?[\d.]+)(?= ))+) ")
_ABSENT_COLOUR = " -1 -1 -1"

FaceGroups = dict[tuple[str, bool], list[list[str]]]  # each face's corners, by material name and presence of UVs


def read_obj(content: bytes, resolver: MeshResolver) -> list[MeshPart]:
    """Return a part for each material of the OBJ file `content`, and another for that material's faces without UVs."""
    statements, groups = _group_statements(content.decode())
    materials = _read_materials(statements["mtllib"], resolver)
    if not groups:
        return []
    vertex_lines = statements["v"]
    if any(len(line.split()) >= 6 for line in vertex_lines):  # Only some of the objects may have vertex colours.
        vertex_lines = [line + _ABSENT_COLOUR * (len(line.split()) == 3) for line in vertex_lines]
    vertex_text = "".join(f"\nv {line}" for line in vertex_lines)
    vertices = load_obj(io.StringIO(vertex_text))["vertices"]
    lines = [vertex_text, *(f"vt {line}" for line in statements["vt"])]
    for index, faces in enumerate(groups.values()):
        lines += [f"g {index}", *_triangulate_faces(faces, vertices)]
    geometries = load_obj(io.StringIO("\n".join(lines)), skip_materials=True, split_groups=True)["geometry"]
    decode_texture, parts = cache(resolver.decode_texture), []
    for index, (material_name, _) in enumerate(groups):
        if geometry := geometries.get(str(index)):
            material = materials.get(material_name, {})
            part = _create_untextured_part(geometry, material)
            if "texture_content" in material and (uv := getattr(geometry["visual"], "uv", None)) is not None:
                texture, alpha_texture = decode_texture(material["texture_content"], material["texture_name"])
                textured_part = replace(part, texture=texture, alpha_texture=alpha_texture, uv=uv[geometry["faces"]])
                part = _apply_texture_options(textured_part, material) if texture else part
            parts.append(part)
    return parts


def _group_statements(text: str) -> tuple[dict[str, list[str]], FaceGroups]:
    """Return the arguments of the statements in `text` by keyword, and its faces with absolute indices."""
    statements: dict[str, list[str]] = defaultdict(list)
    groups: FaceGroups = defaultdict(list)
    material_name = ""
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        keyword, _, arguments = " ".join(line.split()).partition(" ")
        if keyword == "usemtl":
            material_name = arguments
        elif keyword != "f":
            statements[keyword].append(arguments if keyword == "mtllib" else arguments.partition("#")[0])
        elif corners := re.sub(r"(?<=\d)(/[^/ ]*)/\S*", r"\1", arguments.partition("#")[0]).split():  # omits normals
            if "-" in arguments:
                counts = len(statements["v"]), len(statements["vt"])
                corners = [_make_indices_absolute(corner, counts) for corner in corners]
            groups[material_name, bool(corners[0].partition("/")[2])].append(corners)
    return statements, groups


def _make_indices_absolute(corner: str, counts: tuple[int, int]) -> str:
    """Convert the negative indices of `corner`, which count back from the `counts` of vertices and UVs so far."""
    indices = zip(corner.split("/"), counts, strict=False)
    return "/".join(str(count + 1 + int(index)) if index.startswith("-") else index for index, count in indices)


def _triangulate_faces(faces: list[list[str]], vertices: Array) -> list[str]:
    corners = np.array([corner.rstrip("/") for face in faces for corner in face], object)
    indices = np.array([int(corner.partition("/")[0]) - 1 for corner in corners])
    if indices.min() < 0:
        raise IndexError(f"vertex index {indices.min() + 1} is out of range")
    triangles = triangulate_polygons(vertices[indices], np.array([len(face) for face in faces]))
    return [f"f {a} {b} {c}" for a, b, c in corners[triangles].tolist()]


def _read_materials(library_names: list[str], resolver: MeshResolver) -> dict[str, dict[str, Any]]:
    """Return the materials of the MTL files `library_names`, each with the content and options of its base texture."""
    materials: dict[str, dict[str, Any]] = {}
    for library_name in dict.fromkeys(library_names):
        content = resolver.read_dependency(library_name) or b""
        # Trimesh would open map_Kd itself and suppress errors. It returns the words of any unknown statement.
        for name, material in parse_mtl(re.sub(rb"(?im)^[ \t]*map_kd", b"texture", content)).items():
            # The format has no colour space. Blender writes linear values, and most other exporters write sRGB.
            colour = np.resize(material.get("kd", np.nan), 3)
            is_linear = content.startswith(b"# Blender")
            materials[name] = material | {"kd": convert_linear_to_srgb(colour) if is_linear else colour}
    for material in materials.values():
        if statement := " ".join(material.get("texture", [])):
            material["texture_options"] = {key: value.split() for key, value in _TEXTURE_OPTION.findall(statement)}
            material["texture_name"] = _TEXTURE_OPTION.sub("", statement)
            material["texture_content"] = resolver.read_dependency(material["texture_name"])
    return materials


def _create_untextured_part(geometry: dict[str, Any], material: dict[str, Any]) -> MeshPart:
    """Colour `geometry` by its sRGB vertex colours where it has them, and elsewhere by the material's Kd."""
    faces = geometry["faces"]
    colours = material.get("kd", np.full(3, np.nan))
    if (vertex_colours := geometry.get("vertex_colors")) is not None:
        scale = 255 if vertex_colours.max() > 2 else 1
        colours = np.where(vertex_colours < 0, colours, vertex_colours / scale)[faces]
    return MeshPart(geometry["vertices"][faces], colours, alpha=np.array(material.get("d", [1])[-1:], np.float64))


def _apply_texture_options(part: MeshPart, material: dict[str, Any]) -> MeshPart:
    """Replace the colours of `part` by its texture, with the scale, offset and wrap mode of `material`."""
    options = material["texture_options"]
    scale, offset = (np.array([*options.get(key, []), pad, pad][:2], np.float64) for key, pad in (("s", 1), ("o", 0)))
    wrap_mode = WrapMode.CLAMP_TO_EDGE if options.get("clamp") == ["on"] else WrapMode.REPEAT
    part = replace(part, colours=np.ones(3), uv=part.uv * scale + offset).with_wrap_modes(wrap_mode, wrap_mode)
    return part if "map_d" in material else replace(part, alpha_texture=None)

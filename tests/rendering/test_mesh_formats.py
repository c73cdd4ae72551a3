import base64
import json
import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw

from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.layout import Layout, MeshFile
from poseadapter.rendering.guide import render_guide
from poseadapter.rendering.mesh_files import hash_mesh, load_mesh
from poseadapter.rendering.mesh_formats.glb_writer import encode_glb

SQUARE = np.float32([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 0], [0, 1, 0]])
SQUARE_OBJ = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
QUARTER_TURN = [0, 0, 0.5**0.5, 0.5**0.5]  # about z
COLOUR_LETTERS = {(1, 0, 0): "R", (0, 1, 0): "G", (0, 0, 1): "B", (1, 1, 0): "Y", (1, 0, 1): "M", (1, 1, 1): "W"}


def render_mesh(path, side=48, **angles):
    item = {"caption": "a magenta thing", "box": [0, 0, 1, 1], "azimuth": 0, "mesh": path, **angles}
    return render_guide(Layout.parse({"objects": [item]}), side)


def describe_grid(path, side=2):
    """Return a letter for the colour of each cell of a `side` x `side` grid, or "." for an empty one, row by row."""
    guide = render_mesh(path, 8 * side)
    colours = (np.asarray(guide.image)[4::8, 4::8].reshape(-1, 3) > 100).tolist()
    is_covered = guide.coverage[4::8, 4::8].ravel() > 0.5
    return "".join(
        COLOUR_LETTERS[tuple(rgb)] if covered else "." for rgb, covered in zip(colours, is_covered, strict=True)
    )


def write_texture(path, alpha=(255, 255, 255, 255)):
    colours = 255 * np.uint8(list(COLOUR_LETTERS)[:4])
    Image.fromarray(np.column_stack([colours, np.uint8(alpha)]).reshape(2, 2, 4)).save(path)


def write_gltf(path, arrays, primitive=None, **document):
    """Write a file whose accessors are `arrays`. By default it has one node, whose positions are the first array."""
    component_types = {"float32": 5126, "uint8": 5121, "uint16": 5123}
    arrays = [array if isinstance(array, np.ndarray) else np.float32(array) for array in arrays]
    types = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
    defaults = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}} | (primitive or {})]}],
        "buffers": [{"uri": f"data:;base64,{base64.b64encode(array.tobytes()).decode()}"} for array in arrays],
        "bufferViews": [{"buffer": index, "byteLength": array.nbytes} for index, array in enumerate(arrays)],
        "accessors": [
            {
                "bufferView": i,
                "count": len(a),
                "componentType": component_types[a.dtype.name],
                "type": types[a.shape[1]],
            }
            for i, a in enumerate(arrays)
        ],
    }
    path.write_text(json.dumps(defaults | document))
    return path


def write_ply(path, polygons, encoding):
    points = np.concatenate(polygons)
    faces = np.split(np.arange(len(points)), np.cumsum(list(map(len, polygons)))[:-1])
    counts = len(points), len(faces)
    header = f"OFF\n# a comment\n{counts[0]} {counts[1]} 0\n"
    if path.suffix == ".ply":
        header = (
            f"ply\nformat {encoding} 1.0\nelement vertex {counts[0]}\nproperty float x\nproperty float y\n"
            f"property float z\nelement face {counts[1]}\nproperty list uchar uint vertex_indices\nend_header\n"
        )
    if encoding == "ascii":
        rows = [*points.tolist(), *([len(face), *face] for face in faces)]
        path.write_text(header + "".join(" ".join(map(str, row)) + "\n" for row in rows))
    else:
        order = ">" if "big" in encoding else "<"
        face_bytes = b"".join(struct.pack(f"{order}B{len(face)}I", len(face), *face) for face in faces)
        path.write_bytes(header.encode() + points.astype(f"{order}f4").tobytes() + face_bytes)


def write_obj(path, polygons, is_relative):
    lines, vertex_count = [], 0
    for polygon in polygons:
        vertex_count += len(polygon)
        indices = np.arange(-len(polygon), 0) + (0 if is_relative else vertex_count + 1)
        lines += [
            f"o part{vertex_count}",
            *(f"v {x} {y} {z}" for x, y, z in polygon),
            "f " + " ".join(map(str, indices)),
        ]
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("seed", range(8))
def test_every_format_gives_the_same_silhouette(tmp_path, seed):
    """The polygons are random stars. A fan from a star's centre is its exact triangulation."""
    random, polygons, triangles = np.random.default_rng(seed), [], []
    for corner_count in random.integers(4, 12, size=random.integers(1, 5)):
        angles = (np.arange(corner_count) + random.uniform(0, 0.8, corner_count)) * 2 * np.pi / corner_count
        outline = np.column_stack([np.cos(angles), np.sin(angles)]) * random.choice([0.3, 1], (corner_count, 1))
        centre = random.uniform(-1, 1, 3)
        polygons.append(polygon := centre + outline @ np.linalg.qr(random.normal(size=(3, 3)))[0][:2])
        triangles += [[centre, polygon[index - 1], polygon[index]] for index in range(corner_count)]
    write_obj(tmp_path / "absolute.obj", polygons, is_relative=False)
    write_obj(tmp_path / "relative.obj", polygons, is_relative=True)
    write_ply(tmp_path / "ascii.off", polygons, "ascii")
    for encoding in "ascii", "binary_little_endian", "binary_big_endian":
        write_ply(tmp_path / f"{encoding}.ply", polygons, encoding)
    facets = b"".join(struct.pack("<12fH", 0, 0, 0, *np.ravel(triangle), 0) for triangle in triangles)
    (tmp_path / "binary.stl").write_bytes(struct.pack("<80xI", len(triangles)) + facets)
    reference = write_gltf(tmp_path / "fans.gltf", [np.reshape(triangles, (-1, 3)).tolist()])
    (tmp_path / "fans.glb").write_bytes(encode_glb(load_mesh(MeshFile(str(reference), "+x", "+z"))))
    view = {"azimuth": random.uniform(0, 360), "polar": random.uniform(-60, 60)}
    expected = render_mesh(reference, **view).coverage
    assert 0.03 < expected.mean() < 0.9
    for path in tmp_path.iterdir():
        assert np.abs(render_mesh(path, **view).coverage - expected).sum() < 0.002 * expected.sum(), path.name


def test_concave_polygon_matches_pillow(tmp_path):
    outline = np.array([(0, 0), (6, 0), (6, 6), (5, 6), (5, 1), (1, 1), (1, 6), (0, 6)])
    write_obj(tmp_path / "u.obj", [np.pad(outline, ((0, 0), (0, 1)))], is_relative=False)
    expected = Image.new("1", (96, 96))
    ImageDraw.Draw(expected).polygon((16 * outline).ravel().tolist(), 1)
    assert (render_mesh(tmp_path / "u.obj", 96).coverage[::-1] != np.asarray(expected)).mean() < 0.03


def test_binary_ply_with_mixed_faces_keeps_vertex_colours(tmp_path):
    """The faces average four corners, like the first, so the file has the length of one with only quads."""
    header = (
        "ply\nformat binary_little_endian 1.0\nelement vertex 5\nproperty float x\nproperty float y\nproperty float z\n"
        "property uchar red\nproperty uchar green\nproperty uchar blue\nelement face 3\n"
        "property list uchar uint vertex_indices\nelement edge 0\nproperty int vertex1\nend_header\n"
    )
    points = (0, 0), (2, 0), (2, 2), (0, 2), (0, 1)
    vertices = b"".join(struct.pack("<3f3B", x, y, 0, 200, 200, 0) for x, y in points)
    faces = b"".join(struct.pack(f"<B{count}I", count, *range(count)) for count in (4, 3, 5))
    (tmp_path / "mixed.ply").write_bytes(header.encode() + vertices + faces)
    assert describe_grid(tmp_path / "mixed.ply") == "YYYY"


@pytest.mark.parametrize("name", ["monkey", "brown", "vertex_green", "u_shape", "rigged", "shadow"])
def test_blender_exports_of_one_object_match(shared, name):
    directory = shared / "data/blender"
    paths = [path for path in directory.glob(f"{name}.*") if path.suffix != ".mtl"]
    paths += [directory / "monkey.glb"] * (name == "shadow")
    # Blender exports PLY with z up.
    meshes = [{"file": path, **({"front": "-y", "up": "+z"} if path.suffix == ".ply" else {})} for path in paths]
    first, second = (render_mesh(mesh, 96, azimuth=30, polar=35) for mesh in meshes)
    assert np.abs(first.coverage - second.coverage).sum() < 0.02 * first.coverage.sum()
    assert np.abs(np.asarray(first.image, int) - second.image).mean() < 2


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("map_Kd PAINT.PNG", "RGBY"),
        ("map_Kd -o 0.5 0 0 paint.png", "GRYB"),
        ("map_Kd -s 0.5 0.5 1 paint.png", "BBBB"),
        ("map_Kd -clamp on -o 0.5 0 paint.png", "GGYY"),
        ("map_Kd paint.png\nmap_d paint.png", "R.BY"),
    ],
)
def test_obj_texture_statements(tmp_path, statement, expected):
    write_texture(tmp_path / "Paint.png", alpha=(255, 0, 255, 255))
    (tmp_path / "a.mtl").write_text(f"newmtl paint\n{statement}\n")
    (tmp_path / "a.obj").write_text(
        f"mtllib a.mtl\n{SQUARE_OBJ}vn 0 0 1\nusemtl paint\nf -4/-4/-1 -3/-3/-1 -2/-2/-1 -1/-1/-1"
    )
    assert describe_grid(tmp_path / "a.obj") == expected


def test_obj_parts_keep_their_own_colour_sources(tmp_path):
    write_texture(tmp_path / "paint.png")
    (tmp_path / "a.mtl").write_text("newmtl paint\nKd 1 1 1\nmap_Kd paint.png\n")
    (tmp_path / "b.mtl").write_text("newmtl shadow\nKd 0 0 0\nd 0\n")
    (tmp_path / "a.obj").write_text(
        "mtllib a.mtl\nmtllib b.mtl\nvt 0.2 0.8\nvn 0 0 1\n"
        "v 0 1 0 0 1 0\nv 1 1 0 0 1 0\nv 1 2 0 0 1 0\nv 0 2 0 0 1 0\nf 1/1 2/1 3/1 4/1\n"  # vertex colours beside UVs
        "v 0 0 0\nv 1 0 0\nv 2 0 0\nv 2 1 0\nusemtl paint\nf 5/1 6/1 2/1 1/1\nf 6//1 7//1 8//1 2//1\n"
        "v 9 9 0\nusemtl shadow\nf 5 7 9\n"
    )
    assert describe_grid(tmp_path / "a.obj") == "G.RW"


@pytest.mark.parametrize(
    ("exporter", "colour"), [("Blender 5.3.1", "0.2 0.05 0.01"), ("SketchUp", "0.485 0.248 0.099")]
)
def test_obj_and_gltf_base_colours_match(tmp_path, exporter, colour):
    (tmp_path / "a.mtl").write_text(f"# {exporter}\nnewmtl brown\nKd {colour}\n")
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\n{SQUARE_OBJ}usemtl brown\nf 1 2 3 4")
    material = {"pbrMetallicRoughness": {"baseColorFactor": [0.2, 0.05, 0.01, 1]}}
    for path in tmp_path / "a.obj", write_gltf(tmp_path / "a.gltf", [SQUARE], {"material": 0}, materials=[material]):
        assert render_mesh(path).image.getpixel((9, 9)) == (124, 63, 25)


def test_16_bit_texture_is_scaled_and_undecodable_texture_is_reported(tmp_path, capsys):
    Image.fromarray(np.full((2, 2), 8000, np.uint16)).save(tmp_path / "paint.png")
    (tmp_path / "a.mtl").write_text("newmtl paint\nKd 0 1 0\nmap_Kd paint.png\n")
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\n{SQUARE_OBJ}usemtl paint\nf 1/1 2/2 3/3 4/4")
    assert render_mesh(tmp_path / "a.obj").image.getpixel((9, 9)) == (31, 31, 31)
    (tmp_path / "paint.png").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert describe_grid(tmp_path / "a.obj") == "GGGG"
    assert "'paint.png', which cannot be decoded" in capsys.readouterr().err


def make_base_texture(transform=None, **texture_info):
    extensions = {"KHR_texture_transform": transform or {}}
    return {"pbrMetallicRoughness": {"baseColorTexture": {"index": 0, "extensions": extensions, **texture_info}}}


@pytest.mark.parametrize(
    ("material", "sampler", "expected"),
    [
        (make_base_texture(), {}, "RGBY"),
        (make_base_texture(texCoord=1), {}, "BYRG"),
        (make_base_texture({"texCoord": 1}), {}, "BYRG"),
        (make_base_texture({"offset": [0.5, 0]}), {}, "GRYB"),
        (make_base_texture({"scale": [1, 0.5]}), {}, "RGRG"),
        (make_base_texture({"offset": [0, 1], "rotation": np.pi / 2}), {}, "BRYG"),
        (make_base_texture({"offset": [1, 1]}), {"wrapS": 33071}, "GGYY"),
        (make_base_texture({"offset": [1, 1]}), {"wrapT": 33648}, "BYRG"),
        (make_base_texture() | {"alphaMode": "MASK"}, {}, "R.BY"),
        (make_base_texture() | {"alphaMode": "MASK", "alphaCutoff": 0.2}, {}, "RGBY"),
        (make_base_texture() | {"alphaMode": "BLEND"}, {}, "R.BY"),
        ({"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": {"index": 0}}}}, {}, "RGBY"),
        ({"pbrMetallicRoughness": {"baseColorFactor": [0, 0, 0, 1]}, "emissiveFactor": [0, 1, 0]}, {}, "GGGG"),
        ({"pbrMetallicRoughness": {"baseColorFactor": [0, 0, 1, 0.2]}, "alphaMode": "BLEND"}, {}, "BBBB"),
        ({}, {}, "WWWW"),
    ],
)
def test_gltf_materials_render_and_survive_reencoding(tmp_path, material, sampler, expected):
    write_texture(tmp_path / "paint.png", alpha=(255, 80, 255, 255))
    path = write_gltf(
        tmp_path / "a.gltf",
        [SQUARE, np.abs(SQUARE[:, :2] - np.float32([0, 1])), SQUARE[:, :2]],
        {"attributes": {"POSITION": 0, "TEXCOORD_0": 1, "TEXCOORD_1": 2}, "material": 0},
        materials=[material],
        textures=[{"source": 0, "sampler": 0}],
        samplers=[sampler],
        images=[{"uri": "paint.png"}],
    )
    (tmp_path / "a.glb").write_bytes(encode_glb(load_mesh(MeshFile(str(path), "+x", "+z"))))
    assert describe_grid(path) == describe_grid(tmp_path / "a.glb") == expected
    assert hash_mesh(MeshFile(str(path))) == hash_json([hash_file(path), hash_file(tmp_path / "paint.png")])


def make_accessor(count, kind="VEC3", **properties):
    return {"count": count, "type": kind, "componentType": 5126, **properties}


TWO_SQUARES = np.concatenate([SQUARE, SQUARE])
SECOND_SQUARE = np.float32([[0]] * 6 + [[1]] * 6)
MORPHED_PRIMITIVE = {"attributes": {"POSITION": 0}, "targets": [{"POSITION": 1}]}
SPARSE = {"count": 6, "indices": {"bufferView": 1, "componentType": 5121}, "values": {"bufferView": 2}}
# Each of these is a unit square at the origin, and another at (1, 1).
DIAGONAL_SQUARES = {
    "hierarchy": (
        [SQUARE],
        {"nodes": [{"mesh": 0, "rotation": QUARTER_TURN, "children": [1]}, {"mesh": 0, "translation": [1, -1, 0]}]},
    ),
    "instances": (
        [SQUARE, [[0, 0, 0], [1, 0, 0]], [[1, 1, 1], [1, -1, 1]]],
        {
            "nodes": [
                {
                    "mesh": 0,
                    "rotation": QUARTER_TURN,
                    "extensions": {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1, "SCALE": 2}}},
                }
            ]
        },
    ),
    "mesh weights": (
        [TWO_SQUARES, SECOND_SQUARE * np.float32([2, 2, 0])],
        {"meshes": [{"primitives": [MORPHED_PRIMITIVE], "weights": [0.5]}]},
    ),
    "node weights and sparse accessor": (
        [TWO_SQUARES, np.arange(6, 12, dtype=np.uint8)[:, None], [[1, 1, 0]] * 6],
        {
            "meshes": [{"primitives": [MORPHED_PRIMITIVE], "weights": [0]}],
            "nodes": [{"mesh": 0, "weights": [1]}],
            "accessors": [make_accessor(12, bufferView=0), make_accessor(12, sparse=SPARSE)],
        },
    ),
    "posed skin": (
        [
            TWO_SQUARES,
            np.uint8([[0, 1, 0, 0]] * 12),
            [[1, 0, 0, 0]] * 6 + [[0.5, 0.5, 0, 0]] * 6,
            [np.eye(4).ravel(), [*np.eye(4)[:3].ravel(), -1, 0, 0, 1]],
        ],
        {
            "primitive": {"attributes": {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2}},
            "nodes": [{"mesh": 0, "skin": 0, "rotation": QUARTER_TURN}, {"children": [2]}, {"translation": [3, 2, 0]}],
            "scenes": [{"nodes": [0, 1]}],
            "skins": [{"joints": [1, 2], "inverseBindMatrices": 3}],
        },
    ),
    "strip, fan and lines": (
        [SQUARE[[0, 1, 5, 2]], SQUARE[[0, 1, 2, 5]] + 1, 9 * SQUARE],
        {
            "meshes": [
                {"primitives": [{"attributes": {"POSITION": i}, "mode": mode} for i, mode in enumerate([5, 6, 1])]}
            ]
        },
    ),
    "interleaved and quantized": (
        [np.pad(np.concatenate([SQUARE, SQUARE + 1]), ((0, 0), (1, 0)), constant_values=9).astype(np.uint16)],
        {
            "bufferViews": [{"buffer": 0, "byteLength": 96, "byteStride": 8}],
            "accessors": [make_accessor(12, bufferView=0, byteOffset=2, componentType=5123, normalized=True)],
            "extensionsRequired": ["KHR_mesh_quantization"],
        },
    ),
    "hidden, transparent and unused nodes": (
        [np.concatenate([SQUARE, SQUARE + 1])],
        {
            "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, **keys}]} for keys in ({}, {"material": 0})],
            "materials": [{"alphaMode": "BLEND", "pbrMetallicRoughness": {"baseColorFactor": [0, 0, 0, 0]}}],
            "nodes": [
                {"mesh": 0},
                {"children": [2], "extensions": {"KHR_node_visibility": {"visible": False}}},
                {"mesh": 0, "scale": [9, 9, 9]},
                {"mesh": 1, "scale": [9, 9, 9]},
                {"mesh": 0, "scale": [0, 0, 0], "translation": [9, 9, 9]},
                {"mesh": 0, "scale": [9, 9, 9]},
            ],
            "scenes": [{"nodes": [5]}, {"nodes": [0, 1, 3, 4]}],
            "scene": 1,
        },
    ),
}


@pytest.mark.parametrize("feature", DIAGONAL_SQUARES)
def test_gltf_geometry_features(tmp_path, feature):
    arrays, document = DIAGONAL_SQUARES[feature]
    coverage = render_mesh(write_gltf(tmp_path / "a.gltf", arrays, **document)).coverage
    assert np.abs(coverage - np.kron([[0, 1], [1, 0]], np.ones((24, 24)))).mean() < 0.002


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"extensionsRequired": ["KHR_texture_basisu", "KHR_texture_transform"]}, "requires KHR_texture_basisu, which"),
        ({"asset": {"version": "1.0"}}, "glTF version 1.0"),
        ({"accessors": [make_accessor(9, bufferView=0)]}, "exceeds buffer view 0"),
        ({"nodes": [{"children": [1, 1]}, {"mesh": 0}]}, "two parents"),
        (
            {
                "nodes": [{"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {"attributes": {"SCALE": 1}}}}],
                "accessors": [make_accessor(6), make_accessor(10**6)],
            },
            "2,000,000 triangles",
        ),
    ],
)
def test_unsupported_gltf_is_rejected_by_cause(tmp_path, document, cause):
    with pytest.raises(PoseAdapterError, match=cause):
        render_mesh(write_gltf(tmp_path / "a.gltf", [SQUARE], **document))

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import ExifTags, Image

from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.io.fingerprints import hash_file
from poseadapter.layout import Layout
from poseadapter.rendering.file_records import record_files, restore_files
from poseadapter.rendering.guide import create_proxy_view, render_guide

SQUARE = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl paint\nf 1/1 2/2 3/3 4/4\n"
RED, GREEN, BLUE, YELLOW = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)


def make_mesh_layout(mesh, azimuth=0, polar=0):
    item = {"caption": "a magenta thing", "box": [0, 0, 1, 1], "azimuth": azimuth, "polar": polar, "mesh": mesh}
    return Layout.parse({"objects": [item]})


def render_quadrant_colours(mesh, *angles):
    """Return the thresholded RGB value of each quadrant of the guide, in row-major order."""
    pixels = np.asarray(render_guide(make_mesh_layout(mesh, *angles), 32).image)[8::16, 8::16]
    return [tuple(pixel) for pixel in (pixels.reshape(4, 3) > 100).astype(int).tolist()]


def write_textured_square(directory, texture="paint.png"):
    directory.mkdir(exist_ok=True)
    Image.fromarray(255 * np.uint8([[RED, GREEN], [BLUE, YELLOW]])).save(directory / "paint.png")
    (directory / "square.mtl").write_text(f"newmtl paint\nKd 0 0 0\nmap_Kd {texture}\n")
    (directory / "square.obj").write_text(f"mtllib square.mtl\n{SQUARE}")
    return directory / "square.obj"


@pytest.mark.parametrize("suffix", [".glb", ".ply"])
def test_coloured_cube_shows_requested_side(tmp_path, suffix):
    cube = trimesh.creation.box()
    cube.unmerge_vertices()
    side_colours = {(0, 0, 1): RED, (1, 0, 0): GREEN, (0, 1, 0): BLUE}
    colours = [side_colours.get(tuple(normal.round()), YELLOW) for normal in cube.face_normals]
    cube.visual.vertex_colors = 255 * np.repeat(np.uint8(colours), 3, axis=0)
    cube.export(file := tmp_path / f"cube{suffix}")
    # glTF's front is +z and its left is +x. An object that faces image-left shows its own left.
    assert [render_quadrant_colours(file, *angles)[0] for angles in ((0,), (90,), (180,), (0, 90))] == [
        RED,
        GREEN,
        YELLOW,
        BLUE,
    ]
    rotated_mesh = {"file": file, "front": "+x", "up": "+z"}
    assert [render_quadrant_colours(rotated_mesh, *angles)[0] for angles in ((0,), (90,), (0, 90))] == [
        GREEN,
        BLUE,
        RED,
    ]


@pytest.mark.parametrize("texture", ["paint.png", "C:\\Users\\artist\\paint.png", "-bm 0.5 paint.png"])
def test_a_texture_is_upright_and_not_mirrored(tmp_path, texture):
    file = write_textured_square(tmp_path, texture)
    assert render_quadrant_colours(file) == [RED, GREEN, BLUE, YELLOW]
    assert render_quadrant_colours(file, 180) == [GREEN, RED, YELLOW, BLUE]


def test_a_texture_inside_a_glb(tmp_path):
    square = trimesh.load_mesh(write_textured_square(tmp_path))
    square.visual.material = trimesh.visual.material.PBRMaterial(baseColorTexture=square.visual.material.image)
    square.export(tmp_path / "square.glb")
    assert render_quadrant_colours(tmp_path / "square.glb") == [RED, GREEN, BLUE, YELLOW]


def test_uncoloured_mesh_uses_caption_colour(tmp_path, capsys):
    (tmp_path / "square.obj").write_text(f"\ufeff{SQUARE}# café\nmtllib lost.mtl\n", "utf-8", newline="\r\n")
    assert render_quadrant_colours(tmp_path / "square.obj") == [(1, 0, 1)] * 4
    assert "'lost.mtl', which is missing" in capsys.readouterr().err


def test_a_sphere_has_no_cracks_and_the_right_depth(tmp_path):
    trimesh.creation.icosphere(4).export(tmp_path / "ball.stl")
    depth = create_proxy_view(make_mesh_layout(tmp_path / "ball.stl", 30, 20).objects[0]).render_depth(200, 200)
    x = (np.arange(200) + 0.5) / 100 - 1
    squared = 1 - x**2 - x[:, None] ** 2
    assert np.isnan(depth[squared < -0.02]).all()
    assert np.corrcoef(depth[squared > 0.02], np.sqrt(squared[squared > 0.02]))[0, 1] > 0.9999


@pytest.mark.parametrize("name", ["../private/paint.png", "link/paint.png", "https://example.invalid/paint.png"])
def test_mesh_reads_no_file_outside_its_directory(tmp_path, name):
    write_textured_square(tmp_path / "private")
    file = write_textured_square(tmp_path / "mesh", name)
    (tmp_path / "mesh/paint.png").unlink()
    (tmp_path / "mesh/link").symlink_to(tmp_path / "private")
    with pytest.raises(PoseAdapterError, match=r"square\.obj.*outside its directory"):
        render_quadrant_colours(file)


def encode_gltf(count=3, **header):
    primitive = {"primitives": [{"attributes": {"POSITION": 0}}]}
    return json.dumps({"accessors": [{"count": count}], "meshes": [primitive], **header}).encode()


INVALID_MESHES = {
    "empty.glb": (b"", "damaged"),
    "cut.glb": (trimesh.creation.box().export(file_type="glb")[:-40], "damaged"),
    "cut.stl": (trimesh.creation.box().export(file_type="stl")[:-40], "damaged|no triangles"),
    "cut.ply": (trimesh.creation.box().export(file_type="ply", encoding="ascii")[:-16], "10 of its 12 faces"),
    "points.obj": (b"v 0 0 0\nv 1 0 0\n", "no triangles"),
    "index.obj": (b"v 0 0 0\nf 1 2 3\n", "damaged"),
    "nan.obj": (b"v 0 0 nan\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "not finite"),
    "line.obj": (b"v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no area"),
    "big.obj": (b"\nf 1 1 1" * 1_000_001, "1,000,001 triangles"),
    "big.ply": (b"ply\nelement vertex 3\nelement face 9000000\nend_header\n", "9,000,000 triangles"),
    "instances.gltf": (encode_gltf(30_000, nodes=[{"mesh": 0}] * 200), "2,000,000 triangles"),
    "loop.gltf": (encode_gltf(nodes=[{"children": [1]}, {"children": [0]}]), "form a loop"),
    "draco.gltf": (encode_gltf(extensionsRequired=["KHR_draco_mesh_compression"]), "without compression"),
    "buffer.gltf": (encode_gltf(buffers=[{"uri": "van.bin"}]), "'van.bin', which is missing"),
    "layers.stl": (
        bytes(80) + struct.pack("<I", 10**5) + struct.pack("<12fH", *np.eye(4)[:, 1:].flat, 0) * 10**5,
        "overlap",
    ),
}


@pytest.mark.parametrize("name", INVALID_MESHES)
def test_invalid_mesh_error_names_file_and_cause(tmp_path, name):
    content, cause = INVALID_MESHES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PoseAdapterError, match=f"{name}.*({cause})"):
        render_guide(make_mesh_layout(tmp_path / name), 128)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge.glb").open("wb") as file:
        file.truncate(2**28)
    with pytest.raises(PoseAdapterError, match=r"huge\.glb.*200 MB"):
        render_quadrant_colours(tmp_path / "huge.glb")


def test_a_record_names_a_mesh_by_content(tmp_path, monkeypatch):
    file, png = write_textured_square(tmp_path / "assets"), tmp_path / "outputs/image.png"
    monkeypatch.chdir(tmp_path)
    stored = record_files(make_mesh_layout(file))
    assert stored.objects[0].mesh.file == "assets/square.obj"
    assert record_files(restore_files(stored, png)) == stored

    Image.new("RGB", (2, 2)).save(tmp_path / "assets/paint.png")
    with pytest.raises(PoseAdapterError, match=r"image\.png.*square\.obj has changed"):
        restore_files(stored, png)
    file.unlink()
    with pytest.raises(PoseAdapterError, match=r"square\.obj was not found.*beside the image"):
        restore_files(stored, png)
    write_textured_square(tmp_path / "outputs")
    assert render_quadrant_colours(restore_files(stored, png).objects[0].mesh) == [RED, GREEN, BLUE, YELLOW]


@pytest.mark.parametrize("key", ["mesh", "image"])
def test_unmoved_file_in_a_sibling_directory_is_restored(tmp_path, monkeypatch, key):
    file = write_textured_square(tmp_path / "assets").with_name({"mesh": "square.obj", "image": "paint.png"}[key])
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / file.name).write_text("another file of the same name")
    monkeypatch.chdir(tmp_path / "project")
    stored = record_files(Layout.parse({"objects": [{"caption": "a mug", key: f"../assets/{file.name}"}]}))
    assert stored.objects[0].files[key].file == file.name
    assert restore_files(stored, "image.png").objects[0].files[key].file == str(file)


def test_a_record_names_a_photo_by_content_without_its_metadata(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "Alice"
    Image.new("RGB", (8, 8), "red").save(photo := tmp_path / "mug.jpg", exif=exif)
    layout = Layout.parse({"objects": [{"caption": "a mug", "image": photo}]})
    stored, png = record_files(layout), tmp_path / "outputs/image.png"
    assert stored.objects[0].to_dict() == {"caption": "a mug", "image": {"file": "mug.jpg", "sha256": hash_file(photo)}}

    Image.new("RGB", (8, 8), "blue").save(photo)
    with pytest.raises(PoseAdapterError, match=r"image\.png.*mug\.jpg has changed"):
        restore_files(stored, png)
    photo.write_text("not an image")
    with pytest.raises(PoseAdapterError, match=r"mug\.jpg cannot be read as an image"):
        record_files(layout)
    photo.unlink()
    with pytest.raises(PoseAdapterError, match=r"mug\.jpg was not found.*beside the image"):
        restore_files(stored, png)


def test_record_omits_path_relative_to_filesystem_root(tmp_path, monkeypatch):
    trimesh.creation.box().export(file := tmp_path / "box.stl")
    monkeypatch.chdir(tmp_path.anchor)
    mesh = record_files(make_mesh_layout(file)).objects[0].mesh
    assert (mesh.file, mesh.sha256) == ("box.stl", hash_file(file))


@pytest.mark.parametrize(
    ("name", "axes"),
    [("chair.glb", {}), ("truck.glb", {"front": "-z"}), ("sofa.stl", {"front": "-x", "up": "+z"})],
)
def test_real_meshes_follow_azimuth(shared, name, axes):
    """Each of these is tallest at its back."""
    for azimuth, back in (90, slice(32, None)), (270, slice(32)):
        top = render_guide(make_mesh_layout({"file": shared / "data/meshes" / name, **axes}, azimuth), 64).coverage[:4]
        assert top[:, back].sum() > 0.6 * top.sum()


def test_benchmark_digest_depends_on_mesh_content_only(tmp_path):
    for name in "ab":
        write_textured_square(tmp_path / name)
        row = make_mesh_layout("square.obj").replace(file_name="0.png")
        (tmp_path / name / "metadata.jsonl").write_text(json.dumps(row.to_dict()))
    assert read_benchmark(tmp_path / "a").digest == read_benchmark(tmp_path / "b").digest
    Image.new("RGB", (2, 2)).save(tmp_path / "b/paint.png")
    assert read_benchmark(tmp_path / "a").digest != read_benchmark(tmp_path / "b").digest


def test_sample_reproduces_png_and_reports_missing_mesh(cli, tmp_path):
    layout = make_mesh_layout(write_textured_square(tmp_path / "assets"))
    layout.replace(objects=[layout.objects[0].replace(caption="a red truck")]).save(tmp_path / "scene.json")
    result = cli("sample", tmp_path / "scene.json", "--steps", 2, "--guide-strength", 0.5, "--out", tmp_path)
    png = Path(result.stdout.strip())
    assert str(tmp_path).encode() not in png.read_bytes()
    assert Image.open(cli("sample", png, "--out", tmp_path).stdout.strip()).tobytes() == Image.open(png).tobytes()
    (tmp_path / "assets/square.obj").unlink()
    assert "square.obj was not found" in cli("sample", png, "--out", tmp_path).stderr
    write_textured_square(tmp_path)
    assert Image.open(cli("sample", png, "--out", tmp_path).stdout.strip()).tobytes() == Image.open(png).tobytes()

"""Uploaded photos, guides and meshes."""

import base64
import hashlib
import io
import json
import os
import sys

import numpy as np
import pytest
import trimesh
from PIL import ExifTags, Image

from poseadapter import Layout
from poseadapter.errors import PoseAdapterError
from poseadapter.sampling import Settings, draw, read_record
from poseadapter.web.api.schemas import to_request_settings
from poseadapter.web.api.upload_store import UploadStore

TRUCK = {"caption": "a red truck", "box": [0.1, 0.3, 0.7, 0.8], "azimuth": 45}
CONE_GLB = trimesh.creation.cone(1, 2).export(file_type="glb")
QUAD_OBJ = b"mtllib quad.mtl\nusemtl a\nv 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt .5 .5\nf 1/1 2/1 3/1\nf 1/1 3/1 4/1\n"


def encode_noise_image(size=(64, 64), seed=0, image_format="PNG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def post_upload(studio, name, content, companions=()):
    def encode_file(name, content):
        return {"name": name, "content": base64.b64encode(content).decode()}

    body = encode_file(name, content) | {"companions": [encode_file(*file) for file in companions]}
    return studio.client.post("/api/uploads", content=json.dumps(body), headers={"Content-Type": "application/json"})


def upload_file(*arguments):
    response = post_upload(*arguments)
    assert response.status_code == 200, response.text
    return response.json()


def post_for_image(studio, endpoint, **body):
    response = studio.client.post(f"/api/{endpoint}", json=body)
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content))


def test_uploads_equal_local_files_and_png_has_no_server_path(start_studio, make_pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the uploads are then inside the working directory
    studio = start_studio(make_pipe(family="flux2"))
    files = {"cone.glb": CONE_GLB, "mug.png": encode_noise_image(), "draft.png": encode_noise_image(seed=1)}
    mesh, photo, guide = (upload_file(studio, name, content) for name, content in files.items())
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    layout = {"objects": [TRUCK | {"mesh": mesh | {"front": "+x"}, "image": photo}]}
    local_layout = Layout.parse(
        {"objects": [TRUCK | {"mesh": {"file": "cone.glb", "front": "+x"}, "image": "mug.png"}]}
    )
    settings = {"steps": 2, "guidance_scale": 1}

    with_mesh = post_for_image(studio, "generate", layout=layout, **settings)
    with_guide = post_for_image(studio, "generate", layout=layout, guide=guide, **settings)
    assert with_mesh.tobytes() == draw(studio.pipe, local_layout, Settings(**settings)).tobytes()
    assert with_guide.tobytes() == draw(studio.pipe, local_layout, Settings(**settings, guide="draft.png")).tobytes()
    assert with_mesh.tobytes() != with_guide.tobytes()
    assert "/" not in with_guide.info["poseadapter"]

    # The record alone repeats the image, also after a restart.
    studio.stop()
    studio.start()
    (record,) = (item for item in map(read_record, studio.output_directory.glob("*.png")) if item.settings.guide)
    repeated = post_for_image(studio, "generate", layout=record.layout.to_dict(), **to_request_settings(record))
    assert repeated.tobytes() == with_guide.tobytes()


def test_sample_command_finds_studio_uploads(studio, cli, tmp_path):
    mesh, guide = upload_file(studio, "cone.glb", CONE_GLB), upload_file(studio, "draft.png", encode_noise_image())
    body = {"layout": {"objects": [TRUCK | {"mesh": mesh}]}, "guide": guide, "steps": 2}
    expected = post_for_image(studio, "generate", **body)
    (png_path,) = studio.output_directory.glob("*.png")
    result = cli("sample", png_path, "--out", tmp_path / "repeated")
    assert result.exit_code == 0, result.stderr
    assert Image.open(result.stdout.strip()).tobytes() == expected.tobytes()


def test_only_digest_selects_upload(studio, tmp_path):
    (private_mesh := tmp_path / "private.glb").write_bytes(CONE_GLB)
    (private_photo := tmp_path / "private.png").write_bytes(encode_noise_image())
    digests = {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in (private_mesh, private_photo)}
    private_names, opened_files = set(map(str, digests)), []
    sys.addaudithook(
        lambda event, args: event == "open" and str(args[0]) in private_names and opened_files.append(args)
    )
    for key, path in ("mesh", private_mesh), ("image", private_photo), ("guide", private_photo):
        for reference in str(path), {"file": str(path), "sha256": digests[path]}:
            body = {"layout": {"objects": [TRUCK, TRUCK | {key: reference}]}}
            endpoints = {"generate": {}, "check": {}, "turntable": {}, "guide": {}, "export": {"format": "guide"}}
            if key == "guide":
                body, endpoints = {"layout": {"objects": [TRUCK]}, key: reference}, dict(list(endpoints.items())[:3])
            for endpoint, extra_fields in endpoints.items():
                response = studio.client.post(f"/api/{endpoint}", json=body | extra_fields)
                (problem,) = response.json()["problems"]
                assert response.status_code == 422 and f'"{path.name}" is not uploaded' in problem["message"]
                assert (problem["key"], problem["object"]) == (("guide", None) if key == "guide" else ("layout", 1))

    box = upload_file(studio, "box.glb", trimesh.creation.box().export(file_type="glb"))
    previews = [
        post_for_image(studio, "guide", layout={"objects": [TRUCK | {"mesh": reference}]}).tobytes()
        for reference in (box, box | {"file": str(private_mesh)})
    ]
    assert previews[0] == previews[1] and opened_files == []


def test_mesh_reads_its_companions_and_no_other_file(studio, tmp_path):
    def get_centre_colour(texture_name, companions):
        material = "quad.mtl", f"newmtl a\nKd 1 1 1\nmap_Kd {texture_name}\n".encode()
        response = post_upload(studio, "quad.obj", QUAD_OBJ, [material, *companions])
        if response.status_code != 200:
            return response.json()["error"]
        item = {"caption": "a truck", "box": [0.1, 0.1, 0.9, 0.9], "azimuth": 0, "mesh": response.json()}
        return "RGB"[np.argmax(post_for_image(studio, "guide", layout={"objects": [item]}).getpixel((250, 200))[:3])]

    Image.new("RGB", (4, 4), "blue").save(blue := tmp_path / "blue.png")
    Image.new("RGB", (4, 4), "lime").save(green := tmp_path / "green.png")
    assert get_centre_colour("textures/a.png", [("textures/a.png", blue.read_bytes())]) == "B"
    assert get_centre_colour("textures/a.png", [("a.png", green.read_bytes())]) == "G"
    for outside_name in blue, "../../../blue.png":
        assert "outside its directory" in get_centre_colour(outside_name, [])


def test_invalid_uploads_report_cause_and_store_nothing(studio, monkeypatch):
    Image.new("1", (8000, 8000)).save(oversized := io.BytesIO(), "PNG")
    material = "a.mtl", b""
    for arguments, cause in [
        (("notes.txt", b"words"), "notes.txt cannot be read as an image"),
        (("cut.png", encode_noise_image()[:2000]), "cut.png cannot be read as an image"),
        (("large.png", oversized.getvalue()), "large.png is 8000 x 8000. The limit is 50 megapixels."),
        (("cone.glb", CONE_GLB[:100]), "The mesh cone.glb cannot be used"),
        (("..", CONE_GLB), "Expected a file name"),
        (("é" * 200 + ".glb", CONE_GLB), "Expected a file name"),
        (("a.png", encode_noise_image(), [material]), "Only a mesh has companions"),
        (("a.obj", QUAD_OBJ, [material, ("b/A.mtl", b"")]), 'Two companions are named "a.mtl"'),
        (("a.obj", QUAD_OBJ, [("b.glb", CONE_GLB)]), "is another mesh"),
        (("a.obj", QUAD_OBJ, [material] * 33), "at most 32"),
    ]:
        response = post_upload(studio, *arguments)
        assert response.status_code == 422 and cause in response.json()["error"]
        assert str(studio.output_directory) not in response.text
    monkeypatch.setattr("poseadapter.web.api.uploads.MAX_UPLOAD_BYTES", 1000)
    assert post_upload(studio, "a.obj", QUAD_OBJ, [("a.mtl", b" " * 600), ("b.mtl", b" " * 600)]).status_code == 413
    assert list((studio.output_directory / "uploads").iterdir()) == []


def test_upload_is_identified_by_content(studio):
    content = encode_noise_image()
    names = {"../../a.png": "a.png", "C:\\Users\\me\\写真 1.PNG": "写真 1.PNG", "a\0\ud800:b": "a___b"}
    references = [upload_file(studio, name, content) for name in names]
    (directory,) = studio.output_directory.glob("uploads/*")
    assert references == [{"file": name, "sha256": directory.name} for name in names.values()]
    assert {path.parent for path in studio.output_directory.parent.rglob("*") if path.is_file()} == {directory}
    assert studio.client.get(f"/api/uploads/{directory.name}").json() in references
    assert [studio.client.get(f"/api/uploads/{digest}").status_code for digest in ("0" * 64, "%2E%2E")] == [404, 404]

    def get_error(**fields):
        return studio.client.post("/api/check", json={"layout": {"objects": [TRUCK]}} | fields).json()["error"]

    assert "Expected an image, but" in get_error(guide=upload_file(studio, "cone.glb", CONE_GLB))
    (directory / "a.png").write_bytes(encode_noise_image(seed=1))
    assert get_error(guide=references[0]) == 'guide: The stored copy of "a.png" has changed. Upload the file again.'
    upload_file(studio, "a.png", content)
    post_for_image(studio, "generate", layout={"objects": [TRUCK]}, guide=references[0], steps=1)


def test_preview_is_upright_and_has_no_metadata(studio):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    photo = upload_file(studio, "photo.jpg", encode_noise_image((1024, 512), image_format="JPEG", exif=exif))
    preview = Image.open(io.BytesIO(studio.client.get(f"/api/uploads/{photo['sha256']}/preview").content))
    assert (preview.size, dict(preview.getexif())) == ((256, 512), {})
    mesh = upload_file(studio, "cone.glb", CONE_GLB)
    assert studio.client.get(f"/api/uploads/{mesh['sha256']}/preview").status_code == 404


def test_store_evicts_least_recently_used_upload(tmp_path):
    contents = [encode_noise_image(seed=seed) for seed in range(3)]
    store = UploadStore(tmp_path, max_bytes=len(contents[0]) * 5 // 2)
    digests = [store.save_upload("a.png", content)[1] for content in contents[:2]]
    for timestamp, digest in enumerate(digests):
        os.utime(tmp_path / digest, (timestamp, timestamp))
    store.find_path(digests[0])
    digests.append(store.save_upload("a.png", contents[2])[1])
    assert [store.find_path(digest) is not None for digest in digests] == [True, False, True]
    with pytest.raises(PoseAdapterError, match="is not uploaded"):
        store.resolve_layout(Layout.parse({"objects": [TRUCK | {"image": {"file": "a.png", "sha256": digests[1]}}]}))

"""`layout import --format gltf`. `scripts/export_blender_scene.py` made the scene and its instance maps in Blender."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poseadapter.layout import Layout
from poseadapter.rendering.maps import render_instance_map

SCENE = Path(__file__).parent / "blender_scene/scene.glb"
OBJECT_NAMES = "Monkey", "RedCar.001", "traffic_cone", "Ring"


@pytest.fixture
def import_scene(cli, tmp_path):
    def run_import(edit_nodes=None):
        """Import the scene after calling `edit_nodes` with its nodes by name and its JSON."""
        shutil.copy(SCENE, path := tmp_path / "scene.glb")
        if edit_nodes:
            content = SCENE.read_bytes()
            json_end = 20 + struct.unpack_from("<I", content, 12)[0]
            document = json.loads(content[20:json_end])
            edit_nodes({node["name"]: node for node in document["nodes"]}, document)
            text = json.dumps(document).encode()
            path.write_bytes(content[:12] + struct.pack("<I", len(text)) + b"JSON" + text + content[json_end:])
        return cli("layout", "import", "--format", "gltf", path, "--out", tmp_path / "out")

    return run_import


@pytest.mark.parametrize("camera", ["Front", "Dutch"])
def test_masks_match_the_blender_render(import_scene, tmp_path, camera):
    import_scene()
    layout, expected = (
        Layout.load(tmp_path / f"out/scene-{camera}.json"),
        Image.open(SCENE.with_name(f"scene-{camera}.png")),
    )
    actual = render_instance_map(layout, expected.size)
    assert {item.name for item in layout.objects} == set(OBJECT_NAMES)
    for index, item in enumerate(layout.objects):
        expected_mask = np.asarray(expected) == OBJECT_NAMES.index(item.name) + 1
        assert (expected_mask & (actual == index)).sum() / (expected_mask | (actual == index)).sum() > 0.98


def test_import_keeps_names_poses_and_sizes_and_reports_omissions(import_scene, tmp_path):
    result = import_scene()
    assert (
        "'Floor' is left out, as the ground" in result.stderr and "'Crate' is left out: it is behind" in result.stderr
    )
    layout = Layout.load(tmp_path / "out/scene-Front.json")
    objects = {item.name: item for item in layout.objects}
    car = objects["RedCar.001"]
    # Blender's models face -Y, which is a heading of -90. The cabin is a child, and adds to the height.
    assert (car.caption, car.heading, car.pitch, car.roll) == ("a red car", -150, 0, 0)
    assert (*car.position, *car.size) == pytest.approx((0.5, 2, 0, 4.2, 1.8, 1.6), abs=1e-5)
    assert objects["traffic_cone"].caption == "an orange traffic cone"
    assert (*layout.camera.position, layout.aspect) == pytest.approx((0, -10, 2.5, 1.5))
    assert layout.camera.fov == pytest.approx(np.degrees(2 * np.arctan(18 / 45)), abs=1e-3)


def test_reimport_updates_the_directory_and_loses_no_edit(import_scene, tmp_path):
    def change_scene(nodes, document):
        del nodes["Dutch"]["camera"]
        nodes["Ring"]["name"], nodes["Monkey"]["name"] = "camera", "../RedCar.001"

    import_scene()
    path = tmp_path / "out/scene-Front.json"
    path.write_text(edited := path.read_text().replace("a monkey", "a bronze monkey"))
    import_scene()
    assert path.read_text() == edited
    assert import_scene(change_scene).exit_code == 0
    assert edited in [file.read_text() for file in tmp_path.glob("out/scene-Front*")]
    assert not (tmp_path / "out/scene-Dutch.json").exists()
    objects = Layout.load(tmp_path / "out/scene.json").objects
    assert {item.name for item in objects} == {"../RedCar.001", "RedCar.001", "camera 2", "traffic_cone"}
    assert {Path(item.mesh.file).parent for item in objects} == {tmp_path / "out/meshes"}


@pytest.mark.parametrize(
    ("edit_nodes", "cause"),
    [
        (lambda nodes, _: [nodes[name].pop("camera") for name in ("Front", "Dutch")], "Include > Data > Cameras"),
        (lambda _, document: [lens.pop("perspective") for lens in document["cameras"]], "no perspective camera"),
        (lambda nodes, _: [node.pop("mesh", None) for node in nodes.values()], "no object is in the camera's view"),
        (lambda _, document: document.update(extensionsRequired=["EXT_unknown"]), "requires EXT_unknown"),
    ],
)
def test_unusable_scene_names_the_cause_and_writes_nothing(import_scene, tmp_path, edit_nodes, cause):
    result = import_scene(edit_nodes)
    assert result.exit_code and cause in result.stderr and not (tmp_path / "out").exists()

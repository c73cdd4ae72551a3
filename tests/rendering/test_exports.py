import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poseadapter.data.dataset import write_rows
from poseadapter.data.synthetic import random_layout, render
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import read_benchmark
from poseadapter.evaluation.file_names import match_images
from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_box_iou, subtract_angles
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.rendering.cuboid_fitting import fill_missing_azimuths
from poseadapter.rendering.flux3 import build_flux3_prompt
from poseadapter.rendering.guide import render_guide

SCENE = Layout.parse(
    {
        "background": "in a yard",
        "width": 200,
        "height": 100,
        "objects": [
            {"caption": "a red bus", "mesh": "bus", "box": [0.3, 0.2, 0.9, 0.9], "azimuth": 45, "depth": 2},
            {"caption": "a ../lamp", "box": [0.2, 0.3, 0.5, 0.6], "depth": 1},
            {"caption": "a blue bus", "mesh": "bus", "box": [0, 0, 0.15, 0.2], "azimuth": "back", "depth": 3},
            {"caption": "a kite"},
        ],
    }
)


@pytest.fixture
def run_export(cli, tmp_path):
    def export_layout(export_format, out, layout=SCENE):
        layout.save(tmp_path / "scene.json")
        return cli("layout", "export", tmp_path / "scene.json", "--format", export_format, "--out", tmp_path / out)

    return export_layout


def test_exported_guide_equals_sampling_guide(run_export, tmp_path):
    result = run_export("guide", "guide.png")
    assert Image.open(result.stdout.strip()).tobytes() == render_guide(SCENE, (200, 100)).image.tobytes()
    assert "a ../lamp" in result.stderr and "a kite" in result.stderr
    assert "never overwritten" in run_export("depth", "guide.png").stderr
    assert "wrong suffix" in run_export("flux3", "scene.json").stderr


def test_an_enclosed_object_without_a_proxy_is_a_cuboid_in_the_exported_guide(run_export):
    rug = {"caption": "a green rug", "box": [0.05, 0.3, 0.95, 0.9], "azimuth": 0}
    kettle = {"caption": "a red kettle", "box": [0.35, 0.4, 0.6, 0.7], "azimuth": 90}
    result = run_export("guide", "guide.png", SCENE.replace(objects=[kettle, rug]))
    pixels = np.asarray(Image.open(result.stdout.strip()))
    assert (pixels[55, 95].argmax(), pixels[80, 95].argmax()) == (0, 1)
    assert result.stderr.count("so it is a cuboid") == 2


def test_depth_map_is_brighter_for_nearer_points(run_export):
    depth = np.asarray(Image.open(run_export("depth", "maps").stdout.strip()))
    lamp, nose, tail, far, background = depth[45, 85], depth[70, 85], depth[60, 175], depth[10, 15], depth[99, 0]
    assert lamp > nose > tail > far > background == 0


def test_masks_partition_image_and_update_on_rerun(run_export, tmp_path):
    masks = {Path(line).name: np.asarray(Image.open(line)) for line in run_export("masks", "masks").stdout.split()}
    assert list(masks) == ["background.png", "01-a-red-bus.png", "02-a-lamp.png", "03-a-blue-bus.png"]
    assert (np.sum(list(masks.values()), axis=0) == 255).all()
    assert masks["02-a-lamp.png"][30:60, 40:100].all() and masks["02-a-lamp.png"].sum() == 255 * 30 * 60
    buses = masks["01-a-red-bus.png"] | masks["03-a-blue-bus.png"]
    assert np.abs(buses / 255 - render_guide(SCENE, (200, 100)).coverage).mean() < 0.01

    (tmp_path / "masks/notes.txt").write_text("mine")
    run_export("masks", "masks", SCENE.replace(objects=SCENE.objects[:1]))
    assert {path.name for path in tmp_path.glob("masks/[!.]*")} == {"background.png", "01-a-red-bus.png", "notes.txt"}


def test_cnocs_export_holds_the_shifted_map(run_export):
    result = run_export("cnocs", "maps")
    expected = render_cnocs(fill_missing_azimuths(SCENE, 0), (200, 100))
    assert np.abs(np.asarray(Image.open(result.stdout.strip())) / 255 - (expected + 1) / 2).max() <= 0.51 / 255
    assert "gets one from the seed" in result.stderr


def test_layout_export_is_the_projection_with_rebased_paths(run_export, tmp_path):
    car = {"caption": "a car", "position": [0, 9, 0], "image": tmp_path / "car.jpg"}
    scene = Layout(camera={"position": [0, 0, 2], "look_at": [0, 9, 1]}, objects=[car])
    (item,) = json.loads(Path(run_export("layout", "flat", scene).stdout.strip()).read_text())["objects"]
    assert (tuple(item["box"]), item["azimuth"], item["image"]) == (scene.objects[0].box, 270, "../car.jpg")
    assert "position" not in item


def test_a_directory_is_exported_under_the_names_that_evaluate_matches(cli, tmp_path):
    for name in "a/scene", "b/scene", "v1.2":
        SCENE.save(tmp_path / f"layouts/{name}.json")
    arguments = "layout", "export", tmp_path / "layouts", "--format", "cuboid-depth", "--out", tmp_path / "maps"
    assert cli(*arguments).stdout.strip() == str(tmp_path / "maps")
    images = match_images(read_benchmark(tmp_path / "layouts").cases, tmp_path / "maps")
    assert images == [tmp_path / f"maps/{name}.png" for name in ("a/scene", "b/scene", "v1.2")]
    assert (tmp_path / "maps/v1.2.txt").read_text() == f"{SCENE.full_prompt}\n"

    (tmp_path / "layouts/b/scene.json").unlink()
    cli(*arguments, "--frame", "square", "--resolution", 64)
    assert not images[1].exists() and Image.open(images[0]).size == (64, 64)


def test_a_dataset_and_its_images_are_exported_at_the_image_aspect(cli, tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    Image.new("RGB", (64, 32)).save(tmp_path / "data/images/0.png")
    write_rows(tmp_path / "data", [SCENE.replace(file_name="images/0.png", width=None, height=None)])
    cli("layout", "export", tmp_path / "data", "--format", "masks", "--resolution", 45, "--out", tmp_path / "masks")
    assert Image.open(tmp_path / "masks/images/0/01-a-red-bus.png").size == (64, 32)
    result = cli("layout", "export", tmp_path / "data/images/0.png", "--format", "guide", "--out", tmp_path)
    assert Image.open(result.stdout.strip()).tobytes() == render_guide(SCENE, (64, 32)).image.tobytes()


def test_flux3_prompt(run_export):
    text, table = Path(run_export("flux3", "prompt.txt").stdout.strip()).read_text().split(" [", 1)
    assert text == "in a yard, with a red bus <bus_2>, a ../lamp <lamp_1>, a blue bus <bus_1>, a kite"
    row = [
        ("id", "bus_2"),
        ("bbox", [200, 300, 900, 900]),
        ("desc", "a red bus, in three-quarter front view, facing left"),
    ]
    assert list(json.loads(f"[{table}")[0].items()) == row


def test_flux3_prompt_has_a_reference_row_for_each_photo():
    flux3 = pytest.importorskip("diffusers.modular_pipelines.flux3.prompt_upsampler")
    photos = ["bus.jpg", None, "bus.jpg", "kite.jpg"]
    objects = [item.replace(image=photo) for item, photo in zip(SCENE.objects, photos, strict=True)]
    caption, rows = flux3.split_caption(build_flux3_prompt(SCENE.replace(objects=objects)))
    assert caption == (
        "Create an image: in a yard, with a red bus <bus_2> from <ref_image_0>, a ../lamp <lamp_1>, "
        "a blue bus <bus_1> from <ref_image_0>, a kite from <ref_image_1>"
    )
    assert [list(row.values())[1:4] for row in rows[:2]] == [
        ["ref_image_0", [0, 0, 1000, 1000], [200, 300, 900, 900]],
        ["target", None, [300, 200, 600, 500]],
    ]
    assert json.dumps([flux3.valid_added_row(row, caption) for row in rows]) == json.dumps(rows)
    with pytest.raises(PoseAdapterError, match="at most 10 reference photos, got 11"):
        build_flux3_prompt(SCENE.replace(objects=[objects[0].replace(image=f"{index}.jpg") for index in range(11)]))


def test_diffusers_accepts_every_flux3_row():
    flux3 = pytest.importorskip("diffusers.modular_pipelines.flux3.prompt_upsampler")
    edge_cases = [
        {"caption": '卡车 [1] "x"', "box": [0, 0, 1e-4, 1e-4]},
        {"caption": "a 4x4", "box": [0.9999, 0.9999, 1, 1]},
    ]
    caption, rows = flux3.split_caption(
        build_flux3_prompt(SCENE.replace(prompt="A yard.", objects=[*SCENE.objects, *edge_cases]))
    )
    assert len(rows) == 5
    assert [flux3.valid_added_row(row, caption) for row in rows] == rows


def test_detect_recovers_rendered_layout(cli, tmp_path):
    expected = random_layout(5, 1, 2, 2, aspect=1.25)
    render(expected, (160, 128)).save(tmp_path / "photo.png")
    result = cli("layout", "detect", tmp_path / "photo.png", "--detector", "toys", "--out", tmp_path)
    detected = Layout.load(result.stdout.strip())
    assert detected.aspect == 1.25
    for expected_object, detected_object in zip(
        *(sorted(x.objects, key=lambda item: item.caption) for x in (expected, detected)), strict=True
    ):
        assert expected_object.caption == detected_object.caption and not detected_object.meta
        assert (
            compute_box_iou(expected_object.box, detected_object.box) > 0.85
            and abs(subtract_angles(expected_object.azimuth, detected_object.azimuth)) < 10
        )

    render(expected.replace(objects=[])).save(tmp_path / "empty.png")
    assert "Nothing large enough" in cli("layout", "detect", tmp_path / "empty.png", "--detector", "toys").stderr

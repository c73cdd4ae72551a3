"""Cuboid fitting and CNOCS maps, against Blender's render of SceneDesigner's default scene and KITTI's 3D labels."""

import json
import math

import numpy as np
import pytest
import trimesh
from PIL import Image

from poseadapter import Layout, LayoutObject, PoseAdapterError
from poseadapter.data.synthetic import random_layout
from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import UNIT_CORNERS, Cuboid, fit_cuboid
from poseadapter.layout.geometry import convert_pose_to_angles
from poseadapter.layout.sizes import CATEGORY_SIZES, find_category_size
from poseadapter.rendering.cnocs import render_cnocs, render_cuboids
from poseadapter.rendering.cuboid_fitting import fill_missing_azimuths, fit_object_cuboid
from poseadapter.rendering.toys import TOYS

# SceneDesigner's default scene: the rest pose, turned 45 degrees about the object's up axis.
REST_POSE = np.array([(0, 0, -1), (1, 0, 0), (0, -1, 0)]).T
TURN = np.array([(1, -1, 0), (1, 1, 0), (0, 0, math.sqrt(2))]) / math.sqrt(2)
GOLDEN_CUBOID = Cuboid(np.array([0.0, 0, 10]), REST_POSE @ TURN, np.array([1.4, 1, 1]))
GOLDEN_PIXELS = {
    (256, 256): (0.720, -1, -0.006),
    (200, 180): (-0.316, -1, 0.750),
    (310, 330): (1, -0.073, -0.687),
    (290, 120): (0, 0, 0),
}
BOX = (0.2, 0.3, 0.8, 0.7)


def create_object(caption, **fields):
    return LayoutObject.parse({"caption": caption, "box": BOX, "azimuth": 40, "polar": 10} | fields)


def project_box(cuboid, camera, points=UNIT_CORNERS):
    projected = camera.project_points(cuboid.transform_points(points))
    return (*projected.min(axis=0), *projected.max(axis=0))


def compute_footprint_ratio(item, **options):
    length, width, _ = fit_object_cuboid(item, Camera(), **options).half_extents
    return length / width


def assert_matches_golden_pixels(cnocs, tolerance):
    for pixel, expected in GOLDEN_PIXELS.items():
        assert cnocs[pixel] == pytest.approx(expected, abs=tolerance)


def test_the_default_scene_equals_blenders_render():
    cnocs = render_cuboids([GOLDEN_CUBOID], Camera(), (512, 512))
    assert_matches_golden_pixels(cnocs, 1e-3)
    assert np.count_nonzero(cnocs.any(axis=2)) == 37_716


def test_the_default_scene_is_recovered_from_its_box_and_azimuth():
    cuboid = fit_cuboid(project_box(GOLDEN_CUBOID, Camera()), (315, 0, 0), (1.4, 1, 1), Camera())
    assert_matches_golden_pixels(render_cuboids([cuboid], Camera(), (512, 512)), 2e-3)


def test_fitting_inverts_the_projection_of_random_cuboids():
    random = np.random.default_rng(0)
    camera = Camera(aspect=1.5, fov=70, principal_point=(0.45, 0.55))
    for _ in range(40):
        front, left = np.linalg.qr(random.normal(size=(3, 2)))[0].T
        rotation = np.stack([front, left, np.cross(front, left)], axis=1)
        expected = Cuboid(np.array([*random.uniform(-0.3, 0.3, 2), 1]), rotation, random.uniform(0.03, 0.15, 3))
        angles = convert_pose_to_angles(front, rotation[:, 2], expected.centre)
        actual = fit_cuboid(project_box(expected, camera), angles, tuple(7 * expected.half_extents), camera)
        assert actual.transform_points(UNIT_CORNERS) == pytest.approx(expected.transform_points(UNIT_CORNERS), abs=2e-3)


@pytest.mark.parametrize("angles", [(0, 0, 0), (90, 0, 0), (130, 15, 0), (0, 90, 0), (270, 0, 90)])
@pytest.mark.parametrize("box", [(0.1, 0.5, 0.7, 0.9), (0.6, 0.1, 0.9, 0.5)])
def test_the_cuboid_fills_a_box_of_other_proportions(box, angles):
    cuboid = fit_cuboid(box, angles, (1.5, 1, 1), Camera())
    assert project_box(cuboid, Camera()) == pytest.approx(box, abs=0.03)


@pytest.mark.parametrize("size", [(96, 96), (256, 32), (32, 256)])
@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0, 0.45, 1, 0.55), (0.8, 0, 1, 1)])
def test_extreme_boxes_give_a_finite_visible_cuboid(box, size):
    for caption, azimuth, polar in (("a bus", 0, 0), ("an airplane", 45, 60), ("a stop sign", 90, -90)):
        cnocs = render_cnocs(Layout(objects=[create_object(caption, box=box, azimuth=azimuth, polar=polar)]), size)
        assert (cnocs.shape, cnocs.dtype) == ((size[1], size[0], 3), np.float32)
        assert np.abs(cnocs).max() == pytest.approx(1)


def iter_kitti_vehicles(directory):
    """Yield each untruncated vehicle as a layout object, with its labelled cuboid, the camera and the image size."""
    for label_path in sorted(directory.glob("label_2/*.txt")):
        with Image.open(directory / "image_2" / f"{label_path.stem}.png") as image:
            size = image.size
        calibration = (directory / "calib" / label_path.name).read_text()
        projection = np.array(calibration.split("P2:")[1].split()[:12], float).reshape(3, 4)
        fov = math.degrees(2 * math.atan(size[0] / 2 / projection[0, 0]))
        camera = Camera(size[0] / size[1], fov, tuple(projection[:2, 2] / size))
        for category, *fields in map(str.split, label_path.read_text().lower().splitlines()):
            truncation, _, _, *box, height, width, length, x, y, z, yaw = map(float, fields)
            if category in ("car", "van", "truck") and truncation == 0:
                centre = np.array([x, y - height / 2, z]) + np.linalg.solve(projection[:, :3], projection[:, 3])
                front, up = np.array([math.cos(yaw), 0, -math.sin(yaw)]), np.array([0, -1, 0])
                rotation = np.stack([front, np.cross(up, front), up], axis=1)
                azimuth, polar, roll = convert_pose_to_angles(front, up, centre)
                angles = {"azimuth": azimuth, "polar": polar, "rotation": roll}
                item = create_object(f"a {category}", box=np.divide(box, size * 2).tolist(), **angles)
                yield item, Cuboid(centre, rotation, np.array([length, width, height]) / 2), camera, size


def test_fitted_cuboids_match_kittis_labelled_cuboids(shared):
    """The fit uses the default camera. The error is the mean absolute difference where both cuboids are visible."""
    ious, errors = [], []
    for item, cuboid, camera, size in iter_kitti_vehicles(shared / "data/kitti/training"):
        actual, expected = render_cnocs(Layout(objects=[item]), size), render_cuboids([cuboid], camera, size)
        actual_mask, expected_mask = actual.any(axis=2), expected.any(axis=2)
        ious.append((actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum())
        errors.append(np.abs(actual - expected)[actual_mask & expected_mask].mean())
    assert len(ious) == 9
    assert np.mean(ious) >= 0.85
    assert np.mean(errors) <= 0.06


@pytest.mark.parametrize(("depths", "nearer_index"), [((None, None), 1), ((1, 2), 0), ((2, 1), 1)])
def test_the_nearer_object_occludes_the_farther_one(depths, nearer_index):
    boxes = (0.1, 0.1, 0.7, 0.7), (0.3, 0.3, 0.9, 0.9)
    layout = Layout(objects=[create_object("a box", box=box, depth=d) for box, d in zip(boxes, depths, strict=True)])
    nearer, farther = (render_cnocs(layout, (64, 64), object_index=i) for i in (nearer_index, 1 - nearer_index))
    assert (nearer.any(axis=2) & farther.any(axis=2)).any()
    assert np.array_equal(render_cnocs(layout, (64, 64)), np.where(nearer.any(axis=2, keepdims=True), nearer, farther))


def test_an_object_without_a_box_has_no_cuboid():
    layout = Layout(objects=[create_object("a car", box=None)])
    assert not render_cnocs(layout, (32, 32)).any()
    assert not render_cnocs(layout, (32, 32), object_index=0).any()


def test_missing_azimuths_are_determined_by_the_seed():
    objects = [{"caption": "a vase", "box": BOX}] * 2 + [create_object("a car", azimuth=0), {"caption": "a bird"}]
    layout = Layout.parse({"objects": objects})
    with pytest.raises(PoseAdapterError, match=r"'a vase'.*azimuth"):
        render_cnocs(layout, (32, 32))
    filled = fill_missing_azimuths(layout, 1)
    assert filled == fill_missing_azimuths(layout, 1) != fill_missing_azimuths(layout, 2)
    assert filled.objects[0].azimuth != filled.objects[1].azimuth
    assert filled.objects[2:] == layout.objects[2:]
    assert render_cnocs(filled, (32, 32)).any()


@pytest.mark.parametrize(
    ("caption", "category"),
    [
        ("a dog bed", "dog bed"),
        ("a dog on a bed", "dog"),
        ("a hot dog", "hot dog"),
        ("a hot dog stand", "hot dog stand"),
        ("a black child car seat", "car seat"),
        ("a London double-decker bus", "double decker bus"),
        ("red sports cars", "sports car"),
        ("two wine glasses", "wine glass"),
        ("a pink flamingo standing in a lake", "flamingo"),
        ("close-up of an old man's face", "face"),
        ("traffic_light", "traffic light"),
        ("a dog collar", None),
        ("a flower bed", None),
        ("a computer mouse", "mouse"),
        ("", None),
    ],
)
def test_the_category_is_matched_on_the_head_noun(caption, category):
    assert find_category_size(caption) == (category and CATEGORY_SIZES[category])


def test_every_coco_category_has_a_size(shared):
    categories = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text())["categories"]
    assert len(categories) == 80
    assert all(find_category_size(category["name"]) == CATEGORY_SIZES[category["name"]] for category in categories)


def test_proportions_come_from_the_size_then_the_category_then_a_cube():
    assert compute_footprint_ratio(create_object("a bus"), size=(1, 2, 1)) == pytest.approx(0.5, rel=0.05)
    assert compute_footprint_ratio(create_object("a bus")) == pytest.approx(12 / 2.55, rel=0.05)
    assert compute_footprint_ratio(create_object("a gizmo", category="cow")) == pytest.approx(3, rel=0.05)
    assert compute_footprint_ratio(create_object("a gizmo")) == pytest.approx(1, rel=0.05)


def test_only_toy_models_use_the_toys_shapes():
    item = create_object("a red duck")
    assert project_box(fit_object_cuboid(item, Camera()), Camera()) == pytest.approx(BOX, abs=0.01)
    left, _, right, _ = project_box(fit_object_cuboid(item, Camera(), toys=True), Camera())
    assert right - left > 1.1 * (BOX[2] - BOX[0])


def test_a_toy_inside_its_cuboid_fills_its_box():
    for item in (item for index in range(12) for item in random_layout(5, index, 1, 3).objects):
        vertices = np.concatenate([face.points for face in TOYS[item.category]()])
        normalized = 2 * (vertices - vertices.min(axis=0)) / np.ptp(vertices, axis=0) - 1
        cuboid = fit_object_cuboid(item, Camera(), toys=True)
        assert project_box(cuboid, Camera(), normalized) == pytest.approx(item.box, abs=0.01)


def test_a_mesh_file_gives_its_proportions_and_is_reloaded_when_it_changes(tmp_path):
    item = create_object("a bus", mesh=str(tmp_path / "shape.obj"))
    for length in (2, 0.625):
        trimesh.creation.box((1, 1, length)).export(tmp_path / "shape.obj")  # the front is +z
        assert compute_footprint_ratio(item) == pytest.approx(length, rel=0.05)
        assert project_box(fit_object_cuboid(item, Camera()), Camera()) == pytest.approx(BOX, abs=0.01)

"""3D scenes for real models, and the cuboids of their rows."""

import math
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.optimize import linprog

from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.data.dataset import read_dataset
from poseadapter.data.kitti_export import export_kitti
from poseadapter.dataset_generation import subjects
from poseadapter.dataset_generation.job import GenerationJob
from poseadapter.dataset_generation.scenes import SceneSampler
from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import compute_box_iou
from poseadapter.layout.sizes import CATEGORY_SIZES
from poseadapter.ranks import Ranks


def do_footprints_intersect(*objects):
    """Solve for a point of the ground that is inside both footprints."""
    normals, limits = [], []
    for item in objects:
        for quarter_turns in range(4):
            angle = math.radians(item.heading + 90 * quarter_turns)
            normals.append([math.cos(angle), math.sin(angle)])
            limits.append(np.dot(normals[-1], item.position[:2]) + item.size[quarter_turns % 2] / 2)
    return linprog([0, 0], normals, limits, bounds=(None, None)).success


def test_500_layouts_have_real_sizes_on_the_ground_without_intersections():
    scenes, object_counts = SceneSampler(subjects.from_categories(["car", "chair", "dog"]), max_objects=8), set()
    for index in range(500):
        objects = scenes.sample_layout(index).objects
        object_counts.add(len(objects))
        for item in objects:
            assert (item.position[2], item.pitch, item.roll) == (0, 0, 0)
            assert item.size == pytest.approx(CATEGORY_SIZES[item.category], rel=0.25)
            assert min(item.box) > 0 and max(item.box) < 1
        for a, b in combinations(objects, 2):
            is_near = 2 * math.dist(a.position, b.position) < math.hypot(*a.size[:2]) + math.hypot(*b.size[:2])
            assert not (is_near and do_footprints_intersect(a, b))
    assert object_counts == set(range(1, 9))


def test_scene_has_comparable_sizes_and_an_unknown_category_is_alone():
    subject_list = subjects.from_categories(["bus", "car", "cup", "apple", "widget"])
    scenes = SceneSampler(subject_list)
    groups = {frozenset(item.category for item in scenes.sample_objects(index)) for index in range(100)}
    assert {group for group in groups if len(group) > 1} == {frozenset(["bus", "car"]), frozenset(["cup", "apple"])}
    for index in range(4, 50, 5):
        (item,) = scenes.sample_layout(index).objects
        assert (item.category, item.position) == ("widget", None) and item.box
    with pytest.raises(PoseAdapterError, match=r"--min-objects 2 .*a widget"):
        SceneSampler(subject_list, min_objects=2)


def test_mesh_keeps_its_proportions_at_its_category_scale(tmp_path):
    trimesh.creation.box([7, 7, 7]).export(tmp_path / "car.stl")
    (item,) = SceneSampler(subjects.from_meshes(tmp_path), max_objects=1).sample_layout(0).objects
    assert item.size == pytest.approx([item.size[0]] * 3)
    assert math.hypot(*item.size) == pytest.approx(math.hypot(*CATEGORY_SIZES["car"]), rel=0.11)


def project_kitti_label(fields, projection):
    """Return the pixel box of a KITTI label's cuboid, by the development kit's formula."""
    height, width, length, x, y, z, yaw = map(float, fields[8:])
    corners = np.array([[a * length / 2, -b * height, c * width / 2] for a in (-1, 1) for b in (0, 1) for c in (-1, 1)])
    rotation = np.array([[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]])
    points = np.column_stack([corners @ rotation.T + [x, y, z], np.ones(8)]) @ projection.T
    pixels = points[:, :2] / points[:, 2:]
    return (*pixels.min(axis=0), *pixels.max(axis=0))


@pytest.mark.parametrize("scale", [1.0, 0.85])
def test_exported_cuboids_project_to_the_detected_boxes(tmp_path, scale):
    """The mock model draws each object as its cuboid, scaled by `scale` about the centre of its box."""
    scenes, requested = SceneSampler(subjects.from_categories(["oven", "refrigerator", "vase"])), []

    def generate_images(layouts, seeds):
        requested[:] = layouts
        return [Image.new("RGB", (200, 200), seed % 2**24) for seed in seeds]

    def detect_object(item):
        corners = np.reshape(item.box, (2, 2))
        return Detection(item.category, tuple((scale * corners + (1 - scale) * corners.mean(axis=0)).flat), 1.0)

    def estimate_angles(item):
        return Orientation(item.azimuth + 90 * (item.category == "vase"), item.polar, item.rotation, 1.0)

    def map_objects(function):
        return lambda *_: [list(map(function, layout.objects)) for layout in requested]

    evaluators = SimpleNamespace(
        describe=dict,
        get_label=lambda item: item.category,
        detector=SimpleNamespace(name="mock", detect=map_objects(detect_object)),
        orientation=SimpleNamespace(estimate=map_objects(estimate_angles)),
    )
    GenerationJob(scenes, 6, tmp_path / "generated").run(generate_images, {}, evaluators, Ranks())
    assert export_kitti(tmp_path / "generated", tmp_path / "kitti").row_count == 6
    for index, row in enumerate(read_dataset(tmp_path / "generated").rows):
        layout = scenes.sample_layout(index)
        calibration = (tmp_path / f"kitti/training/calib/{index:06d}.txt").read_text()
        projection = np.array(calibration.split("P2:")[1].split()[:12], float).reshape(3, 4)
        lines = (tmp_path / f"kitti/training/label_2/{index:06d}.txt").read_text().splitlines()
        for line, item, original in zip(lines, row.objects, layout.objects, strict=True):
            assert item.angles == (None if item.category == "vase" else original.angles)
            assert compute_box_iou(project_kitti_label(line.split(), projection), np.multiply(item.box, 200)) > 0.93
            height, width, length, x, y, z, _ = map(float, line.split()[8:])
            assert (length, width, height) == pytest.approx(original.size, rel=0.05)
            camera_height = layout.camera.position[2]
            assert z == pytest.approx(original.position[1] / scale, rel=0.04)
            assert scale < 1 or (x, y) == pytest.approx((original.position[0], camera_height), abs=0.01)

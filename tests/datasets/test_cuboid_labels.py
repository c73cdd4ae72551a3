"""Cuboids from KITTI, through the other dataset commands, and back to KITTI."""

import math

import numpy as np
import pytest
from PIL import Image

from poseadapter.data.cuboid_labels import CuboidLabel, Intrinsics, fit_cuboid_label
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.derived_datasets import curate_dataset, split_dataset
from poseadapter.data.kitti_export import export_kitti
from poseadapter.data.review import open_review
from poseadapter.data.settings import CurationRules
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.layout import LayoutObject

PROJECTION = [[70, 0, 58, 4.5], [0, 72, 19, 0.02], [0, 0, 1, 0.003]]
LABELS = [
    "Car 0.10 1 0.90 10 10 30 30 1.5 1.6 4.1 -5.2 1.7 9.5 0.4",
    "Pedestrian 0 3 -10 50 5 60 30 1.8 0.6 0.8 0.3 1.6 7 -10",
    "Van 0 0 -10 90 10 110 30 -1 -1 -1 -1000 -1000 -1000 -10",
]


@pytest.fixture
def kitti_root(tmp_path):
    for directory in ("image_2", "label_2", "calib"):
        (tmp_path / "kitti" / directory).mkdir(parents=True)
    for frame in ("000004", "000009"):
        Image.new("RGB", (120, 40), int(frame)).save(tmp_path / f"kitti/image_2/{frame}.png")
        (tmp_path / f"kitti/calib/{frame}.txt").write_text(f"P2: {' '.join(map(str, np.ravel(PROJECTION)))}")
        (tmp_path / f"kitti/label_2/{frame}.txt").write_text("\n".join(LABELS))
    return tmp_path / "kitti"


def read_frame(root, frame):
    """Return the types, the (N, 14) numbers and the P2 matrix of `frame`."""
    lines = [
        line.split() for line in (root / f"label_2/{frame}.txt").read_text().splitlines() if "DontCare" not in line
    ]
    projection = (root / f"calib/{frame}.txt").read_text().split("P2:")[1].split()[:12]
    numbers = np.array([line[1:] for line in lines], float)
    return [line[0] for line in lines], numbers, np.array(projection, float).reshape(3, 4)


def assert_frames_equal(expected_root, actual_root, frame):
    expected, actual = read_frame(expected_root, frame), read_frame(actual_root, frame)
    assert actual[0] == expected[0]
    np.testing.assert_allclose(np.delete(actual[1], 2, axis=1), np.delete(expected[1], 2, axis=1), atol=1e-3)
    np.testing.assert_allclose(actual[1][:, 2], expected[1][:, 2], atol=0.05)  # KITTI's alpha is seen from its lidar
    np.testing.assert_allclose(actual[2], expected[2], atol=1e-6)


def test_real_labels_round_trip(shared, cli, tmp_path):
    read_kitti(shared / "data/kitti", tmp_path / "read")
    assert cli("dataset", "export", tmp_path / "read", "--format", "kitti", "--out", tmp_path / "out").exit_code == 0
    for frame in ("000006", "000008", "000011", "000015"):
        assert_frames_equal(shared / "data/kitti/training", tmp_path / "out/training", frame)


def test_labels_and_placeholders_survive_curation_and_splitting(kitti_root, tmp_path):
    read_kitti(kitti_root, tmp_path / "read")
    curate_dataset(tmp_path / "read", tmp_path / "curated", CurationRules())
    split_dataset(tmp_path / "curated", tmp_path / "split", 0.5)
    export_kitti(tmp_path / "split", tmp_path / "out")
    frames = [(tmp_path / f"out/ImageSets/{name}.txt").read_text().strip() for name in ("train", "val")]
    assert sorted(frames) == ["000004", "000009"]
    for frame in frames:
        assert_frames_equal(kitti_root, tmp_path / "out/training", frame)


def test_crop_shifts_the_principal_point(kitti_root, tmp_path):
    read_kitti(kitti_root, tmp_path / "read", crops=3)
    export_kitti(tmp_path / "read", tmp_path / "out")
    types, numbers, projection = read_frame(tmp_path / "out/training", "000001")
    assert types == ["Pedestrian"] and numbers[0, 3:13] == pytest.approx([10, 5, 20, 30, 1.8, 0.6, 0.8, 0.3, 1.6, 7])
    np.testing.assert_allclose(projection, np.array([[1, 0, -40], [0, 1, 0], [0, 0, 1]]) @ PROJECTION, atol=1e-6)
    assert Image.open(tmp_path / "out/training/image_2/000001.png").format == "PNG"


def test_review_turns_a_measured_cuboid_without_moving_it(kitti_root, decide, tmp_path):
    read_kitti(kitti_root, tmp_path / "read")
    with open_review(tmp_path / "read") as review:
        azimuth, polar, rotation = review.get_objects(0)[0].angles
        decide(review, 0, 0, angles=[azimuth + 180, polar, rotation], box=[0, 0, 0.5, 1])
    export_kitti(tmp_path / "read", tmp_path / "out")
    numbers = read_frame(tmp_path / "out/training", "000004")[1][0]
    assert numbers[3:] == pytest.approx([0, 0, 60, 40, 1.5, 1.6, 4.1, -5.2, 1.7, 9.5, 0.4 - math.pi], abs=1e-3)


def test_fitted_cuboid_follows_a_corrected_box():
    intrinsics = Intrinsics(focal_length=(2, 2), principal_point=(0.5, 0.5))
    item = LayoutObject.parse({"caption": "a crate", "box": [0.4, 0.4, 0.6, 0.6], "azimuth": 0})
    item = item.replace(meta={"cuboid": fit_cuboid_label(item, (1, 1, 1), intrinsics).to_dict()})
    for box, distance in ([0.4, 0.4, 0.6, 0.6], 10.5), ([0.3, 0.3, 0.7, 0.7], 5.5):  # the front face fills the box
        assert CuboidLabel.from_object(item.replace(box=box), intrinsics).centre == pytest.approx(
            (0, 0, distance), abs=0.02
        )


def test_missing_or_invalid_3d_labels_are_reported(kitti_root, make_dataset, cli, tmp_path):
    root = make_dataset("flat", [{"objects": [{"caption": "a car", "box": [0, 0, 1, 1]}]}])
    result = cli("dataset", "export", root, "--format", "kitti", "--out", tmp_path / "out")
    assert "no image with 3D labels" in result.stderr and not (tmp_path / "out").exists()
    read_kitti(kitti_root, tmp_path / "read")
    first, second = read_dataset(tmp_path / "read").rows
    write_rows(tmp_path / "read", [first.replace(meta={"intrinsics": {"focal_length": [0, 1]}}), second])
    stats = export_kitti(tmp_path / "read", tmp_path / "out")
    assert stats.row_count == 1 and "000004.png: meta.intrinsics.focal_length.0" in stats.format_summary()

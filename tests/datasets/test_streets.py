import json
import math
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from poseadapter.data.dataset import read_dataset
from poseadapter.data.sources.cityscapes import read_cityscapes
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.layout.geometry import flip_angles, subtract_angles


def compute_max_angle_error(angles, expected):
    return max(abs(subtract_angles(a, b)) for a, b in zip(angles, expected, strict=True))


def get_angles(entry):
    return entry["azimuth"], entry["polar"], entry["rotation"]


def write_kitti(root, poses):
    """Write a KITTI dataset to `root`, with one frame for each list of (x, y, z, yaw) in `poses`."""
    for directory in ("image_2", "label_2", "calib"):
        (root / "training" / directory).mkdir(parents=True)
    for frame, cars in enumerate(poses):
        Image.new("RGB", (120, 40)).save(root / f"training/image_2/{frame:06d}.png")
        (root / f"training/calib/{frame:06d}.txt").write_text("P2: 70 0 60 0 0 70 20 0 0 0 1 0\n\n")
        lines = [f"Car 0 0 0 10 10 30 30 2 1.6 4 {x} {y} {z} {yaw}\n" for x, y, z, yaw in cars]
        (root / f"training/label_2/{frame:06d}.txt").write_text("".join(lines))
    return root


@pytest.fixture
def cityscapes(shared, tmp_path):
    """The real labels, over an image that is black except for the car's visible box."""
    root, key = tmp_path / "cityscapes", "train/aachen/aachen_000000_000019"
    labels, image_path = root / f"gtBbox3d/{key}_gtBbox3d.json", root / f"leftImg8bit/{key}_leftImg8bit.png"
    for path in labels, image_path:
        path.parent.mkdir(parents=True)
    shutil.copyfile(shared / "data/cityscapes3d/notebook_sample_gtBbox3d.json", labels)
    image = Image.new("L", (2048, 1024))
    image.paste(255, (609, 420, 807, 531))
    image.save(image_path)
    return root, labels


def test_kitti_matches_expected_angles(shared, expected_poses, tmp_path):
    read_kitti(shared / "data" / "kitti", tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    actual = {(row.file_name, item.meta["id"]): item for row in dataset.rows for item in row.objects}
    assert len(actual) == len(expected_poses["kitti"]) == 21
    for entry in expected_poses["kitti"]:
        name = f"{entry['frame']}.png"
        item, size = actual[name, entry["line"]], Image.open(dataset.root / name).size
        assert compute_max_angle_error(item.angles, get_angles(entry)) < 0.02
        assert np.multiply(item.box, size * 2) == pytest.approx(entry["box_xyxy"], abs=0.01)


def test_kitti_poses_follow_the_observation_angle_and_mirror(tmp_path):
    rng = random.Random(0)
    cars = [(rng.uniform(-20, 20), 1, rng.uniform(4, 50), rng.uniform(-math.pi, math.pi)) for _ in range(30)]
    cars += [(x, rng.uniform(-3, 5), z, yaw) for x, _, z, yaw in cars]
    mirrored = [(-x, y, z, math.pi - yaw) for x, y, z, yaw in cars]
    read_kitti(write_kitti(tmp_path / "kitti", [cars, mirrored]), tmp_path / "out")
    plain, mirror = read_dataset(tmp_path / "out").rows
    for (x, y, z, yaw), item, mirrored_item in zip(cars, plain.objects, mirror.objects, strict=True):
        azimuth, polar = math.degrees(yaw - math.atan2(x, z)) - 90, math.degrees(math.atan2(y - 1, math.hypot(x, z)))
        assert compute_max_angle_error(item.angles[:2], (azimuth, polar)) < 0.01
        assert compute_max_angle_error(mirrored_item.angles, flip_angles(item.angles)) < 0.01


def test_kitti_crop_preserves_depth(tmp_path):
    read_kitti(write_kitti(tmp_path / "kitti", [[(3, 1, 4, 0), (0, 1, 20, 0)]]), tmp_path / "out", crops=2)
    [row] = read_dataset(tmp_path / "out").rows
    assert [item.depth for item in row.objects] == [5, 20] and row.far_to_near() == [1, 0]


def test_kitti_placeholders_leave_angles_unset_and_need_no_calibration(tmp_path):
    root = write_kitti(tmp_path / "kitti", [[], []])
    placeholder_fields = [
        "-1 -1 -1 -1000 -1000 -1000 -10",
        "0 0 0 0 0 0 0",
        "2 2 4 -1000 -1000 -1000 0",
        "-1 -1 -1 -1 -1 -1 -1",
    ]
    (root / "training/label_2/000000.txt").write_text(
        "".join(f"Car -1 -1 -10 12 10 30 30 {s}\n" for s in placeholder_fields)
    )
    (root / "training/calib/000000.txt").unlink()
    (root / "training/label_2/000001.txt").write_text("Car 0 0 -10 12 10 30 30 2 2 4 0 1 9 -10")
    assert read_kitti(root, tmp_path / "out").count_by_reason() == {"angles unset: placeholders in the 3D fields": 5}
    actual = [
        (item.box, item.angles, item.depth) for row in read_dataset(tmp_path / "out").rows for item in row.objects
    ]
    assert actual == [((0.1, 0.25, 0.25, 0.75), None, depth) for depth in (None, None, None, None, 9)]


def test_kitti_reports_each_invalid_file(tmp_path):
    root = write_kitti(tmp_path / "kitti", [[(0, 1, 9, 0)]] * 5)
    (root / "training/label_2/000000.txt").write_text("Car 0 0 0 10 10 30")
    (root / "training/label_2/._000004.txt").write_bytes(b"\0\5\26\7")
    (root / "training/calib/000001.txt").unlink()
    (root / "training/calib/000002.txt").write_text("P0: 1 2 3")
    (root / "training/image_2/000003.png").write_text("not an image")
    stats = read_kitti(root / "training", tmp_path / "out")
    assert stats.row_count == 1 and len(stats.list_portable_problems()) == 4
    for message in ("000000.txt, line 1 is not", "000001.txt is missing", "000002.txt has no", "000003.png cannot"):
        assert message in stats.format_summary()


def test_cityscapes_crops_preserve_angles_and_boxes(cityscapes, expected_poses, tmp_path):
    stats = read_cityscapes(cityscapes[0], tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    assert len(dataset) == 2 and stats.count_by_reason() == {"crops skipped: no objects": 1}
    assert len({row.meta["group"] for row in dataset.rows}) == 1
    for row in dataset.rows:
        image, [car] = Image.open(dataset.get_image_path(row)), row.objects
        assert image.size == (1024, 1024)
        label = json.loads(cityscapes[1].read_text())
        camera = np.linalg.inv([*label["sensor"]["sensor_T_ISO_8855"], [0, 0, 0, 1]])[:3, 3]
        assert car.depth == pytest.approx(math.dist(label["objects"][0]["3d"]["center"], camera), abs=0.002)
        assert compute_max_angle_error(car.angles, get_angles(expected_poses["cityscapes3d"][0])) < 0.02
        assert np.multiply(car.box, 1024) == pytest.approx(image.point(lambda v: v > 127).getbbox(), abs=0.01)


def test_cityscapes_marks_hull_provisional_and_reports_invalid_files(cityscapes, tmp_path):
    root, labels = cityscapes
    frame = json.loads(labels.read_text())
    del frame["objects"][0]["2d"]["modal"]
    labels.write_text(json.dumps(frame))
    labels.with_name("aachen_000001_000019_gtBbox3d.json").write_text(json.dumps(frame))
    labels.with_name("aachen_000002_000019_gtBbox3d.json").write_text(json.dumps(frame)[:200])
    summary = read_cityscapes(root, tmp_path / "out", crops=0).format_summary()
    assert "000001_000019_leftImg8bit.png is missing" in summary and "000002_000019_gtBbox3d.json is not" in summary
    [row] = read_dataset(tmp_path / "out").rows
    assert row.file_name == "aachen_000000_000019_leftImg8bit.png" and "box" in row.objects[0].meta["provisional"]


@pytest.mark.parametrize("reader", ["kitti", "cityscapes", "objectron", "images", "coco"])
def test_invalid_source_directory_is_reported(cli, tmp_path, reader):
    (tmp_path / "empty").mkdir()
    for source in tmp_path / "empty", tmp_path / "absent":
        result = cli("dataset", reader, source, "--out", tmp_path / "out")
        assert result.exit_code == 1 and str(source) in result.stderr
    assert not (tmp_path / "out").exists()

import itertools
import json
import random
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from poseadapter.data.dataset import read_dataset
from poseadapter.data.sources.objectron import read_objectron
from poseadapter.data.sources.objectron_files import build_sequence_class
from poseadapter.layout.geometry import compute_rotation_matrix, subtract_angles


def compute_max_angle_error(angles, expected):
    return max(abs(subtract_angles(a, b)) for a, b in zip(angles, expected, strict=True))


def write_video(root, clip, images, rotation_tag=None):
    path = root / "videos" / clip / "video.MOV"
    path.parent.mkdir(parents=True)
    with av.open(str(path), "w", format="mov") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "5", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = images[0].size
        if rotation_tag is not None:
            stream.set_display_rotation(rotation_tag)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def write_clip(root, clip, poses, quarter_turns=0, rotation_tag=None, dropped_frames=0):
    """Write a clip of a box at `poses`, with the device rotated by `quarter_turns` from portrait.

    In the upright scene, a red dot marks the centre of the box's front, and the grey level is 10 x the frame index.
    """
    size = np.array([128, 96] if quarter_turns % 2 else [96, 128])
    to_opencv = np.array([[0, 1, 0], [0, 0, -1], [-1, 0, 0]])
    sequence, images = build_sequence_class()(), []
    sequence.objects.add(id=3, category=clip.split("/")[0])

    def project(point):
        return 0.5 + 120 * point[:2] / point[2] / size

    def to_sensor_frame(vector, image_point=(0, 0)):
        for _ in range(quarter_turns):
            vector, image_point = (vector[1], -vector[0], vector[2]), (image_point[1], 1 - image_point[0])
        return (vector[1], vector[0], -vector[2]), image_point

    for number, pose in enumerate(poses):
        front, left, up = (to_opencv @ compute_rotation_matrix(*pose)).T
        centre, signs = np.array([0, 0, 4.0]), itertools.product((-0.5, 0.5), repeat=3)
        frame = sequence.frames.add()
        view = np.eye(4)
        view[:3, 1] = to_sensor_frame((0, -0.8, -0.6))[0]
        frame.camera.view_matrix.extend(view.ravel())
        annotation = frame.annotations.add(object_id=3, visibility=1)
        for index, point in enumerate([centre, *(centre + x * left + y * up + z * front for x, y, z in signs)]):
            (x, y, z), (u, v) = to_sensor_frame(point, project(point))
            annotation.keypoints.add(id=index, point_3d={"x": x, "y": y, "z": z}, point_2d={"x": u, "y": v})
        image = Image.new("RGB", tuple(size), (10 * number,) * 3)
        ImageDraw.Draw(image).circle(tuple(project(centre + front / 2) * size), 4, "red")
        images.append(image.rotate(90 * (quarter_turns + 1), expand=True))
    path = root / "annotations" / f"{clip}.pbdata"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(sequence.SerializeToString())
    return path, write_video(root, clip, images[: len(images) - dropped_frames], rotation_tag)


def test_real_frame_matches_expected_angles_and_hull(shared, expected_poses, tmp_path):
    root = tmp_path / "objectron"
    (root / "annotations/bike/batch-1").mkdir(parents=True)
    shutil.copyfile(shared / "data/objectron/bike_frame_rebuilt.pbdata", root / "annotations/bike/batch-1/0.pbdata")
    write_video(root, "bike/batch-1/0", [Image.new("RGB", (128, 96))])
    read_objectron(root, tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    [row] = dataset.rows
    [bike], entry = row.objects, expected_poses["objectron"][0]
    assert compute_max_angle_error(bike.angles, (entry["azimuth"], entry["polar"], entry["rotation"])) < 0.02
    corners = np.array(json.loads((shared / "data" / entry["file"]).read_text())["objects"][0]["projected_cuboid"])
    corners = np.clip(corners / (600, 800), 0, 1)
    assert bike.box == pytest.approx([*corners.min(axis=0), *corners.max(axis=0)], abs=1e-4)
    assert bike.meta["provisional"] == ["box", "caption"] and Image.open(dataset.get_image_path(row)).size == (96, 128)


@pytest.mark.parametrize(("quarter_turns", "rotation_tag"), [(0, -90), (0, None), (1, -90), (2, 180), (3, 0)])
def test_frames_and_poses_are_recovered_in_every_device_orientation(tmp_path, quarter_turns, rotation_tag):
    rng = random.Random(quarter_turns)
    poses = [(rng.uniform(0, 360), rng.uniform(-10, 60), rng.uniform(-30, 30)) for _ in range(16)]
    write_clip(tmp_path / "objectron", "chair/batch-2/7", poses, quarter_turns, rotation_tag)
    read_objectron(tmp_path / "objectron", tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    assert [row.meta["frame"] for row in dataset.rows] == [2, 6, 10, 14]
    for row in dataset.rows:
        pose, [chair] = poses[row.meta["frame"]], row.objects
        pixels = np.asarray(Image.open(dataset.get_image_path(row)), dtype=float)
        assert compute_max_angle_error(chair.angles, pose) < 0.01 and chair.depth == 4
        assert pixels[2, 2, 1] == pytest.approx(10 * row.meta["frame"], abs=4)
        dot = np.argwhere(pixels[..., 0] - pixels[..., 1] > 128).mean(axis=0)[::-1]
        towards, right, above = compute_rotation_matrix(*pose)[:, 0] / 2
        size = np.array(pixels.shape[1::-1])
        assert dot == pytest.approx(size / 2 + 120 * np.array([right, -above]) / (4 - towards), abs=1.5)
        assert np.all(chair.box[:2] * size < dot) and np.all(dot < chair.box[2:] * size)


def test_partial_download_converts_valid_clips_and_resumes(tmp_path, cli):
    root, poses = tmp_path / "objectron", [(30, 10, 0)] * 8
    write_clip(root, "shoe/batch-1/0", poses)
    write_clip(root, "shoe/batch-1/1", poses)[1].rename(tmp_path / "late.MOV")
    for path in write_clip(root, "shoe/batch-1/2", poses)[0], write_clip(root, "shoe/batch-1/3", poses)[1]:
        path.write_bytes(path.read_bytes()[:-900])
    write_clip(root, "shoe/batch-1/4", poses, dropped_frames=1)
    result = cli("dataset", "objectron", root, "--out", tmp_path / "out", "--frames", "2")
    for message in ("1/video.MOV is missing", "2.pbdata is truncated", "3/video.MOV cannot", "4/video.MOV has fewer"):
        assert message in result.stderr
    assert {row.meta["group"] for row in read_dataset(tmp_path / "out").rows} == {"objectron/shoe/batch-1/0"}

    completed_path = tmp_path / "out" / "shoe_batch-1_0_0002.jpg"
    inode = completed_path.stat().st_ino
    (tmp_path / "late.MOV").rename(root / "videos/shoe/batch-1/1/video.MOV")
    assert read_objectron(root, tmp_path / "out", frames=2).row_count == 4
    assert completed_path.stat().st_ino == inode


def test_category_without_front_has_angles_only_with_fronts_table(tmp_path):
    root, table = tmp_path / "objectron", tmp_path / "fronts.json"
    write_clip(root, "book/batch-1/0", [(90, 0, 0)])
    read_objectron(root, tmp_path / "plain")
    [book] = read_dataset(tmp_path / "plain").rows[0].objects
    assert book.angles is None and compute_max_angle_error(book.meta["pose"], (90, 0, 0)) < 0.01

    # The box's +z points image-left and its +y up, so its +x points at the camera.
    table.write_text('{"fronts": {"book": {"front": "+x", "up": "+z"}}}')
    read_objectron(root, tmp_path / "turned", fronts=table)
    assert compute_max_angle_error(read_dataset(tmp_path / "turned").rows[0].objects[0].angles, (0, 0, 90)) < 0.01
    table.write_text('{"fronts": {"book": {"front": "+y", "up": "-y"}}}')
    with pytest.raises(ValueError, match="perpendicular to"):
        read_objectron(root, tmp_path / "bad", fronts=table)


def test_build_report_has_relative_paths_for_videos_outside_source(tmp_path):
    root = tmp_path / "objectron"
    write_clip(root, "shoe/batch-1/0", [(30, 10, 0)])
    write_clip(root, "shoe/batch-1/1", [(30, 10, 0)])[1].unlink()
    read_objectron(root / "annotations", tmp_path / "out")
    report = json.loads((tmp_path / "out" / "build.json").read_text())
    assert report["problems"] == ["videos/shoe/batch-1/1/video.MOV is missing."]

"""3D layouts: their schema, and their projection against hand calculations, ray casting and KITTI's labels."""

import json
import math

import jsonschema
import numpy as np
import pytest
from PIL import Image

from poseadapter.layout import ImageFile, Layout, LayoutError
from poseadapter.layout.geometry import compute_box_iou, subtract_angles

# Level, 1 m above the ground, with a focal length of half the image's width.
CAMERA = {"position": [0, 0, 1], "look_at": [0, 1, 1], "fov": 90}
CUBE = {"caption": "a cube", "position": [0, 5, 0], "size": [2, 2, 2], "heading": -90}
CAR = {"name": "car", "caption": "a red car", "position": [-1, 9, 0], "heading": -45}
WOLF = {"caption": "a grey wolf", "position": [2, 7, 0], "size": [1.3, 0.4, 0.8], "look_at": "car"}


def create_scene(*objects, camera=CAMERA, **fields):
    return Layout.parse({"camera": camera, "objects": list(objects), **fields})


def get_projection(item):
    return (*item.box, *item.angles, item.depth)


@pytest.mark.parametrize(
    ("changes", "angles"),
    [
        ({}, (0, 0, 0)),
        ({"heading": 180}, (90, 0, 0)),
        ({"heading": None}, (270, 0, 0)),
        ({"heading": None, "look_at": "camera"}, (0, 0, 0)),
        ({"heading": None, "look_at": [0, 9, 4]}, (180, 0, 0)),
        ({"position": [0, 6, 1], "pitch": -90}, (0, 90, 0)),
    ],
)
def test_a_cube_on_the_optical_axis(changes, angles):
    (item,) = create_scene(CUBE | changes).objects
    assert get_projection(item) == pytest.approx((0.375, 0.375, 0.625, 0.625, *angles, 5), abs=1e-4)


def test_a_positive_roll_raises_the_left_side():
    # Facing the camera, the object's left is image-right, so raising it is counter-clockwise.
    assert create_scene(CUBE | {"position": [1, 5, 1], "roll": 90}).objects[0].angles == (0, 0, 90)


def test_changing_the_image_shape_projects_again():
    scene = create_scene(CUBE)
    assert scene.replace(aspect=2).objects[0].box == (0.375, 0.25, 0.625, 0.75)
    assert scene.replace(width=100, height=200).objects[0].box == (0.375, 0.4375, 0.625, 0.5625)


def test_a_box_bounds_only_the_part_inside_the_frame():
    """A wall passes the camera on its right. It enters the frame at z = 2, where it spans half of the height."""
    wall = {"caption": "a wall", "position": [2.05, 3, 0], "size": [0.1, 14, 2]}
    assert create_scene(wall).objects[0].box == pytest.approx((0.6, 0.25, 1, 0.75))


def test_rigid_motions_on_the_ground_preserve_the_projection():
    random = np.random.default_rng(0)
    for _ in range(25):
        objects = [
            {
                "name": str(index),
                "caption": "a thing",
                "position": [random.uniform(-3, 3), random.uniform(5, 12), random.uniform(0, 1)],
                "size": random.uniform(0.3, 2.5, 3),
                "pitch": random.uniform(-30, 30),
                "roll": random.uniform(-30, 30),
                **direction,
            }
            for index, direction in enumerate(
                [{"heading": random.uniform(0, 360)}, {"look_at": "0"}, {"look_at": "camera"}, {"look_at": [3, 1, 0]}]
            )
        ]
        camera = {"position": [0, 0, random.uniform(1, 5)], "look_at": [0, 8, 1], "up": [0.2, 0, 1], "fov": 70}
        degrees, offset = random.uniform(0, 360), complex(*random.uniform(-100, 100, 2))

        def move(entry, degrees=degrees, offset=offset):
            moved = entry | ({"heading": entry["heading"] + degrees} if "heading" in entry else {})
            for key in ("position", "look_at", "up"):
                if isinstance(point := entry.get(key), list):
                    xy = complex(*point[:2]) * 1j ** (degrees / 90) + (0 if key == "up" else offset)
                    moved[key] = [xy.real, xy.imag, point[2]]
            return moved

        expected, actual = create_scene(*objects, camera=camera), create_scene(*map(move, objects), camera=move(camera))
        for expected_item, actual_item in zip(expected.objects, actual.objects, strict=True):
            assert get_projection(actual_item) == pytest.approx(get_projection(expected_item), abs=2e-4)


def test_look_at_points_the_front_at_its_target():
    wolf = create_scene(CAR, WOLF).objects[1]
    front = math.cos(math.radians(wolf.heading)), math.sin(math.radians(wolf.heading))
    assert np.multiply(front, math.sqrt(13)) == pytest.approx((-3, 2))


def test_kitti_labels_project_to_their_boxes_and_observation_angles(shared):
    directory, ious, errors = shared / "data/kitti/training", [], []
    for label_path in sorted(directory.glob("label_2/*.txt")):
        with Image.open(directory / "image_2" / f"{label_path.stem}.png") as image:
            size = image.size
        calibration = (directory / "calib" / label_path.name).read_text()
        matrix = np.array(calibration.split("P2:")[1].split()[:12], float).reshape(3, 4)
        x, y, z = -np.linalg.solve(matrix[:, :3], matrix[:, 3])
        camera = {
            "position": [x, z, -y],
            "look_at": [x, z + 1, -y],
            "fov": math.degrees(2 * math.atan(size[0] / 2 / matrix[0, 0])),
            "principal_point": matrix[:2, 2] / size,
        }
        for category, *fields in map(str.split, label_path.read_text().splitlines()):
            truncation, _, alpha, *box, height, width, length, x, y, z, yaw = map(float, fields)
            if category == "Car" and truncation == 0:
                car = {"position": [x, z, -y], "size": [length, width, height], "heading": -math.degrees(yaw)}
                (item,) = create_scene(car | {"caption": "a car"}, camera=camera, canvas=size).objects
                ious.append(compute_box_iou(item.box, np.divide(box, size * 2)))
                errors.append(abs(subtract_angles(item.azimuth, math.degrees(alpha) - 90)))
    assert len(ious) >= 8
    assert np.mean(ious) >= 0.9
    assert max(errors) <= 4


@pytest.mark.parametrize(
    ("far", "near"),
    [
        # A cup on the far half of a table; a cat within a sofa's cuboid; a person beside the far end of a bus.
        ({"position": [0, 3, 0], "size": [2, 2, 0.7]}, {"position": [0, 3.8, 0.7], "size": [0.1, 0.1, 0.1]}),
        ({"position": [0, 3, 0], "size": [2, 1, 0.9]}, {"position": [0, 3.2, 0.4], "size": [0.5, 0.2, 0.3]}),
        ({"position": [3, 10, 0], "size": [2, 12, 3]}, {"position": [1.8, 12, 0], "size": [0.3, 0.3, 1.7]}),
    ],
)
def test_depths_follow_occlusion_instead_of_distance(far, near):
    far, near = (entry | {"caption": "a thing"} for entry in (far, near))
    assert create_scene(near, far).far_to_near() == [1, 0]
    assert create_scene(far, near).to_projection().far_to_near() == [0, 1]


def test_serialization_keeps_the_3d_source():
    scene = create_scene(CAR, WOLF)
    assert scene.to_dict() == {"version": 1, "camera": CAMERA, "objects": [CAR, WOLF]}
    assert Layout.from_json(scene.to_json()) == scene
    jsonschema.validate(scene.to_dict(), Layout.model_json_schema())
    projection = Layout.from_json(scene.to_projection().to_json())
    assert list(map(get_projection, projection.objects)) == list(map(get_projection, scene.objects))
    assert (projection.is_3d, projection.camera.fov, projection.objects[0].size) == (False, 90, (4.2, 1.75, 1.48))


def test_an_object_keeps_its_pose_without_the_target_that_it_names():
    scene = create_scene(CAR, WOLF, camera=CAMERA | {"look_at": "car"})
    for alone in scene.select_objects([1]), scene.replace(objects=scene.objects[1:]):
        assert list(map(get_projection, Layout.parse(alone.to_dict()).objects)) == [get_projection(scene.objects[1])]


def test_replace_converts_between_3d_and_2_5d():
    car, wolf = create_scene(CAR, WOLF).objects
    assert get_projection(wolf.replace(caption="a fox", meta={"a": 1})) == get_projection(wolf)
    assert wolf.replace(heading=10).to_dict() == {key: WOLF[key] for key in ("caption", "position", "size")} | {
        "heading": 10
    }
    turned = car.replace(azimuth=5)
    assert (turned.position, turned.box, turned.azimuth) == (None, car.box, 5)
    assert create_scene(turned.replace(position=car.position, heading=-45)).objects[0].box == car.box


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"position": [0, -5, 0]}, "behind the camera"),
        ({"position": [50, 5, 0]}, "outside the frame"),
        ({"position": [0, 0, 0]}, "camera is inside it"),
        ({"box": [0, 0, 1, 1]}, 'both "position" and "box"'),
        ({"azimuth": 0}, 'both "position" and "azimuth"'),
        ({"look_at": "car"}, "both set the direction"),
        ({"heading": None, "look_at": "cat"}, 'name "cat". The names are: "car"'),
        ({"heading": None, "look_at": [0, 5, 9]}, "gives no heading"),
        ({"size": None}, "no default size"),
        ({"size": [1, 0, 1]}, "no volume"),
        ({"position": [0, 5]}, r"Write \[x, y, z\]"),
        ({"position": None}, 'need a "position"'),
        ({"name": "car"}, "also the name of object 1"),
        ({"name": "camera"}, "reserved"),
        ({"image": ["a.jpg", "b.jpg"]}, "path of one photo"),
        ({"image": "https://example.invalid/a.jpg"}, "never downloaded"),
        ({"color": "red"}, 'Describe the appearance in "caption"'),
        ({"polr": 1}, 'Did you mean "polar"'),
    ],
)
def test_an_invalid_object_is_named(changes, cause):
    with pytest.raises(LayoutError, match=rf'object 2 \("a cube"\).*{cause}'):
        create_scene(CAR, CUBE | changes)


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        (None, "need a camera"),
        ({"fov": 60}, "need a camera"),
        ({"position": [0, 0, 1]}, 'needs a "look_at"'),
        (CAMERA | {"fov": 180}, "camera: fov: 180 is out of range"),
        (CAMERA | {"look_at": [0, 0, 1]}, "own position"),
        (CAMERA | {"look_at": [0, 0, 0]}, 'parallel to "up"'),
        (CAMERA | {"principal_point": [609, 172]}, "looks like pixels"),
        (CAMERA | {"lookat": [0, 1, 1]}, 'Did you mean "look_at"'),
    ],
)
def test_an_invalid_camera_is_rejected(camera, cause):
    with pytest.raises(LayoutError, match=cause):
        create_scene(CUBE, camera=camera)


def test_a_photo_path_is_relative_to_the_layout(tmp_path):
    (tmp_path / "scene.json").write_text(json.dumps({"objects": [{"caption": "a mug", "image": "photos\\mug.jpg"}]}))
    layout = Layout.load(tmp_path / "scene.json")
    assert layout.objects[0].image == ImageFile(str(tmp_path.resolve() / "photos/mug.jpg"))
    layout.save(tmp_path / "copies/scene.json")
    assert json.loads((tmp_path / "copies/scene.json").read_text())["objects"][0]["image"] == "../photos/mug.jpg"

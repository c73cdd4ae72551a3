import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from poseadapter import Layout, PoseAdapterError
from poseadapter.layout.geometry import subtract_angles
from poseadapter.turntable import between, gif, orbit, sweep

TRUCK = {"caption": "a red truck", "box": (0.1, 0.5, 0.5, 0.9), "azimuth": 350, "polar": 10, "rotation": -170}
CHAIR = {"caption": "a blue chair", "box": (0.6, 0.1, 0.9, 0.4)}
SCENE = Layout(objects=[TRUCK, CHAIR], background="on grass")


def test_full_sweep_is_uniform_and_preserves_other_objects():
    layouts = sweep(SCENE, 0, frames=4)
    assert [layout.objects[0].angles for layout in layouts] == [(a, 10, -170) for a in (350, 80, 170, 260)]
    assert all(layout.objects[1] == SCENE.objects[1] for layout in layouts)


def test_partial_sweep_includes_endpoint_and_defaults_azimuth_to_zero():
    layouts = sweep(SCENE, 1, frames=3, angle="polar", degrees=-40)
    assert [layout.objects[1].angles for layout in layouts] == [(0, 0, 0), (0, -20, 0), (0, -40, 0)]


def create_3d_scene(*objects, **camera):
    return Layout(camera={"position": [0, -12, 1.5], "look_at": [0, 0, 0.7]} | camera, objects=list(objects))


CAR = {"name": "car", "caption": "a car", "position": [0, 0, 0], "size": [4, 2, 1.4], "heading": -90}


@pytest.mark.parametrize("angle", ["azimuth", "polar", "rotation"])
def test_a_sweep_in_2_5d_gives_the_boxes_of_the_turning_3d_cuboid(angle):
    scene = create_3d_scene(CAR | {"position": [1, 0, 0], "mesh": "none"})
    for actual, expected in zip(
        *(sweep(layout, 0, 8, angle) for layout in (scene.to_projection(), scene)), strict=True
    ):
        assert expected.objects[0].centre == pytest.approx((1, 0, 0.7), abs=1e-3)
        assert actual.objects[0].angles == pytest.approx(expected.objects[0].angles, abs=0.01)
        assert actual.objects[0].box == pytest.approx(expected.objects[0].box, abs=3e-3)


def test_a_head_on_car_is_wider_from_the_side():
    front, side, *_ = (layout.objects[0] for layout in sweep(create_3d_scene(CAR), frames=4))
    assert (side.heading, side.position, side.pitch, side.roll) == (180, (0, 0, 0), 0, 0)
    # The near faces are 2 m wide at 10 m and 4 m wide at 11 m.
    assert (side.box[2] - side.box[0]) / (front.box[2] - front.box[0]) == pytest.approx(4 / 11 / (2 / 10), rel=0.01)


def test_a_sweep_preserves_the_depth_order_of_overlapping_boxes():
    bus = {"caption": "a bus", "box": (0.1, 0.4, 0.7, 0.6), "azimuth": 90, "polar": 30}
    layout = Layout(objects=[bus, {"caption": "a tree", "box": (0.35, 0.1, 0.6, 0.62)}])
    frames = sweep(layout, 0, frames=4)
    assert frames[1].objects[0].box[3] > 0.62
    assert [frame.far_to_near() for frame in frames] == [[0, 1]] * 4


def test_an_orbit_advances_the_azimuth_and_keeps_headings():
    frames = orbit(create_3d_scene({**CAR, "heading": None, "look_at": "camera"}, look_at="car"), frames=4)
    assert [subtract_angles(frame.objects[0].azimuth, 90 * i) for i, frame in enumerate(frames)] == [0] * 4
    assert frames[1].camera.position == pytest.approx((12, 0, 1.5))
    with pytest.raises(PoseAdapterError, match="needs a 3D layout"):
        orbit(SCENE)


def test_an_orbit_omits_an_object_from_the_frames_that_it_leaves():
    dogs = [{"name": f"dog {y}", "caption": "a dog", "position": [0, y, 0]} for y in (-6, 6)]
    frames = orbit(create_3d_scene({**CAR, "heading": None, "look_at": "dog 6"}, *dogs), frames=4)
    assert [len(frame.objects) for frame in frames] == [3, 1, 3, 1]
    assert [frame.objects[0].heading for frame in frames] == [90] * 4


def test_3d_layouts_are_interpolated_in_the_world():
    last = create_3d_scene(CAR | {"position": [2, 4, 0], "heading": 170}, position=[2, -12, 3.5])
    middle = between(create_3d_scene(CAR), last, frames=3)[1]
    assert (middle.objects[0].position, middle.objects[0].heading) == ((1, 2, 0), -140)
    assert middle.camera.position == (1, -12, 2.5)


def test_interpolation_matches_captions_and_uses_shortest_arc():
    end = TRUCK | {"box": (0.3, 0.3, 0.9, 0.7), "azimuth": 30, "polar": 30, "rotation": 150}
    first, middle, last = between(SCENE, SCENE.replace(objects=[CHAIR, end]), frames=3)
    assert middle.objects[0].angles == (10, 20, 170)
    assert middle.objects[0].box == pytest.approx((0.2, 0.4, 0.7, 0.8))
    assert (first, last) == (SCENE, SCENE.replace(objects=[end, CHAIR]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"objects": [TRUCK]}, "same captions"),
        ({"objects": [TRUCK, CHAIR | {"azimuth": 0}]}, "only one of the layouts"),
        ({"background": "on sand"}, "background"),
    ],
)
def test_incompatible_layouts_are_rejected(changes, cause):
    with pytest.raises(PoseAdapterError, match=cause):
        between(SCENE, SCENE.replace(**changes))


def test_the_gif_loops_through_every_frame_in_order():
    greys = [0, 80, 160]
    animation = Image.open(io.BytesIO(gif([Image.new("RGB", (8, 8), (grey,) * 3) for grey in greys], fps=10)))
    assert (animation.info["loop"], animation.info["duration"]) == (0, 100)
    assert [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(animation)] == greys


def test_frame_equals_sample_with_same_seed(cli, tmp_path):
    SCENE.save(tmp_path / "scene.json")
    sweep(SCENE, 0, frames=4, toys=True)[2].save(tmp_path / "half.json")
    common_arguments = "--seed", 5, "--steps", 2, "--out", tmp_path
    gif_path, sheet_path = cli(
        "turntable", tmp_path / "scene.json", "--object", "truck", "--frames", 4, *common_arguments
    ).stdout.split()
    half = Image.open(cli("sample", tmp_path / "half.json", *common_arguments).stdout.strip())
    assert (Image.open(gif_path).size, Image.open(sheet_path).size) == ((128, 128), (4 * 132 - 4, 128))
    assert (np.asarray(Image.open(sheet_path))[:, 2 * 132 : 2 * 132 + 128] == np.asarray(half)).all()


@pytest.mark.parametrize(
    "arguments", [["--frames", 100000], ["--angle", "polar", "--degrees", 100], ["--degrees", "nan"]]
)
def test_invalid_sweeps_are_rejected_before_model_loads(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.delattr("poseadapter.sampling.load_pipeline")
    SCENE.save(tmp_path / "scene.json")
    assert cli("turntable", tmp_path / "scene.json", "--object", 1, *arguments).stderr.startswith("Error: ")

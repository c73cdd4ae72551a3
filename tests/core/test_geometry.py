import random

import numpy as np
import pytest

from poseadapter.layout import geometry


def sample_poses(count=200):
    rng = random.Random(0)
    return [(rng.uniform(0, 360), rng.uniform(-89, 89), rng.uniform(-179, 179)) for _ in range(count)]


def test_rotation_matrix_matches_reference_values():
    expected = [[0.6645, 0.6645, 0.3420], [-0.6544, 0.7384, -0.1632], [-0.3610, -0.1154, 0.9254]]
    np.testing.assert_allclose(geometry.compute_rotation_matrix(45, 20, 10), expected, atol=1e-4)


def test_angle_sign_conventions():
    assert geometry.project_axes(90, 0, 0)[0] == pytest.approx((-1, 0))  # faces image-left
    assert geometry.project_axes(0, 30, 0)[0] == pytest.approx((0, 0.5))  # from above, the front points down the image
    assert geometry.project_axes(0, 0, 90)[2] == pytest.approx((-1, 0))  # counter-clockwise: the top leans left


def test_angles_round_trip_through_matrix():
    for pose in sample_poses():
        assert geometry.convert_matrix_to_angles(geometry.compute_rotation_matrix(*pose)) == pytest.approx(pose)
    for pose in (30, 90, 20), (200, -90, -50):
        matrix = geometry.compute_rotation_matrix(*pose)
        np.testing.assert_allclose(
            geometry.compute_rotation_matrix(*geometry.convert_matrix_to_angles(matrix)), matrix, atol=1e-7
        )


def test_flipping_mirrors_front_and_up():
    for pose in sample_poses():
        before, after = (
            np.array(geometry.project_axes(*pose)),
            np.array(geometry.project_axes(*geometry.flip_angles(pose))),
        )
        np.testing.assert_allclose(after[[0, 2]], before[[0, 2]] * [-1, 1], atol=1e-12)


def test_poses_are_measured_from_the_viewing_ray():
    towards_camera, up = (0, 0, -1), (0, -1, 0)
    assert geometry.convert_pose_to_angles(towards_camera, up, (0, 0, 5)) == pytest.approx((0, 0, 0))
    assert geometry.convert_pose_to_angles(towards_camera, up, (5, 0, 5)) == pytest.approx((315, 0, 0))
    assert geometry.convert_pose_to_angles(towards_camera, up, (0, 5, 5)) == pytest.approx((0, 45, 0))


def test_angle_wrapping_and_direction_names():
    assert geometry.subtract_angles(359, 1) == -2
    assert geometry.wrap_azimuth(-1e-20) == 0
    assert geometry.wrap_rotation(-180) == geometry.wrap_rotation(540) == 180
    assert [geometry.get_direction_name(a) for a in (-22.5, 22.5, 90, 337.4)] == [
        "front",
        "front-left",
        "left",
        "front-right",
    ]


def test_box_iou_and_cropping():
    assert geometry.compute_box_iou((0, 0, 0.5, 1), (0.25, 0, 0.75, 1)) == pytest.approx(1 / 3)
    assert geometry.compute_box_iou((0, 0, 0.2, 0.2), (0.5, 0.5, 1, 1)) == 0
    assert geometry.crop_box((0.25, 0, 0.75, 0.5), (0.5, 0, 1, 1)) == (0, 0, 0.5, 0.5)
    assert geometry.crop_box((0, 0, 0.25, 1), (0.5, 0, 1, 1)) is None

import json
import random

import numpy as np
import pytest

from poseadapter.annotators.interfaces import Orientation
from poseadapter.data.calibration import calibrate_dataset, select_front
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.fronts import AXIS_ROTATIONS, load_fronts
from poseadapter.data.settings import CalibrationConfig
from poseadapter.data.synthetic import random_layout, render
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.layout.geometry import compute_rotation_matrix, convert_matrix_to_angles

# A label's axes (x, y, z) in terms of the toy's true front, left and up, and the expected (front, up) axes.
RELABELLED = {
    "truck": (lambda f, s, u: (s, u, f), ("+z", "+y")),
    "book": (lambda f, s, u: (u, f, s), ("+y", "+x")),
    "cup 0": (lambda f, s, u: (f, u, -s), ("+x", "+y")),
    "cup 1": (lambda f, s, u: (-f, u, s), ("-x", "+y")),
}


def sample_pose(rng):
    return rng.uniform(0, 360), rng.uniform(-80, 80), rng.uniform(-180, 180)


@pytest.fixture
def mislabelled(tmp_path):
    """Rendered toys whose labels name their axes in several ways, one kind with random labels, and the true angles."""
    root, rows, truth, rng = tmp_path / "data", [], {}, random.Random(0)
    root.mkdir()
    for index, kind in enumerate([*RELABELLED, "noise"] * 5):
        scene = random_layout(3, index, 1, 1)
        [toy], name = scene.objects, f"{index}.png"
        render(scene).save(root / name)
        if kind == "noise":
            pose, truth[name] = sample_pose(rng), None
        else:
            x, y, z = RELABELLED[kind][0](*compute_rotation_matrix(*toy.angles).T)
            pose, truth[name] = convert_matrix_to_angles(np.stack([z, x, y], axis=1)), toy.angles
        toy = toy.replace(category=kind.split()[0], azimuth=pose[0], polar=pose[1], rotation=pose[2])
        rows.append(scene.replace(file_name=name, objects=[toy], meta={"group": kind}))
    write_rows(root, rows)
    return root, truth


def test_calibration_recovers_permuted_axes_from_images(mislabelled, tmp_path):
    (root, truth), output_directory = mislabelled, tmp_path / "out"
    summary = calibrate_dataset(root, output_directory, CalibrationConfig(), "evaluator", ToyJudge).format_summary()
    actual = {
        key.removesuffix("#0"): (entry.front, entry.up)
        for key, entry in load_fronts(output_directory / "fronts.json").items()
    }
    assert actual == {kind: axes for kind, (_, axes) in RELABELLED.items()} | {"noise": (None, None)}
    assert "book: front +y, up +x" in summary and "noise: no front agreed" in summary
    for row in read_dataset(output_directory).rows:
        angles, expected = row.objects[0].angles, truth[row.file_name]
        if expected is None:
            assert angles is None
        else:
            assert compute_rotation_matrix(*angles) == pytest.approx(compute_rotation_matrix(*expected), abs=1e-4)

    fronts_file = json.loads((output_directory / "fronts.json").read_text())
    fronts_file["fronts"]["noise"] = {"front": "+z", "up": "+y"}
    (output_directory / "fronts.json").write_text(json.dumps(fronts_file))
    assert calibrate_dataset(
        root, output_directory, CalibrationConfig(), "evaluator", pytest.fail
    ).oriented_count == len(truth)


def test_all_24_rotations_are_recovered_despite_noise_and_outliers():
    rng = random.Random(1)
    assert len({matrix.tobytes() for matrix in AXIS_ROTATIONS.values()}) == 24
    for axes, matrix in AXIS_ROTATIONS.items():
        true_poses = [sample_pose(rng) for _ in range(20)]
        labelled = [convert_matrix_to_angles(compute_rotation_matrix(*pose) @ matrix.T) for pose in true_poses]
        estimates = [[angle + rng.gauss(0, 6) for angle in pose] for pose in true_poses[:15]]
        estimates += [sample_pose(rng) for _ in range(5)]
        front_axes = select_front(labelled, [Orientation(*estimate, 0.9) for estimate in estimates], 0.6)
        assert np.linalg.det(matrix) == pytest.approx(1) and (front_axes.front, front_axes.up) == axes


@pytest.mark.parametrize(("views", "confidence"), [(2, 0.9), (10, 0.2)])
def test_few_or_low_confidence_views_select_no_front(views, confidence):
    assert select_front([(30, 0, 0)] * views, [Orientation(30, 0, 0, confidence)] * views, 0.6).front is None


def test_dataset_without_labelled_poses_fails_before_model_loading(make_dataset, cli, tmp_path):
    estimated = {"caption": "a dog", "box": [0, 0, 1, 1], "azimuth": 4, "meta": {"confidence": 0.9}}
    result = cli("dataset", "calibrate", make_dataset("in", [{"objects": [estimated]}]), "--out", tmp_path / "out")
    assert result.exit_code == 1 and "no labelled pose" in result.stderr


def test_changed_checkpoint_with_the_same_name_is_a_different_input(make_dataset, tmp_path):
    class ConstantEstimator:
        def estimate(self, images, detections):
            return [[Orientation(4, 0, 0, 0.9)] for _ in images]

    source = make_dataset("in", [{"objects": [{"caption": "a dog", "box": [0, 0, 1, 1], "azimuth": 4}]}] * 3)
    weights = tmp_path / "dino_weight.pt"
    weights.write_text("small")
    assert (
        calibrate_dataset(source, tmp_path / "out", CalibrationConfig(), str(weights), ConstantEstimator).oriented_count
        == 3
    )
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "out").glob("*.json*"))
    weights.write_text("large")
    with pytest.raises(ValueError, match="other inputs: model"):
        calibrate_dataset(source, tmp_path / "out", CalibrationConfig(), str(weights), ConstantEstimator)

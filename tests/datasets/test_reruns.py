"""A rerun applies changes in its source, and preserves the user's edits to its output."""

import json

import pyarrow.parquet as pq
import pytest
from PIL import Image

from poseadapter.annotators.interfaces import Orientation
from poseadapter.data.calibration import calibrate_dataset
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.derived_datasets import curate_dataset, split_dataset
from poseadapter.data.export import export_dataset
from poseadapter.data.review import open_review
from poseadapter.data.settings import CalibrationConfig, CurationRules
from poseadapter.data.sources.coco import read_coco
from poseadapter.data.sources.images import read_images
from poseadapter.errors import PoseAdapterError


def make_car_rows(count, category="car"):
    item = {"category": category, "box": [0.1, 0.1, 0.9, 0.9], "azimuth": 4}
    return [{"objects": [item | {"caption": f"car {number}"}]} for number in range(count)]


def read_captions(root):
    return [row.objects[0].caption for row in read_dataset(root).rows if row.objects]


def edit_metadata(root, old, new):
    (root / "metadata.jsonl").write_text((root / "metadata.jsonl").read_text().replace(old, new))


def test_rerun_preserves_edited_rows_and_updates_the_others(make_dataset, decide, tmp_path):
    source, output_directory = make_dataset("in", make_car_rows(5)), tmp_path / "out"
    curate_dataset(source, output_directory, CurationRules())
    edit_metadata(output_directory, "car 0", "mine")
    first, _, *remaining_rows = read_dataset(output_directory).rows
    Image.new("RGB", (8, 8)).save(output_directory / "added.png")
    write_rows(output_directory, [first, *remaining_rows, first.replace(file_name="added.png", meta=None)])
    with open_review(output_directory) as review:  # changes made by a review are not manual edits
        decide(review, 1, 0, "reject")
    edit_metadata(source, "car 2", "renamed 2")
    edit_metadata(source, "car 3", "renamed 3")
    write_rows(source, read_dataset(source, apply_decisions=False).rows[:-1])
    for _ in range(2):
        curate_dataset(source, output_directory, CurationRules())
        assert read_captions(output_directory) == ["mine", "renamed 3", "mine"]
        assert sorted(path.name for path in output_directory.glob("*.png")) == ["000.png", "003.png", "added.png"]
    assert len(list(output_directory.glob("*.bak"))) == 1
    (output_directory / "metadata.jsonl").unlink()
    curate_dataset(source, output_directory, CurationRules())
    assert read_captions(output_directory) == ["car 0", "car 1", "renamed 3"]


def test_edited_row_that_changes_split_is_backed_up_and_not_duplicated(make_dataset, tmp_path):
    source, output_directory = make_dataset("in", make_car_rows(6)), tmp_path / "out"
    rows = read_dataset(source).rows
    split_dataset(source, output_directory, 0.1)
    (test_row,) = read_dataset(output_directory / "test").rows
    edit_metadata(output_directory / "test", test_row.objects[0].caption, "mine")
    split_dataset(source, output_directory, 0.1)
    write_rows(
        source, [row.replace(meta={"group": "a"}) if row.file_name == test_row.file_name else row for row in rows]
    )
    split_dataset(source, output_directory, 0.1)
    assert sorted(read_captions(output_directory / "train") + read_captions(output_directory / "test")) == [
        f"car {n}" for n in range(6)
    ]
    assert "mine" in (output_directory / "test/edited-rows-2.bak").read_text()


def test_retouched_image_is_preserved_then_backed_up_when_its_source_changes(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8), "red").save(photos / "a.png")
    read_images(photos, output_directory := tmp_path / "out")
    Image.new("RGB", (8, 8), "grey").save(output_directory / "a.png")
    retouched = (output_directory / "a.png").read_bytes()
    Image.new("RGB", (8, 8), "blue").save(photos / "b.png")
    assert read_images(photos, output_directory).row_count == 2
    assert (output_directory / "a.png").read_bytes() == retouched
    Image.new("RGB", (8, 8), "lime").save(photos / "a.png")
    (photos / "b.png").unlink()
    assert read_images(photos, output_directory).row_count == 1
    assert (output_directory / "a.png").read_bytes() == (photos / "a.png").read_bytes()
    assert (output_directory / "a.png.bak").read_bytes() == retouched
    assert (output_directory / "b.png").exists()  # it may be the last copy


def test_overwriting_a_dataset_image_does_not_modify_the_original(make_dataset, read_files, tmp_path):
    source = make_dataset("mine", make_car_rows(1))
    labels = {"images": [{"id": 1, "file_name": "000.png", "width": 32, "height": 24}]}
    labels |= {"categories": [{"id": 1, "name": "cat"}]}
    labels |= {"annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 20, 20]}]}
    (tmp_path / "a.json").write_text(json.dumps(labels))
    before = read_files(source)
    read_coco(source, tmp_path / "coco", annotations=tmp_path / "a.json")
    curate_dataset(source, tmp_path / "curated", CurationRules())
    curate_dataset(tmp_path / "coco", tmp_path / "later", CurationRules())
    assert (tmp_path / "later/000.png").samefile(tmp_path / "coco/000.png")  # later stages use hard links
    for directory in ("coco", "curated", "later"):
        Image.new("L", (32, 24)).save(tmp_path / directory / "000.png")
    assert read_files(source) == before


def test_different_source_does_not_overwrite_a_dataset(make_dataset, read_files, tmp_path):
    curate_dataset(make_dataset("one", make_car_rows(2)), output_directory := tmp_path / "out", CurationRules())
    before = read_files(output_directory)
    with pytest.raises(PoseAdapterError, match="other inputs: dataset"):
        curate_dataset(make_dataset("two", make_car_rows(1)), output_directory, CurationRules())
    assert read_files(output_directory) == before


def test_export_rerun_updates_shards_and_preserves_the_dataset_card(make_dataset, monkeypatch, tmp_path):
    monkeypatch.setattr("poseadapter.data.export.SHARD_BYTES", 1)
    monkeypatch.setattr("poseadapter.data.export._GROUP_ROWS", 1)
    export_dataset(source := make_dataset("in", make_car_rows(3)), output_directory := tmp_path / "hub")
    (output_directory / "README.md").write_text(card := (output_directory / "README.md").read_text() + "My notes")
    write_rows(source, read_dataset(source).rows[1:])
    export_dataset(source, output_directory)
    assert pq.read_table(output_directory / "data")["full_prompt"].to_pylist() == ["car 1", "car 2"]
    assert (output_directory / "README.md").read_text() == card


class ConstantEstimator:
    def __init__(self):
        self.labels = set()

    def estimate(self, images, detections):
        self.labels |= {image_detections[0].label for image_detections in detections}
        return [[Orientation(4, 0, 0, 0.9)] for _ in images]


def test_unknown_key_in_fronts_file_raises(make_dataset, tmp_path):
    source, output_directory = make_dataset("in", make_car_rows(3, "pickup_truck")), tmp_path / "out"
    calibrate_dataset(source, output_directory, CalibrationConfig(), "model", ConstantEstimator)
    (output_directory / "fronts.json").write_text('{"fronts": {"Pickup trucks": {"front": "-z"}}}')
    with pytest.raises(PoseAdapterError, match=r'"Pickup trucks" matches no category\. Did you mean "pickup truck"'):
        calibrate_dataset(source, output_directory, CalibrationConfig(), "model", pytest.fail)
    (output_directory / "fronts.json").write_text('{"fronts": {"pickup_truck": {"front": "-z"}}}')
    calibrate_dataset(source, output_directory, CalibrationConfig(), "model", pytest.fail)
    assert read_dataset(output_directory).rows[0].objects[0].azimuth == 184


def test_calibration_rerun_estimates_only_new_categories(make_dataset, tmp_path):
    source, output_directory, model = (
        make_dataset("in", make_car_rows(3) + make_car_rows(3, "bus")),
        tmp_path / "out",
        ConstantEstimator(),
    )
    rows = read_dataset(source).rows
    write_rows(source, rows[:3])
    calibrate_dataset(source, output_directory, CalibrationConfig(), "model", ConstantEstimator)
    (output_directory / "fronts.json").write_text('{"fronts": {"car": {"front": "-z"}}}')
    write_rows(source, rows)
    calibrate_dataset(source, output_directory, CalibrationConfig(), "model", lambda: model)
    assert model.labels == {"bus"}
    assert [row.objects[0].azimuth for row in read_dataset(output_directory).rows] == [184] * 3 + [4] * 3


def test_mesh_path_is_rebased_in_a_derived_dataset(make_dataset, tmp_path):
    source = make_dataset("in", [{"objects": [{"caption": "a car", "box": [0, 0, 1, 1], "mesh": "meshes/car.obj"}]}])
    curate_dataset(source, tmp_path / "out", CurationRules())
    assert read_dataset(tmp_path / "out").rows[0].objects[0].mesh.file == "../in/meshes/car.obj"

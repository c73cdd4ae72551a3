import json

import pytest
from PIL import Image

from poseadapter.data.dataset import read_dataset
from poseadapter.data.decisions import Decision, DecisionStore
from poseadapter.data.sources.coco import read_coco
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import open_image


@pytest.fixture
def coco(tmp_path):
    """Three 60 x 40 images with one elephant each. `save` rewrites the labels after a test modifies them."""

    class Source:
        root = tmp_path / "coco"
        labels = {
            "images": [{"id": n, "file_name": f"{n}.jpg", "width": 60, "height": 40} for n in range(3)],
            "annotations": [{"id": n, "image_id": n, "category_id": 22, "bbox": [6, 4, 30, 20]} for n in range(3)],
            "categories": [{"id": 22, "name": "elephant"}, {"id": 90, "name": "toothbrush"}],
        }

        def save(self, split="val2017"):
            (self.root / "annotations" / f"instances_{split}.json").write_text(json.dumps(self.labels))

    for directory in ("annotations", "val2017"):
        (Source.root / directory).mkdir(parents=True)
    for n in range(3):
        Image.effect_noise((60, 40), 40 + n).convert("RGB").save(Source.root / "val2017" / f"{n}.jpg")
    Source().save()
    return Source()


def test_real_labels_are_preserved(shared, tmp_path, read_files):
    source = shared / "data" / "coco"
    before = read_files(source)
    stats = read_coco(source, tmp_path / "out")
    labels = json.loads((source / "annotations" / "instances_val2017.json").read_text())
    names = {entry["id"]: entry["name"] for entry in labels["categories"]}
    dataset = read_dataset(tmp_path / "out")
    objects_by_id = {item.meta["id"]: (row, item) for row in dataset.rows for item in row.objects}
    assert len(objects_by_id) == 127
    for label in (label for label in labels["annotations"] if not label["iscrowd"]):
        row, item = objects_by_id[label["id"]]
        (width, height), (x, y, w, h) = Image.open(dataset.get_image_path(row)).size, label["bbox"]
        assert row.file_name == f"{label['image_id']:012d}.jpg"
        assert item.box == pytest.approx((x / width, y / height, (x + w) / width, (y + h) / height), abs=1e-4)
        assert (item.category, item.angles) == (names[label["category_id"]], None)
    assert dataset.rows[0].prompt == "The dining table near the kitchen has a bowl of fruit on it."
    assert stats.count_by_reason() == {"objects dropped: crowd region": 1, "images skipped: no objects": 1}
    assert read_files(source) == before


def test_invalid_images_are_reported_and_valid_rows_written(coco, cli, tmp_path):
    (coco.root / "val2017" / "0.jpg").unlink()
    truncated_path = coco.root / "val2017" / "1.jpg"
    original_bytes = truncated_path.read_bytes()
    truncated_path.write_bytes(original_bytes[:-300])
    result = cli("dataset", "coco", coco.root, "--out", tmp_path / "out")
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'out'}\n")
    assert "0.jpg is missing" in result.stderr and "1.jpg cannot be read" in result.stderr
    [row] = read_dataset(tmp_path / "out").rows
    assert (row.file_name, row.full_prompt, row.objects[0].box) == ("2.jpg", "an elephant", (0.1, 0.1, 0.6, 0.6))
    assert str(tmp_path) not in (tmp_path / "out" / "build.json").read_text()

    truncated_path.write_bytes(original_bytes)
    assert read_coco(coco.root, tmp_path / "out").row_count == 2


def test_truncated_json_and_wrong_directory_are_reported(coco, cli, tmp_path):
    labels = coco.root / "annotations" / "instances_val2017.json"
    labels.write_text(labels.read_text()[:-40])
    for source, message in ((coco.root, f"{labels} is not valid JSON"), (tmp_path, f"{tmp_path} has no annotations")):
        result = cli("dataset", "coco", source, "--out", tmp_path / "out")
        assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../secret.jpg", "..\\secret.jpg", "{root}/secret.jpg"])
def test_file_name_cannot_escape_image_directory(coco, tmp_path, name):
    Image.new("RGB", (60, 40)).save(coco.root / "secret.jpg")
    coco.labels["images"][0]["file_name"] = name.format(root=coco.root)
    coco.save()
    assert "is outside the image directory" in read_coco(coco.root, tmp_path / "out").format_summary()
    assert sorted(path.name for path in (tmp_path / "out").glob("*.jpg")) == ["1.jpg", "2.jpg"]


def test_dropped_labels_are_counted(coco, tmp_path):
    small_annotations = [{"image_id": 1, "category_id": 90, "bbox": [0, 0, 1 + n / 10, 1]} for n in range(70)]
    coco.labels["annotations"] += [
        {"image_id": 0, "category_id": 22, "bbox": [5, 5, 10, 0]},
        {"image_id": 0, "category_id": 22, "bbox": [-3, 20, 70, 30]},
        {"image_id": 0, "category_id": 12, "bbox": [5, 5, 10, 10]},
        {"image_id": 7, "category_id": 22, "bbox": [5, 5, 10, 10]},
        *small_annotations,
    ]
    coco.save()
    assert read_coco(coco.root, tmp_path / "out").count_by_reason() == {
        "objects dropped: empty box": 1,
        "objects dropped: over 64 in one image": 7,
        "objects dropped: their image is not listed": 1,
        "objects dropped: unlisted category": 1,
    }
    rows = read_dataset(tmp_path / "out").rows
    assert rows[0].objects[1].box == (0, 0.5, 1, 1)
    assert rows[1].objects[0].category == "elephant"


def test_declared_size_determines_whether_exif_orientation_applies(coco, save_gps_image, tmp_path):
    for n, size in enumerate([(60, 40), (40, 60), (50, 50)]):
        save_gps_image(coco.root / "val2017" / f"{n}.jpg", orientation=6)
        coco.labels["images"][n] |= {"width": size[0], "height": size[1]}
    coco.save()
    assert "2.jpg is 60 x 40, but its labels are for 50 x 50" in read_coco(coco.root, tmp_path / "out").format_summary()
    assert [open_image(tmp_path / "out" / f"{n}.jpg").size for n in range(2)] == [(60, 40), (40, 60)]
    assert all(b"GPS" not in path.read_bytes() for path in (tmp_path / "out").glob("*.jpg"))


def test_default_split_is_the_one_with_images(coco, tmp_path):
    coco.save("train2017")
    assert "Read val2017" in read_coco(coco.root, tmp_path / "out").format_summary()
    with pytest.raises(ValueError, match="No image is left"):
        read_coco(coco.root, tmp_path / "train", split="train")
    assert read_coco(coco.root, tmp_path / "train", split="val").row_count == 3


def test_rebuild_preserves_decisions_and_edits_and_rejects_changed_inputs(coco, tmp_path, read_files):
    out = tmp_path / "out"
    read_coco(coco.root, out)
    image, [item] = out / "1.jpg", read_dataset(out).rows[1].objects
    identity = {"picture": hash_file(image), "size": image.stat().st_size, "category": "elephant", "box": item.box}
    DecisionStore.from_dataset(out).append_decision(
        Decision(**identity, verdict="accept", labels={"angles": [90, 0, 0]})
    )
    edited = (out / "metadata.jsonl").read_text().replace("an elephant", "a calf")
    (out / "metadata.jsonl").write_text(edited)

    read_coco(coco.root, out)
    assert [row.objects[0].azimuth for row in read_dataset(out).rows] == [None, 90, None]
    assert (out / "edited-rows.bak").read_text() == edited
    before = read_files(out)
    with pytest.raises(ValueError, match="other inputs: categories"):
        read_coco(coco.root, out, categories=["elephant"])
    assert read_files(out) == before

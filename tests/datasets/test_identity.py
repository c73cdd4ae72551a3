"""Decisions remain matched to their objects when the source changes."""

import json
import random
import shutil

import pytest
from PIL import Image

from poseadapter.data.curation import get_review_record
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.decisions import DecisionStore, store
from poseadapter.data.derived_datasets import curate_dataset, sample_benchmark, split_dataset
from poseadapter.data.identity import get_object_id, list_all_objects
from poseadapter.data.review import DatasetReview, open_review
from poseadapter.data.settings import CurationRules
from poseadapter.data.sources.coco import read_coco
from poseadapter.data.sources.images import read_images
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.evaluation.benchmark import read_benchmark

LEFT, RIGHT = [0.1, 0.2, 0.4, 0.8], [0.6, 0.2, 0.9, 0.8]
UNAPPLIED = "review decisions not applied"


def write_kitti(root, frames):
    """Write KITTI `frames`, each {car: left edge}. A car's number is its depth, which no id or decision depends on."""
    for directory in ("label_2", "image_2", "calib"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for number, cars in enumerate(frames):
        if not (image := root / f"image_2/{number}.png").exists():
            Image.new("RGB", (150, 50), (40 * number, 90, 90)).save(image)
        (root / f"calib/{number}.txt").write_text("P2: 50 0 75 0 0 50 25 0 0 0 1 0\n")
        lines = [f"Car 0 0 0 {x} 10 {x + 30} 40 2 2 4 0 1 {car} 1\n" for car, x in cars.items()]
        (root / f"label_2/{number}.txt").write_text("".join(lines))
    return root


def read_verdicts(root):
    """Map each car to the set of its verdicts over all rows that contain it."""
    verdicts_by_car = {}
    for item in (item for row in read_dataset(root).rows for item in list_all_objects(row) if item.depth):
        verdicts_by_car.setdefault(round(item.depth), set()).add(get_review_record(item).get("verdict"))
    return verdicts_by_car


def retouch_image(path, value=255):
    image = Image.open(path)
    image.putpixel((0, 0), (value, 0, 0))
    image.save(path)


@pytest.mark.parametrize("seed", range(12))
def test_random_source_changes_never_reassign_a_decision(tmp_path, seed):
    rng, source = random.Random(seed), tmp_path / "kitti"
    # Neighbours are 4 pixels apart, so that their boxes have an IoU of 0.76.
    initial_x = {10 * frame + n + 1: x for frame in range(3) for n, x in enumerate(rng.sample(range(2, 118, 4), 9))}
    current_x, shifted_cars, car_by_decision, expected, crops = dict(initial_x), set(), {}, {}, 0
    for iteration in range(6):
        cars = rng.sample(sorted(current_x), len(current_x))  # a new order gives new line numbers
        write_kitti(source, [{car: current_x[car] for car in cars if car // 10 == frame} for frame in range(3)])
        read_kitti(source, root := tmp_path / f"crops-{crops}", crops)
        datasets = [root]
        if rng.random() < 0.5:
            split_dataset(root, split := tmp_path / f"split-{crops}-{iteration % 2}", 0.3, iteration % 2)
            datasets = [split / "train", split / "test"]

        for item in (item for root in datasets for row in read_dataset(root).rows for item in list_all_objects(row)):
            review_record, car = get_review_record(item), item.depth and round(item.depth)
            assert not review_record or car_by_decision[review_record["id"]] == car
            assert item.caption in ("a car", f"car {car}", "car")
            if car and car not in shifted_cars:
                assert review_record.get("verdict") == expected.get(car)

        root = rng.choice(datasets)
        with open_review(root) as review:
            for _ in range(5):
                key = review.get_image_key(index := rng.randrange(len(review)))
                item, other = rng.choices(review.get_objects(index), k=2)
                car, action = item.depth and round(item.depth), rng.choice(["reject", "caption", "move", "add", "undo"])
                if action == "add":
                    item_id, car = review.add_object(key, "car", other.box)[0], None
                elif action == "undo":
                    review.undo_revision(review.decide_object(key, get_object_id(item), "reject"))
                    continue
                else:
                    changes = {"caption": {"caption": f"car {car}"}, "move": {"box": other.box}}.get(action)
                    expected[car], item_id = "accept" if changes else "reject", get_object_id(item)
                    review.decide_object(key, item_id, expected[car], changes)
                (decided,) = (item for item in review.get_objects(index) if get_object_id(item) == item_id)
                assert car_by_decision.setdefault(get_review_record(decided)["id"], car) == car

        del current_x[rng.choice(sorted(current_x))]
        for car in rng.sample(sorted(current_x), 2):
            current_x[car] = initial_x[car] + rng.choice([-1, 1])
            shifted_cars.add(car)
        retouch_image(source / f"image_2/{rng.randrange(3)}.png", iteration)
        crops = rng.choice([0, 0, 3, 5])


def test_deleted_label_reports_its_decision_and_reassigns_none(tmp_path, decide):
    read_kitti(write_kitti(tmp_path / "kitti", [{1: 10, 2: 12, 3: 90}]), output_directory := tmp_path / "out")
    with open_review(output_directory) as review:
        decide(review, 0, 0, "reject")
        decide(review, 0, 2, "accept")
    stats = read_kitti(write_kitti(tmp_path / "kitti", [{2: 13, 3: 91}]), output_directory)
    assert read_verdicts(output_directory) == {2: {None}, 3: {"accept"}}
    (problem,) = stats.problems[UNAPPLIED]
    assert 'reject "a car" at [0.07, 0.20, 0.27, 0.80] fits no object' in problem


def test_renumbered_coco_ids_do_not_reassign_decisions(tmp_path, decide):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")

    def build_dataset(ids):
        boxes = [{"id": n, "image_id": 1, "category_id": 1, "bbox": [30 * i, 9, 20, 50]} for i, n in enumerate(ids)]
        images = [{"id": 1, "file_name": "a.png", "width": 100, "height": 100}]
        labels = {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": boxes}
        (tmp_path / "a.json").write_text(json.dumps(labels))
        read_coco(tmp_path, tmp_path / "out", annotations=tmp_path / "a.json")
        return tmp_path / "out"

    decide(DatasetReview(build_dataset([1, 2, 3])), 0, 0, "reject")
    assert [item.box[0] for item in read_dataset(build_dataset([3, 1, 2]), apply_decisions=False).rows[0].objects] == [
        0.3,
        0.6,
    ]


def test_objects_without_boxes_have_distinct_ids(tmp_path, decide):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 48)).save(tmp_path / "photos/a.png")

    def build_dataset(*lines):
        (tmp_path / "a.csv").write_text("file_name,category,caption\n" + "".join(f"a.png,{line}\n" for line in lines))
        stats = read_images(tmp_path / "photos", tmp_path / "out", tmp_path / "a.csv")
        return read_dataset(tmp_path / "out").rows[0], stats.problems[UNAPPLIED]

    birds, dog, cat = ["bird,"] * 3, ",a brown dog", ",a tabby cat"
    ids = list(map(get_object_id, build_dataset(*birds, dog, cat)[0].objects))
    review = DatasetReview(tmp_path / "out")
    decide(review, 0, 2, "reject")
    decide(review, 0, 4, box=LEFT)
    assert [get_review_record(item).get("verdict") for item in review.get_objects(0)] == [
        None,
        None,
        "reject",
        None,
        "accept",
    ]
    row, problems = build_dataset(cat, dog, *birds)
    assert [(item.caption, item.box) for item in row.objects[:2]] == [(cat[1:], tuple(LEFT)), (dog[1:], None)]
    assert (list(map(get_object_id, row.objects[2:])), problems) == (ids[:2], [])
    row, (problem,) = build_dataset(cat, dog, *birds[:2])  # it is ambiguous which bird was removed
    assert len(row.objects) == 4 and "fits several objects" in problem


def test_added_object_does_not_replace_an_overlapping_object(make_dataset, decide, tmp_path):
    root = make_dataset("in", [{"objects": [{"caption": "a red car", "category": "car", "box": LEFT, "azimuth": 9}]}])
    review = DatasetReview(root)
    review.add_object(review.get_image_key(0), "car")
    decide(review, 0, 1, box=LEFT)
    assert [(item.caption, item.azimuth) for item in review.get_objects(0)] == [("a red car", 9), ("car", None)]


def test_box_corrected_in_a_crop_applies_to_the_full_frame(tmp_path, decide):
    source = write_kitti(tmp_path / "kitti", [{1: 30}])  # the first crop ends at 50, which truncates the car
    read_kitti(source, tmp_path / "crops", 3)
    decide(DatasetReview(tmp_path / "crops"), 0, 0, box=[0.5, 0.1, 1, 0.9])
    read_kitti(source, tmp_path / "whole")
    assert read_dataset(tmp_path / "whole").rows[0].objects[0].box == pytest.approx((25 / 150, 0.1, 0.4, 0.9), abs=1e-5)


def test_decisions_on_a_split_persist_after_resplitting(tmp_path, decide):
    read_kitti(write_kitti(tmp_path / "kitti", [{n + 1: 10} for n in range(4)]), source := tmp_path / "all")
    split_dataset(source, tmp_path / "split", 0.25)
    decide(DatasetReview(tmp_path / "split/test"), 0, 0, "reject")
    (car,) = read_verdicts(tmp_path / "split/test")
    for output_directory, seed in ("split", 0), ("other", 1):
        split_dataset(source, tmp_path / output_directory, 0.25, seed)
        assert (
            read_verdicts(tmp_path / output_directory / "train") | read_verdicts(tmp_path / output_directory / "test")
        )[car] == {"reject"}


@pytest.mark.parametrize("is_same_photo", [True, False])
def test_decisions_apply_to_a_retouched_image_but_not_a_different_one(tmp_path, is_same_photo):
    (tmp_path / "photos").mkdir()
    (photo := Image.linear_gradient("L").convert("RGB")).save(path := tmp_path / "photos/a.png")
    read_images(tmp_path / "photos", output_directory := tmp_path / "out")
    with open_review(output_directory) as review:
        review.add_object(review.get_image_key(0), "cat")
    photo.paste("black", (100, 100, 130, 130))
    photo.rotate(0 if is_same_photo else 90).save(path)
    problems = read_images(tmp_path / "photos", output_directory).problems[UNAPPLIED]
    assert [item.caption for item in read_dataset(output_directory).rows[0].objects] == ["cat"] * is_same_photo
    assert ["another image of this name" in problem for problem in problems] == [True] * (not is_same_photo)


def test_decision_on_a_duplicate_image_does_not_affect_the_original(make_dataset, decide):
    root = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT}]}] * 2)
    shutil.copy(root / "000.png", root / "001.png")
    decide(DatasetReview(root), 1, 0, "reject")
    assert [len(row.objects) for row in read_dataset(root).rows] == [1, 0]


def test_decisions_option_is_stored_in_the_dataset(tmp_path, cli, decide):
    source, file = write_kitti(tmp_path / "kitti", [{1: 10, 2: 90}]), tmp_path / "elsewhere/mine.jsonl"
    read_kitti(source, tmp_path / "first")
    decide(DatasetReview(tmp_path / "first", file), 0, 0, "reject")  # and the review is killed
    assert read_verdicts(tmp_path / "first") == {1: {"reject"}, 2: {None}}
    for options in (["--decisions", file], []):
        assert cli("dataset", "kitti", source, "--out", tmp_path / "second", *options).exit_code == 0
        assert [item.depth for item in read_dataset(tmp_path / "second", apply_decisions=False).rows[0].objects] == [2]


def test_all_readers_apply_decisions_of_an_interrupted_review(make_dataset, decide, cli, tmp_path):
    root = make_dataset("in", [{"objects": [{"caption": "a", "box": LEFT}, {"caption": "b", "box": RIGHT}]}])
    decide(DatasetReview(root), 0, 0, "reject")
    cli("dataset", "inspect", root, "--out", tmp_path / "report")
    assert json.loads((tmp_path / "report/summary.json").read_text())["objects"] == 1
    before = read_benchmark(root)
    assert [item.caption for item in before.cases[0].layout.objects] == ["b"]
    cli("dataset", "review", root, "--apply")
    assert read_benchmark(root).digest == before.digest


def test_changing_azimuth_updates_the_subset(make_dataset, decide, tmp_path):
    source = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT, "azimuth": 10}]}] * 2)
    sample_benchmark(source, output_directory := tmp_path / "benchmark")
    with open_review(output_directory) as review:
        decide(review, 0, 0, angles=[180, 0, 0])
    rotated_row, other = read_dataset(output_directory).rows
    assert rotated_row.meta["subset"] == "single-back"
    write_rows(
        output_directory, [rotated_row, other.replace(objects=[other.objects[0].replace(azimuth=200)])]
    )  # a manual edit
    assert [case.subset for case in read_benchmark(output_directory).cases] == ["single-back"] * 2


def test_benchmark_excludes_added_objects_without_angles(make_dataset, tmp_path):
    source = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT, "azimuth": 10}]}])
    (review := DatasetReview(source)).add_object(review.get_image_key(0), "ball")
    sample_benchmark(source, tmp_path / "benchmark")
    assert [item.caption for item in read_dataset(tmp_path / "benchmark").rows[0].objects] == ["a car"]


@pytest.mark.parametrize("killed", [False, True])
def test_manual_edit_of_a_reviewed_object_is_preserved(make_dataset, decide, tmp_path, killed):
    root = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT, "azimuth": 10}]}])
    decide(DatasetReview(root), 0, 0, angles=[50, 0, 0])
    if not killed:
        with open_review(root):
            pass
    rows = root / "metadata.jsonl"
    rows.write_text(rows.read_text().replace("a car", "typed by hand"))
    curate_dataset(root, tmp_path / "curated", CurationRules())
    with open_review(root):
        pass
    for dataset in (root, tmp_path / "curated"):
        assert [(item.caption, item.azimuth) for item in read_dataset(dataset).rows[0].objects] == [
            ("typed by hand", 50)
        ]


@pytest.mark.parametrize("changes", [{}, {"caption": "typed in review"}])
def test_manual_edit_upstream_of_a_review_is_preserved_or_backed_up(tmp_path, decide, changes):
    read_kitti(write_kitti(tmp_path / "kitti", [{1: 10}]), root := tmp_path / "read")
    rows = root / "metadata.jsonl"
    rows.write_text(rows.read_text().replace('"provisional": ["caption"]', '"provisional": []'))
    curate_dataset(root, tmp_path / "curated", CurationRules())
    decide(DatasetReview(tmp_path / "curated"), 0, 0, **changes)
    rows.write_text(rows.read_text().replace("a car", "typed by hand"))
    with open_review(root):
        pass
    assert read_dataset(root).rows[0].objects[0].caption == changes.get("caption", "typed by hand")
    assert ["typed by hand" in file.read_text() for file in root.glob("*.bak")] == [True] * len(changes)


def test_a_lookup_reads_only_the_decisions_on_its_image(make_dataset, decide, monkeypatch, tmp_path):
    root = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT}]}])
    decide(DatasetReview(root), 0, 0, "reject")
    record = json.loads((file := tmp_path / "review.jsonl").read_text())
    with file.open("a") as lines:  # on other images of the same size
        for n in range(500):
            keys = dict.fromkeys(["id", "revision", "picture", "image", "name"], f"other {n}")
            lines.write(json.dumps(record | keys) + "\n")
    decisions, accessed_ids = DecisionStore.from_dataset(root), set()
    get_attribute = store.Decision.__getattribute__
    monkeypatch.setattr(
        store.Decision,
        "__getattribute__",
        lambda self, name: accessed_ids.add(get_attribute(self, "id")) or get_attribute(self, name),
    )
    assert not decisions.apply_to_row(read_dataset(root, apply_decisions=False).rows[0], root / "000.png").objects
    assert accessed_ids == {record["id"]}


@pytest.mark.parametrize("crops", [0, 3])
def test_added_object_outlives_the_last_source_label(tmp_path, crops):
    read_kitti(write_kitti(tmp_path / "kitti", [{1: 10}, {2: 10}]), tmp_path / "out", crops)
    with open_review(tmp_path / "out") as review:
        review.add_object(review.get_image_key(0), "cat")
    for name in ("out", "again"):
        read_kitti(write_kitti(tmp_path / "kitti", [{}, {2: 10}]), tmp_path / name, crops)
        captions = [[item.caption for item in row.objects] for row in read_dataset(tmp_path / name).rows]
        assert captions == [["cat"], ["a car"]]


def test_added_object_outlives_the_last_coco_annotation(tmp_path):
    for name, colour in ("a", "red"), ("b", "blue"):
        Image.new("RGB", (100, 100), colour).save(tmp_path / f"{name}.png")
    images = [{"id": name, "file_name": f"{name}.png", "width": 100, "height": 100} for name in "ab"]
    labels = {"images": images, "categories": [{"id": 1, "name": "dog"}]}
    for annotations in [{"image_id": "a", "category_id": 1, "bbox": [1, 1, 20, 20]}], []:
        (tmp_path / "a.json").write_text(json.dumps(labels | {"annotations": annotations}))
        read_coco(tmp_path, tmp_path / "out", annotations=tmp_path / "a.json")
        if annotations:
            (review := DatasetReview(tmp_path / "out")).add_object(review.get_image_key(0), "cat")
    (row,) = read_dataset(tmp_path / "out").rows
    assert [item.caption for item in row.objects] == ["cat"]


def test_decision_on_a_removed_image_is_reported(tmp_path):
    read_kitti(source := write_kitti(tmp_path / "kitti", [{1: 10}, {2: 10}]), tmp_path / "out")
    (review := DatasetReview(tmp_path / "out")).add_object(review.get_image_key(0), "cat")
    (source / "label_2/0.txt").unlink()
    (problem,) = read_kitti(source, tmp_path / "out").problems[UNAPPLIED]
    assert '"cat"' in problem and "no longer in the dataset" in problem


@pytest.mark.parametrize(("edited", "reviewed"), [("read", "read"), ("read", "curated"), ("curated", "curated")])
def test_accepted_manual_edit_survives_a_rebuild(tmp_path, decide, edited, reviewed):
    def build_datasets():
        read_kitti(write_kitti(tmp_path / "kitti", [{1: 15}]), tmp_path / "read")
        curate_dataset(tmp_path / "read", tmp_path / "curated", CurationRules())

    build_datasets()
    (row,) = read_dataset(tmp_path / edited).rows
    write_rows(tmp_path / edited, [row.replace(objects=[row.objects[0].replace(azimuth=123, box=LEFT)])])
    build_datasets()
    with open_review(tmp_path / reviewed) as review:
        decide(review, 0, 0)
    for name in ("read", "curated"):
        shutil.rmtree(tmp_path / name)
    build_datasets()
    (item,) = read_dataset(tmp_path / reviewed).rows[0].objects
    assert (item.azimuth, list(item.box)) == (123, LEFT)


def test_accepted_manual_edit_survives_a_rebuild_from_a_user_made_dataset(make_dataset, decide, tmp_path):
    source = make_dataset("in", [{"objects": [{"caption": "a car", "box": LEFT}]}])
    curate_dataset(source, tmp_path / "out", CurationRules())
    (rows := tmp_path / "out/metadata.jsonl").write_text(rows.read_text().replace("a car", "a taxi"))
    decide(DatasetReview(tmp_path / "out"), 0, 0)
    curate_dataset(source, tmp_path / "again", CurationRules())
    assert read_dataset(tmp_path / "again").rows[0].objects[0].caption == "a taxi"

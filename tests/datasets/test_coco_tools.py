"""COCO files as each labelling tool writes them. The ground truth is the position of a red rectangle in each image."""

import json

import numpy as np
import pytest
from PIL import Image

from poseadapter.data.dataset import read_dataset
from poseadapter.data.sources.coco import read_coco

BOX = [8, 16, 16, 24]
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}
# For each EXIF orientation, the transpose from the upright image to the stored image.
STORAGE_TRANSPOSES = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def write_image(path, size=(64, 96), box=BOX, orientation=1, labelled_upright=True):
    image, exif = Image.new("RGB", size, "white"), Image.Exif()
    image.paste("red", (box[0], box[1], box[0] + box[2], box[1] + box[3]))
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    (image.transpose(STORAGE_TRANSPOSES[orientation]) if orientation > 1 and labelled_upright else image).save(
        path, exif=exif
    )


def write_labels(path, images, annotations=None, **overrides):
    """Write a COCO file for `images`, each (file_name, width, height). By default each has one annotation at `BOX`."""
    annotations = annotations or [{"image_id": number} for number in range(len(images))]
    content = {
        "images": [{"id": n, "file_name": name, "width": w, "height": h} for n, (name, w, h) in enumerate(images)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": BOX, "segmentation": []} | a for a in annotations],
        "categories": [{"id": 1, "name": "chair"}],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | overrides))


def assert_boxes_match_objects(output_directory, row_count):
    dataset = read_dataset(output_directory)
    assert len(dataset) == row_count
    for row in dataset.rows:
        image = Image.open(dataset.get_image_path(row))
        red_box = image.getchannel("G").point(lambda value: value < 128).getbbox()
        assert not image.getexif()
        for item in row.objects:
            assert np.multiply(item.box, image.size * 2) == pytest.approx(red_box, abs=1)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("annotations", "file_name", "path"),
    [
        ("result.json", "images/a.jpg", "images/a.jpg"),
        ("result.json", "images\\a.jpg", "images/a.jpg"),
        ("result.json", "..\\..\\studio\\media\\upload\\7\\a.jpg", "images/a.jpg"),
        ("result.json", "/data/local-files/?d=my%20photos/a%20b.jpg", "my photos/a b.jpg"),
        ("annotations/instances_default.json", "trip/a.jpg", "images/default/trip/a.jpg"),
        ("annotations/instances_Train.json", "a.jpg", "images/a.jpg"),
        ("train/_annotations.coco.json", "a_jpg.rf.0f3c.jpg", "train/a_jpg.rf.0f3c.jpg"),
        ("_annotations.coco.json", "a.jpg", "a.jpg"),
        ("annotations.json", "JPEGImages/a.jpg", "JPEGImages/a.jpg"),
        ("annotations/coco_detection.json", "a.jpg", "images/a.jpg"),
    ],
)
def test_each_tool_export_is_read_without_options(source, output_directory, annotations, file_name, path):
    write_image(source / path)
    write_labels(source / annotations, [(file_name, 64, 96)])
    read_coco(source, output_directory)
    assert_boxes_match_objects(output_directory, 1)


def test_roboflow_splits_are_separate_and_augmented_copies_grouped(source, output_directory):
    names = ["a_jpg.rf.01.jpg", "a_jpg.rf.02.jpg", "b_jpg.rf.03.jpg"]
    for split in "train", "valid":
        write_labels(source / split / "_annotations.coco.json", [(name, 64, 96) for name in [*names, "only_train.jpg"]])
        for name in names:
            write_image(source / split / name)
    write_image(source / "train/only_train.jpg")
    assert read_coco(source, output_directory, "val").list_portable_problems() == ["valid/only_train.jpg is missing."]
    assert [row.meta["group"] for row in read_dataset(output_directory).rows] == ["coco/a_jpg.jpg"] * 2 + [
        "coco/b_jpg.jpg"
    ]


def test_ambiguous_absolute_paths_are_rejected(source, output_directory):
    for name in "a.jpg", "b.jpg":
        write_image(source / "images" / name)
    write_labels(
        source / "result.json", [(name, 64, 96) for name in ("/home/x/a.jpg", "/home/y/a.jpg", "/home/x/b.jpg")]
    )
    assert "Several file_names end in a.jpg" in read_coco(source, output_directory).format_summary()
    assert [row.file_name for row in read_dataset(output_directory).rows] == ["b.jpg"]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_label_studio_declares_stored_size_with_upright_boxes(source, output_directory, orientation):
    write_image(source / "a.jpg", orientation=orientation)
    width, height = Image.open(source / "a.jpg").size
    x, y, w, h = np.multiply(BOX, [width / 64, height / 96] * 2).tolist()  # it scales polygons by the declared size
    polygon = {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y, x, y + h]]}
    write_labels(source / "result.json", [("a.jpg", width, height)], [{}, polygon], **LABEL_STUDIO)
    read_coco(source, output_directory)
    assert_boxes_match_objects(output_directory, 1)


@pytest.mark.parametrize("upright", [True, False])
def test_180_degree_frame_is_inferred_from_90_degree_images(source, output_directory, upright):
    for name, orientation in ("sideways.jpg", 6), ("over.jpg", 3):
        write_image(source / name, orientation=orientation, labelled_upright=upright)
    write_image(source / "square.jpg", (64, 64), orientation=8, labelled_upright=upright)
    write_labels(source / "result.json", [("over.jpg", 64, 96), ("square.jpg", 64, 64), ("sideways.jpg", 64, 96)])
    read_coco(source, output_directory)
    assert_boxes_match_objects(output_directory, 3)


def test_box_outside_stored_size_implies_upright_frame(source, output_directory):
    bottom_box = [8, 72, 16, 16]
    write_image(source / "a.jpg", orientation=6)
    write_image(source / "b.jpg", box=bottom_box, orientation=6)
    write_labels(
        source / "result.json", [("a.jpg", 96, 64), ("b.jpg", 96, 64)], [{}, {"image_id": 1, "bbox": bottom_box}]
    )
    read_coco(source, output_directory)
    assert_boxes_match_objects(output_directory, 2)


def test_no_exif_overrides_inference_in_same_output_directory(source, output_directory, cli):
    write_image(source / "a.jpg", orientation=3, labelled_upright=False)
    write_labels(source / "result.json", [("a.jpg", 64, 96)])
    assert "add --no-exif" in cli("dataset", "coco", source, "--out", output_directory).stderr
    assert cli("dataset", "coco", source, "--out", output_directory, "--no-exif").exit_code == 0
    assert_boxes_match_objects(output_directory, 1)


def test_cvat_rotated_boxes_and_masks_are_converted(source, output_directory):
    write_image(source / "images/a.jpg", (100, 100))
    mask = {"iscrowd": 1, "segmentation": {"size": [100, 100], "counts": [1, 2]}}
    shapes = [({}, {"rotation": 90.0}), ({}, {"rotation": 323.130102}), (mask, {}), (mask, {"rotation": 30})]
    shapes += [(mask, {"is_crowd": True})]
    annotations = [{"bbox": [30, 45, 40, 10], "attributes": {"occluded": False} | a} | shape for shape, a in shapes]
    write_labels(source / "annotations/instances_default.json", [("a.jpg", 100, 100)], annotations)
    assert read_coco(source, output_directory).count_by_reason() == {"objects dropped: crowd region": 1}
    [row] = read_dataset(output_directory).rows
    # The second angle has a cosine of 0.8 and a sine of -0.6, so its hull is 38 x 32.
    assert [item.box for item in row.objects] == [
        (0.45, 0.3, 0.55, 0.7),
        (0.31, 0.34, 0.69, 0.66),
        *[(0.3, 0.45, 0.7, 0.55)] * 2,
    ]
    assert all(item.angles is None for item in row.objects)


def test_invalid_entries_are_skipped_individually(source, output_directory):
    for name in "a.jpg", "sizeless.jpg":
        write_image(source / name)
    invalid = [{"bbox": []}, {"bbox": None}, {"bbox": [1, 2, np.nan, 4]}, {"bbox": [*BOX, 0.5]}, {"category_id": None}]
    valid = [
        {"bbox": [8, "16.0", 16, 24]},
        {"bbox": [], "segmentation": [[8, 16, 24, 20, 9, 40]]},
        {"image_id": 1.0, "iscrowd": 0.0},
    ]
    images = [("a.jpg", 64, 96), ("sizeless.jpg", None, None), ("unlabelled.jpg", None, None), (None, 1, 1)]
    write_labels(source / "result.json", images, invalid + valid, info=[], licenses={})
    stats = read_coco(source, output_directory)
    assert_boxes_match_objects(output_directory, 2)
    assert stats.object_count == 3 and "result.json, annotations[3]: its bbox is not" in stats.format_summary()
    assert (
        stats.count_by_reason()["annotations skipped: bad entry"],
        stats.count_by_reason()["images skipped: bad entry"],
    ) == (3, 1)


def test_fractional_boxes_and_duplicate_ids_are_rejected(source, output_directory):
    write_image(source / "a.jpg")
    write_labels(source / "result.json", [("a.jpg", 64, 96)], [{"bbox": [0.1, 0.2, 0.5, 0.5]}])
    with pytest.raises(ValueError, match="looks like fractions"):
        read_coco(source, output_directory)
    images = [{"id": 0, "file_name": name} for name in ("a.jpg", "b.jpg")]
    (source / "result.json").write_text(
        json.dumps(json.loads((source / "result.json").read_text()) | {"images": images, "annotations": []})
    )
    with pytest.raises(ValueError, match=r"b\.jpg shares the id 0"):
        read_coco(source, output_directory)


def test_16_bit_float_and_transparent_images_convert_to_rgb(source, output_directory):
    source.mkdir()
    Image.fromarray(np.full((96, 64), 128 * 257, np.uint16)).save(source / "deep.tif")
    Image.new("RGBA", (64, 96), (0, 0, 0, 0)).save(source / "clear.tif")
    Image.new("F", (64, 96), 0.25).save(source / "float.tif")
    write_labels(source / "result.json", [(f"{name}.tif", 64, 96) for name in ("deep", "clear", "float")])
    read_coco(source, output_directory)
    greys = [Image.open(output_directory / f"{name}.png").getpixel((0, 0)) for name in ("deep", "clear", "float")]
    assert greys == [(128,) * 3, (255,) * 3, (64,) * 3]

import json

import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.data.dataset import read_dataset
from poseadapter.data.sources.images import read_images
from poseadapter.io.images import encode_png

TEXT = "a red truck, café"
GENERATED_LAYOUT = Layout.parse(
    {
        "background": "on grass",
        "aspect": 1.5,
        "objects": [
            {"caption": "a van", "box": [0.1, 0.2, 0.5, 0.9], "azimuth": 0, "polar": 9, "depth": 2, "mesh": "van.glb"},
            {"caption": "a bird"},
        ],
    }
)


def convert_images(image_directory, table=None):
    stats = read_images(image_directory, image_directory.parent / "out", table)
    return stats, {row.file_name: row for row in read_dataset(image_directory.parent / "out").rows}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("trip/b.txt", TEXT.encode()),
        ("trip/B.TXT", (TEXT.replace(", ", ",\r\n") + "\r\n").encode("utf-16")),
        ("trip/b.jpg.txt", TEXT.encode("utf-8-sig")),
        ("trip/b.caption", TEXT.encode()),
        ("metadata.jsonl", json.dumps({"file_name": "trip/b.jpg", "text": TEXT}).encode()),
        ("trip/metadata.jsonl", json.dumps({"file_name": "./b.jpg", "caption": [TEXT, "another"]}).encode()),
        ("metadata.csv", f'file_name,text\ntrip\\b.jpg,"{TEXT}"'.encode()),
        ("trip/metadata.csv", f"file_name;caption\nb.jpg;{TEXT}".encode()),
    ],
)
def test_user_caption_becomes_prompt(image_directory, name, content):
    (image_directory / name).write_bytes(content)
    stats, rows = convert_images(image_directory)
    assert (rows["b.jpg"].prompt, rows["b.jpg"].objects, rows["a.jpg"].prompt) == (TEXT, [], "a photo")
    assert "provisional" not in rows["b.jpg"].meta and not stats.count_by_reason()


def test_prompt_precedence_is_table_then_metadata_then_caption_file(image_directory):
    for name in "a.txt", "trip/b.txt":
        (image_directory / name).write_text("from a caption file")
    (image_directory / "metadata.csv").write_text("file_name,text\na.jpg,from metadata\ntrip/b.jpg,from metadata\n")
    (image_directory / "table.csv").write_text("file_name,text\na.jpg,from the table\n")
    stats, rows = convert_images(image_directory, image_directory / "table.csv")
    assert [row.prompt for row in rows.values()] == ["from the table", "from metadata"]
    assert stats.count_by_reason() == {"captions skipped: the image has another": 3}


def test_invalid_captions_are_skipped_individually(image_directory):
    (image_directory / "a.txt").write_text("0 0.5 0.5 0.2 0.2\n3 0.1 0.1 1e-05 0.1\n")  # YOLO's labels
    (image_directory / "a.caption").write_bytes(TEXT.encode("cp1252"))
    (image_directory / "b.txt").write_text("beside no photo")
    lines = ["{cut", '{"file_name": "b.jpg", "text": "not here"}', '{"file_name": "trip/b.jpg", "text": "good"}']
    (image_directory / "metadata.jsonl").write_text("\n".join(lines))
    stats, rows = convert_images(image_directory)
    assert [row.prompt for row in rows.values()] == ["a photo", "good"]
    for message in "line 1 is not valid JSON", "line 2: no image is named b.jpg", "a.caption is not Unicode":
        assert message in stats.format_summary()


def test_png_record_supplies_layout_unless_cropped_or_newer(tmp_path):
    (directory := tmp_path / "outputs").mkdir()
    record = {"layout": GENERATED_LAYOUT.to_dict()}
    for name, size, overrides in (
        ("a", (624, 416), {}),
        ("cropped", (416, 416), {}),
        ("newer", (624, 416), {"version": 99}),
    ):
        (directory / f"{name}.png").write_bytes(encode_png(Image.new("RGB", size), record | overrides))
    for name in "a_overlay.png", "user_overlay.png":
        Image.new("RGB", (8, 8)).save(directory / name)
    stats, rows = convert_images(directory)
    assert "a_overlay.png" not in rows and "user_overlay.png" in rows
    van, bird = rows["a.png"].objects
    assert (van.box, van.angles, van.depth, van.mesh) == ((0.1, 0.2, 0.5, 0.9), (0, 9, 0), 2, None)
    assert (bird.box, bird.angles, rows["a.png"].full_prompt) == (None, None, "a van, a bird, on grass")
    assert van.meta["provisional"] == ["box"]
    assert rows["cropped.png"].objects == rows["newer.png"].objects == []
    assert stats.count_by_reason() == {"layouts in PNGs skipped": 2, "images skipped: overlay of a generated image": 1}


def test_hugging_face_directory_error_suggests_images_command(image_directory):
    (image_directory / "metadata.jsonl").write_text('{"file_name": "a.jpg", "text": "a truck"}')
    with pytest.raises(ValueError, match="convert it with `poseadapter dataset images`"):
        read_dataset(image_directory)

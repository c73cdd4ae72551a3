import json

import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.data.dataset import write_rows


@pytest.fixture
def expected_poses(shared):
    return json.loads((shared / "data" / "expected.json").read_text())


@pytest.fixture
def make_dataset(tmp_path):
    """A function that writes `rows` as a dataset, with a unique small image for each row."""
    image_paths = []

    def make(name, rows):
        root = tmp_path / name
        rows = [Layout.parse({"file_name": f"{index:03d}.png", **row}) for index, row in enumerate(rows)]
        for row in rows:
            image_paths.append(root / row.file_name)
            image_paths[-1].parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 24), (len(image_paths) % 256, len(image_paths) // 256, 9)).save(image_paths[-1])
        write_rows(root, rows)
        return root

    return make


@pytest.fixture
def read_files():
    """A function that returns the bytes of every file under `root`, for checking that none was modified."""
    return lambda root: {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def save_gps_image():
    """A function that saves a 60 x 40 image with a red left half, GPS tags and an EXIF `orientation`."""

    def save(path, orientation=1):
        image = Image.new("RGB", (60, 40), "blue")
        image.paste("red", (0, 0, 30, 40))
        exif = Image.Exif()
        exif[0x0112] = orientation
        exif[0x8825] = {1: "N", 2: (48.0, 51.0, 30.0)}
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, exif=exif.tobytes(), xmp=b"<x:xmpmeta>GPSLatitude</x:xmpmeta>")
        return path

    return save


@pytest.fixture
def image_directory(tmp_path, save_gps_image):
    for name in ("a.jpg", "trip/b.jpg"):
        save_gps_image(tmp_path / "photos" / name)
    return tmp_path / "photos"

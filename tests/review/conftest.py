import pytest
from PIL import Image

from poseadapter.data.dataset import write_rows
from poseadapter.layout import Layout

HTML_CAPTION = '<img src=x onerror="document.title=1"> & <b>truck</b>'


@pytest.fixture
def html_caption():
    return HTML_CAPTION


@pytest.fixture
def make_review_dataset(tmp_path):
    """Create a two-image dataset. A nonzero `shift` simulates a rebuild with different annotation models."""

    def create_dataset(name="set", shift=0.0):
        root = tmp_path / name
        root.mkdir()
        truck = {
            "caption": HTML_CAPTION,
            "category": "truck",
            "box": [0.1 + shift, 0.2, 0.5, 0.8],
            "azimuth": 40 + shift,
        }
        dog = {"caption": "a dog", "category": "dog", "box": [0.6, 0.5, 0.9, 0.9 + shift], "azimuth": 200}
        dog["meta"] = {"confidence": 0.6, "provisional": ["caption"], "made_by": {"angles": "model"}}
        chair = {"caption": "a chair", "category": "chair", "box": [0.3, 0.3, 0.7, 0.7]}
        rows = [
            Layout.parse({"file_name": f"{name}-0.png", "objects": [dog, truck] if shift else [truck, dog]}),
            Layout.parse({"file_name": f"{name}-1.png", "objects": [chair]}),
        ]
        for row, colour in zip(rows, ["teal", "olive"], strict=True):
            Image.new("RGB", (200, 100), colour).save(root / row.file_name, compress_level=0)
        write_rows(root, rows)
        return root

    return create_dataset

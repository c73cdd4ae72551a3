"""Images of coloured blocks, and mock annotators that read their pixels, so that the ground truth is known."""

import runpy
from pathlib import Path

import pytest
from PIL import Image

from poseadapter.data.dataset import write_rows
from poseadapter.layout import Layout

BLOCKS_SCRIPT = Path(__file__).with_name("blocks.py")


@pytest.fixture
def blocks_script():
    return BLOCKS_SCRIPT


@pytest.fixture
def blocks():
    """A mock detector, orientation model and captioner that records its inputs."""
    return runpy.run_path(str(BLOCKS_SCRIPT))["BlockAnnotator"]()


@pytest.fixture
def make_dataset(tmp_path):
    """Each row is a tuple of ({colour: pixel box} to draw, objects)."""

    def create_dataset(*rows, **fields):
        root = tmp_path / "source"
        root.mkdir()
        for index, (block_boxes, _) in enumerate(rows):
            image = Image.new("RGB", (100, 100), (index, 9, 9))
            for colour, box in block_boxes.items():
                image.paste(colour, box)
            image.save(root / f"{index}.png")
        layouts = [
            {"file_name": f"{index}.png", "objects": objects, **fields} for index, (_, objects) in enumerate(rows)
        ]
        write_rows(root, map(Layout.parse, layouts))
        return root

    return create_dataset

import pytest
from PIL import Image

from poseadapter.layout import Layout


@pytest.fixture
def caption():
    return '<img src=x onerror="document.title=1"> a <b>truck</b>'


@pytest.fixture
def benchmark_directory(tmp_path, caption):
    """Four layouts with four oriented objects, and the images of two methods, in green and in red."""
    left, right = [0.1, 0.1, 0.4, 0.9], [0.6, 0.1, 0.9, 0.9]
    layouts = {
        "front": [{"caption": caption, "box": left, "azimuth": 350}],
        "back": [{"caption": "a dog", "box": left, "azimuth": 150}],
        "pair": [{"caption": "a cat", "box": left, "azimuth": 90}, {"caption": "a bus", "box": right, "azimuth": 300}],
        "ball": [{"caption": "a ball"}],
    }
    for number, (name, objects) in enumerate(layouts.items()):
        Layout.parse({"objects": objects}).save(tmp_path / "layouts" / f"{name}.json")
        for method, colour in [("ours", (0, 200, number)), ("theirs", (200, 0, number))]:
            (tmp_path / method).mkdir(exist_ok=True)
            Image.new("RGB", (64, 64), colour).save(tmp_path / method / f"{name}.png")
    return tmp_path

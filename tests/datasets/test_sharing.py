import json

import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.data import export
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.derived_datasets import split_dataset

MARKUP_CAPTION = '<img src=x onerror="document.title=1">{{ 7 * 7 }}'


@pytest.fixture
def load_hf_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    return lambda directory: datasets.load_dataset(str(directory), cache_dir=str(tmp_path / "cache"))


@pytest.fixture
def report(make_dataset, cli, tmp_path):
    objects = [
        {"caption": MARKUP_CAPTION, "box": [0, 0, 0.5, 0.5], "azimuth": 350, "polar": 16},
        {"caption": "a dog", "category": "dog", "box": [0.5, 0.5, 0.501, 1], "azimuth": "left"},
        {"caption": "a dog", "category": "dog"},
    ]
    source = make_dataset("data", [{"objects": objects}] * 15)
    (source / "013.png").unlink()
    (source / "014.png").write_bytes((source / "014.png").read_bytes()[:50])
    with (source / "metadata.jsonl").open("a") as file:
        file.write(json.dumps({"file_name": "000.png", "objects": [{"caption": MARKUP_CAPTION, "box": [1, 1, 0, 0]}]}))
    result = cli("dataset", "inspect", source)
    assert result.stdout == f"{tmp_path / 'data-report' / 'index.html'}\n"
    return tmp_path / "data-report"


def test_report_counts_objects_and_lists_invalid_rows(report, tmp_path):
    summary = json.loads((report / "summary.json").read_text())
    assert [summary[key] for key in ("pictures", "objects", "with_box", "with_angles")] == [13, 39, 26, 26]
    assert summary["categories"]["dog"] == {"objects": 26, "with_angles": 13}
    nonempty_bins = {
        title: {label: n for label, n in bins.items() if n} for title, bins in summary["histograms"].items()
    }
    assert nonempty_bins["Direction"] == {"front": 13, "left": 13}
    assert nonempty_bins["Azimuth, degrees"] == {"0": 13, "90": 13} and nonempty_bins["Polar angle, degrees"] == {
        "0": 13,
        "15": 13,
    }
    assert sorted(problem.split()[0] for problem in summary["problems"]) == ["013.png", "014.png", "metadata.jsonl,"]
    page = (report / "index.html").read_text()
    assert "<img src=x" not in page and str(tmp_path) not in page
    assert {path.stem for path in report.glob("*.jpg")} == {"sheet-1", "sheet-2", "facing-front", "facing-left"}


@pytest.mark.slow
def test_report_loads_images_and_escapes_captions(report, page):
    page.goto((report / "index.html").as_uri())
    assert page.title() == "data: dataset report" and MARKUP_CAPTION in page.inner_text("table")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


@pytest.mark.slow
def test_hugging_face_datasets_returns_every_row_and_value(tmp_path, load_hf_dataset, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 8 * 2**20)
    source, rows = tmp_path / "data", []
    source.mkdir()
    for n in range(1300):
        late_fields = (
            {"azimuth": n % 360 + 0.5, "polar": -3, "category": "cat", "meta": {"confidence": 0.75}} if n > 1250 else {}
        )
        objects = [{"caption": "a cat ☃", "box": [0, 0.1, 1, 0.7] if n % 2 else None, **late_fields}] * (n % 3)
        name = {7: "test-2.png", 8: "val/train_1.png"}.get(n, f"{n}.png")
        row = {"file_name": name, "prompt": f"{n} " + "x" * 9000, "objects": objects, "meta": {"id": n if n else "a"}}
        rows.append(Layout.parse(row | ({"background": "2020-01-01", "width": 64, "aspect": 2} if late_fields else {})))
        (source / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (n % 256, n // 256, 0)).save(source / name)
    write_rows(source, rows)
    assert (source / "metadata.jsonl").stat().st_size > 11 * 2**20
    export.export_dataset(source, tmp_path / "out")
    loaded = load_hf_dataset(tmp_path / "out")
    assert list(loaded) == ["train"] and (tmp_path / "out" / "data" / "train-00001.parquet").exists()
    for n, (row, record) in enumerate(zip(rows, loaded["train"], strict=True)):
        assert record.pop("image").getpixel((0, 0)) == (n % 256, n // 256, 0)
        assert record.pop("full_prompt") == row.full_prompt
        for part in record, *record["objects"]:
            part["meta"] = json.loads(part["meta"])
        assert Layout.parse(record) == row


@pytest.mark.slow
def test_split_exports_as_two_splits_without_gps_metadata(make_dataset, save_gps_image, tmp_path, load_hf_dataset, cli):
    split_dataset(make_dataset("data", [{"prompt": "a"}] * 4), tmp_path / "split", 0.25)
    train = read_dataset(tmp_path / "split" / "train")
    train.get_image_path(train.rows[0]).unlink()
    save_gps_image(train.get_image_path(train.rows[0]), orientation=6)
    assert cli("dataset", "export", tmp_path / "split", "--out", tmp_path / "out").exit_code == 0
    loaded = load_hf_dataset(tmp_path / "out")
    assert loaded.num_rows == {"train": 3, "test": 1} and loaded["train"][0]["image"].size == (40, 60)
    assert b"GPS" not in loaded["train"].data["image"][0]["bytes"].as_py()

import json

import pytest

from poseadapter.evaluation.report import build_report


def write_report(directory, ious, digest="same"):
    metadata = {
        "benchmark": {"name": "toys", "digest": digest},
        "source": {},
        "human": [],
        "judges": {"judge": "rendered"},
    }
    rows = [{"caption": "", "box": None, "angles": None, "iou": iou, "facing": iou > 0.5} for iou in ious]
    images = [{"subset": "multi", "objects": [row]} for row in rows]
    directory.mkdir(parents=True)
    (directory / "report.json").write_text(
        json.dumps(build_report(images, metadata | {"protocol": {"frame": ""}}, {}, None))
    )


def test_seeds_are_averaged_per_object(cli, tmp_path):
    for name, ious in {"old/0": [0.1, 0.3], "old/1": [0.3, 0.5], "new/0": [0.4, 0.8], "new/1": [0.8, 0.8]}.items():
        write_report(tmp_path / name, ious)
    result = cli("compare", "--pool", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "out")
    comparison = json.loads((tmp_path / "out/comparison.json").read_text())
    new, difference = comparison["scores"]["new"]["overall"], comparison["differences"]["new"]["overall"]
    assert (new["miou"], new["acc_22_5"], new["objects"]) == pytest.approx((70, 75, 2))
    assert difference["intervals"]["miou"] == pytest.approx([40, 40])
    assert "60.0 to 80.0 (SD 14.1)" in result.stdout
    assert "Between seeds" in (tmp_path / "out/comparison.html").read_text("utf-8")
    assert "30.0 [" in cli("compare", "--pool", tmp_path / "old").stdout


def test_incomplete_or_incomparable_seeds_are_rejected(cli, tmp_path):
    write_report(tmp_path / "runs/0", [0.1, 0.3])
    (tmp_path / "runs/1").mkdir()
    assert "not a finished evaluation" in cli("compare", "--pool", tmp_path / "runs").stderr
    assert "contains no evaluations" in cli("compare", "--pool", tmp_path / "runs/1").stderr
    (tmp_path / "runs/1").rmdir()
    write_report(tmp_path / "runs/1", [0.1, 0.3], digest="other")
    assert "runs/1 and runs/0 were scored on different layouts" in cli("compare", "--pool", tmp_path / "runs").stderr

import json
from collections import Counter

import pytest

from poseadapter import Layout
from poseadapter.data.curation import curate_row, needs_angles
from poseadapter.data.dataset import read_dataset
from poseadapter.data.decisions import Decision, DecisionStore
from poseadapter.data.derived_datasets import curate_dataset, merge_datasets, sample_benchmark, split_dataset
from poseadapter.data.settings import CurationRules
from poseadapter.data.sources.coco import read_coco
from poseadapter.io.fingerprints import hash_file


def make_object(name="dog", grid_index=0, side=0.2, azimuth=40, **meta):
    x, y = grid_index % 4 / 4, grid_index // 4 / 4
    return {"caption": name, "category": name, "box": [x, y, x + side, y + side], "azimuth": azimuth, "meta": meta}


def record_decision(root, row, verdict, **labels):
    image_path, item = root / row.file_name, row.objects[0]
    fields = {"picture": hash_file(image_path), "size": image_path.stat().st_size, "box": item.box}
    DecisionStore.from_dataset(root).append_decision(
        Decision(**fields, category=item.category, verdict=verdict, labels=labels)
    )


MIXED_OBJECTS = [
    make_object("kept", 0, 0.25, confidence=0.9),
    make_object("twin", 0, 0.245),
    make_object("speck", 1, 0.05),
    make_object("hidden", 2, occlusion=0.7),
    make_object("sliver", 3, fill=0.05),
    make_object("leaving", 4, truncation=0.8),
    make_object("doubtful", 5, 0.22, confidence=0.2),
    make_object("sports ball", 6, 0.21, confidence=0.99),
    make_object("extra", 7, 0.15),
    make_object("checked", 8, 0.02, confidence=0.1, review={"verdict": "accept"}),
]


def test_each_reason_is_counted_once():
    counts, rules = Counter(), CurationRules(max_objects=4)
    row = curate_row(Layout.parse({"objects": MIXED_OBJECTS}), rules, counts)
    assert curate_row(row, rules, counts) == row
    assert {item.caption: item.azimuth for item in row.objects} == {
        "kept": 40,
        "doubtful": None,
        "sports ball": None,
        "checked": 40,
    }
    assert counts == {
        "objects dropped: duplicate": 1,
        "objects dropped: small": 1,
        "objects dropped: occluded": 2,
        "objects dropped: cut off by the edge": 1,
        "objects dropped: crowded": 1,
        "angles unset: low confidence": 1,
        "angles unset: no front": 1,
    }


def test_drop_unoriented_drops_objects_without_angles():
    row = curate_row(Layout.parse({"objects": MIXED_OBJECTS}), CurationRules(drop_unoriented=True), Counter())
    assert [item.caption for item in row.objects] == ["kept", "extra", "checked"]


def test_low_confidence_is_stored_as_no_orientation_and_never_as_zero(make_dataset, cli, tmp_path):
    doubtful = make_object(azimuth=123, confidence=0.3) | {"polar": 10, "rotation": 5}
    source = make_dataset("in", [{"objects": [doubtful, make_object("cat", 1, azimuth=0, confidence=0.8)]}])
    assert "1  angles unset: low confidence" in cli("dataset", "curate", source, "--out", tmp_path / "out").stderr
    dog, cat = json.loads((tmp_path / "out" / "metadata.jsonl").read_text())["objects"]
    assert not dog.keys() & {"azimuth", "polar", "rotation"} and cat["azimuth"] == 0
    assert not needs_angles(read_dataset(tmp_path / "out").rows[0].objects[0])
    sample_benchmark(tmp_path / "out", tmp_path / "benchmark")
    assert [item.caption for item in read_dataset(tmp_path / "benchmark").rows[0].objects] == ["cat"]


def test_coco_object_with_two_labels_is_deduplicated(shared, tmp_path):
    read_coco(shared / "data" / "coco", tmp_path / "coco", categories=["chair", "couch"])
    curate_dataset(tmp_path / "coco", tmp_path / "out", CurationRules())
    before, after = (
        next(row for row in read_dataset(tmp_path / name).rows if row.meta["id"] == 491497) for name in ("coco", "out")
    )
    assert (len(before.objects), len(after.objects)) == (2, 1)


def test_curation_reports_invalid_rows_and_applies_decisions(make_dataset, tmp_path):
    source = make_dataset("in", [{"objects": [make_object()]}] * 4)
    rows = read_dataset(source).rows
    record_decision(source, rows[0], "reject")
    record_decision(source, rows[1], "accept", angles=[270, 0, 0])
    (source / "002.png").unlink()
    with (source / "metadata.jsonl").open("a") as file:
        file.write('{"file_name": "../in/003.png"}\n{"file_name": "003.png", "obj')
    summary = curate_dataset(source, tmp_path / "elsewhere" / "out", CurationRules()).format_summary()
    for expected in ("002.png is missing", "line 5: file_name", "line 6", "1  objects dropped: rejected in review"):
        assert expected in summary
    assert [row.objects[0].azimuth for row in read_dataset(tmp_path / "elsewhere" / "out").rows] == [270, 40]


def test_merge_respects_counts_and_preserves_row_image_pairs(make_dataset, tmp_path):
    sources = [make_dataset(name, [{"prompt": f"{name}/{n:03d}.png"} for n in range(6)]) for name in "abc"]
    stats = merge_datasets(sources, tmp_path / "out", [4, 6, 9])
    dataset = read_dataset(tmp_path / "out")
    assert Counter(row.meta["source"] for row in dataset.rows) == {"a": 4, "b": 6, "c": 6}
    assert all(dataset.get_image_path(row).read_bytes() == (tmp_path / row.prompt).read_bytes() for row in dataset.rows)
    assert "only 6 of the 9" in stats.format_summary()
    with pytest.raises(ValueError, match="2 numbers for 3"):
        merge_datasets(sources, tmp_path / "other", [1, 2])


@pytest.mark.parametrize("seed", range(3))
def test_no_clip_is_in_both_splits(make_dataset, tmp_path, seed):
    rows = [{"meta": {"source": "objectron", "group": f"clip {n % 10}"}} for n in range(40)]
    split_dataset(make_dataset("in", rows + [{"meta": {"source": "coco"}}] * 20), tmp_path / "out", 0.2, seed)
    train, test = (read_dataset(tmp_path / "out" / side).rows for side in ("train", "test"))
    assert Counter(row.meta["source"] for row in test) == {"objectron": 8, "coco": 4}
    assert len({row.file_name for row in train + test}) == len(train + test) == 60
    assert {row.meta.get("group") for row in train} & {row.meta.get("group") for row in test} == {None}


def test_one_clip_cannot_be_split(make_dataset, tmp_path):
    with pytest.raises(ValueError, match="different clips"):
        split_dataset(make_dataset("in", [{"meta": {"group": "clip"}}] * 3), tmp_path / "out")


@pytest.fixture
def candidate_dataset(make_dataset):
    singles = [{"objects": [make_object(azimuth=n * 360 / 500 + 0.1)]} for n in range(500)]
    extra = [{"objects": [make_object(azimuth=n % 80), make_object("ball", 1, azimuth=None)]} for n in range(50)]
    return make_dataset("pool", singles + extra + [{"objects": [make_object(), make_object("cat", 1)]}] * 260)


def test_benchmark_has_paper_sizes_and_rerun_replaces_rejected_rows(candidate_dataset, tmp_path):
    def sample_rows(name, seed=0):
        sample_benchmark(candidate_dataset, tmp_path / name, seed=seed)
        rows = read_dataset(tmp_path / name).rows
        assert Counter(row.meta["subset"] for row in rows) == {"single-front": 285, "single-back": 170, "multi": 250}
        for row in rows:
            direction = "multi" if len(row.objects) > 1 else "back" if 90 < row.objects[0].azimuth < 270 else "front"
            assert row.meta["subset"].endswith(direction) and all(item.angles for item in row.objects)
        assert {path.name for path in (tmp_path / name).glob("*.png")} == {row.file_name for row in rows}
        return {row.file_name: row for row in rows}

    first = sample_rows("benchmark")
    assert sample_rows("other", seed=1).keys() != first.keys()
    rejected = [*first.values()][::300]
    for row in rejected:
        record_decision(tmp_path / "benchmark", row, "reject")
    assert first.keys() - sample_rows("benchmark").keys() == {row.file_name for row in rejected}


def test_benchmark_reports_undersized_subsets(make_dataset, cli, tmp_path):
    result = cli("dataset", "benchmark", make_dataset("in", [{"objects": [make_object()]}]), "--out", tmp_path / "out")
    assert "single-front is short" in result.stderr and "only 0 of the 250" in result.stderr
    result = cli("dataset", "benchmark", make_dataset("bare", [{"prompt": "a"}]), "--out", tmp_path / "none")
    assert result.exit_code == 1 and "dataset annotate" in result.stderr


def test_merge_count_excludes_fully_rejected_rows(make_dataset, tmp_path):
    source = make_dataset("in", [{"objects": [make_object()]}] * 6)
    for row in read_dataset(source).rows[:4]:
        record_decision(source, row, "reject")
    assert (
        "4  images dropped: every object rejected" in merge_datasets([source], tmp_path / "out", [2]).format_summary()
    )
    assert {row.file_name for row in read_dataset(tmp_path / "out").rows} == {"004.png", "005.png"}

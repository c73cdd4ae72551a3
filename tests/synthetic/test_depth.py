import hashlib

import pyarrow.parquet
import pytest

from poseadapter.data.dataset import read_dataset
from poseadapter.data.synthetic import random_layout, render
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.rendered.occlusion import matches_depth_order


def remove_depths(layout):
    return layout.replace(objects=[item.replace(depth=None) for item in layout.objects])


def test_default_scenes_match_bundled_training_data():
    text = "".join(random_layout(3, index).to_json() for index in range(40))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "54c091803f23777a"


def test_odd_pairs_contradict_box_order():
    for index in range(20):
        layout = random_layout(0, index, depth="pairs")
        assert len(layout.objects) == 2
        assert matches_depth_order(render(layout), layout)
        assert matches_depth_order(render(remove_depths(layout)), layout) is (index % 2 == 0)


def test_random_depths_contradict_box_order_half_the_time():
    layouts = [random_layout(0, index, 2, 2, depth="random") for index in range(120)]
    order_matches = [matches_depth_order(render(remove_depths(layout), 64), layout) for layout in layouts]
    assert min(order_matches.count(True), order_matches.count(False)) > 25


def test_kinds_and_depth_from_the_command_line(cli, tmp_path):
    cli("dataset", "synthetic", "--out", tmp_path, "--count", 8, "--kinds", "Duck, boat", "--depth", "random")
    objects = [item for row in read_dataset(tmp_path).rows for item in row.objects]
    assert {item.category for item in objects} == {"duck", "boat"}
    assert all(item.depth for item in objects)
    assert "other inputs" in cli("dataset", "synthetic", "--out", tmp_path, "--count", 8).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kinds": ["car"]}, "'car' is not a kind of toy"),
        ({"kinds": ["duck"], "held_out": "only", "min_objects": 2}, "Add kinds"),
        ({"depth": "pairs", "min_objects": 3}, "two objects"),
    ],
)
def test_unsatisfiable_options_are_rejected(options, cause):
    with pytest.raises(PoseAdapterError, match=cause):
        random_layout(0, 0, **options)


def test_parquet_export_preserves_depth(cli, tmp_path):
    cli("dataset", "synthetic", "--out", tmp_path / "pairs", "--count", 2, "--depth", "pairs")
    cli("dataset", "export", tmp_path / "pairs", "--out", tmp_path / "table")
    rows = pyarrow.parquet.read_table(next((tmp_path / "table").rglob("*.parquet"))).to_pylist()
    assert [sorted(item["depth"] for item in row["objects"]) for row in rows] == [[1, 2], [1, 2]]

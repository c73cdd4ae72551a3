"""Human ratings in reports and comparisons, across rounds and reviews."""

import pytest

from poseadapter import PoseAdapterError, compare, evaluate
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.synthetic import write_dataset


@pytest.fixture
def scenes(tmp_path):
    return write_dataset(tmp_path / "scenes", 2, seed=5, min_objects=2, max_objects=2)


def list_results(report):
    return [(results["ratings"], results["rows"][0]["percent"]) for results in report.data["human"]]


def test_rounds_with_the_same_directory_name_are_kept_apart(scenes, rate_images, tmp_path):
    first = rate_images(scenes, tmp_path / "ratings/study", "a", True)
    second = rate_images(scenes, tmp_path / "round2/study", "a", False)
    evaluate(None, scenes, tmp_path / "out", ratings=[first])
    assert list_results(evaluate(None, scenes, tmp_path / "out", ratings=[second])) == [
        ("study", 100),
        ("study (2)", 0),
    ]
    moved = rate_images(scenes, first, "b", False).rename(tmp_path / "round1")
    report = evaluate(None, scenes, tmp_path / "out", ratings=[moved, moved])
    assert list_results(report) == [("round1", 50), ("study (2)", 0)]
    assert "(raters: 2), from round1" in str(report)


def test_accepting_an_unchanged_object_blocks_nothing(scenes, rate_images, accept_first_object, tmp_path):
    ratings = rate_images(scenes, tmp_path / "ratings", "a", True)
    before = evaluate(None, scenes, tmp_path / "out")
    accept_first_object(scenes)
    rate_images(scenes, ratings, "b", False)
    after = evaluate(None, scenes, tmp_path / "out", ratings=[ratings])
    assert list_results(after) == [("ratings", 50)]
    assert compare({"before": before, "after": after}).differences["after"]["overall"].miou == 0

    first, second = read_dataset(scenes).rows
    write_rows(scenes, [first.replace(objects=[item.replace(azimuth=77) for item in first.objects]), second])
    with pytest.raises(PoseAdapterError, match="other inputs: layouts"):
        rate_images(scenes, ratings, "c", True)
    with pytest.raises(PoseAdapterError, match="other inputs: layouts"):
        evaluate(None, scenes, tmp_path / "out")


def test_comparison_is_refreshed_with_ratings_but_not_replaced_by_other_runs(scenes, rate_images, tmp_path):
    runs, output_directory = [tmp_path / "a", tmp_path / "b"], tmp_path / "both"
    reports = [evaluate(None, scenes, run) for run in runs]
    compare(runs, output_directory)
    (output_directory / "table.tex").write_text("edited")
    evaluate(None, scenes, runs[1], ratings=[rate_images(scenes, tmp_path / "ratings", "a", False)])
    table = compare(runs, output_directory).table
    assert [row[table.qualified_header.index("Multi Acc_BOV")].value for row in table.rows] == [None, 0]
    assert "b. Human ratings" in (output_directory / "comparison.html").read_text("utf-8")
    assert "edited" in [path.read_text() for path in output_directory.glob("table*.bak")]
    with pytest.raises(PoseAdapterError, match=r"reports was \['a', 'b'\]"):
        compare(dict(zip("xy", reports, strict=True)), output_directory)

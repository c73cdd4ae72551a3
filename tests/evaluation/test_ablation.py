import pytest

from poseadapter.evaluation import ablation
from poseadapter.evaluation.comparison import compare_reports
from poseadapter.evaluation.report import build_report

METADATA = {
    "benchmark": {"digest": ""},
    "source": {},
    "human": [],
    "judges": {"judge": "rendered"},
    "protocol": {"frame": ""},
}


def make_report(hit_count):
    rows = [
        {"caption": "", "box": None, "angles": None, "iou": i < hit_count, "facing": i < hit_count} for i in range(20)
    ]
    return build_report([{"subset": "multi", "objects": [row]} for row in rows], METADATA, {}, None)


@pytest.mark.parametrize(("half_budget_hits", "verdict"), [(10, "Part tokens reach"), (9, "Part tokens do not reach")])
def test_findings_reflect_score_differences(half_budget_hits, verdict):
    hit_counts = {"global_only": 2, "local_only": 18, "no_t_shift": 9, "parts_half": half_budget_hits, "field": 20}
    text = ablation.format_findings(
        compare_reports({row.title: make_report(hit_counts.get(row.name, 10)) for row in ablation.VARIANTS})
    )
    lines = dict(line[2:].split(": ") for line in text.splitlines() if line.startswith("- "))
    assert lines["Global stream only"].startswith("mIoU -40.0 [")
    assert lines["Global stream only"].endswith(", agrees.")
    assert lines["Local stream only"].endswith(", disagrees.")
    assert lines["No t-sampling shift"].endswith(", within chance.")
    assert verdict in text and "The pose field differs from the full method by mIoU +50.0 [" in text

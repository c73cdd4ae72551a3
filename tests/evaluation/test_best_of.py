import json

from PIL import Image

from poseadapter.data.synthetic import render
from poseadapter.evaluation.options import EvaluatorOptions
from poseadapter.evaluation.selection import (
    SEED_STRIDE,
    compute_layout_score,
    generate_best_of_n,
    load_required_evaluators,
)
from poseadapter.layout import Layout
from poseadapter.sampling import Settings

TRUCK = {"caption": "a red truck", "box": [0.1, 0.4, 0.6, 0.9], "azimuth": 60, "polar": 15}
LAYOUT = Layout.parse({"objects": [TRUCK], "background": "on sand"})


def load_toy_evaluators():
    return load_required_evaluators(EvaluatorOptions(), [LAYOUT], True, None, "a test")


def test_highest_scoring_candidate_is_selected(monkeypatch):
    overrides = [{"caption": "a red duck"}, {"azimuth": 240}, {}, {"box": [0.3, 0.3, 0.8, 0.8]}]
    images = {
        7 + n * SEED_STRIDE: render(LAYOUT.replace(objects=[TRUCK | override])) for n, override in enumerate(overrides)
    }
    monkeypatch.setattr(
        "poseadapter.evaluation.selection.generate_images",
        lambda _, jobs: (images[settings.seed] for _, settings in jobs),
    )
    [(image, settings)] = generate_best_of_n(4, None, [(LAYOUT, Settings(seed=7))], load_toy_evaluators())
    assert settings.seed == 7 + 2 * SEED_STRIDE and image is images[settings.seed]


def test_selected_png_is_reproducible_from_metadata(cli, tmp_path):
    LAYOUT.save(file := tmp_path / "scene.json")

    def sample_image(source, *arguments):
        return Image.open(cli("sample", source, "--out", tmp_path, *arguments).stdout.strip())

    candidates = [sample_image(file, "--steps", 2, "--seed", n * SEED_STRIDE) for n in range(3)]
    best = sample_image(file, "--steps", 2, "--best-of", 3)
    assert (
        best.tobytes()
        == max(candidates, key=lambda image: compute_layout_score(image, LAYOUT, load_toy_evaluators())).tobytes()
    )
    assert sample_image(best.filename).tobytes() == best.tobytes()


def test_evaluate_records_best_of_and_rejects_mismatched_resume(cli, tmp_path):
    LAYOUT.save(tmp_path / "layouts/scene.json")
    command = ["evaluate", tmp_path / "layouts", "--judge", "rendered", "--steps", 2, "--out", tmp_path / "report"]
    assert cli(*command, "--best-of", 2).exit_code == 0
    assert json.loads((tmp_path / "report/report.json").read_text())["source"]["best_of"] == 2
    assert "best_of" in cli(*command).stderr


def test_best_of_fails_without_evaluators(cli, tmp_path):
    LAYOUT.save(tmp_path / "layouts/scene.json")
    for command in ["sample", tmp_path / "layouts/scene.json"], ["evaluate", tmp_path / "layouts", "--clip", "none"]:
        result = cli(*command, "--best-of", 2, "--detector", "./absent", "--out", tmp_path / "out")
        assert result.exit_code == 1 and "--best-of cannot run without its evaluators" in result.stderr
    assert not list(tmp_path.rglob("*.png"))

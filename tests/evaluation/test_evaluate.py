"""Tests of `evaluate` and `compare` on existing images."""

import csv
import json
import shutil

import pytest
from PIL import Image

from poseadapter import evaluate
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.synthetic import render, write_dataset
from poseadapter.evaluation import report as report_module
from poseadapter.evaluation import run
from poseadapter.evaluation.benchmark import Case, read_benchmark
from poseadapter.evaluation.human.answers import AnswerStore
from poseadapter.evaluation.human.questions import lock_ratings_directory, make_questions
from poseadapter.layout import Layout

INJECTION_CAPTION = '=cmd|"<img src=x onerror=document.title=1>" a red truck'


@pytest.fixture
def dataset_directory(tmp_path):
    return write_dataset(tmp_path / "scenes", 4, seed=5, max_objects=2)


@pytest.fixture
def image_directory(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory / "images", tmp_path / "external")


def load_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_report_records_metrics_models_thresholds_and_counts(cli, dataset_directory, tmp_path):
    result = cli("evaluate", dataset_directory, "--ceiling", "--out", tmp_path / "out")
    report, objects = (
        load_report(tmp_path / "out"),
        sum(len(row.objects) for row in read_dataset(dataset_directory).rows),
    )
    overall = report["overall"]
    assert 93 < overall["intervals"]["miou"][0] < overall["miou"] < overall["intervals"]["miou"][1] < 100
    assert (overall["acc_ls"], overall["acc_22_5"], overall["pictures"], overall["objects"]) == (100, 100, 4, objects)
    assert (report["judges"]["detector"], report["judges"]["threshold"]) == ("rendered-toys-v1", 0.6)
    assert (report["protocol"]["iou_threshold"], report["protocol"]["angle_tolerance"]) == (0.6, 22.5)
    assert overall["fid"] is overall["clip"] is None
    assert {"fid", "clip", "o_clip"} <= report["not_measured"].keys()
    assert f"{overall['miou']:.1f}" in result.stdout
    assert "FID: not measured" in result.stdout
    assert len((tmp_path / "out" / "objects.csv").read_text("utf-8-sig").splitlines()) == objects + 1
    assert not any(str(tmp_path) in file.read_text("utf-8") for file in (tmp_path / "out").iterdir())


def test_images_match_layout_directory_by_name_in_any_format(cli, dataset_directory, image_directory, tmp_path):
    layouts = tmp_path / "layouts"
    for row in read_dataset(dataset_directory).rows:
        row.replace(file_name=None, meta=None).save(layouts / f"{row.file_name[-10:-4]}.json")
    Image.open(image_directory / "000001.png").resize((300, 300)).save(image_directory / "000001.JPG")
    (image_directory / "000001.png").rename(image_directory / "._000001.png")
    (image_directory / "000002.png").rename(image_directory / "000002_seed0.png")
    command = ["evaluate", layouts, "--images", image_directory, "--judge", "rendered", "--out", layouts / "out"]
    assert cli(*command).exit_code == cli(*command).exit_code == 0
    assert load_report(layouts / "out")["overall"]["acc_ls"] == 100
    assert "no ground-truth images" in cli("evaluate", layouts, "--ceiling", "--out", tmp_path / "other").stderr


def test_error_lists_all_missing_and_ambiguous_images(cli, dataset_directory, image_directory, tmp_path):
    (image_directory / "000000.png").unlink()
    (image_directory / "000003.png").unlink()
    shutil.copy(image_directory / "000001.png", image_directory / "000001.webp")
    result = cli("evaluate", dataset_directory, "--images", image_directory, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert all(text in result.stderr for text in ("000000: missing", "000003: missing", "000001.webp both match"))
    assert not (tmp_path / "out").exists()


def test_corrupt_image_is_reported_and_rerun_succeeds_after_repair(cli, dataset_directory, image_directory, tmp_path):
    original_bytes = (image_directory / "000002.png").read_bytes()
    (image_directory / "000002.png").write_bytes(original_bytes[:300])
    command = ["evaluate", dataset_directory, "--images", image_directory, "--out", tmp_path / "out"]
    assert "000002.png cannot be read" in cli(*command).stderr
    (image_directory / "000002.png").write_bytes(original_bytes)
    assert cli(*command).exit_code == 0


def test_interrupted_run_resumes_to_identical_report(cli, dataset_directory, tmp_path, monkeypatch):
    cli("evaluate", dataset_directory, "--ceiling", "--out", tmp_path / "complete")
    interrupted_directory = shutil.copytree(
        tmp_path / "complete", tmp_path / "stopped", ignore=shutil.ignore_patterns("report.*")
    )
    lines = (interrupted_directory / "scores.jsonl").read_text().splitlines(keepends=True)
    (interrupted_directory / "scores.jsonl").write_text("".join(lines[:2]) + lines[2][:40])
    calls, score_image = [], run.score_image
    monkeypatch.setattr(run, "score_image", lambda *arguments: calls.append(1) or score_image(*arguments))
    cli("evaluate", dataset_directory, "--ceiling", "--out", interrupted_directory)
    assert len(calls) == 2
    assert load_report(interrupted_directory) == load_report(tmp_path / "complete")


def test_changed_images_and_unmanaged_directories_are_rejected_without_writes(
    cli, dataset_directory, image_directory, tmp_path
):
    command = ["evaluate", dataset_directory, "--images", image_directory, "--out"]
    cli(*command, tmp_path / "out")
    original_report = load_report(tmp_path / "out")
    shutil.copy(image_directory / "000000.png", image_directory / "000001.png")
    assert "other inputs: pictures" in cli(*command, tmp_path / "out").stderr
    assert load_report(tmp_path / "out") == original_report
    assert "did not write" in cli(*command, image_directory).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ceiling", "--images", "."], "Omit --images"),
        (["--ceiling", "--adapter-scale", 0], "generate nothing"),
        (["--ceiling", "--judge", "rendered", "--detector", "x"], "--judge photo"),
        (["--ceiling", "--reference", "nowhere"], "not a directory"),
        (["--ceiling", "--ratings", "nowhere"], "contains no ratings"),
        (["--negative-prompt", "blurry"], "cannot generate"),
    ],
)
def test_conflicting_options_are_rejected(cli, dataset_directory, tmp_path, options, message):
    result = cli("evaluate", dataset_directory, "--out", tmp_path / "out", *options)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_wide_layout_is_letterboxed_in_square_frame():
    wide_source = Layout.parse({"canvas": [200, 100], "objects": [{"caption": "ball", "box": [0, 0, 100, 100]}]})
    case = Case("wide", wide_source, None)
    assert case.fit_layout_to_frame(square=True).objects[0].box == (0, 0.25, 0.5, 0.75)
    assert case.fit_layout_to_frame(square=True).compute_size(512) == (512, 512)
    assert case.fit_layout_to_frame(square=False).objects[0].box == (0, 0, 0.5, 1)
    assert case.fit_layout_to_frame(square=False).compute_size(512) == (720, 368)


def test_square_images_of_wide_layouts_require_frame_option(cli, tmp_path):
    wide_source, images = write_dataset(tmp_path / "wide", 2, sizes=[(192, 128)], max_objects=1), tmp_path / "images"
    images.mkdir()
    for number, case in enumerate(read_benchmark(wide_source).cases):
        render(case.fit_layout_to_frame(square=True)).save(images / f"{number:06d}.png")
    assert "--frame square" in cli("evaluate", wide_source, "--images", images, "--out", tmp_path / "a").stderr
    for frame in ("square", "native"):
        cli("evaluate", wide_source, "--images", images, "--frame", frame, "--out", tmp_path / frame)
    assert (
        load_report(tmp_path / "native")["overall"]["miou"]
        < 75
        < 90
        < load_report(tmp_path / "square")["overall"]["miou"]
    )


def test_nearly_square_layout_requires_frame_option(cli, tmp_path):
    Layout(aspect=1.1, objects=[{"caption": "a red truck"}]).save(tmp_path / "layouts" / "truck.json")
    (tmp_path / "images").mkdir()
    command = ["evaluate", tmp_path / "layouts", "--images", tmp_path / "images", "--judge", "rendered", "--out"]
    Image.new("RGB", (512, 512)).save(tmp_path / "images" / "truck.png")
    assert "--frame square" in cli(*command, tmp_path / "square").stderr
    Image.new("RGB", (544, 496)).save(tmp_path / "images" / "truck.png")
    assert cli(*command, tmp_path / "rounded").exit_code == 0


def test_comparison_lists_fid_reference_sets(cli, dataset_directory, tmp_path):
    cli("evaluate", dataset_directory, "--ceiling", "--out", tmp_path / "out")
    report = load_report(tmp_path / "out")
    for name in ("coco", "objectron"):
        report["overall"]["fid"], report["protocol"]["fid_reference"] = 12.5, f"the pictures in {name}"
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
    cli("compare", tmp_path / "coco.json", tmp_path / "objectron.json", "--out", tmp_path / "both")
    table = (tmp_path / "both" / "comparison.html").read_text("utf-8").partition("<h2>FID")[2].partition("</table>")[0]
    assert all(text in table for text in ("12.50", "in coco", "in objectron"))


def test_comparison_is_paired_per_object(cli, dataset_directory, image_directory, tmp_path):
    Image.new("RGB", (128, 128), "grey").save(image_directory / "000000.png")
    cli("evaluate", dataset_directory, "--ceiling", "--out", tmp_path / "true")
    cli("evaluate", dataset_directory, "--images", image_directory, "--out", tmp_path / "worse")
    result = cli("compare", tmp_path / "true", tmp_path / "worse" / "report.json", "--out", tmp_path / "both")
    difference = json.loads((tmp_path / "both" / "comparison.json").read_text())["differences"]["worse"]["overall"]
    rows = read_dataset(dataset_directory).rows
    assert difference["acc_ls"] == pytest.approx(-100 * len(rows[0].objects) / sum(len(row.objects) for row in rows))
    assert difference["intervals"]["acc_ls"][1] == 0
    assert f"{difference['acc_ls']:.1f}" in result.stdout

    cli("evaluate", dataset_directory, "--ceiling", "--limit", 2, "--out", tmp_path / "few")
    assert "different layouts" in cli("compare", tmp_path / "true", tmp_path / "few").stderr
    cli("evaluate", dataset_directory, "--ceiling", "--threshold", 0.9, "--out", tmp_path / "strict")
    assert "differ in their threshold" in cli("compare", tmp_path / "true", tmp_path / "strict").stderr
    assert "not a finished evaluation" in cli("compare", tmp_path / "true", dataset_directory).stderr


def test_ratings_are_merged_into_existing_report(cli, dataset_directory, image_directory, tmp_path):
    command = ["evaluate", dataset_directory, "--images", image_directory, "--out", tmp_path / "out"]
    cli(*command)
    questions = make_questions(
        "orientation", read_benchmark(dataset_directory).cases, {"external": image_directory}, None, 0, None
    )
    with lock_ratings_directory(tmp_path / "ratings", "orientation", questions):
        for rater in ("a", "b"):
            for question, passed in zip(questions, (True, True, True, False), strict=False):
                AnswerStore(tmp_path / "ratings").save_answer(rater, question.key, passed)
    assert "acc_bov, overall" in cli(*command, "--ratings", tmp_path / "ratings").stdout
    row = load_report(tmp_path / "out")["human"][0]["rows"][0]
    assert (row["percent"], row["agreement"]) == (75, 100)
    assert "Human ratings: orientation (raters: 2)" in (tmp_path / "out" / "report.html").read_text("utf-8")
    rated_report = load_report(tmp_path / "out")
    for extra_arguments in ([], ["--ratings", tmp_path / "ratings"]):
        cli(*command, *extra_arguments)
        assert load_report(tmp_path / "out") == rated_report
    assert not list((tmp_path / "out").glob("*.bak"))
    cli("compare", tmp_path / "out", tmp_path / "out", "--out", tmp_path / "both")
    assert "out (2). Human ratings: orientation" in (tmp_path / "both" / "comparison.html").read_text("utf-8")


@pytest.fixture
def injection_report_directory(cli, dataset_directory, tmp_path):
    first, *rest = read_dataset(dataset_directory).rows
    write_rows(dataset_directory, [first.replace(objects=[first.objects[0].replace(caption=INJECTION_CAPTION)]), *rest])
    cli("evaluate", dataset_directory, "--ceiling", "--out", tmp_path / "<b>out")
    return tmp_path / "<b>out"


def test_csv_escapes_formula_captions(injection_report_directory):
    with (injection_report_directory / "objects.csv").open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["caption"] == "'" + INJECTION_CAPTION


@pytest.mark.slow
def test_html_reports_are_self_contained_and_escape_captions(cli, injection_report_directory, page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((injection_report_directory / "report.html").as_uri())
    assert page.title() == "Evaluation on scenes"
    assert page.locator("figure .caption").first.inner_text() == INJECTION_CAPTION
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [768] * 8
    assert (
        f"{load_report(injection_report_directory)['overall']['miou']:.1f}" in page.locator("table").first.inner_text()
    )
    assert {"By azimuth", "By box area", "By object count"} <= set(page.locator("h2").all_inner_texts())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]

    cli("compare", injection_report_directory, injection_report_directory, "--out", tmp_path / "both")
    page.goto((tmp_path / "both" / "comparison.html").as_uri())
    assert page.locator("tbody th").first.inner_text() == "<b>out (1)"
    assert "+0.0 [+0.0, +0.0]" in " ".join(page.locator("table").nth(2).inner_text().split())


@pytest.mark.slow
def test_worst_cases_are_numbered_like_their_boxes_and_enlarge_on_click(page, tmp_path, monkeypatch):
    drawn_captions, draw_layout = [], report_module.draw_layout

    def record_captions(layout, *arguments):
        drawn_captions.append([item.caption for item in layout.objects])
        return draw_layout(layout, *arguments)

    monkeypatch.setattr(report_module, "draw_layout", record_captions)
    missing, present = (
        {"caption": f"a {name}", "box": [x, 0.3, x + 0.45, 0.8]} for name, x in (("red dog", 0), ("blue truck", 0.5))
    )
    (tmp_path / "images").mkdir()
    for name in "ab":
        render(Layout.parse({"objects": [present | {"azimuth": 60}], "background": "on snow"})).save(
            tmp_path / f"images/{name}.png"
        )
    evaluate(
        tmp_path / "images",
        {name: {"objects": [missing, present]} for name in "ab"},
        tmp_path / "out",
        judge="rendered",
    )
    assert drawn_captions[:2] == [["1", "2"], ["2"]]
    page.goto((tmp_path / "out/report.html").as_uri())
    lines = page.locator("figure li").all_inner_texts()
    assert lines[0] == "1 a red dog missed" and lines[1].startswith("2 a blue truck IoU")
    image = page.locator("figure img").first
    width = image.bounding_box()["width"]
    image.click()
    assert image.bounding_box()["width"] > 1.9 * width
    page.keyboard.press("Space")
    assert image.bounding_box()["width"] == width

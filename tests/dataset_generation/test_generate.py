"""Dataset generation with the renderer as a mock model, so that each image's labels and defects are known."""

import json
import subprocess
import sys
from collections import Counter
from itertools import combinations

import pytest
import trimesh

from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.synthetic import render
from poseadapter.dataset_generation import subjects, verification
from poseadapter.dataset_generation.balance import ClassBalance
from poseadapter.dataset_generation.job import GenerationJob
from poseadapter.dataset_generation.scenes import SceneSampler
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.options import EvaluatorOptions
from poseadapter.evaluation.selection import load_required_evaluators
from poseadapter.layout import Layout, MeshFile
from poseadapter.layout.geometry import compute_box_iou, get_direction_name, is_back_view
from poseadapter.ranks import Ranks

TOYS = SceneSampler(subjects.from_categories(["truck", "duck"]), max_objects=1, toys=True)
TRUCK = {"caption": "a red truck", "box": [0.1, 0.4, 0.6, 0.9], "azimuth": 60, "polar": 15}


@pytest.fixture(scope="module")
def evaluators():
    return load_required_evaluators(EvaluatorOptions(), [], True, None, "a test")


def test_every_direction_and_category_is_equally_likely():
    scenes = SceneSampler(subjects.from_categories(["chair", "person", "dog", "ball"]), max_objects=4)
    objects = [item for index in range(1500) for item in scenes.sample_objects(index)]
    directions = Counter(get_direction_name(item.azimuth) for item in objects if item.category != "ball")
    for counts, kinds in (directions, 8), (Counter(item.category for item in objects), 4):
        assert len(counts) == kinds and max(counts.values()) < 1.25 * min(counts.values())
    assert all(item.angles is None for item in objects if item.category == "ball")
    assert {item.caption for item in objects if item.category == "person"} == {"a person"}


def test_toy_retries_preserve_angles():
    for index in range(5):
        (first,), (second,) = TOYS.sample_layout(index).objects, TOYS.sample_layout(index, attempt=1).objects
        assert first.box != second.box and (first.caption, first.angles) == (second.caption, second.angles)


def test_boxes_match_object_shapes_and_retries_preserve_azimuths():
    scenes = SceneSampler(subjects.from_categories(["bus", "person"]), min_objects=4, max_objects=4)
    for index in range(20):
        first, second = scenes.sample_layout(index), scenes.sample_layout(index, attempt=1)
        assert first != second
        for objects in first.objects, second.objects:
            assert {(item.caption, item.size, round(item.azimuth, 1) % 360) for item in objects} == {
                (item.caption, item.size, item.azimuth) for item in scenes.sample_objects(index)
            }
        assert all(compute_box_iou(a.box, b.box) < 0.1 for a, b in combinations(first.objects, 2))
        people = [item.box for item in first.objects if item.category == "person"]
        assert all(y1 - y0 > 2 * (x1 - x0) for x0, y0, x1, y1 in people)


@pytest.mark.parametrize(
    ("rendered_objects", "reason"),
    [
        ([], verification.MISSING_OBJECT),
        ([TRUCK | {"caption": "a blue truck"}], verification.MISSING_OBJECT),
        ([TRUCK | {"box": [0.45, 0.1, 0.95, 0.6]}], verification.MISSING_OBJECT),
        ([TRUCK | {"azimuth": 120}], verification.WRONG_ORIENTATION),
        ([TRUCK, TRUCK | {"caption": "a blue chair", "box": [0.65, 0.1, 0.95, 0.5]}], verification.EXTRA_OBJECT),
    ],
)
def test_mismatched_images_are_rejected(evaluators, rendered_objects, reason):
    image, requested = render(Layout.parse({"objects": rendered_objects})), Layout.parse({"objects": [TRUCK]})
    assert verification.verify_images([image], [requested], evaluators, TOYS.list_categories()) == [reason]


def test_labels_use_detected_boxes(evaluators):
    true_box = [0.16, 0.48, 0.6, 0.88]
    image, requested = (
        render(Layout.parse({"objects": [TRUCK | {"box": true_box}]})),
        Layout.parse({"objects": [TRUCK]}),
    )
    (row,) = verification.verify_images([image], [requested], evaluators, TOYS.list_categories())
    assert row.objects[0].box == pytest.approx(true_box, abs=0.015)
    assert row.objects[0].angles == (60, 15, 0)


def test_rejected_back_views_are_counted_and_rerun_resumes(evaluators, tmp_path):
    seeds = []

    def render_front_views(layouts, batch):
        seeds.extend(batch)
        return [
            render(layout.replace(objects=[item for item in layout.objects if not is_back_view(item.azimuth)]))
            for layout in layouts
        ]

    def run_job(count, model="a", batch_size=4):
        job = GenerationJob(TOYS, count, tmp_path, max_attempts=2, batch_size=batch_size)
        return job.run(render_front_views, {"weights": model}, evaluators, Ranks())

    run_job(6)
    (tmp_path / read_dataset(tmp_path).rows[0].file_name).unlink()
    stats = run_job(10, batch_size=3)
    back_view_count = sum(is_back_view(TOYS.sample_objects(index)[0].azimuth) for index in range(10))
    assert (
        0
        < back_view_count
        == 10 - len(read_dataset(tmp_path))
        == stats.counts["scenes given up: every attempt was dropped"]
    )
    assert len(set(seeds)) == 10 + back_view_count == len(seeds) - 1
    cells = json.loads((tmp_path / "balance.json").read_text())["objects"]
    assert sum(cell["asked"] - cell["kept"] for row in cells.values() for cell in row.values()) == back_view_count
    assert all(row["back"]["kept"] == 0 for row in cells.values())
    with pytest.raises(PoseAdapterError, match=r"model\.weights was 'a'"):
        run_job(10, model="b")


def test_rerun_replaces_reports_and_backs_up_edited_ones(evaluators, tmp_path):
    def run_job(count):
        job = GenerationJob(TOYS, count, tmp_path)
        job.run(lambda layouts, _: list(map(render, layouts)), {}, evaluators, Ranks())
        return {path.name: path.read_text() for path in tmp_path.glob("*.bak")}

    assert run_job(1) == run_job(2) == {}
    edited = {}
    for report in tmp_path / "balance.json", tmp_path / "build.json":
        edited[f"{report.name}.bak"] = json.dumps(json.loads(report.read_text()) | {"note": "mine"})
        report.write_text(edited[f"{report.name}.bak"])
    assert run_job(3) == edited


def run_rendering_job(evaluators, output_directory, count, max_attempts=3):
    """Generate toy scenes with a mock model whose image is empty for every odd seed. Return the rows."""

    def render_even_seeds(layouts, seeds):
        return [
            render(layout.replace(objects=[]) if seed % 2 else layout)
            for layout, seed in zip(layouts, seeds, strict=True)
        ]

    GenerationJob(TOYS, count, output_directory, max_attempts).run(render_even_seeds, {}, evaluators, Ranks())
    return read_dataset(output_directory).rows


def test_lower_count_or_attempts_retains_finished_rows(evaluators, tmp_path, tmp_path_factory):
    rows = run_rendering_job(evaluators, tmp_path, 6)
    assert len(rows) > len(run_rendering_job(evaluators, tmp_path_factory.mktemp("one-attempt"), 6, max_attempts=1))
    balance = (tmp_path / "balance.json").read_text()
    (tmp_path / rows[-1].file_name).unlink()
    assert run_rendering_job(evaluators, tmp_path, 1, max_attempts=1) == rows
    assert (tmp_path / rows[-1].file_name).is_file() and (tmp_path / "balance.json").read_text() == balance


def test_higher_count_preserves_added_and_retouched_images(evaluators, tmp_path):
    rows = run_rendering_job(evaluators, tmp_path, 2, max_attempts=20)
    user_files = {f"images/00000{index}.png": f"image {index}".encode() for index in (0, 2, 3)}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    added_rows = [Layout.parse({"file_name": f"images/00000{index}.png", "prompt": "mine"}) for index in (2, 4)]
    write_rows(tmp_path, rows + added_rows)
    new_rows = run_rendering_job(evaluators, tmp_path, 5, max_attempts=20)
    assert {name: (tmp_path / name).read_bytes() for name in user_files} == user_files
    assert new_rows[:2] + new_rows[5:] == rows + added_rows
    assert [row.file_name for row in new_rows[2:5]] == [f"images/00000{index}-2.png" for index in (2, 3, 4)]


def test_toy_scenes_have_min_objects_or_are_rejected(tmp_path):
    (path := tmp_path / "captions.txt").write_text("a red truck\n" * 999 + "a blue duck\n")
    scenes = SceneSampler(subjects.from_captions(path), min_objects=2, toys=True)
    assert {len(scenes.sample_objects(index)) for index in range(10)} == {2}
    with pytest.raises(PoseAdapterError, match=r"--min-objects 3 needs as many colours.* have 2"):
        SceneSampler(subjects.from_captions(path), min_objects=3, toys=True)


def test_underrepresented_direction_is_reported():
    balance = ClassBalance()
    for index in range(40):
        balance.add_object("car", 180 * (index % 2), is_accepted=index % 2 == 0 or index < 4)
    assert "too few back views: 2 accepted of 20" in balance.collect_warnings()[0]
    assert balance.format_table().splitlines()[1].split()[:6] == ["car", "20/20", "0/0", "0/0", "0/0", "2/20"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_captions_from_a_file(tmp_path, encoding):
    (tmp_path / "c.txt").write_text("# mine\na café chair, with arms \n\na brass lamp\n", encoding, newline="\r\n")
    parsed_subjects = [
        (subject.item.caption, subject.item.category) for subject in subjects.from_captions(tmp_path / "c.txt")
    ]
    assert parsed_subjects == [("a café chair, with arms", "chair"), ("a brass lamp", None)]


def test_meshes_are_named_by_directory_file_or_layout(tmp_path):
    (tmp_path / "armchair").mkdir()
    for name in "armchair/01.stl", "DeliveryVan_2.glb", "x.ply", "._x.ply":
        trimesh.creation.box().export(tmp_path / name)
    mesh_object = {"caption": "an oak desk", "mesh": {"file": "x.ply", "front": "-x"}}
    (tmp_path / "meshes.json").write_text(json.dumps({"objects": [mesh_object]}))
    parsed_subjects = subjects.from_meshes(tmp_path)
    assert [subject.item.caption for subject in parsed_subjects] == ["an oak desk", "a delivery van", "an armchair"]
    assert parsed_subjects[0].item.mesh == MeshFile((tmp_path / "x.ply").resolve().as_posix(), "-x")


def test_row_omits_mesh_path(evaluators, tmp_path):
    requested = Layout.parse({"objects": [TRUCK | {"mesh": tmp_path / "truck.glb"}]})
    (row,) = verification.verify_images([render(requested)], [requested], evaluators, [])
    assert row.objects[0].meta["mesh"] == "truck.glb" and str(tmp_path) not in row.to_json()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "No subjects"),
        (["--categories", "car"], '"car"'),
        (["--categories", "duck", "--background", "on mars"], '"mars"'),
        (["--categories", "duck", "--orientation", "none"], "both evaluators"),
        (["--categories", "duck", "--detector", "./absent"], "cannot run without its evaluators"),
    ],
)
def test_invalid_arguments_create_no_output_directory(cli, tmp_path, arguments, cause):
    result = cli("dataset", "generate", "--out", tmp_path / "out", *arguments)
    assert result.exit_code == 1 and cause in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_ranks_match_single_rank(cli, tmp_path):
    command = ["dataset", "generate", "--categories", "truck, dog", "--count", "4", "--batch-size", "1", "--out"]
    assert cli(*command, tmp_path / "one").exit_code == 0
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    subprocess.run([*launcher, "-m", "poseadapter", *command, tmp_path / "two"], check=True)
    single_rank_rows, two_rank_rows = (
        [(row.file_name, row.meta["seed"]) for row in read_dataset(tmp_path / n).rows] for n in ("one", "two")
    )
    assert single_rank_rows == two_rank_rows and single_rank_rows

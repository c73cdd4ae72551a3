import os
import subprocess
import sys

import pytest
from PIL import Image

from poseadapter.data.annotation import captioning
from poseadapter.data.annotation.annotator import AnnotationConfig, Annotator, load_annotator
from poseadapter.data.annotation.job import annotate_dataset
from poseadapter.data.annotation.steps import needs_prompt
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.identity import serialize_without_ids
from poseadapter.data.review import DatasetReview, open_review
from poseadapter.data.settings import CurationRules
from poseadapter.data.sources.images import read_images
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.errors import PoseAdapterError
from poseadapter.ranks import Ranks

LEFT, RIGHT, TINY = (10, 20, 40, 60), (50, 30, 90, 70), (2, 90, 7, 95)
CAR_CONFIG = AnnotationConfig(categories=("car",))
ONE_CAR = ({"red": LEFT}, [])


def to_fractions(box):
    return tuple(value / 100 for value in box)


def make_provisional_object(category, box=None, *provisional, **fields):
    meta = {"provisional": ["caption", *provisional]}
    return {"caption": category, "category": category, "box": box and to_fractions(box), "meta": meta, **fields}


@pytest.fixture
def annotate(blocks, tmp_path):
    def run_annotation(source, config=CAR_CONFIG, out="out", **options):
        stats = annotate_dataset(source, tmp_path / out, config, **{"load_models": blocks.load_models, **options})
        return read_dataset(tmp_path / out).rows, stats

    return run_annotation


def test_unlabelled_images_get_all_labels_and_their_origins(make_dataset, annotate, tmp_path):
    source = make_dataset(({"red": LEFT, "blue": RIGHT}, []), ({"lime": LEFT}, []))
    (row,), stats = annotate(source)
    assert {(item.caption, item.box, item.angles) for item in row.objects} == {
        ("car, red", to_fractions(LEFT), (90, 10, -5)),
        ("car, blue", to_fractions(RIGHT), (270, 10, -5)),
    }
    assert serialize_without_ids(row)["objects"][0]["meta"] == {
        "made_by": dict.fromkeys(["box", "angles", "caption"], "blocks"),
        "confidence": 0.9,
    }
    assert (row.prompt, serialize_without_ids(row)["meta"]) == ("some blocks", {"made_by": {"prompt": "blocks"}})
    assert stats.counts == {"images dropped: no object left": 1}
    assert (tmp_path / "out/0.png").read_bytes() == (source / "0.png").read_bytes()
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*.json*"))


def test_projected_boxes_are_refined_one_to_one_and_preserve_poses(make_dataset, annotate, blocks):
    hulls = [((45, 25, 95, 80), 200), ((5, 10, 45, 70), 100), ((0, 5, 50, 75), 300)]
    source = make_dataset(
        ({"red": LEFT, "blue": RIGHT}, [make_provisional_object("car", box, "box", azimuth=a) for box, a in hulls])
    )
    (row,), stats = annotate(source)
    assert [(item.box, item.azimuth) for item in row.objects] == [(to_fractions(RIGHT), 200), (to_fractions(LEFT), 100)]
    assert stats.counts == {"objects dropped: not found by the detector": 1}
    assert blocks.estimated == []
    (row,), _ = annotate(source, AnnotationConfig(keep_unmatched=True), "kept")
    assert row.objects[2].meta["provisional"] == ["box"]


def test_final_labels_are_unchanged_and_load_no_model(make_dataset, annotate):
    final_object = {"caption": "my car", "box": [0.2, 0.2, 0.6, 0.6], "azimuth": 0}
    source = make_dataset(({"red": LEFT}, [final_object]), prompt="mine")
    rows, _ = annotate(source, AnnotationConfig("/absent", "/absent", "/absent"), load_models=load_annotator)
    assert list(map(serialize_without_ids, rows)) == [row.to_dict() for row in read_dataset(source).rows]


def test_user_angles_are_preserved_only_for_an_unambiguous_detection(make_dataset, annotate):
    boxless_objects = [make_provisional_object("car", azimuth=33)]
    (single_car_row, two_car_row), _ = annotate(
        make_dataset(({"red": LEFT}, boxless_objects), ({"red": LEFT, "blue": RIGHT}, boxless_objects))
    )
    assert (single_car_row.objects[0].box, single_car_row.objects[0].azimuth) == (to_fractions(LEFT), 33)
    assert (two_car_row.objects[0].box, two_car_row.objects[0].azimuth) in [
        (to_fractions(LEFT), 90),
        (to_fractions(RIGHT), 270),
    ]


def test_low_confidence_is_no_orientation_never_zero(make_dataset, annotate):
    source = make_dataset(
        ({"lime": LEFT, "red": RIGHT}, [make_provisional_object("dog", LEFT), make_provisional_object("car", RIGHT)])
    )
    (row,), stats = annotate(source)
    assert [item.angles for item in row.objects] == [None, (90, 10, -5)]
    assert "azimuth" not in row.objects[0].to_dict()
    assert stats.counts == {"angles unset: low confidence": 1}
    (row,), _ = annotate(source, AnnotationConfig(rules=CurationRules(min_confidence=0.1)), "trusting")
    assert row.objects[0].angles == (0, 10, -5)
    (row,), _ = annotate(source, AnnotationConfig(rules=CurationRules(drop_unoriented=True)), "strict")
    assert [item.category for item in row.objects] == ["car"]


def test_curation_precedes_inference_and_caption_questions_list_neighbours(make_dataset, annotate, blocks):
    objects = [
        make_provisional_object("car", LEFT),
        make_provisional_object("ball", RIGHT),
        make_provisional_object("dog", TINY),
    ]
    annotate(make_dataset(({"red": LEFT, "yellow": RIGHT, "lime": TINY}, objects), prompt="given"))
    assert blocks.estimated == ["red"]
    car, ball = blocks.questions
    assert "one car. Ignore the ball," in car
    assert "one ball. Ignore the car," in ball


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ('"A red car."', "A red car"),
        ("In this image we can see a car by St. Paul's. It is", "a car by St. Paul's"),
        ("Black\nand white", "car, black and white"),
        ("A carpet", "car, a carpet"),
    ],
)
def test_answers_become_captions_that_name_the_object(answer, caption):
    assert captioning.ensure_object_name(captioning.clean_answer(answer), "car") == caption


def test_a_blank_answer_leaves_the_label_provisional(make_dataset, annotate, blocks):
    blocks.answer_questions = lambda images, *_: [" ... "] * len(images)
    (row,), stats = annotate(make_dataset(ONE_CAR))
    assert (row.prompt, row.objects[0].meta["provisional"]) == (None, ["caption"])
    assert stats.counts == {"blank answers from the captioner": 2, "labels still provisional: caption": 1}


def test_limit_estimates_remaining_time_and_rerun_reuses_results(make_dataset, annotate, blocks):
    source = make_dataset(*[ONE_CAR] * 5)
    rows, stats = annotate(source, limit=2)
    assert len(rows) == 2
    assert "the other 3 take about" in stats.format_summary()
    assert len(annotate(source)[0]) == len(annotate(source, limit=1)[0]) == 5
    assert blocks.detected == [0, 1, 2, 3, 4]


def test_invalid_rows_and_images_are_reported_and_rerun_annotates_only_repaired_ones(make_dataset, annotate, blocks):
    source = make_dataset(*[ONE_CAR] * 4)
    original_bytes = (source / "2.png").read_bytes()
    (source / "1.png").unlink()
    (source / "2.png").write_bytes(original_bytes[:100])
    with (source / "metadata.jsonl").open("a") as file:
        file.write('{"file_name": "../outside.png"}\n{"file_name": "9.p')
    rows, stats = annotate(source, batch_size=1)
    assert [row.file_name for row in rows] == ["0.png", "3.png"]
    assert all(name in stats.format_summary() for name in ["1.png", "2.png", "line 5", "line 6"])
    (source / "2.png").write_bytes(original_bytes)
    assert len(annotate(source)[0]) == 3
    assert blocks.detected == [0, 3, 2]


def test_changed_inputs_are_rejected_unless_the_previous_run_wrote_nothing(make_dataset, annotate):
    source = make_dataset(ONE_CAR)

    def fail_to_load(*_):
        raise PoseAdapterError("no such model")

    with pytest.raises(PoseAdapterError, match="no such model"):
        annotate(source, AnnotationConfig(captioner="mis/spelt", categories=("car",)), load_models=fail_to_load)
    annotate(source)
    with pytest.raises(PoseAdapterError, match="categories"):
        annotate(source, AnnotationConfig(categories=("dog",)))


def test_review_decisions_are_applied_before_captioning(make_dataset, annotate, blocks, tmp_path, decide):
    source = make_dataset(({"red": LEFT, "blue": RIGHT}, []))
    (row,), _ = annotate(source)
    with open_review(tmp_path / "out") as review:
        decide(review, 0, 0, "reject")
        decide(review, 0, 1, **{"angles": [45, 0, 0], "caption": "mended"})
    blocks.questions.clear()
    (again,), _ = annotate(source, out="again")
    assert [(item.box, item.azimuth, item.caption) for item in again.objects] == [(row.objects[1].box, 45, "mended")]
    assert len(blocks.questions) == 1  # only the prompt


def test_an_object_added_in_review_does_not_stop_detection_in_a_rebuilt_photo(make_dataset, annotate, decide):
    source = make_dataset(({"red": LEFT, "blue": RIGHT}, []))
    with open_review(source) as review:
        review.add_object(review.get_image_key(0), "car")
        decide(review, 0, 0, **{"box": [0.1, 0.2, 0.4, 0.55]})
    (row,), _ = annotate(source)
    assert [(item.box, item.azimuth) for item in row.objects] == [
        ((0.1, 0.2, 0.4, 0.55), 90),
        (to_fractions(RIGHT), 270),
    ]


def test_exif_orientation_is_applied_and_gps_metadata_is_removed(make_dataset, annotate, tmp_path):
    source = make_dataset(ONE_CAR)
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 3, {1: "N"}  # upside down, with a GPS block
    Image.open(source / "0.png").copy().save(source / "0.png", exif=exif)
    (row,), _ = annotate(source)
    assert row.objects[0].box == (0.6, 0.4, 0.9, 0.8)
    with Image.open(tmp_path / "out/0.png") as copy:
        assert (copy.getpixel((75, 60)), dict(copy.getexif())) == ((255, 0, 0), {})


def test_cli_validates_arguments_before_loading_a_model(make_dataset, cli, tmp_path):
    source = make_dataset(ONE_CAR)
    for arguments, message in [
        ([source, "--out", tmp_path / "out"], "--categories"),
        ([tmp_path, "--out", tmp_path / "out"], "not a dataset"),
        ([source, "--out", source, "--categories", "car"], "did not write"),
        ([source, "--out", tmp_path / "out", "--min-area", "5"], "--min-area"),
    ]:
        result = cli("dataset", "annotate", *arguments)
        assert (result.exit_code, message in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("crops", [0, 2])
def test_kitti_rows_need_a_prompt(shared, tmp_path, crops):
    read_kitti(shared / "data" / "kitti", tmp_path / "kitti", crops)
    assert {needs_prompt(row) for row in read_dataset(tmp_path / "kitti").rows} == {True}


def test_prompt_falls_back_to_object_names_without_a_captioner(make_dataset, annotate, blocks, tmp_path):
    read_images(make_dataset(ONE_CAR), tmp_path / "photos")
    (row,), _ = annotate(tmp_path / "photos", load_models=lambda config, *_: Annotator(config, blocks))
    assert row.full_prompt == "car" and needs_prompt(row)


def test_meta_values_of_unexpected_types_are_tolerated(make_dataset, annotate):
    car = make_provisional_object("car", LEFT) | {"meta": {"provisional": "caption", "made_by": "hand"}}
    (row,), _ = annotate(make_dataset(({"red": LEFT}, [car]), meta={"made_by": "hand", "rejected": True}))
    assert row.objects[0].caption == "car, red" and "provisional" not in row.objects[0].meta


def test_source_decisions_apply_and_missing_decisions_file_raises(make_dataset, annotate, tmp_path, decide):
    source = make_dataset(
        ({"red": LEFT, "blue": RIGHT}, [make_provisional_object("car", LEFT), make_provisional_object("car", RIGHT)])
    )
    decide(DatasetReview(source), 0, 0, "reject")
    (row,), _ = annotate(source, out="elsewhere/out")
    assert [item.azimuth for item in row.objects] == [270]
    with pytest.raises(PoseAdapterError, match=r"reveiw\.jsonl is missing"):
        annotate(source, decisions=tmp_path / "reveiw.jsonl")


@pytest.mark.slow
def test_killed_run_resumes_on_two_ranks_and_annotates_each_row_once(make_dataset, annotate, blocks_script, tmp_path):
    source, log = make_dataset(*[ONE_CAR] * 9), tmp_path / "log"
    arguments = [str(part) for part in (blocks_script, source, tmp_path / "killed", log)]
    assert subprocess.run([sys.executable, *arguments, "4"], check=False).returncode == -9
    with (tmp_path / "killed/.annotation/rank-0.jsonl").open("a") as journal:
        journal.write('{"version": 1, "ind')
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *launcher, "--local-addr=127.0.0.1", *arguments], check=True, env=environment)
    ranks, images = zip(*(line.split() for line in log.read_text().splitlines()), strict=True)
    assert (sorted(map(int, images)), set(ranks)) == (list(range(9)), {"0", "1"})
    assert read_dataset(tmp_path / "killed").rows == annotate(source)[0]


def test_rerun_after_review_annotates_only_changed_rows(make_dataset, annotate, blocks, decide):
    source = make_dataset(
        *[({"red": LEFT, "blue": RIGHT}, [make_provisional_object("car"), make_provisional_object("car", RIGHT)])] * 4
    )
    annotate(source)
    with open_review(source) as review:
        decide(review, 2, 1, "reject")
    write_rows(source, read_dataset(source).rows[1:])  # every row moves up a line
    blocks.detected.clear()
    rows, _ = annotate(source)
    assert blocks.detected == [2]
    assert [[item.azimuth for item in row.objects] for row in rows] == [[90, 270], [90], [90, 270]]


def test_an_object_added_over_a_detection_does_not_replace_it(make_dataset, annotate, tmp_path):
    source = make_dataset(ONE_CAR)
    annotate(source)
    with open_review(tmp_path / "out") as review:
        review.add_object(review.get_image_key(0), "car", [0.1, 0.2, 0.4, 0.52])
    (row,), _ = annotate(source)
    assert sorted(item.box[3] for item in row.objects) == [0.52, 0.6]


@pytest.mark.parametrize(
    ("requested", "expected"), [(None, "cuda:3"), ("cuda", "cuda:3"), ("cpu", "cpu"), ("cuda:1", "cuda:1")]
)
def test_device_argument_is_resolved_under_a_distributed_launcher(make_dataset, annotate, blocks, requested, expected):
    devices = []

    def record_device(config, rows, device):
        devices.append(device)
        return blocks.load_models(config, rows, device)

    annotate(make_dataset(ONE_CAR), device=requested, ranks=Ranks(device="cuda:3"), load_models=record_device)
    assert devices == [expected]

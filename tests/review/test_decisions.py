import shutil

import pytest

from poseadapter.data.curation import get_review_record
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.identity import get_object_id
from poseadapter.data.review import DatasetReview, open_review
from poseadapter.errors import PoseAdapterError


def list_verdicts(root, row_index=0):
    return [get_review_record(item).get("verdict") for item in DatasetReview(root).get_objects(row_index)]


def read_objects_by_category(root, row_index=0):
    return {item.category: item for item in read_dataset(root).rows[row_index].objects}


def test_decisions_persist_across_restart_and_rebuild(make_review_dataset, cli, decide):
    root = make_review_dataset()
    review = DatasetReview(root)
    decide(review, 0, 0, **{"angles": [-90, 10, 0], "caption": "a tow truck", "box": [0, 0, 0.2, 0.2]})
    decide(review, 0, 1, "reject")
    review.add_object(review.get_image_key(0), "cat")
    assert list_verdicts(root) == ["accept", "reject", "accept"]

    shutil.rmtree(root)
    rebuilt = make_review_dataset("again", shift=0.02)
    assert cli("dataset", "review", rebuilt, "--apply").stdout == "2 accepted, 1 rejected, 1 undecided\n"
    objects = read_objects_by_category(rebuilt)
    assert list(objects) == ["truck", "cat"]
    truck = objects["truck"]
    assert (truck.caption, truck.box, truck.angles) == ("a tow truck", (0, 0, 0.2, 0.2), (270, 10, 0))
    assert truck.meta["made_by"] == {"box": "review", "angles": "review", "caption": "review"}
    assert list(read_objects_by_category(rebuilt, 1)) == ["chair"]  # a file of the same size, but another image

    first_metadata = (rebuilt / "metadata.jsonl").read_bytes()
    cli("dataset", "review", rebuilt, "--apply")
    assert (rebuilt / "metadata.jsonl").read_bytes() == first_metadata


def test_accept_confirms_displayed_labels_except_provisional_ones(make_review_dataset, decide):
    root = make_review_dataset()
    with open_review(root) as review:
        decide(review, 0, 0)
        decide(review, 0, 1)
    dog = read_objects_by_category(root)["dog"]
    assert dog.meta["made_by"] == {"angles": "model"}
    assert dog.meta["provisional"] == ["caption"]
    assert "confidence" not in dog.meta
    rebuilt = make_review_dataset("again", shift=0.02)
    with open_review(rebuilt):
        pass
    assert read_objects_by_category(rebuilt)["truck"].azimuth == 40


def test_rejected_object_can_be_restored_in_a_later_session(make_review_dataset, decide):
    root = make_review_dataset()
    with open_review(root) as review:
        decide(review, 0, 1, "reject")
    assert list(read_objects_by_category(root)) == ["truck"]
    with open_review(root) as review:
        decide(review, 0, 1, "accept")
    assert read_objects_by_category(root)["dog"].azimuth == 200
    assert "rejected" not in read_dataset(root).rows[0].meta


def test_decision_does_not_match_a_neighbouring_object(make_review_dataset, decide):
    root = make_review_dataset()
    decide(DatasetReview(root), 0, 1, "reject")
    first, second = read_dataset(root, apply_decisions=False).rows
    write_rows(root, [first.replace(objects=[first.objects[1].replace(box=[0.7, 0.5, 1, 0.9])]), second])
    assert list_verdicts(root) == [None]


def test_undo_reverts_the_specified_revision(make_review_dataset, decide):
    root = make_review_dataset()
    review = DatasetReview(root)
    initial_objects = review.get_objects(0)
    angles_revision = decide(review, 0, 0, **{"angles": None})
    object_after_angles = review.get_objects(0)[0]
    box_revision = decide(review, 0, 0, **{"box": [0, 0, 0.2, 0.2]})
    reject_revision = decide(review, 0, 1, "reject")  # in another tab, later
    with pytest.raises(PoseAdapterError, match="decided again"):
        review.undo_revision(angles_revision)
    review.undo_revision(box_revision)
    review.undo_revision(box_revision)  # a request that was sent twice
    assert DatasetReview(root).get_objects(0)[0] == object_after_angles
    assert list_verdicts(root) == ["accept", "reject"]
    review.undo_revision(angles_revision)
    review.undo_revision(reject_revision)
    review.undo_revision(review.add_object(review.get_image_key(0), "cat")[1])
    assert DatasetReview(root).get_objects(0) == initial_objects


def test_stale_keys_do_not_match_another_image_or_object(make_review_dataset):
    root = make_review_dataset()
    review = DatasetReview(root)
    key, (truck, dog) = review.get_image_key(0), map(get_object_id, review.get_objects(0))
    first, second = read_dataset(root, apply_decisions=False).rows
    write_rows(root, [second, first.replace(objects=first.objects[1:])])
    with pytest.raises(PoseAdapterError, match="object is not in this image"):
        DatasetReview(root).decide_object(key, truck, "reject")
    DatasetReview(root).decide_object(key, dog, "reject")
    assert (list_verdicts(root, 0), list_verdicts(root, 1)) == ([None], ["reject"])
    shutil.copy(root / "set-1.png", root / "set-0.png")
    with pytest.raises(PoseAdapterError, match="image is not in this dataset"):
        DatasetReview(root).find_row_index(key)


@pytest.mark.parametrize("changes", [{"box": [0.5, 0.5, 0.2, 0.2]}, {"caption": " "}, {"angles": [0, 120, 0]}])
def test_invalid_correction_is_not_saved(make_review_dataset, changes, decide):
    root = make_review_dataset()
    with pytest.raises(PoseAdapterError):
        decide(DatasetReview(root), 0, 0, **changes)
    assert DatasetReview(root).decision_count == 0


def test_invalid_invocations_fail_without_modifying_the_dataset(make_review_dataset, cli, tmp_path):
    root = make_review_dataset()
    before = (root / "metadata.jsonl").read_bytes()
    assert "holds no decisions" in cli("dataset", "review", root, "--apply").stderr
    assert "not a dataset" in cli("dataset", "review", tmp_path).stderr
    assert "not a review decision" in cli("dataset", "review", root, "--decisions", root / "metadata.jsonl").stderr
    with open_review(root):
        assert "in use" in cli("dataset", "review", root, "--apply").stderr
    assert (root / "metadata.jsonl").read_bytes() == before

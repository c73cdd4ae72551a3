from poseadapter.annotators.interfaces import Detection
from poseadapter.annotators.matching import match_detections


def make_box(x0, x1):
    return (x0, 0.0, x1, 1.0)


def test_detection_matches_at_most_one_object():
    detection = Detection("car", make_box(0.1, 0.5), 0.9)
    assert match_detections([("car", make_box(0.2, 0.6)), ("car", make_box(0.1, 0.5))], [detection]) == [
        None,
        detection,
    ]


def test_the_assignment_is_optimal_where_greedy_is_not():
    # IoUs: first object 0.60 and 0.50; second object 0.50 and 0.
    shared, exclusive = Detection("car", make_box(0.3, 0.7), 0.9), Detection("car", make_box(0.2, 0.4), 0.5)
    targets = [("car", make_box(0.2, 0.6)), ("car", make_box(0.5, 0.7))]
    assert match_detections(targets, [shared, exclusive]) == [exclusive, shared]


def test_labels_must_agree():
    assert match_detections([("car", make_box(0, 1))], [Detection("dog", make_box(0, 1), 1.0)]) == [None]


def test_a_box_listed_under_two_labels_is_one_detection():
    detections = [Detection("a red car", make_box(0.1, 0.5), 0.9), Detection("a blue car", make_box(0.1, 0.5), 0.9)]
    targets = [("a red car", make_box(0.2, 0.6)), ("a blue car", make_box(0.1, 0.5))]
    assert match_detections(targets, detections) == [None, detections[1]]


def test_disjoint_detection_matches_unless_min_iou_is_set():
    disjoint_detection = Detection("car", make_box(0.8, 1.0), 0.9)
    assert match_detections([("car", make_box(0, 0.2))], [disjoint_detection]) == [disjoint_detection]
    assert match_detections([("car", make_box(0, 0.2))], [disjoint_detection], min_iou=0.25) == [None]


def test_object_without_box_gets_best_unassigned_detection():
    detections = [Detection("car", make_box(x, x + 0.2), score) for x, score in [(0, 0.9), (0.4, 0.4), (0.8, 0.7)]]
    assert match_detections([("car", None), ("car", make_box(0, 0.2))], detections, min_iou=0.5) == [
        detections[2],
        detections[0],
    ]


def test_empty_inputs_produce_no_matches():
    assert match_detections([("car", None)], []) == [None]
    assert match_detections([], [Detection("car", make_box(0, 1), 1.0)]) == []

"""Scoring of one image against its layout. Evaluators receive the image and labels, never a requested box or angle."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from poseadapter.annotators.crops import crop_image
from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.annotators.matching import match_detections
from poseadapter.data.synthetic import parse_caption
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.rendered import Toy, ToyJudge, find_toy_in_box
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import compute_box_iou, subtract_angles

IOU_THRESHOLD = 0.6
ANGLE_TOLERANCE = 22.5

Record = dict[str, Any]


def score_image(image: Image, layout: Layout, evaluators: Evaluators) -> Record:
    """Return a record of each object's requested pose, detected pose and scores. Inapplicable scores are omitted."""
    rows: list[Record] = [{"caption": item.caption, "box": item.box, "angles": item.angles} for item in layout.objects]
    record: Record = {"objects": rows}
    if evaluators.detector and layout.objects:
        _score_poses(image, layout.objects, evaluators, rows)
    if evaluators.clip and layout.full_prompt:
        _score_captions(image, layout.full_prompt, evaluators.clip, record)
    if isinstance(evaluators.detector, ToyJudge):
        _score_attributes(evaluators.detector.toys(image), layout.objects, rows)
    return record


def _score_poses(image: Image, objects: Sequence[LayoutObject], evaluators: Evaluators, rows: list[Record]) -> None:
    assert evaluators.detector
    labels = [evaluators.get_label(item) for item in objects]
    (detections,) = evaluators.detector.detect([image], [labels])
    matches = match_detections([(label, item.box) for label, item in zip(labels, objects, strict=True)], detections)
    oriented_detections = [
        detection for item, detection in zip(objects, matches, strict=True) if detection and item.angles
    ]
    estimates = (
        evaluators.orientation.estimate([image], [oriented_detections])[0]
        if evaluators.orientation and oriented_detections
        else []
    )
    orientations = dict(zip(oriented_detections, estimates, strict=False))
    for row, item, detection in zip(rows, objects, matches, strict=True):
        row |= _compute_box_scores(item, detection)
        if evaluators.orientation and item.angles:
            row |= _compute_angle_scores(item, orientations[detection] if detection else None)


def _compute_box_scores(item: LayoutObject, detection: Detection | None) -> Record:
    scores: Record = {"found": detection is not None}
    if detection:
        scores |= {"found_box": detection.box, "confidence": detection.score}
    if item.box:
        iou = compute_box_iou(item.box, detection.box) if detection else 0.0
        scores |= {"iou": iou, "in_box": iou > IOU_THRESHOLD}
    return scores


def _compute_angle_scores(item: LayoutObject, orientation: Orientation | None) -> Record:
    if not (orientation and item.angles):
        return {"facing": False}
    azimuth, polar, rotation = (
        abs(subtract_angles(estimated, requested))
        for estimated, requested in zip(orientation.angles, item.angles, strict=True)
    )
    return {
        "found_angles": orientation.angles,
        "facing": azimuth <= ANGLE_TOLERANCE,
        "azimuth_error": azimuth,
        "polar_error": polar,
        "rotation_error": rotation,
    }


def _score_captions(image: Image, prompt: str, clip: Any, record: Record) -> None:
    """Add CLIP, O-CLIP and leakage to `record`. Leakage of an undetected object uses its requested box."""
    rows = record["objects"]
    captions = list(dict.fromkeys(row["caption"] for row in rows))
    boxed_rows = [(row, box) for row in rows if (box := row.get("found_box") or row["box"])]
    cosines = clip.compute_similarities(
        [image, *(crop_image(image, box) for _, box in boxed_rows)], [prompt, *captions]
    )
    record["clip"] = float(cosines[0, 0])
    for row in rows:
        if "found" in row:
            row["o_clip"] = 0.0
    for (row, _), similarities in zip(boxed_rows, cosines[1:, 1:], strict=True):
        caption_similarity = similarities[captions.index(row["caption"])]
        if row.get("found"):
            row["o_clip"] = float(caption_similarity)
        if len(captions) > 1:
            row["leaked"] = bool(similarities.max() > caption_similarity)


def _score_attributes(toys: list[Toy], objects: Sequence[LayoutObject], rows: list[Record]) -> None:
    """Add binding (the toy in the box matches its caption) and leakage (it has another's attribute) to `rows`."""
    for row, item in zip(rows, objects, strict=True):
        row.pop("leaked", None)
        if not item.box:
            continue
        toy = find_toy_in_box(toys, item.box)
        row |= {"seen": toy and toy.caption, "bound": bool(toy and toy.matches_caption(item.caption))}
        other_captions = {other.caption for other in objects} - {item.caption}
        if other_captions:
            colour, kind = parse_caption(item.caption)
            attributes = {toy.colour if colour else None, toy.kind} if toy else set()
            row["leaked"] = any((attributes - {colour, kind}) & set(parse_caption(other)) for other in other_captions)

"""The three annotation steps: boxes, angles and captions. Each updates a batch of samples in place."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from poseadapter.annotators.crops import crop_image
from poseadapter.annotators.interfaces import Captioner, Detection, Detector, OrientationEstimator
from poseadapter.annotators.matching import match_detections
from poseadapter.data.annotation import captioning
from poseadapter.data.annotation.labels import finalize_label, get_object_name, is_provisional, with_label
from poseadapter.data.curation import get_review_record, is_accepted, needs_angles
from poseadapter.data.decisions import Decision
from poseadapter.data.decisions.matching import MIN_HULL_IOU, SAME_OBJECT_IOU
from poseadapter.data.identity import OBJECT_KEY, list_all_objects
from poseadapter.layout import MAX_OBJECTS, Layout, LayoutObject
from poseadapter.layout.geometry import compute_box_iou


@dataclass
class AnnotationSample:
    """A row being annotated, with its image, its review decisions and the counts of its changes."""

    row: Layout
    image: Image
    decisions: Sequence[Decision] = ()
    counts: Counter[str] = field(default_factory=Counter)

    def set_label(self, index: int, label: str, value: object, origin: str, **meta: Any) -> None:
        objects = list(self.row.objects)
        item = with_label(objects[index], label, value, origin)
        objects[index] = item.replace(meta={**item.meta, **meta})
        self.row = self.row.replace(objects=objects)


def needs_box(item: LayoutObject) -> bool:
    """Return whether the box of `item` is missing or provisional."""
    return item.box is None or is_provisional(item, "box")


def needs_angle_estimate(item: LayoutObject) -> bool:
    """Return whether the angles of `item` are provisional, or are missing and can be estimated."""
    return is_provisional(item, "angles") or needs_angles(item)


def needs_prompt(row: Layout) -> bool:
    """Return whether the full prompt of `row` is missing or provisional."""
    return not (row.prompt or row.background) or is_provisional(row, "prompt")


def is_unlabelled(row: Layout) -> bool:
    """Return whether `row` has no objects other than those added in review, which a rebuilt row may contain."""
    return all(get_review_record(item).get("added") for item in list_all_objects(row))


def list_detection_labels(row: Layout, categories: Sequence[str]) -> list[str]:
    """Return the labels to detect in `row`: `categories` if it is unlabelled, else the objects that need a box."""
    if is_unlabelled(row):
        return list(categories)
    return list(dict.fromkeys(get_object_name(item) for item in row.objects if needs_box(item)))


def detect_boxes(
    batch: Sequence[AnnotationSample], detector: Detector, categories: Sequence[str], keep_unmatched: bool
) -> None:
    """Add detected objects to unlabelled rows, and refine missing or provisional boxes in the other rows."""
    queries = [(sample, labels) for sample in batch if (labels := list_detection_labels(sample.row, categories))]
    batch_detections = detector.detect([sample.image for sample, _ in queries], [labels for _, labels in queries])
    for (sample, _), detections in zip(queries, batch_detections, strict=True):
        if is_unlabelled(sample.row):
            _add_detections(sample, detections, detector.name)
        else:
            _refine_boxes(sample, detections, detector.name, keep_unmatched)


def _refine_boxes(sample: AnnotationSample, detections: list[Detection], origin: str, keep_unmatched: bool) -> None:
    objects, retained = sample.row.objects, []
    # Match objects with final boxes and rejected objects too, so that no neighbour is assigned their detections.
    candidates = [*objects, *(item for item in list_all_objects(sample.row)[len(objects) :] if item.box)]
    matches = match_detections([(get_object_name(item), item.box) for item in candidates], detections, MIN_HULL_IOU)[
        : len(objects)
    ]
    unassigned_counts = Counter(detection.label for detection in detections) - Counter(
        get_object_name(item) for item in objects if item.box
    )
    boxless_counts = Counter(get_object_name(item) for item in objects if item.box is None)
    for item, match in zip(objects, matches, strict=True):
        if not needs_box(item):
            retained.append(item)
        elif match:
            if item.box is None and max(boxless_counts[match.label], unassigned_counts[match.label]) > 1:
                # The match is ambiguous within the category: unset the angles, and derive a new id from the box.
                sample.counts["given angles unset: several of that kind and no box"] += bool(item.angles)
                meta = {key: value for key, value in item.meta.items() if key != OBJECT_KEY or get_review_record(item)}
                item = item.replace(azimuth=None, polar=0, rotation=0, meta=meta)
            retained.append(with_label(item, "box", match.box, origin))
        elif keep_unmatched or is_accepted(item):
            sample.counts["boxes left as they were: not found by the detector"] += 1
            retained.append(item)
        else:
            sample.counts["objects dropped: not found by the detector"] += 1
    sample.row = sample.row.replace(objects=retained)


def _add_detections(sample: AnnotationSample, detections: list[Detection], origin: str) -> None:
    # Detections are sorted by descending score, so a box with two categories retains the higher-scoring one.
    unique = list({detection.box: detection for detection in reversed(detections)}.values())
    unique.sort(key=lambda detection: -detection.score)
    # A detection may match an object added in review, unless the decision lists it as an existing neighbour.
    neighbour_boxes = [box for decision in sample.decisions if decision.added for _, box in decision.others if box]
    candidates = [
        detection
        for detection in unique
        if all(compute_box_iou(detection.box, box) < SAME_OBJECT_IOU for box in neighbour_boxes)
    ]
    matched = match_detections(
        [(get_object_name(item), item.box) for item in sample.row.objects], candidates, SAME_OBJECT_IOU
    )
    meta = {"made_by": {"box": origin}, "provisional": ["caption"]}
    new_objects = (
        {"caption": detection.label, "category": detection.label, "box": detection.box, "meta": meta}
        for detection in unique
        if detection not in matched
    )
    objects = [*sample.row.objects, *new_objects]
    sample.counts["objects dropped: crowded"] += len(objects[MAX_OBJECTS:])
    # With no captioner, the joined captions are more informative than a placeholder such as "a photo".
    prompt = None if is_provisional(sample.row, "prompt") else sample.row.prompt
    sample.row = sample.row.replace(objects=objects[:MAX_OBJECTS], prompt=prompt)


def estimate_angles(batch: Sequence[AnnotationSample], estimator: OrientationEstimator, min_confidence: float) -> None:
    """Estimate angles and their confidence. An estimate below `min_confidence` is stored as no orientation."""
    queries = [
        {
            index: Detection(get_object_name(item), item.box, 1.0)
            for index, item in enumerate(sample.row.objects)
            if item.box and needs_angle_estimate(item)
        }
        for sample in batch
    ]
    estimates = estimator.estimate([sample.image for sample in batch], [list(query.values()) for query in queries])
    for sample, indices, orientations in zip(batch, queries, estimates, strict=True):
        for index, orientation in zip(indices, orientations, strict=True):
            meta: dict[str, Any] = {"confidence": orientation.confidence}
            if is_low_confidence := orientation.confidence < min_confidence:
                meta["no_angles"] = "low confidence"
                sample.counts["angles unset: low confidence"] += 1
            sample.set_label(index, "angles", None if is_low_confidence else orientation.angles, estimator.name, **meta)


def generate_captions(batch: Sequence[AnnotationSample], captioner: Captioner, batch_size: int) -> None:
    """Generate each provisional caption from the object's crop, and each missing prompt from the image."""

    def query_captioner(queries: list[tuple[Image, str]], max_tokens: int) -> list[str]:
        answers = []
        for start in range(0, len(queries), batch_size):
            images, questions = zip(*queries[start : start + batch_size], strict=True)
            answers += captioner.answer_questions(images, questions, max_tokens)
        return [captioning.clean_answer(answer) for answer in answers]

    promptless_samples = [sample for sample in batch if needs_prompt(sample.row)]
    queries = [
        (sample.image, captioning.build_prompt_question(map(get_object_name, sample.row.objects)))
        for sample in promptless_samples
    ]
    for sample, prompt in zip(promptless_samples, query_captioner(queries, captioning.MAX_PROMPT_TOKENS), strict=True):
        if prompt:
            sample.row = sample.row.replace(
                prompt=prompt, meta=finalize_label(sample.row.meta, "prompt", captioner.name)
            )
        else:
            sample.counts["blank answers from the captioner"] += 1

    targets, queries = [], []
    for sample in batch:
        for index, item in enumerate(sample.row.objects):
            if item.box and is_provisional(item, "caption"):
                neighbours = [get_object_name(other) for other in sample.row.objects if other is not item]
                targets.append((sample, index))
                queries.append(
                    (
                        crop_image(sample.image, item.box),
                        captioning.build_caption_question(get_object_name(item), neighbours),
                    )
                )
    for (sample, index), caption in zip(targets, query_captioner(queries, captioning.MAX_CAPTION_TOKENS), strict=True):
        if caption:
            sample.set_label(
                index,
                "caption",
                captioning.ensure_object_name(caption, get_object_name(sample.row.objects[index])),
                captioner.name,
            )
        else:
            sample.counts["blank answers from the captioner"] += 1

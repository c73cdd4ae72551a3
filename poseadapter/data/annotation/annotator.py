"""The annotation configuration, and the models that it runs on each batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from poseadapter.annotators import interfaces
from poseadapter.data.annotation import steps
from poseadapter.data.annotation.labels import is_provisional
from poseadapter.data.annotation.steps import AnnotationSample
from poseadapter.data.curation import curate_row
from poseadapter.data.decisions import apply_decisions_to_row
from poseadapter.data.identity import with_object_ids
from poseadapter.data.settings import CurationRules
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
lazy from poseadapter.annotators.captioner import load_captioner
lazy from poseadapter.annotators.detector import load_detector
lazy from poseadapter.annotators.orientation import load_orientation


@dataclass(frozen=True)
class AnnotationConfig:
    """All settings that affect the labels. A model name of None skips that step."""

    detector: str | None = interfaces.DEFAULT_DETECTOR
    orientation: str | None = interfaces.DEFAULT_ORIENTATION
    captioner: str | None = interfaces.DEFAULT_CAPTIONER
    categories: tuple[str, ...] = ()
    threshold: float | None = None
    keep_unmatched: bool = False
    rules: CurationRules = field(default_factory=CurationRules)

    def validate_rows(self, rows: Sequence[Layout]) -> None:
        """Raise if `rows` have no objects and the configuration cannot detect any."""
        if not any(row.objects for row in rows) and not (self.categories and self.detector):
            raise PoseAdapterError(
                'The dataset has no objects. Specify the categories for the detector, as in --categories "car, dog".'
            )


@dataclass
class Annotator:
    """An `AnnotationConfig` with its loaded models."""

    config: AnnotationConfig
    detector: interfaces.Detector | None = None
    orientation: interfaces.OrientationEstimator | None = None
    captioner: interfaces.Captioner | None = None

    def annotate_batch(self, batch: Sequence[AnnotationSample], batch_size: int) -> None:
        """Annotate `batch` in place. Curation precedes each expensive step, so dropped objects cost no inference."""
        if self.detector:
            steps.detect_boxes(batch, self.detector, self.config.categories, self.config.keep_unmatched)
        for sample in batch:  # some decisions refer to objects that were only just detected
            sample.row = apply_decisions_to_row(with_object_ids(sample.row), sample.decisions)
        if self.orientation:
            batch = _curate_batch(batch, replace(self.config.rules, drop_unoriented=False))
            steps.estimate_angles(batch, self.orientation, self.config.rules.min_confidence)
        batch = _curate_batch(batch, self.config.rules)
        if self.captioner:
            steps.generate_captions(batch, self.captioner, batch_size)


def _curate_batch(batch: Sequence[AnnotationSample], rules: CurationRules) -> list[AnnotationSample]:
    for sample in batch:
        sample.row = curate_row(sample.row, rules, sample.counts) or sample.row.replace(objects=[])
    return [sample for sample in batch if sample.row.objects]


def load_annotator(config: AnnotationConfig, rows: Sequence[Layout], device: str | None) -> Annotator:
    """Load only the models that `rows` require."""
    annotator = Annotator(config)
    labels = {label for row in rows for label in steps.list_detection_labels(row, config.categories)}
    objects = [item for row in rows for item in row.objects]
    needs_all_labels = config.categories and any(map(steps.is_unlabelled, rows))
    if config.detector and labels:
        annotator.detector = detector = load_detector(config.detector, device, config.threshold)
        detector.check_labels(labels)
    if config.orientation and (needs_all_labels or any(map(steps.needs_angle_estimate, objects))):
        annotator.orientation = load_orientation(config.orientation, device)
    needs_text = any(map(steps.needs_prompt, rows)) or any(is_provisional(item, "caption") for item in objects)
    if config.captioner and (needs_all_labels or needs_text):
        annotator.captioner = load_captioner(config.captioner, device)
    return annotator

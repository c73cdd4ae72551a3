"""Loading the models that score images."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from poseadapter.annotators.interfaces import Detector, OrientationEstimator
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.evaluation.benchmark import Benchmark
from poseadapter.evaluation.options import DISABLED, STANDARD_INCEPTION, EvaluatorOptions
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.layout import LayoutObject
lazy from poseadapter.annotators.detector import load_detector
lazy from poseadapter.annotators.orientation import load_orientation
lazy from poseadapter.evaluation.clip import ClipScorer
lazy from poseadapter.evaluation.fid import FidScorer

type _Clip = ClipScorer  # a dataclass reads its annotations, which would import torch


@dataclass
class Evaluators:
    """The loaded evaluator models. `unavailable` maps each role that has no model to the reason."""

    detector: Detector | None = None
    orientation: OrientationEstimator | None = None
    clip: _Clip | None = None
    unavailable: dict[str, str] = field(default_factory=dict)

    def get_label(self, item: LayoutObject) -> str:
        """Return the detection label of `item`. The toy evaluator gets the caption, to check its colour too."""
        return item.caption if isinstance(self.detector, ToyJudge) else item.category or item.caption

    def describe(self) -> dict[str, Any]:
        """Return the model names and the detection threshold."""
        models = {"detector": self.detector, "orientation": self.orientation, "clip": self.clip}
        names = {role: model.name if model else None for role, model in models.items()}
        return {**names, "threshold": getattr(self.detector, "threshold", None)}


def load_evaluators(options: EvaluatorOptions, benchmark: Benchmark, device: str | None = None) -> Evaluators:
    """Load the models of resolved `options`, and check that the detector supports the labels in `benchmark`."""
    evaluators = Evaluators()

    def create_detector(name: str) -> Detector:
        require_extra("evaluation", "torchvision")
        return load_detector(name, device, options.threshold)

    def create_orientation_estimator(name: str) -> OrientationEstimator:
        require_extra("evaluation", "torchvision")
        return load_orientation(name, device)

    def create_clip_scorer(name: str) -> ClipScorer:
        return ClipScorer(name, device)

    detector: Any
    if options.judge == "rendered":
        detector = evaluators.orientation = ToyJudge() if options.threshold is None else ToyJudge(options.threshold)
    else:
        detector = _try_load_model("detector", options.detector, create_detector, evaluators.unavailable)
    evaluators.detector = detector
    if detector:
        detector.check_labels({evaluators.get_label(item) for case in benchmark.cases for item in case.layout.objects})
        evaluators.orientation = evaluators.orientation or _try_load_model(
            "orientation", options.orientation, create_orientation_estimator, evaluators.unavailable
        )
    evaluators.clip = _try_load_model("clip", options.clip, create_clip_scorer, evaluators.unavailable)
    return evaluators


def load_fid_scorer(name: str | None, device: str | None, unavailable: dict[str, str]) -> FidScorer | None:
    """Load the FID model `name`, or record the reason in `unavailable` and return None."""

    def create_scorer(name: str) -> FidScorer:
        require_extra("evaluation", "torch_fidelity")
        return FidScorer(None if name == STANDARD_INCEPTION else name, device)

    return _try_load_model("inception", name, create_scorer, unavailable)


def _try_load_model(role: str, name: str | None, load: Callable[[str], Any], unavailable: dict[str, str]) -> Any:
    if name is None or name == DISABLED:
        unavailable[role] = f"no model was chosen (--{role})"
        return None
    try:
        return load(name)
    except PoseAdapterError as error:
        print(f"Warning: {error} Its metrics are not measured.", file=sys.stderr)
        unavailable[role] = f'the model "{get_portable_name(name)}" could not be loaded (--{role})'
        return None

"""Options that select the evaluator models. This module imports no optional dependency."""

from dataclasses import dataclass

from poseadapter.annotators.interfaces import DEFAULT_DETECTOR, DEFAULT_ORIENTATION
from poseadapter.errors import PoseAdapterError
lazy from poseadapter.evaluation.benchmark import Benchmark

DEFAULT_CLIP = "openai/clip-vit-base-patch32"
STANDARD_INCEPTION = "standard"
DISABLED = "none"


@dataclass(frozen=True)
class EvaluatorOptions:
    """Each model is a Hub id, a path, "none", or None for the default of `judge` ("photo" or "rendered")."""

    judge: str | None = None
    detector: str | None = None
    threshold: float | None = None
    orientation: str | None = None
    clip: str | None = None
    inception: str | None = None

    def resolve_defaults(self, benchmark: Benchmark) -> EvaluatorOptions:
        """Return these options with the defaults for `benchmark`. Rendered scenes require no download."""
        has_model_override = bool({self.detector, self.orientation} - {None})
        judge = self.judge or ("rendered" if benchmark.is_rendered and not has_model_override else "photo")
        if judge == "rendered" and has_model_override:
            raise PoseAdapterError(
                "--detector and --orientation replace the evaluator of rendered scenes. Use --judge photo."
            )
        if judge == "rendered":
            return EvaluatorOptions(
                judge, None, self.threshold, None, self.clip or DISABLED, self.inception or DISABLED
            )
        return EvaluatorOptions(
            judge,
            self.detector or DEFAULT_DETECTOR,
            self.threshold,
            self.orientation or DEFAULT_ORIENTATION,
            self.clip or DEFAULT_CLIP,
            self.inception or STANDARD_INCEPTION,
        )

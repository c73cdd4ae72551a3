"""Best-of-N sampling: generate several images of a layout and select the one with the highest score."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from PIL.Image import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import Benchmark, Case
from poseadapter.evaluation.options import DISABLED, EvaluatorOptions
from poseadapter.layout import Layout
from poseadapter.sampling import Settings, generate_images
from poseadapter.sampling.batching import Job
lazy from poseadapter.evaluation.evaluators import Evaluators, load_evaluators  # these two modules need an extra
lazy from poseadapter.evaluation.scoring import Record, score_image
lazy from poseadapter.pipeline import PoseAdapterPipeline

SEED_STRIDE = 10**9  # The offset between candidate seeds, so that consecutive base seeds share no candidate.


def load_required_evaluators(
    options: EvaluatorOptions, layouts: Sequence[Layout], is_toy_model: bool, device: str | None, purpose: str
) -> Evaluators:
    """Load the detector and the orientation model, or raise an error that names `purpose`.

    With `is_toy_model`, the default is the evaluator of rendered scenes.
    """
    benchmark = Benchmark(purpose, [Case(purpose, layout, None) for layout in layouts])
    default = "rendered" if is_toy_model and not (options.detector or options.orientation) else "photo"
    options = replace(options, judge=options.judge or default, clip=DISABLED).resolve_defaults(benchmark)
    evaluators = load_evaluators(options, benchmark, device)
    require_evaluators(evaluators, options, purpose)
    return evaluators


def require_evaluators(evaluators: Evaluators, options: EvaluatorOptions, purpose: str) -> None:
    """Raise if the detector is unavailable, or if the orientation model is unavailable and not disabled."""
    for role in ("detector", "orientation")[: 1 if options.orientation == DISABLED else 2]:
        if getattr(evaluators, role) is None:
            raise PoseAdapterError(f"{purpose} cannot run without its evaluators: {evaluators.unavailable[role]}.")


def generate_best_of_n(
    count: int, pipe: PoseAdapterPipeline, jobs: Sequence[Job], evaluators: Evaluators | None
) -> Iterator[tuple[Image, Settings]]:
    """Yield the best of `count` images for each of `jobs`, and the settings that reproduce it without evaluators.

    The first candidate uses the job's seed. `evaluators` are required if `count` is above 1.
    """

    def list_candidates(layout: Layout, settings: Settings) -> list[Settings]:
        offsets = range(0, (count if layout.objects else 1) * SEED_STRIDE, SEED_STRIDE)
        return [replace(settings, seed=((settings.seed or 0) + offset) % 2**63) for offset in offsets]

    images = generate_images(pipe, ((job[0], settings) for job in jobs for settings in list_candidates(*job)))
    for layout, settings in jobs:
        candidates = ((next(images), candidate) for candidate in list_candidates(layout, settings))
        if count == 1 or not layout.objects or evaluators is None:
            yield next(candidates)
        else:
            yield max(candidates, key=lambda candidate: compute_layout_score(candidate[0], layout, evaluators))


def compute_layout_score(image: Image, layout: Layout, evaluators: Evaluators) -> float:
    """Return the adherence of `image` to `layout` in [0, 1], as the mean over its objects."""
    rows = score_image(image, layout, replace(evaluators, clip=None))["objects"]
    return fmean(map(_compute_object_score, rows)) if rows else 0.0


def _compute_object_score(row: Record) -> float:
    """Average the detection, IoU and azimuth terms of `row`. The azimuth term is 0 from a 90 degree error."""
    terms = [float(row["found"])]
    if "iou" in row:
        terms.append(row["iou"])
    if "facing" in row:
        terms.append(max(0.0, 1 - row.get("azimuth_error", 180) / 90))
    return fmean(terms)

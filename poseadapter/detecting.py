"""Layout detection from a photo."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from PIL.Image import Image

from poseadapter.annotators.interfaces import DEFAULT_DETECTOR, DEFAULT_ORIENTATION
from poseadapter.data.annotation.annotator import AnnotationConfig, Annotator, load_annotator
from poseadapter.data.annotation.labels import is_provisional
from poseadapter.data.annotation.steps import AnnotationSample
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.layout import Layout
from poseadapter.rendering.nouns import with_article
from poseadapter.rendering.palette import COLOURS, KINDS, parse_caption
lazy from poseadapter.evaluation.rendered import ToyJudge

# COCO's categories that have a proxy, so that detectors with a fixed list know them too.
DEFAULT_CATEGORIES = (
    *("person", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"),
    *("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("bench", "chair", "couch", "bed", "tv", "laptop"),
)
TOY_DETECTOR = "toys"  # Selects the evaluator of rendered toys, which needs no download and also estimates angles.


class LayoutDetector:
    """Detects layouts in photos. The constructor loads the models; call the instance with each image.

    `orientation=None` or `captioner=None` skips that step. A model that fails to load raises an error.
    """

    def __init__(
        self,
        categories: Sequence[str] = (),
        detector: str = DEFAULT_DETECTOR,
        orientation: str | None = DEFAULT_ORIENTATION,
        captioner: str | None = None,
        threshold: float | None = None,
        device: str | None = None,
    ) -> None:
        if detector == TOY_DETECTOR:
            evaluator = ToyJudge() if threshold is None else ToyJudge(threshold)
            if unknown := [name for name in categories if parse_caption(name)[1] is None]:
                raise PoseAdapterError(
                    f"The toy detector cannot detect {unknown[0]!r}. Expected one of: {', '.join(KINDS)}. "
                    "For anything else, name another --detector."
                )
            labels = tuple(categories) or tuple(map(" ".join, product(COLOURS, KINDS)))
            self._annotator = Annotator(
                AnnotationConfig(categories=labels), evaluator, evaluator if orientation else None
            )
        else:
            require_extra("dataset", "torchvision")
            config = AnnotationConfig(
                detector, orientation, captioner, tuple(categories) or DEFAULT_CATEGORIES, threshold
            )
            self._annotator = load_annotator(config, [Layout.parse({})], device)

    def __call__(self, image: Image, skip_counts: Counter[str] | None = None) -> Layout:
        """Return the layout of `image`. `skip_counts` is incremented by reason for each skipped object."""
        sample = AnnotationSample(
            Layout.parse({}), image.convert("RGB"), counts=Counter() if skip_counts is None else skip_counts
        )
        self._annotator.annotate_batch([sample], batch_size=8)
        if not sample.row.objects:
            categories = ", ".join(self._annotator.config.categories)
            raise PoseAdapterError(
                f"Nothing large enough was found. The detector looked for: {categories}. "
                "Name other categories, or lower the --threshold of `poseadapter layout detect`."
            )
        objects = [
            item.replace(
                caption=with_article(item.caption) if is_provisional(item, "caption") else item.caption,
                box=item.box and [round(value, 4) for value in item.box],
                meta=None,
            )
            for item in sample.row.objects
        ]
        return sample.row.replace(objects=objects, aspect=image.width / image.height, meta=None)

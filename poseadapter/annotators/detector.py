"""Object detection with Grounding DINO or any other transformers detector."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from PIL.Image import Image
from torchvision.ops import box_convert, nms
from transformers import AutoConfig, AutoModelForObjectDetection, AutoModelForZeroShotObjectDetection, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES

from poseadapter.annotators.interfaces import DEFAULT_DETECTOR, Detection
from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.devices import choose_device
from poseadapter.errors import PoseAdapterError

DUPLICATE_IOU = 0.7

# Synonyms of COCO class names in other datasets and detectors.
SYNONYMS = {
    "aeroplane": "airplane",
    "bike": "bicycle",
    "child": "person",
    "man": "person",
    "motorbike": "motorcycle",
    "mug": "cup",
    "pedestrian": "person",
    "sofa": "couch",
    "television": "tv",
    "tram": "train",
    "van": "car",
    "woman": "person",
}

# For one image: (Q, 4) normalised xyxy boxes, and their (Q, K) scores for its K labels.
ScoredBoxes = tuple[torch.Tensor, torch.Tensor]


class TransformersDetector(ABC):
    """Base class that implements batching, score thresholding, box clipping and non-maximum suppression."""

    default_threshold: float

    def __init__(self, name: str, model: Any, processor: Any, threshold: float | None = None) -> None:
        self.name, self.model, self.processor = name, model.eval(), processor
        self.threshold = self.default_threshold if threshold is None else threshold

    def check_labels(self, labels: Iterable[str]) -> None:
        """Raise if the model cannot detect one of `labels`: by default, if it has out-of-vocabulary words."""
        if unknown := sorted(label for label in set(labels) if self._has_unknown_word(label)):
            raise PoseAdapterError(
                f"{self.name} cannot read {', '.join(map(repr, unknown[:10]))}: its vocabulary lacks those words or "
                "characters. Give each object a category in plain English."
            )

    def _has_unknown_word(self, label: str) -> bool:
        """Return whether a word of `label` maps to the unknown token. Punctuation and emoji are ignored."""
        tokenizer = self.processor.tokenizer
        words = re.findall(r"[^\W_]+", label)
        tokens = tokenizer(" ".join(words) or label, add_special_tokens=False)["input_ids"]
        return tokenizer.unk_token_id in tokens

    @torch.inference_mode()
    def detect(self, images: Sequence[Image], labels: Sequence[Sequence[str]]) -> list[list[Detection]]:
        """Return the detections of each image's `labels`, by descending score. A box may repeat across labels."""
        self.check_labels(label for image_labels in labels for label in image_labels)
        # Padding shifts boxes slightly, so only images of equal size are batched: results are batch-independent.
        batches = defaultdict(list)
        for index, (image, image_labels) in enumerate(zip(images, labels, strict=True)):
            for group_index, group in enumerate(
                self._group_labels(list(dict.fromkeys(image_labels))) if image_labels else []
            ):
                batches[image.size, group_index].append((index, group))
        image_detections: list[list[Detection]] = [[] for _ in images]
        for batch in batches.values():
            results = self._score_boxes([images[index] for index, _ in batch], [group for _, group in batch])
            for (index, group), (boxes, scores) in zip(batch, results, strict=True):
                image_detections[index] += self._select_detections(
                    boxes.float().cpu().clamp(0, 1), scores.float().cpu(), group
                )
        return [sorted(detections, key=lambda detection: -detection.score) for detections in image_detections]

    def _group_labels(self, labels: list[str]) -> list[list[str]]:
        """Split `labels` into groups that each fit one forward pass."""
        return [labels]

    @abstractmethod
    def _score_boxes(self, images: list[Image], labels: list[list[str]]) -> list[ScoredBoxes]: ...

    def _select_detections(self, boxes: torch.Tensor, scores: torch.Tensor, labels: list[str]) -> list[Detection]:
        detections = []
        for label, label_scores in zip(labels, scores.T, strict=True):
            (query_indices,) = torch.where(label_scores > self.threshold)
            for query in query_indices[nms(boxes[query_indices], label_scores[query_indices], DUPLICATE_IOU)]:
                x0, y0, x1, y1 = (round(value, 5) for value in boxes[query].tolist())
                if x0 < x1 and y0 < y1:
                    detections.append(Detection(label, (x0, y0, x1, y1), label_scores[query].item()))
        return detections


class GroundingDetector(TransformersDetector):
    """Grounding DINO, with each query scored on the token span of each label.

    The default post-processing labels a box with all tokens above a threshold, which yields partial or merged labels.
    """

    default_threshold = 0.3

    def _group_labels(self, labels: list[str]) -> list[list[str]]:
        max_tokens = self.model.config.max_text_len - 2  # the start and end tokens
        groups: list[list[str]] = [[]]
        for label in labels:
            if groups[-1] and sum(map(self._count_tokens, [*groups[-1], label])) > max_tokens:
                groups.append([])
            groups[-1].append(label)
        return groups

    def _score_boxes(self, images: list[Image], labels: list[list[str]]) -> list[ScoredBoxes]:
        text = [[_normalize_phrase(label) for label in group] for group in labels]
        inputs = self.processor(images=images, text=text, padding=True, return_tensors="pt")
        outputs = self.model(**inputs.to(self.model.device))
        results = []
        for group, logits, boxes in zip(labels, outputs.logits, outputs.pred_boxes, strict=True):
            starts = list(accumulate(map(self._count_tokens, group), initial=1))
            spans = [logits[:, start : end - 1].amax(dim=1) for start, end in pairwise(starts)]
            results.append((box_convert(boxes, "cxcywh", "xyxy"), torch.stack(spans, dim=1).sigmoid()))
        return results

    def _count_tokens(self, label: str) -> int:
        """Return the token count of `label` in the prompt, including its separator."""
        return len(self.processor.tokenizer.tokenize(_normalize_phrase(label))) + 1


def _normalize_phrase(label: str) -> str:
    """Lowercase `label` and remove the characters that Grounding DINO treats as phrase separators."""
    return " ".join(re.sub(r"[.?]", " ", label).lower().split()) or "object"


class ZeroShotDetector(TransformersDetector):
    """OWL-ViT, OWLv2 and OmDet, which encode each label separately."""

    default_threshold = 0.2

    def _score_boxes(self, images: list[Image], labels: list[list[str]]) -> list[ScoredBoxes]:
        results = []
        # One image per forward pass: batching pads shorter label lists with empty labels, which yield detections.
        for image, group in zip(images, labels, strict=True):
            inputs = self.processor(images=[image], text=[group], truncation=True, return_tensors="pt")
            (result,) = self.processor.post_process_grounded_object_detection(
                self.model(**inputs.to(self.model.device)),
                threshold=self.threshold,
                target_sizes=[(image.height, image.width)],
            )
            results.append(_to_scored_boxes(result, image, list(range(len(group)))))
        return results


class ClosedSetDetector(TransformersDetector):
    """DETR and other detectors with a fixed class list. The label "a red truck" maps to the class "truck"."""

    default_threshold = 0.7

    def check_labels(self, labels: Iterable[str]) -> None:
        if unknown := sorted(label for label in set(labels) if self._find_class_index(label) is None):
            raise PoseAdapterError(
                f"{self.name} cannot find {', '.join(map(repr, unknown[:10]))}. Expected one of: "
                f"{', '.join(self._get_class_indices())}. Use those as categories, or an open-vocabulary detector, "
                f"such as {DEFAULT_DETECTOR}."
            )

    def _get_class_indices(self) -> dict[str, int]:
        names = {name.lower(): int(index) for index, name in self.model.config.id2label.items() if name != "N/A"}
        return dict(sorted(names.items()))

    def _find_class_index(self, label: str) -> int | None:
        """Return the index of the first class in `label`. The longest match wins: "hot dog" over "dog"."""
        classes = self._get_class_indices()
        classes |= {word: classes[name] for word, name in SYNONYMS.items() if name in classes and word not in classes}
        text = label.lower().replace("_", " ")
        matches = [
            (match.end(), match.start(), index)
            for name, index in classes.items()
            if (match := re.search(rf"\b{re.escape(name.replace('_', ' '))}\b", text))
        ]
        # "An orange bus" is a bus: a class name directly before another is a modifier.
        head_nouns = [entry for entry in matches if not any(start == entry[0] + 1 for _, start, _ in matches)]
        return min(head_nouns)[2] if head_nouns else None

    def _score_boxes(self, images: list[Image], labels: list[list[str]]) -> list[ScoredBoxes]:
        inputs = self.processor(images=images, return_tensors="pt")
        results = self.processor.post_process_object_detection(
            self.model(**inputs.to(self.model.device)),
            threshold=self.threshold,
            target_sizes=[(image.height, image.width) for image in images],
        )
        return [
            _to_scored_boxes(result, image, [self._find_class_index(label) for label in group])
            for result, image, group in zip(results, images, labels, strict=True)
        ]


def _to_scored_boxes(result: dict[str, torch.Tensor], image: Image, classes: Sequence[int | None]) -> ScoredBoxes:
    """Convert a post-processed `result` to normalised boxes with one score column for each of `classes`."""
    boxes, scores, labels = (result[key].cpu() for key in ("boxes", "scores", "labels"))
    return boxes / torch.tensor(image.size * 2), scores[:, None] * (labels[:, None] == torch.tensor(classes))


def load_detector(
    name: str = DEFAULT_DETECTOR, device: str | None = None, threshold: float | None = None
) -> TransformersDetector:
    """Load the detector `name`, a Hub id or a directory. The default `threshold` depends on the model type."""
    detector_class: type[TransformersDetector]
    with translate_load_errors("detector", name):
        model_type = AutoConfig.from_pretrained(name).model_type
        if model_type not in MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES:
            detector_class, auto_class = ClosedSetDetector, AutoModelForObjectDetection
        else:
            detector_class = GroundingDetector if model_type.endswith("grounding-dino") else ZeroShotDetector
            auto_class = AutoModelForZeroShotObjectDetection
        model, processor = auto_class.from_pretrained(name, dtype=torch.float32), AutoProcessor.from_pretrained(name)
    return detector_class(get_portable_name(name), model.to(choose_device(device)), processor, threshold)

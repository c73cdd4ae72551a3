"""Protocols for detectors, orientation estimators and captioners. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image

from poseadapter.layout.geometry import Angles, Box

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-base"
DEFAULT_ORIENTATION = "Viglong/Orient-Anything"
DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-8B-Instruct"


@dataclass(frozen=True)
class Detection:
    """A detected object. `label` is spelled as in the query; `box` is normalised to [0, 1]."""

    label: str
    box: Box
    score: float


@dataclass(frozen=True)
class Orientation:
    """Angles in degrees. `confidence` is the probability that the object has a defined front."""

    azimuth: float
    polar: float
    rotation: float
    confidence: float

    @property
    def angles(self) -> Angles:
        return (self.azimuth, self.polar, self.rotation)


class Detector(Protocol):
    """Detects objects by label."""

    name: str

    def detect(self, images: Sequence[Image], labels: Sequence[Sequence[str]]) -> list[list[Detection]]:
        """Return the detections of each image's `labels`, by descending score."""


class OrientationEstimator(Protocol):
    """Estimates the orientation of detected objects."""

    name: str

    def estimate(self, images: Sequence[Image], detections: Sequence[Sequence[Detection]]) -> list[list[Orientation]]:
        """Return one orientation for each of `detections`, in the same order."""


class Captioner(Protocol):
    """Answers questions about images in text."""

    name: str

    def answer_questions(self, images: Sequence[Image], questions: Sequence[str], max_tokens: int) -> list[str]:
        """Return one answer of at most `max_tokens` tokens for each pair of `images` and `questions`."""

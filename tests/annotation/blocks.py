"""Mock annotators for images of coloured blocks. As a script: SOURCE OUT LOG [KILL_AT_IMAGE_INDEX]."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from PIL import ImageColor

from poseadapter.annotators.crops import crop_image
from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.data.annotation.annotator import AnnotationConfig, Annotator
from poseadapter.data.annotation.job import annotate_dataset
from poseadapter.ranks import init_ranks

# colour: (category, azimuth, confidence)
BLOCK_LABELS = {
    "red": ("car", 90, 0.9),
    "blue": ("car", 270, 0.9),
    "lime": ("dog", 0, 0.2),
    "yellow": ("ball", 10, 0.9),
}


def get_centre_colour(image):
    centre = image.getpixel((image.width // 2, image.height // 2))
    return next((colour for colour in BLOCK_LABELS if ImageColor.getrgb(colour) == centre), None)


class BlockAnnotator:
    name = "blocks"

    def __init__(self):
        self.detected, self.estimated, self.questions = [], [], []

    def load_models(self, config, rows, device):
        return Annotator(config, self, self, self)

    def detect(self, images, labels):
        self.detected += [image.getpixel((0, 0))[0] for image in images]
        return [
            list(self.iter_detections(image, image_labels)) for image, image_labels in zip(images, labels, strict=True)
        ]

    def iter_detections(self, image, labels):
        for colour, (category, *_) in BLOCK_LABELS.items():
            ys, xs = np.nonzero((np.asarray(image) == ImageColor.getrgb(colour)).all(axis=2))
            if category in labels and len(xs):
                yield Detection(
                    category, (xs.min() / 100, ys.min() / 100, (xs.max() + 1) / 100, (ys.max() + 1) / 100), 0.9
                )

    def estimate(self, images, detections):
        pairs = zip(images, detections, strict=True)
        colours = [
            [get_centre_colour(crop_image(image, item.box)) for item in image_results] for image, image_results in pairs
        ]
        self.estimated += [colour for image_results in colours for colour in image_results]
        return [
            [Orientation(BLOCK_LABELS[colour][1], 10, -5, BLOCK_LABELS[colour][2]) for colour in image_results]
            for image_results in colours
        ]

    def answer_questions(self, images, questions, max_tokens):
        self.questions += questions
        return [
            "The image shows some blocks. They are nice."
            if image.size == (100, 100)
            else f"**{get_centre_colour(image)}**."
            for image in images
        ]


class LoggingAnnotator(BlockAnnotator):
    def detect(self, images, labels):
        indices = [image.getpixel((0, 0))[0] for image in images]
        if sys.argv[4:] and int(sys.argv[4]) in indices:
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(sys.argv[3]).open("a") as log:
            log.writelines(f"{os.environ.get('RANK', 0)} {index}\n" for index in indices)
        return super().detect(images, labels)


if __name__ == "__main__":
    with init_ranks() as ranks:
        source, output_directory = map(Path, sys.argv[1:3])
        annotate_dataset(
            source,
            output_directory,
            AnnotationConfig(categories=("car",)),
            batch_size=2,
            ranks=ranks,
            load_models=LoggingAnnotator().load_models,
        )

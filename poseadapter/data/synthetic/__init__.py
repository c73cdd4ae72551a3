"""Rendered scenes of shaded toys, with exact boxes and angles."""

from poseadapter.data.synthetic.scenes import random_layout
from poseadapter.data.synthetic.writer import write_dataset
from poseadapter.rendering.palette import (
    BACKGROUNDS,
    COLOURS,
    HELD_OUT,
    KINDS,
    STYLES,
    parse_caption,
)
from poseadapter.rendering.renderer import render

__all__ = [
    "BACKGROUNDS",
    "COLOURS",
    "HELD_OUT",
    "KINDS",
    "STYLES",
    "parse_caption",
    "random_layout",
    "render",
    "write_dataset",
]

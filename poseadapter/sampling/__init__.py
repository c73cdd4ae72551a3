"""Sampling for commands. Importing this does not import torch, so invalid input is rejected before a model loads.

- `settings`: per-image generation settings
- `batching`: generating many images
- `models`: model resolution, layout validation and loading
- `placement`: device placement and CPU offloading
- `records`: the PNG metadata from which an image can be reproduced
- `sources`: the local models and files that a record names by content
- `description`: the model and settings on which a resumable job depends
"""

from poseadapter.sampling.batching import generate_images
from poseadapter.sampling.models import ModelOptions, check_layout, load_pipeline, resolve_model_paths
from poseadapter.sampling.records import ImageRecord, create_record, read_job, read_record, save_image
from poseadapter.sampling.settings import Settings, draw, merge_settings, print_control_modes

__all__ = [
    "ImageRecord",
    "ModelOptions",
    "Settings",
    "check_layout",
    "create_record",
    "draw",
    "generate_images",
    "load_pipeline",
    "merge_settings",
    "print_control_modes",
    "read_job",
    "read_record",
    "resolve_model_paths",
    "save_image",
]

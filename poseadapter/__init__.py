"""Place and turn objects in generated images, with a caption, a box and three angles each."""

# Names load on first use, so that reading a layout or printing help never imports torch.
lazy from poseadapter.cli.train import train
lazy from poseadapter.errors import PoseAdapterError
lazy from poseadapter.evaluation.api import compare, evaluate
lazy from poseadapter.layout import Layout, LayoutError, LayoutObject
lazy from poseadapter.model import PoseAdapterModel
lazy from poseadapter.pipeline import PoseAdapterPipeline, apply_layout

__all__ = [
    "Layout",
    "LayoutError",
    "LayoutObject",
    "PoseAdapterError",
    "PoseAdapterModel",
    "PoseAdapterPipeline",
    "apply_layout",
    "compare",
    "evaluate",
    "train",
]

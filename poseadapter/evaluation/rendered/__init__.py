"""The training-free evaluator of rendered scenes, which detects toys by render-and-compare."""

from poseadapter.evaluation.rendered.evaluator import ToyJudge, find_toy_in_box, fit_scene
from poseadapter.evaluation.rendered.fitting import Toy

__all__ = ["Toy", "ToyJudge", "find_toy_in_box", "fit_scene"]

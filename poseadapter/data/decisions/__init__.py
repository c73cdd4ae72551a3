"""Review decisions. They identify their image and object by id, so they remain valid after a dataset is rebuilt."""

from poseadapter.data.decisions.apply import apply_decisions_to_objects, apply_decisions_to_row
from poseadapter.data.decisions.decision import Decision
from poseadapter.data.decisions.matching import SAME_OBJECT_IOU
from poseadapter.data.decisions.store import DecisionStore, find_decision_files, set_decision_file

__all__ = [
    "SAME_OBJECT_IOU",
    "Decision",
    "DecisionStore",
    "apply_decisions_to_objects",
    "apply_decisions_to_row",
    "find_decision_files",
    "set_decision_file",
]

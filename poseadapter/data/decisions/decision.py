"""The records of a decisions file."""

import uuid
from functools import partial
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from poseadapter.data.identity import FULL_IMAGE_BOX, reframe_box
from poseadapter.layout.geometry import Box, compute_box_area, intersect_boxes
from poseadapter.migrations.review_decisions import upgrade_decision_record

MIN_VISIBLE_FRACTION = 0.5  # a crop contains an object if it shows more than this fraction of its box

Label = Literal["box", "angles", "caption"]
Verdict = Literal["accept", "reject"]


def generate_id() -> str:
    """Generate a random id for a decision or a revision."""
    return uuid.uuid4().hex[:16]


class Decision(BaseModel, frozen=True):
    """A review decision on one object. A later revision with the same `id` supersedes it."""

    version: Literal[1, 2] = 2
    id: str = Field(default_factory=generate_id)
    revision: str = Field(default_factory=generate_id)
    time: float = 0  # orders the records of several files
    dataset: str | None = None  # the reviewed dataset, relative to the decisions file's directory

    # The image
    picture: str  # the SHA-256 of the file that was shown
    size: int  # the file size in bytes, which excludes most files without hashing them
    image: str | None = None  # with `name` and `window`, the row's `ImageIdentity`
    name: str | None = None
    window: Box = FULL_IMAGE_BOX
    thumbnail: str | None = None  # recognises the image after it is retouched
    duplicated: bool = False  # another row has the same image, so the name must agree too

    # The object
    object: str | None = None
    category: str | None
    box: Box | None  # the original box, before any crop or correction
    seen: dict[Label, Any] = {}  # its labels in the dataset's file, when this revision was made
    made_by: dict[str, Any] = {}  # the origin of each of those labels
    others: list[tuple[str | None, Box | None]] = []  # the category and box of each other object
    source_id: Any = None  # format 1 had this in place of `object`
    added: bool = False

    verdict: Verdict | None = None  # in format 1, None withdraws the decision
    labels: dict[Label, Any] = {}

    # Set when the decision is looked up for a row, and never saved
    is_other_crop: bool = Field(False, exclude=True)
    is_from_source_dataset: bool = Field(False, exclude=True)
    is_from_own_dataset: bool = Field(False, exclude=True)  # made on the source dataset or on an output
    is_row_unedited: bool = Field(False, exclude=True)  # the row is known to have no manual edit
    previous_labels: list[dict[Label, Any]] = Field([], exclude=True)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Parse `record`, which may be in any format version."""
        return cls.model_validate(upgrade_decision_record(record))

    @property
    def final_box(self) -> Box | None:
        """The corrected box, or else the original box."""
        return self.labels.get("box") or self.box

    @property
    def is_visible(self) -> bool:
        """Whether more than `MIN_VISIBLE_FRACTION` of the object's box is inside the looked-up row's window."""
        box = self.final_box if self.added else self.box
        return not box or compute_box_area(
            intersect_boxes(box, FULL_IMAGE_BOX)
        ) > MIN_VISIBLE_FRACTION * compute_box_area(box)

    def to_window(self, window: Box) -> Self:
        """Return the decision with its boxes and its window converted to fractions of the crop `window`."""
        if window == self.window:
            return self

        reframe = partial(reframe_box, window=self.window, new_window=window)
        labels = {label: reframe(value) if label == "box" else value for label, value in self.labels.items()}
        others = [(category, reframe(box)) for category, box in self.others]
        changes = {"box": reframe(self.box), "window": reframe(FULL_IMAGE_BOX), "labels": labels, "others": others}
        return self.model_copy(update=changes | {"is_other_crop": True})


class UndoRecord(BaseModel, frozen=True):
    """A record that reverts the revision `undo`."""

    version: Literal[2] = 2
    undo: str
    time: float = 0

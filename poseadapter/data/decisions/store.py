"""Locate a dataset's decisions files, and look up the decisions on an image."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Self

from PIL import Image
from pydantic import ValidationError

from poseadapter.data.decisions.apply import apply_decisions_to_row, describe_unapplied
from poseadapter.data.decisions.decision import Decision, UndoRecord
from poseadapter.data.decisions.matching import SAME_BOX_IOU
from poseadapter.data.identity import (
    FULL_IMAGE_BOX,
    ID_LENGTH,
    get_image_identity,
    get_original_labels,
    with_object_ids,
)
from poseadapter.data.row_digests import RowDigests, is_row_as_built, read_digest_record
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import write_atomic
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import open_image
from poseadapter.io.journal import append_records, read_records
from poseadapter.io.output_directory import read_job_record
from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_box_iou
from poseadapter.migrations.review_decisions import list_split_decision_files

DEFAULT_NAME = "review.jsonl"
SPLIT_KIND = "dataset split"
_LINK_NAME = ".poseadapter.decisions"
# A retouched image has at most 6 of its thumbnail's 64 cells changed by more than 3 levels of 255.
_THUMBNAIL_SIZE, _MAX_CHANGED_CELLS, _CELL_CHANGE_THRESHOLD = (8, 8), 6, 3


def find_decision_files(dataset: Path) -> list[Path]:
    """Return the decisions files of `dataset`. New decisions are appended to the last.

    This is the file last passed to `set_decision_file`, or else `review.jsonl` in the parent directory.
    """
    dataset = dataset.resolve()
    if (link_path := dataset / _LINK_NAME).is_file() and (
        linked_path := dataset / os.fsdecode(link_path.read_bytes())
    ).parent.is_dir():
        return [linked_path.resolve()]
    if read_job_record(dataset.parent).get("kind") == SPLIT_KIND:
        return [*list_split_decision_files(dataset.parent), dataset.parent.parent / DEFAULT_NAME]
    return [dataset.parent / DEFAULT_NAME]


def set_decision_file(dataset: Path, file: Path | None) -> None:
    """Record `file` as the decisions file of `dataset`, so that every command that reads the dataset applies it."""
    if file and [file.resolve()] != find_decision_files(dataset):
        write_atomic(dataset / _LINK_NAME, os.fsencode(os.path.relpath(file.resolve(), dataset.resolve())))


def compute_thumbnail(image_path: Path) -> str:
    """Return the mean colour of each cell of an 8 x 8 grid over the image, in hexadecimal."""
    return open_image(image_path).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX).tobytes().hex()


class DecisionStore:
    """An index of the decisions in `files`, for rows read from `source` and written to `output_directories`."""

    def __init__(
        self, files: Iterable[Path], source: Path | None = None, output_directories: Iterable[Path] = ()
    ) -> None:
        self.files = list(reversed(dict.fromkeys(reversed([file.resolve() for file in files]))))
        self._source = source and source.resolve()
        self._datasets = {self._source, *(directory.resolve() for directory in output_directories)}
        self._history: defaultdict[str, list[Decision]] = defaultdict(list)
        self._revisions: dict[str, tuple[int, Decision, Path | None]] = {}  # (sequence number, decision, dataset)
        self._undone: set[str] = set()
        self._ids_by_image: defaultdict[tuple[str | None, str | None], set[str]] = defaultdict(
            set
        )  # by image, name or both
        self._file_sizes: set[int] = set()
        self.found_ids: set[str] = set()  # the decisions whose image has been passed to `apply_to_row`
        for entry, dataset in heapq.merge(*map(_read_decision_file, self.files), key=lambda pair: pair[0].time):
            self._index_record(entry, dataset)

    @classmethod
    def from_dataset(cls, dataset: Path) -> Self:
        """Load the decisions that apply to the rows of `dataset`."""
        return cls(find_decision_files(dataset), dataset)

    @classmethod
    def from_build_paths(
        cls, output_directories: Iterable[Path], source: Path | None = None, file: Path | None = None
    ) -> Self:
        """Load the decisions in `file`, or else those of `source` and `output_directories`."""
        if file and not file.is_file():
            raise PoseAdapterError(f"{file} is missing. Give a file that `poseadapter dataset review` wrote.")
        output_directories = list(output_directories)
        default_files = [
            path
            for dataset in ([source] if source else []) + output_directories
            for path in find_decision_files(dataset)
        ]
        return cls([file] if file else default_files, source, output_directories)

    def __len__(self) -> int:
        return sum(bool(history and history[-1].verdict) for history in self._history.values())

    def apply_to_row(self, row: Layout, image_path: Path, unapplied: list[str] | None = None) -> Layout:
        """Return `row` with the decisions on its image applied. Describe those that do not match in `unapplied`."""
        decisions = self.find_decisions(row, image_path, unapplied)
        self.found_ids.update(
            decision.id for decision in decisions if decision.is_visible or not decision.is_other_crop
        )
        return apply_decisions_to_row(row, decisions, unapplied)

    def has_added_object(self, row: Layout, image_path: Path) -> bool:
        """Return whether an accepted object that was added in review is visible in `row`."""
        decisions = self.find_decisions(row, image_path)
        return any(decision.added and decision.verdict == "accept" and decision.is_visible for decision in decisions)

    def list_accepted(self, dataset: Path) -> list[Decision]:
        """Return the active decisions that accept an object, and were made on `dataset`."""
        dataset, latest = dataset.resolve(), (history[-1] for history in self._history.values() if history)
        return [
            decision
            for decision in latest
            if decision.verdict == "accept" and self._revisions[decision.revision][2] == dataset
        ]

    @cached_property
    def source_digests(self) -> RowDigests:
        """The digests of the source dataset's rows as last built. A user-made dataset has none."""
        return read_digest_record(self._source).get("rows", {}) if self._source else {}

    def find_decisions(self, row: Layout, image_path: Path, unapplied: list[str] | None = None) -> list[Decision]:
        """Return the decisions on the image of `row`, oldest first, with boxes converted to the row's window."""
        if not self._history:
            return []
        identity, image_digest = get_image_identity(row), None
        with suppress(OSError):
            image_digest = hash_file(image_path)[:ID_LENGTH] if image_path.stat().st_size in self._file_sizes else None

        def list_active(key: str | None, name: str | None) -> list[Decision]:
            histories = (self._history[decision_id] for decision_id in self._ids_by_image.get((key, name), ()))
            return [history[-1] for history in histories if history and history[-1].verdict]

        matches: dict[str, Decision] = {}
        for key in filter(None, (image_digest, identity.id)):
            for decision in list_active(key, None) + list_active(key, identity.name):
                is_same_file = decision.picture[:ID_LENGTH] == image_digest and decision.window == FULL_IMAGE_BOX
                matches[decision.id] = decision if is_same_file else decision.to_window(identity.window)
        get_thumbnail = cache(lambda: compute_thumbnail(image_path))
        for decision in list_active(None, identity.name):
            if decision.id in matches:
                continue
            if _is_retouched(decision := decision.to_window(identity.window), row, get_thumbnail):
                matches[decision.id] = decision
            elif unapplied is not None and self._revisions[decision.revision][2] in self._datasets - {None}:
                unapplied.append(describe_unapplied(row.file_name, decision, "was made on another image of this name"))
                self.found_ids.add(decision.id)
        # Without a source dataset, a reader has just created the row.
        is_row_unedited = bool(matches) and (self._source is None or is_row_as_built(row, self.source_digests))
        return [
            self._with_lookup_context(match, is_row_unedited)
            for match in sorted(matches.values(), key=lambda match: self._revisions[match.revision][0])
        ]

    def append_decision(self, decision: Decision) -> None:
        """Append `decision`, a revision made on the source dataset, to the last file."""
        relative_path = self._source and Path(os.path.relpath(self._source, self.files[-1].parent)).as_posix()
        decision = decision.model_copy(update={"time": time.time(), "dataset": relative_path})
        append_records(self.files[-1], [decision.model_dump()])
        self._index_record(decision, self._source)

    def get_revision(self, revision: str) -> Decision | None:
        """Return the decision with the id `revision`, even if it was superseded or undone."""
        return self._revisions[revision][1] if revision in self._revisions else None

    def undo_revision(self, decision: Decision) -> None:
        """Revert the revision `decision`, which reactivates the previous one. This is idempotent."""
        if decision.revision in self._undone:
            return
        if self._history[decision.id][-1].revision != decision.revision:
            raise PoseAdapterError("That object has been decided again since. Undo the later step first.")
        undo = UndoRecord(undo=decision.revision, time=time.time())
        append_records(self.files[-1], [undo.model_dump()])
        self._index_record(undo, None)

    def _index_record(self, entry: Decision | UndoRecord, dataset: Path | None) -> None:
        if isinstance(entry, UndoRecord):
            self._undone.add(entry.undo)
            if undone := self.get_revision(entry.undo):
                self._history[undone.id] = [
                    decision for decision in self._history[undone.id] if decision.revision != entry.undo
                ]
            return
        self._history[entry.id].append(entry)
        self._revisions[entry.revision] = len(self._revisions), entry, dataset
        keys = [entry.image]
        if entry.window == FULL_IMAGE_BOX:  # different crops of a uniform region can have the same bytes
            self._file_sizes.add(entry.size)
            keys.append(entry.picture[:ID_LENGTH])
        for key in filter(None, keys):
            self._ids_by_image[key, entry.name if entry.duplicated else None].add(entry.id)
        if entry.name:
            self._ids_by_image[None, entry.name].add(entry.id)

    def _with_lookup_context(self, decision: Decision, is_row_unedited: bool) -> Decision:
        dataset = self._revisions[decision.revision][2]
        context = {
            "is_from_source_dataset": dataset is not None and dataset == self._source,
            "is_from_own_dataset": dataset is not None and dataset in self._datasets,
            "is_row_unedited": is_row_unedited,
            "previous_labels": [revision.labels for revision in self._history[decision.id][:-1]],
        }
        return decision.model_copy(update=context)


def _read_decision_file(file: Path) -> Iterator[tuple[Decision | UndoRecord, Path | None]]:
    """Yield each record of `file`, with the path of the dataset on which it was made."""
    resolve_dataset = cache(lambda dataset: dataset and (file.parent / dataset).resolve())
    for number, record in enumerate(read_records(file), start=1):
        try:
            entry = UndoRecord.model_validate(record) if "undo" in record else Decision.from_record(record)
        except ValidationError:
            raise PoseAdapterError(
                f"{file}, record {number} is not a review decision that this release can read. "
                "Name another file with --decisions."
            ) from None
        yield entry, resolve_dataset(record.get("dataset"))


def _is_retouched(decision: Decision, row: Layout, get_thumbnail: Callable[[], str]) -> bool:
    """Return whether a different file of the same name is the same image, by an identical box or the thumbnail."""
    boxes = [(decision.category, None if decision.added else decision.box), *decision.others]
    for (original_category, original_box), (category, box) in product(
        get_original_labels(with_object_ids(row)).values(), boxes
    ):
        if (
            original_box
            and box
            and original_box != FULL_IMAGE_BOX
            and original_category == category
            and compute_box_iou(original_box, box) >= SAME_BOX_IOU
        ):
            return True
    # Rendered scenes share their backgrounds, and a small toy changes few cells.
    if decision.thumbnail and not decision.is_other_crop and row.meta.get("source") != "synthetic":
        with suppress(PoseAdapterError):
            differences = [
                abs(a - b)
                for a, b in zip(bytes.fromhex(decision.thumbnail), bytes.fromhex(get_thumbnail()), strict=True)
            ]
            changed_cell_count = sum(
                max(differences[cell : cell + 3]) > _CELL_CHANGE_THRESHOLD for cell in range(0, len(differences), 3)
            )
            return changed_cell_count <= _MAX_CHANGED_CELLS
    return False

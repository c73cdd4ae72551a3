"""Review a dataset. Each decision identifies its image and object by id, and is saved immediately."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from poseadapter.data.annotation.labels import LABELS, is_provisional
from poseadapter.data.curation import get_meta_dict, get_review_record
from poseadapter.data.dataset import Dataset, get_metadata_path, iter_stored_rows
from poseadapter.data.decisions import Decision, DecisionStore, apply_decisions_to_objects, apply_decisions_to_row
from poseadapter.data.decisions.apply import REVIEW_ORIGIN
from poseadapter.data.decisions.decision import Label, Verdict, generate_id
from poseadapter.data.decisions.store import compute_thumbnail, find_decision_files, set_decision_file
from poseadapter.data.identity import get_image_identity, get_object_id, get_original_labels, list_all_objects, with_ids
from poseadapter.data.row_digests import is_row_as_built
from poseadapter.data.row_edits import rewrite_rows
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import write_unique_file
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.output_directory import lock_directory
from poseadapter.layout import Layout, LayoutError, LayoutObject
from poseadapter.layout.geometry import Box

logger = logging.getLogger(__name__)

DEFAULT_BOX: Box = (0.35, 0.35, 0.65, 0.65)


class DatasetReview:
    """A review session on the dataset at `root`. Decisions go to `file`, or to the dataset's decisions file."""

    def __init__(self, root: Path, file: Path | None = None) -> None:
        problems: list[str] = []
        self.dataset = Dataset(root, list(iter_stored_rows(root, problems, _validate_rejected_objects)), problems)
        if not self.dataset.rows:
            raise PoseAdapterError("\n".join([f"{root} has no valid rows to review.", *problems[:10]]))
        self.decisions = DecisionStore([file] if file else find_decision_files(root), root)
        self._file, self.decisions_path = file, self.decisions.files[-1]
        self._revision_targets: dict[str, tuple[int, str]] = {}  # revision id -> (row index, object id)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def decision_count(self) -> int:
        """The number of active decisions in the file."""
        return len(self.decisions)

    def get_image_path(self, index: int) -> Path:
        """Return the image path of row `index`."""
        return self.dataset.get_image_path(self._get_stored_row(index))

    def get_row(self, index: int) -> Layout:
        """Return row `index` with its decisions applied."""
        return apply_decisions_to_row(self._get_stored_row(index), self._find_decisions(index))

    def get_objects(self, index: int) -> list[LayoutObject]:
        """Return the objects of row `index` with ids and decisions applied, including rejected and added ones."""
        return apply_decisions_to_objects(self._get_stored_row(index), self._find_decisions(index))[0]

    def list_unapplied(self, index: int) -> list[str]:
        """Describe the decisions on row `index` that match no object, or several."""
        messages: list[str] = []
        self.decisions.apply_to_row(self._get_stored_row(index), self.get_image_path(index), messages)
        return messages

    def get_image_key(self, index: int) -> str:
        """Return a key for the image of row `index` that is independent of the row order."""
        row = self._get_row_with_ids(index)
        occurrence = self._indices_by_name[_hash_file_name(row)].index(index)
        return f"{_hash_file_name(row)}-{hash_json([get_image_identity(row), occurrence])[:12]}"

    def find_row_index(self, key: str) -> int:
        """Return the index of the row whose `get_image_key` is `key`."""
        for index in self._indices_by_name.get(key.partition("-")[0], ()):
            if self.get_image_key(index) == key:
                return index
        raise PoseAdapterError("That image is not in this dataset. Reload the page.")

    def decide_object(
        self, key: str, object_id: str, verdict: Verdict = "accept", changes: Mapping[Label, Any] | None = None
    ) -> str:
        """Accept or reject an object, and return the revision id. `changes` holds corrected labels."""
        index = self.find_row_index(key)
        if (item := _find_object(self.get_objects(index), object_id)) is None:
            raise PoseAdapterError("That object is not in this image. Reload the page.")
        stored = _find_object(list_all_objects(self._get_row_with_ids(index)), object_id)
        # A manually copied object has the review record of its original, whose decision must not be reused.
        decision_id, other_ids = (
            get_review_record(item).get("id"),
            set(map(get_object_id, self.get_objects(index))) - {object_id},
        )
        previous = next(
            (
                decision
                for decision in self._find_decisions(index)
                if decision.id == decision_id and decision.object not in other_ids
            ),
            None,
        )
        _, original_box = get_original_labels(self._get_stored_row(index)).get(object_id, (None, None))
        # Accepting confirms the displayed labels, so they override different labels from a rebuild.
        confirmed_labels = [name for name in LABELS if getattr(item, name) and not is_provisional(item, name)]
        label_names = [*(previous.labels if previous else ()), *(confirmed_labels if verdict == "accept" else ())]
        origins = get_meta_dict(stored.meta, "made_by") if stored else {}
        if (digests := self.decisions.source_digests) and not is_row_as_built(self._get_stored_row(index), digests):
            # A rebuild restores the labels from before the manual edit, which must not count as a later edit.
            origins = dict.fromkeys(LABELS, REVIEW_ORIGIN)
        return self._save_decision(
            index,
            id=previous.id if previous else generate_id(),
            object=object_id,
            category=item.category,
            box=previous.box if previous and previous.object in (None, object_id) else original_box or item.box,
            seen={name: getattr(stored, name) for name in LABELS} if stored else {},
            made_by=origins,
            added=bool(get_review_record(item).get("added")),
            verdict=verdict,
            labels={**{name: getattr(item, name) for name in label_names}, **(changes or {})},
        )

    def add_object(self, key: str, category: str, box: Box = DEFAULT_BOX) -> tuple[str, str]:
        """Add an object to the image `key`. Return the object id and the revision id."""
        item, object_id = LayoutObject.parse({"caption": category, "box": box}, "The new object"), generate_id()
        fields = {"object": object_id, "category": item.caption, "box": item.box}
        return object_id, self._save_decision(self.find_row_index(key), **fields, added=True, verdict="accept")

    def undo_revision(self, revision: str) -> tuple[int, str]:
        """Undo `revision`, which must be from this session. Return its row index and object id."""
        decision = self.decisions.get_revision(revision)
        if decision is None or revision not in self._revision_targets:
            raise PoseAdapterError("That step belongs to an earlier review. Decide on the object again instead.")
        self.decisions.undo_revision(decision)
        return self._revision_targets[revision]

    def count_verdicts(self) -> Counter[str | None]:
        """Count the dataset's objects by verdict. Undecided objects are counted under None."""
        rows = map(self.get_row, range(len(self)))
        return Counter(get_review_record(item).get("verdict") for row in rows for item in list_all_objects(row))

    def _save_decision(self, index: int, **fields: Any) -> str:
        row, path = self._get_row_with_ids(index), self.get_image_path(index)
        identity = get_image_identity(row)
        # An object without an original box may have received one since.
        current_boxes = {get_object_id(item): item.box for item in list_all_objects(row)}
        image_fields: dict[str, Any] = {"image": identity.id, "name": identity.name, "window": identity.window}
        image_fields |= {"thumbnail": compute_thumbnail(path), "picture": hash_file(path), "size": path.stat().st_size}
        image_fields |= {"duplicated": self._is_duplicated(index)}
        neighbours = [
            (category, box or current_boxes.get(key))
            for key, (category, box) in get_original_labels(row).items()
            if key != fields["object"]
        ]
        decision = Decision.model_validate_json(Decision(**image_fields, **fields, others=neighbours).model_dump_json())
        other_decisions = [other for other in self._find_decisions(index) if other.id != decision.id]
        apply_decisions_to_row(row, [*other_decisions, decision])  # raises for an invalid layout, before it is saved
        set_decision_file(self.dataset.root, self._file)
        self.decisions.append_decision(decision)
        self._revision_targets[decision.revision] = index, fields["object"]
        return decision.revision

    def _get_stored_row(self, index: int) -> Layout:
        if not 0 <= index < len(self):
            raise PoseAdapterError(f"The dataset has images 1 to {len(self):,}, got {index + 1:,}.")
        return self.dataset.rows[index]

    def _get_row_with_ids(self, index: int) -> Layout:
        """Return row `index`, assigning ids on first use if it has none, as in a format 1 dataset."""
        self.dataset.rows[index] = with_ids(self._get_stored_row(index), self.get_image_path(index))
        return self.dataset.rows[index]

    def _find_decisions(self, index: int) -> list[Decision]:
        return self.decisions.find_decisions(self._get_stored_row(index), self.get_image_path(index))

    def _is_duplicated(self, index: int) -> bool:
        """Return whether a row with a different name has the same image as row `index`."""
        identity, same_size_indices = (
            get_image_identity(self._get_row_with_ids(index)),
            self._indices_by_file_size[self.get_image_path(index).stat().st_size],
        )
        others = (get_image_identity(self._get_row_with_ids(other)) for other in same_size_indices)
        return any(other.id == identity.id and other.name != identity.name for other in others)

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, row in enumerate(self.dataset.rows):
            indices[_hash_file_name(row)].append(index)
        return indices

    @cached_property
    def _indices_by_file_size(self) -> dict[int, list[int]]:
        indices = defaultdict(list)
        for index, path in enumerate(map(self.dataset.get_image_path, self.dataset.rows)):
            if path.is_file():
                indices[path.stat().st_size].append(index)
        return indices


@contextmanager
def open_review(root: Path, file: Path | None = None) -> Iterator[DatasetReview]:
    """Lock the dataset at `root` for review, and write the decisions into its rows on exit."""
    review = DatasetReview(root, file)
    with lock_directory(root):
        if file and review.decisions.files != find_decision_files(root):
            _persist_decisions(
                root, DecisionStore.from_dataset(root)
            )  # persist an interrupted review before switching files
            review = DatasetReview(root, file)
        yield review
        if review.decision_count:
            set_decision_file(root, file)
        _persist_decisions(root, review.decisions)


def _persist_decisions(root: Path, decisions: DecisionStore) -> None:
    unapplied: list[str] = []

    @cache
    def back_up_rows() -> None:
        backup_path = write_unique_file(root, "edited-rows", ".bak", get_metadata_path(root).read_bytes())
        logger.warning(
            f"Decisions that were made on another dataset change labels here. The old rows are in {backup_path}."
        )

    def update_row(row: Layout) -> Layout:
        row_decisions = decisions.find_decisions(row, image_path := root / str(row.file_name), unapplied)
        if (updated := apply_decisions_to_row(row, row_decisions, unapplied)) is row:
            return row
        if not all(decision.is_from_source_dataset for decision in row_decisions) and not _collect_labels(
            row
        ) <= _collect_labels(updated):
            back_up_rows()  # the reviewer did not see the replaced labels, which may be manual edits
        return with_ids(updated, image_path)

    rewrite_rows(root, update_row)  # rereads the file, which may have been edited during the review
    for problem in unapplied:
        logger.warning(problem)


def _validate_rejected_objects(row: Layout) -> Layout:
    try:
        list_all_objects(row)
    except LayoutError as error:
        raise LayoutError(f'{row.file_name}, "rejected" in "meta"', error.problems) from None
    return row


def _collect_labels(row: Layout) -> set[tuple[Any, ...]]:
    return {(item.caption, item.box, item.angles) for item in list_all_objects(row)}


def _hash_file_name(row: Layout) -> str:
    return hash_json(row.file_name)[:12]


def _find_object(objects: list[LayoutObject], object_id: str) -> LayoutObject | None:
    return next((item for item in objects if get_object_id(item) == object_id), None)

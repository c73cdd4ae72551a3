"""Steps shared by the commands that write a dataset: directory locking, review decisions and build statistics."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from poseadapter.data.dataset import METADATA_NAME
from poseadapter.data.decisions import DecisionStore, set_decision_file
from poseadapter.data.decisions.apply import describe_unapplied
from poseadapter.data.identity import with_ids
from poseadapter.data.row_edits import RowEdits
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout

REPORT_NAME = "build.json"
BROKEN_IMAGE = "images skipped: missing or broken"
UNAPPLIED = "review decisions not applied"
# Reader inputs that a rerun must not change. All other inputs describe the contents of the source.
_READER_SETTINGS = ("categories", "crops", "frames", "max_side")
_MAX_LISTED_PROBLEMS = 10


@dataclass
class DatasetBuildStats:
    """Counts of what a command wrote and skipped. `problems` maps a skip reason to its error messages."""

    sources: Sequence[Path] = ()
    row_count: int = 0
    object_count: int = 0
    oriented_count: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    problems: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def record_errors(self, reason: str) -> Iterator[None]:
        """Suppress a `PoseAdapterError` raised in the block, and record its message under `reason`."""
        try:
            yield
        except PoseAdapterError as error:
            self.problems[reason].append(str(error))

    def count_row(self, row: Layout) -> Layout:
        """Add `row` and its objects to the counts, and return it."""
        self.row_count += 1
        self.object_count += len(row.objects)
        self.oriented_count += sum(item.azimuth is not None for item in row.objects)
        return row

    def count_by_reason(self) -> dict[str, int]:
        """Return `counts` and the number of `problems`, sorted by reason."""
        return dict(
            sorted(
                (
                    self.counts + Counter({key: len(reason_messages) for key, reason_messages in self.problems.items()})
                ).items()
            )
        )

    def list_portable_problems(self) -> list[str]:
        """Return all error messages with paths relative to `sources`, so that they can be shared."""
        messages = [message for reason_messages in self.problems.values() for message in reason_messages]
        for source in sorted(self.sources, key=lambda path: -len(path.parts)):
            if source.parts:
                messages = [message.replace(f"{source}{os.sep}", "") for message in messages]
        return messages

    def format_summary(self) -> str:
        """Format the problems, counts and notes as lines of text."""
        lines = []
        for reason_messages in self.problems.values():
            lines += reason_messages[:_MAX_LISTED_PROBLEMS] + [
                f"... and {len(reason_messages) - _MAX_LISTED_PROBLEMS:,} more like these."
            ] * (len(reason_messages) > _MAX_LISTED_PROBLEMS)
        lines += [f"{count:>9,}  {reason}" for reason, count in self.count_by_reason().items()]
        return "\n".join(lines + self.notes)


def track_progress[T](items: Iterable[T], unit: str) -> Iterable[T]:
    """Wrap `items` in a progress bar, which is shown only on a terminal."""
    return tqdm(items, unit=f" {unit}", disable=None, leave=False)


def build_dataset(
    output_directory: Path,
    kind: str,
    inputs: Mapping[str, Any],
    iter_rows: Callable[[DecisionStore], Iterable[Layout]],
    stats: DatasetBuildStats,
    decisions: Path | None = None,
    sources: Sequence[Path] = (),
) -> DatasetBuildStats:
    """Lock `output_directory` and write the rows of `iter_rows`, with ids assigned and review decisions applied.

    `iter_rows` writes each image into `output_directory`. It receives the decisions, since an unlabelled image is
    needed if an object was added to it in review. A rerun accepts changed files in the same `sources`, which default to
    the first of `stats.sources`. It deletes no image, since the source may lack it by then.
    """
    decision_store = DecisionStore.from_build_paths([output_directory], file=decisions)

    def iter_prepared_rows() -> Iterator[Layout]:
        for row in iter_rows(decision_store):
            image_path = output_directory / str(row.file_name)
            yield decision_store.apply_to_row(with_ids(row, image_path), image_path, stats.problems[UNAPPLIED])

    content_keys = [key for key in inputs if key not in _READER_SETTINGS]
    with lock_output_directory(
        output_directory, f"dataset {kind}", inputs, may_change=content_keys, sources=sources or stats.sources[:1]
    ):
        save_dataset(output_directory, iter_prepared_rows(), stats, [decision_store], decisions)
    return stats


def read_row_edits(directory: Path) -> RowEdits:
    """Return the manual edits to the rows of the dataset in `directory`."""
    report_path = directory / REPORT_NAME
    return RowEdits(directory, read_json(report_path).get("metadata") if report_path.exists() else None)


def save_dataset(
    directory: Path,
    rows: Iterable[Layout],
    stats: DatasetBuildStats,
    stores: Sequence[DecisionStore],
    decisions: Path | None = None,
) -> set[str]:
    """Write `rows` and `stats`, and return the rows' file names. Manually edited rows are preserved.

    `rows` must have ids. `stores` are those in which the source's rows are looked up, and `decisions` is the file
    passed as `--decisions`, if any. An empty result raises an error that lists the reasons.
    """
    edits, file_names = read_row_edits(directory), set()

    def iter_lines() -> Iterator[bytes]:
        for row, line in edits.merge_rows(rows):
            file_names.add(str(stats.count_row(row).file_name))
            yield line
        if not file_names:
            raise PoseAdapterError(f"No image is left for {directory}.\n{stats.format_summary()}".rstrip())

    edits.write_lines(iter_lines())
    stats.notes += edits.notes
    for name, added_rows in edits.added_rows.items():
        stores[0].apply_to_row(added_rows[0], directory / name)
    stats.problems[UNAPPLIED] += [
        describe_unapplied(decision.name, decision, "is about an image that is no longer in the dataset")
        for decision in stores[0].list_accepted(directory)
        if not any(decision.id in store.found_ids for store in stores)
    ]
    set_decision_file(directory, decisions)
    report = {"version": 1, "metadata": hash_file(directory / METADATA_NAME), "counts": stats.count_by_reason()}
    report |= {"problems": stats.list_portable_problems()}
    write_output(directory / REPORT_NAME, json.dumps(report, indent=1) + "\n", "backup")
    return file_names

"""Rewrite a dataset's rows while preserving manual edits, additions and deletions."""

import glob
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from poseadapter.data.dataset import (
    METADATA_NAME,
    iter_lines,
    iter_stored_rows,
    parse_row,
    serialize_row,
    serialize_row_dict,
)
from poseadapter.data.row_digests import (
    PENDING_DIGESTS_NAME,
    ROW_DIGESTS_NAME,
    RowDigests,
    hash_row,
    hash_row_dict,
    read_digest_record,
)
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import create_temporary_path, write_atomic, write_unique_file
from poseadapter.io.fingerprints import hash_file
from poseadapter.layout import Layout, LayoutError


class RowEdits:
    """The manual edits to a dataset's rows. `built_file_digest` is the digest of `metadata.jsonl` when last built."""

    def __init__(self, directory: Path, built_file_digest: str | None) -> None:
        self.directory, self.notes = directory, list[str]()
        self._edited_rows: dict[str, list[Layout]] = {}  # an empty list means that the rows were deleted
        self._current_digests: RowDigests = defaultdict(list)
        metadata_path = directory / METADATA_NAME
        self._is_file_modified = metadata_path.exists() and hash_file(metadata_path) != built_file_digest
        record = read_digest_record(directory) if metadata_path.exists() else {}
        self._previous_digests: RowDigests = record.get("rows", {})
        if self._previous_digests and (self._is_file_modified or record["edited"]):
            self._find_edits()
        self._added_image_digests = {
            name: hash_file(directory / name) for name in self.added_rows if (directory / name).is_file()
        }

    @property
    def added_rows(self) -> dict[str, list[Layout]]:
        """The manually added rows, by file name."""
        return {name: rows for name, rows in self._edited_rows.items() if name not in self._previous_digests}

    def merge_rows(self, rows: Iterable[Layout]) -> Iterator[tuple[Layout, bytes]]:
        """Yield `rows` with their lines. Edited rows replace their rebuilt versions, and manually added rows follow."""
        for row in rows:
            name, data = str(row.file_name), row.to_dict()
            if name in self._added_image_digests:
                self._relocate_added_image(name)
            if name not in self._edited_rows:
                yield row, serialize_row_dict(data)
            elif name not in self._current_digests:
                yield from ((edited, serialize_row(edited)) for edited in self._edited_rows[name])
            self._current_digests[name].append(hash_row_dict(data))
        for name, added_rows in self._edited_rows.items():
            if name not in self._current_digests and name not in self._previous_digests:
                yield from ((added, serialize_row(added)) for added in added_rows)

    def write_lines(self, lines: Iterable[bytes]) -> None:
        """Replace the dataset's rows with `lines`, which must come from `merge_rows`."""
        _write_rows_and_digests(self.directory, lines, self._current_digests, self._back_up_and_report)

    def _relocate_added_image(self, name: str) -> None:
        """If a built image has replaced the manually added image `name`, restore that under another name."""
        path, digest = self.directory / name, self._added_image_digests.pop(name)
        backups = path.parent.glob(f"{glob.escape(path.name[-60:])}*.bak")
        if hash_file(path) != digest and (
            backup := next((file for file in backups if hash_file(file) == digest), None)
        ):
            restored_path = write_unique_file(path.parent, f"{path.stem}-added", path.suffix, backup.read_bytes())
            new_name = restored_path.relative_to(self.directory).as_posix()
            self._edited_rows[new_name] = [row.replace(file_name=new_name) for row in self._edited_rows.pop(name)]
            self.notes.append(f"A built image is now named {name}, so the image and row that you added are {new_name}.")

    def _find_edits(self) -> None:
        rows_by_name: defaultdict[str, list[Layout]] = defaultdict(list)
        problems: list[str] = []
        try:
            for row in iter_stored_rows(self.directory, problems):
                rows_by_name[str(row.file_name)].append(row)
        except PoseAdapterError:  # the file is not valid text; it is backed up in full
            return
        self._edited_rows = {
            name: rows
            for name, rows in rows_by_name.items()
            if list(map(hash_row, rows)) != self._previous_digests.get(name)
        }
        if not problems:  # a row that an edit made invalid is rebuilt
            self._edited_rows |= {name: [] for name in self._previous_digests if name not in rows_by_name}

    def _back_up_and_report(self) -> bool:
        """Back up a modified `metadata.jsonl` and add to `notes`. Return whether the new file contains any edit."""
        removed_names = [
            name for name in self._edited_rows if name in self._previous_digests and name not in self._current_digests
        ]
        if preserved_count := len(self._edited_rows) - len(removed_names):
            self.notes.append(
                f"Your changes to {preserved_count:,} rows are kept. "
                f"To rebuild every row, delete {METADATA_NAME} first."
            )
        conflicting_names = [
            name
            for name in self._edited_rows
            if self._current_digests.get(name, []) not in ([], self._previous_digests.get(name))
        ]
        if conflicting_names:
            self.notes.append(f"Manual edits override new values in these rows: {', '.join(conflicting_names[:10])}.")
        if self._is_file_modified or any(self._edited_rows[name] for name in removed_names):
            backup_path = write_unique_file(
                self.directory, "edited-rows", ".bak", (self.directory / METADATA_NAME).read_bytes()
            )
            self.notes.append(
                f"{METADATA_NAME} had been changed since it was built. That version is now {backup_path}."
            )
        return preserved_count > 0


def rewrite_rows(directory: Path, transform: Callable[[Layout], Layout]) -> None:
    """Apply `transform`, a change that a rebuild would also make, without recording it as a manual edit.

    A row that is invalid, or that `transform` returns unchanged, keeps its text.
    """
    record, lines, is_changed = read_digest_record(directory), [], False
    row_digests: RowDigests = record.get("rows", {})
    for _, line in iter_lines(directory / METADATA_NAME):
        lines.append(line.removesuffix("\n").encode() + b"\n")
        with suppress(LayoutError):
            if (new := transform(old := parse_row(line, METADATA_NAME))) != old:
                lines[-1], is_changed = serialize_row(new), True
                if (digest := hash_row(old)) in (digests := row_digests.get(str(old.file_name), [])):
                    digests[digests.index(digest)] = hash_row(new)
    if is_changed:
        _write_rows_and_digests(directory, lines, row_digests, lambda: record.get("edited", False))


def _write_rows_and_digests(
    directory: Path, lines: Iterable[bytes], row_digests: RowDigests, before_replace: Callable[[], bool]
) -> None:
    """Write `lines` and `row_digests`. The digests stay in a pending file until `metadata.jsonl` is replaced."""
    with create_temporary_path(directory / METADATA_NAME) as temporary_path:
        with temporary_path.open("wb") as file:
            file.writelines(lines)
        has_edits = before_replace()
        if row_digests:
            record = {"version": 1, "metadata": hash_file(temporary_path), "edited": has_edits, "rows": row_digests}
            write_atomic(directory / PENDING_DIGESTS_NAME, json.dumps(record))
        temporary_path.replace(directory / METADATA_NAME)
    if row_digests:
        (directory / PENDING_DIGESTS_NAME).replace(directory / ROW_DIGESTS_NAME)

"""Locked output directories, in which a command replaces or deletes only its unmodified outputs."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import (
    PARTIAL_SUFFIX,
    create_temporary_path,
    encode_content,
    read_json,
    sync_to_disk,
    translate_disk_full_errors,
    write_atomic,
)
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.manifest import EditPolicy, OutputManifest

logger = logging.getLogger(__name__)

RECORD_NAME = ".poseadapter.json"
LOCK_NAME = ".poseadapter.lock"
RECORD_VERSION = 2
_MAX_LOGGED_WARNINGS = 10
_EDIT_POLICY_BY_SUFFIX: dict[str, EditPolicy] = {".md": "keep", ".json": "keep if current"}

# Maps a stored job record to the current job's inputs as that record's release would have written them.
type InputMigration = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_active_manifests: dict[Path, OutputManifest] = {}  # by directory locked in this process


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. Raise `PoseAdapterError` if another command holds it."""
    lock = FileLock(directory / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PoseAdapterError(
            f"{directory} is in use by another command. Wait for it, or use another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_output_directory(
    directory: str | Path,
    kind: str,
    inputs: Mapping[str, Any],
    *,
    may_change: Collection[str] | Literal[True] = (),
    sources: Iterable[Path] = (),
    migrate_inputs: InputMigration | None = None,
) -> Iterator[Path]:
    """Lock `directory` for a job of type `kind`, and record the job's `inputs` in it.

    `directory` must be new, empty, or the output of a job with the same `kind` and `inputs`; otherwise this raises
    without modifying it. Inputs named in `may_change` (True for all) may differ if the `sources` paths are unchanged.
    `migrate_inputs` overrides the inputs that an earlier release recorded differently. If the job writes nothing, the
    record is removed.
    """
    directory = Path(directory)
    sources_digest = hash_json([os.path.relpath(source.resolve(), directory.resolve()) for source in sources])[:16]
    record = json.loads(
        json.dumps({"version": RECORD_VERSION, "kind": kind, "inputs": inputs, "sources": sources_digest})
    )
    stored_record = _read_compatible_record(directory, kind)
    if not (stored_record and may_change):  # validate before creating the lock file
        _has_same_inputs(directory, stored_record, record, may_change, migrate_inputs)
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        stored_record = _read_compatible_record(directory, kind)  # another command may have run before the lock
        same_inputs = _has_same_inputs(directory, stored_record, record, may_change, migrate_inputs)
        if stored_record != record:
            write_atomic(directory / RECORD_NAME, json.dumps(record, indent=2) + "\n")
        manifest = _active_manifests[directory.absolute()] = OutputManifest(directory.absolute(), same_inputs)
        try:
            yield directory
            manifest.close()
        finally:
            manifest.close_file()
            del _active_manifests[manifest.root]
            _log_warnings(manifest.warnings)
            if _contains_only(directory, RECORD_NAME):
                (directory / RECORD_NAME).unlink(missing_ok=True)


def read_job_record(directory: Path) -> dict[str, Any]:
    """Return the record (`kind` and `inputs`) of the job that wrote `directory`, or an empty dict."""
    return read_json(directory / RECORD_NAME) if (directory / RECORD_NAME).is_file() else {}


@contextmanager
def stage_output_file(path: Path, edit_policy: EditPolicy = "keep if current") -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on exit, unless `edit_policy` preserves a user's modification."""
    with create_temporary_path(path) as temporary_path, _open_manifest(path) as manifest:
        yield temporary_path
        manifest.commit_file(temporary_path.absolute(), path.absolute(), edit_policy)


def write_output(path: Path, content: str | bytes, edit_policy: EditPolicy = "keep if current") -> None:
    """Write `content` to `path` atomically, under the rules of `stage_output_file`. A string is encoded as UTF-8."""
    with _open_manifest(path) as manifest:
        manifest.commit_content(encode_content(content), path.absolute(), edit_policy)


def get_written_digest(path: Path) -> str:
    """Return the SHA-256 of `path` from a locked directory's manifest, or else from its current content."""
    manifest = _find_active_manifest(path)
    return (manifest and manifest.get_digest(path.absolute())) or hash_file(path)


def remove_outputs(directory: Path, keep: Iterable[str] = ()) -> None:
    """Delete the unmodified outputs under `directory`, except for the names in `keep`."""
    directory = directory.absolute()
    with _open_manifest(directory / RECORD_NAME) as manifest:
        manifest.remove_unmodified(sorted(set(manifest.list_files(directory)) - {directory / name for name in keep}))


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is synced to disk and renamed to `directory` on exit.

    If `directory` exists, its files are replaced individually. User-added files and an edited model card are preserved.
    """
    directory = directory.absolute()
    temporary_path = directory.with_name(f".{directory.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(temporary_path, ignore_errors=True)
    try:
        with translate_disk_full_errors(directory), _open_manifest(directory) as manifest:
            temporary_path.mkdir(parents=True)
            yield temporary_path
            for path in (*temporary_path.rglob("*"), temporary_path):
                sync_to_disk(path)
            files = {
                directory / path.relative_to(temporary_path): path
                for path in sorted(temporary_path.rglob("*"))
                if path.is_file()
            }
            if directory.exists():
                for path, staged_path in files.items():
                    manifest.commit_file(staged_path, path, _EDIT_POLICY_BY_SUFFIX.get(path.suffix, "backup"))
                manifest.remove_unmodified(sorted(set(manifest.list_files(directory)) - set(files)))
                sync_to_disk(directory)
            else:
                for path, staged_path in files.items():
                    manifest.record_digest(path, hash_file(staged_path))
                temporary_path.rename(directory)
            sync_to_disk(directory.parent)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def remove_directory(directory: Path, is_unmodified: Callable[[Path], bool]) -> None:
    """Delete `directory` atomically, first moving the files for which `is_unmodified` is false to NAME.kept."""
    backup_directory, deletion_path = (
        directory.with_name(f"{directory.name}.kept"),
        directory.with_name(f".{directory.name}.old{PARTIAL_SUFFIX}"),
    )
    for path in [path for path in directory.rglob("*") if not path.is_dir() and not is_unmodified(path)]:
        (target := backup_directory / path.relative_to(directory)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        logger.warning(
            f"{directory} is no longer needed. {path.name} was added or changed, and is now in {backup_directory}."
        )
    shutil.rmtree(deletion_path, ignore_errors=True)
    shutil.rmtree(directory.rename(deletion_path))


def _find_active_manifest(path: Path) -> OutputManifest | None:
    """Return the manifest of the nearest locked ancestor of `path`, or None."""
    absolute_path = path.absolute()
    manifests = [manifest for manifest in list(_active_manifests.values()) if manifest.contains(absolute_path)]
    return max(manifests, key=lambda manifest: len(str(manifest.root)), default=None)


@contextmanager
def _open_manifest(path: Path) -> Iterator[OutputManifest]:
    """Yield the manifest of the nearest locked ancestor of `path`, or an empty in-memory manifest if there is none."""
    if active_manifest := _find_active_manifest(path):
        yield active_manifest
    else:
        yield (manifest := OutputManifest(path.absolute().parent, persistent=False))
        _log_warnings(manifest.warnings)


def _log_warnings(messages: list[str]) -> None:
    for message in messages[:_MAX_LOGGED_WARNINGS]:
        logger.warning(message)
    if len(messages) > _MAX_LOGGED_WARNINGS:
        logger.warning(f"... and {len(messages) - _MAX_LOGGED_WARNINGS:,} more changed files. None was lost.")


def _contains_only(directory: Path, *names: str) -> bool:
    with os.scandir(directory) as entries:
        return all(
            entry.name in (*names, LOCK_NAME, ".DS_Store") or entry.name.endswith(PARTIAL_SUFFIX) for entry in entries
        )


def _read_compatible_record(directory: Path, kind: str) -> dict[str, Any]:
    """Return the job record in `directory`, or an empty dict if it is unused. Raise unless its type is `kind`."""
    remedy = "Choose a new output directory."
    if not directory.exists():
        return {}
    if not directory.is_dir():
        raise PoseAdapterError(f"{directory} is a file. {remedy}")
    if not (record := read_job_record(directory)):
        if not _contains_only(directory):
            raise PoseAdapterError(f"{directory} contains files that this command did not write. {remedy}")
    elif record["version"] > RECORD_VERSION:
        raise PoseAdapterError(f"{directory} was written by a newer PoseAdapter. Upgrade to continue it.")
    elif record["kind"] != kind:
        raise PoseAdapterError(
            f"{directory} contains the output of another command: expected {kind!r}, got {record['kind']!r}. {remedy}"
        )
    return record


def _has_same_inputs(
    directory: Path,
    stored_record: dict[str, Any],
    record: dict[str, Any],
    may_change: Collection[str] | Literal[True],
    migrate_inputs: InputMigration | None,
) -> bool:
    """Return whether `stored_record` and `record` have equal inputs. Raise on a change that `may_change` excludes."""
    if not stored_record:
        return False
    old_inputs, new_inputs = stored_record["inputs"], record["inputs"]
    if migrate_inputs and old_inputs != new_inputs:
        new_inputs = new_inputs | json.loads(json.dumps(migrate_inputs(stored_record)))
    changed_keys = [
        key
        for key in sorted(old_inputs.keys() | new_inputs.keys())
        if any(_describe_changes(old_inputs.get(key), new_inputs.get(key), key))
    ]
    same_sources = stored_record.get("sources", record["sources"]) == record["sources"]
    disallowed_keys = [key for key in changed_keys if not (same_sources and (may_change is True or key in may_change))]
    if changes := [
        change for key in disallowed_keys for change in _describe_changes(old_inputs.get(key), new_inputs.get(key), key)
    ]:
        raise PoseAdapterError(
            f"{directory} was made from other inputs: {'; '.join(changes)}. "
            "Restore them, or choose a new output directory."
        )
    return not changed_keys


def _describe_changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _describe_changes(old.get(key), new.get(key), f"{name}.{key}")
    elif old != new:
        yield f"{name} was {old!r:.60} and is now {new!r:.60}"

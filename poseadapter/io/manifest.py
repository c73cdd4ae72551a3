"""A manifest of output digests, which distinguishes generated files from files that a user added or modified."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal

from poseadapter.io.files import rename_to_backup, write_atomic
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.journal import read_records

MANIFEST_NAME = ".poseadapter.files"

# How to handle an output that the user modified. "keep" preserves it, and "backup" renames it to NAME.bak. "keep if
# current" preserves it while the command's content for that path is unchanged, and otherwise acts as "backup".
EditPolicy = Literal["keep", "keep if current", "backup"]


class OutputManifest:
    """The SHA-256 digest of each file that commands wrote under `root`.

    `same_inputs` means that the job has the inputs of the previous run, so a file with no entry (written by an earlier
    release) counts as current. If `persistent` is false, the manifest starts empty and is never saved.
    """

    def __init__(self, root: Path, same_inputs: bool = False, persistent: bool = True) -> None:
        self.root, self._same_inputs = root, same_inputs
        self._path = root / MANIFEST_NAME if persistent else None
        self.warnings: list[str] = []
        self._lock, self._appending = threading.Lock(), False
        self._file: BinaryIO | None = None
        self._prefix = f"{root}".rstrip(os.sep) + os.sep
        # An entry is saved before its file, so after a crash the file may match any of its entries.
        self._digests: dict[str, list[str]] = {}
        for entry in read_records(self._path) if self._path else []:
            self._digests.setdefault(entry["name"], []).append(entry["content"])

    def contains(self, path: Path) -> bool:
        """Return whether the absolute `path` is under `root`."""
        return str(path).startswith(self._prefix)

    def is_unmodified(self, path: Path) -> bool:
        """Return whether `path` is a regular file that matches a recorded digest."""
        digests = self._digests.get(self._get_key(path))
        return bool(digests and path.is_file() and not path.is_symlink() and hash_file(path) in digests)

    def get_digest(self, path: Path) -> str | None:
        """Return the last digest recorded for `path`, or None."""
        return digests[-1] if (digests := self._digests.get(self._get_key(path))) else None

    def list_files(self, directory: Path) -> list[Path]:
        """Return the recorded paths under `directory`, including modified files."""
        return [path for name in self._digests if (path := self.root / name).is_relative_to(directory)]

    def commit_file(self, temporary_path: Path, path: Path, edit_policy: EditPolicy) -> None:
        """Move `temporary_path` to `path`. A user-modified `path` is preserved or backed up per `edit_policy`."""
        if self._prepare_write(path, hash_file(temporary_path), edit_policy):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.replace(path)

    def commit_content(self, content: bytes, path: Path, edit_policy: EditPolicy) -> None:
        """Write `content` to `path` atomically, under the rules of `commit_file`."""
        if self._prepare_write(path, hashlib.sha256(content).hexdigest(), edit_policy):
            write_atomic(path, content)

    def _prepare_write(self, path: Path, digest: str, edit_policy: EditPolicy) -> bool:
        """Return whether content with `digest` may replace `path`. If so, back up a modified file and record it."""
        previous_digests = self._digests.get(self._get_key(path))
        if path.is_file() and path.stat().st_size and hash_file(path) not in (digest, *(previous_digests or ())):
            is_current = previous_digests[-1] == digest if previous_digests else self._same_inputs
            status = "was changed" if previous_digests else "may have been changed"
            if edit_policy == "keep" or (edit_policy == "keep if current" and is_current):
                self.warnings.append(f"{path} {status}, so it is not overwritten. Delete it to regenerate it.")
                return False
            self.warnings.append(f"{path} {status}. That version is now {rename_to_backup(path).name}.")
        self.record_digest(path, digest)
        return True

    def record_digest(self, path: Path, digest: str) -> None:
        """Record `digest` for `path`. Call this before writing the file."""
        name = self._get_key(path)
        with self._lock:
            if self._digests.get(name, [""])[-1] == digest:
                return
            if self._path:
                if self._file is None:
                    self._save(latest_only=False)  # drops a last line truncated by a crash
                    self._file = self._path.open("ab")
                self._file.write(_format_entry(name, digest).encode())
                self._file.flush()
            self._appending = True
            self._digests.setdefault(name, []).append(digest)

    def remove_unmodified(self, paths: Iterable[Path]) -> None:
        """Delete the unmodified files among `paths`, and add a warning for each modified one."""
        for path in paths:
            if self.is_unmodified(path):
                path.unlink()
            elif path.exists():
                self.warnings.append(f"{path} is no longer needed. It was changed, so it is not deleted.")

    def close_file(self) -> None:
        """Close the manifest's file, leaving every entry in it."""
        if self._file:
            self._file.close()
            self._file = None

    def close(self) -> None:
        """Drop superseded digests and the entries of deleted files. Call this after all writes have finished."""
        self.close_file()
        if self._appending:
            names = [name for name in self._digests if os.path.exists(self._prefix + name)]  # noqa: PTH110
            self._digests = {name: self._digests[name] for name in names}
            self._save(latest_only=True)

    def _save(self, latest_only: bool) -> None:
        if self._path:
            entries = ((name, digests[-1:] if latest_only else digests) for name, digests in self._digests.items())
            write_atomic(
                self._path, "".join(_format_entry(name, digest) for name, digests in entries for digest in digests)
            )

    def _get_key(self, path: Path) -> str:
        return str(path).removeprefix(self._prefix).replace(os.sep, "/")  # `relative_to` is 20 times slower


def _format_entry(name: str, digest: str) -> str:
    return f'{{"name": {json.dumps(name)}, "content": "{digest}"}}\n'

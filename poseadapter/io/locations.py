"""A per-user index from content digests to local paths.

Files made for sharing name their inputs by digest and never by absolute path. On the machine that made them, this index
finds those inputs again from any working directory. It is only a hint: callers verify the digest.
"""

import os
from contextlib import suppress
from pathlib import Path

from poseadapter.io.files import write_atomic
from poseadapter.io.fingerprints import hash_json


def register_location(digest: str, path: str | Path) -> None:
    """Record that the content with `digest` is at `path`. An unwritable cache directory is not an error."""
    if find_location(digest) != (resolved := Path(path).resolve()):
        with suppress(OSError):
            write_atomic(_get_entry_path(digest), os.fsencode(resolved))


def find_location(digest: str) -> Path | None:
    """Return the path that was last registered for `digest`, if it still exists."""
    entry = _get_entry_path(digest)
    return path if entry.is_file() and (path := Path(os.fsdecode(entry.read_bytes()))).exists() else None


def _get_entry_path(digest: str) -> Path:
    cache_directory = Path(os.environ.get("POSEADAPTER_CACHE") or Path.home() / ".cache" / "poseadapter")
    return cache_directory / "locations" / hash_json(digest)  # `digest` may come from an untrusted file

"""Listing, hashing and parsing of a dataset source's files."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

lazy import msgspec  # from the `dataset` extra, which the KITTI export does not need

from poseadapter.data.building import DatasetBuildStats
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_text
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.output_directory import RECORD_NAME


def require_directory(source: Path) -> None:
    """Raise `PoseAdapterError` unless `source` is a directory."""
    if not source.is_dir():
        cause = "is a file" if source.exists() else "does not exist"
        raise PoseAdapterError(f"{source} {cause}. Pass the directory of the images or the unpacked download.")


def iter_source_files(source: Path, stats: DatasetBuildStats) -> Iterator[Path]:
    """Yield the files under `source` sorted by name, skipping hidden entries and PoseAdapter output directories."""

    def handle_error(error: OSError) -> None:
        message = f"{error.filename} cannot be read: {error.strerror}."
        if Path(error.filename) == source:
            raise PoseAdapterError(message)
        stats.problems["folders skipped: unreadable"].append(message)

    require_directory(source)
    visited = set()
    for directory_name, subdirectories, files in os.walk(source, onerror=handle_error, followlinks=True):
        directory = Path(directory_name)
        is_output = RECORD_NAME in files and directory != source
        stats.counts["folders skipped: written by a PoseAdapter command"] += is_output
        if is_output or directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (directory / name for name in sorted(files) if not name.startswith("."))


def hash_source_files(source: Path, paths: Iterable[Path]) -> str:
    """Return one digest of the contents of `paths` and their paths relative to `source`, including missing files."""
    return hash_json({path.relative_to(source).as_posix(): _try_hash_file(path) for path in paths})


def _try_hash_file(path: Path) -> str | bool:
    try:
        return hash_file(path)
    except OSError:  # the reader reports the error when it opens the file
        return False


def read_typed_json[T](path: Path, schema: type[T], description: str) -> T:
    """Decode the fields of the JSON file `path` that `schema` declares. `description` names the file type in errors.

    Undeclared fields, such as COCO's polygons, are not materialised.
    """
    try:
        text = read_text(path)
        try:
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.DecodeError:
            if "NaN" not in text and "Infinity" not in text:
                raise
        # Python writes NaN and Infinity, which are invalid JSON. As nulls they invalidate only their entries.
        return msgspec.json.decode(
            json.dumps(json.loads(text, parse_constant=lambda _: None)), type=schema, strict=False
        )
    except msgspec.ValidationError as error:
        raise PoseAdapterError(f"{path} is not {description}: {error}.") from None
    except (msgspec.DecodeError, json.JSONDecodeError, RecursionError) as error:
        raise PoseAdapterError(f"{path} is not valid JSON, or is truncated: {error}.") from None

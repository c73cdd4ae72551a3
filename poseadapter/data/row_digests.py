"""Digests of a dataset's rows as they were last built, which identify the rows that were edited manually."""

import hashlib
import json
from pathlib import Path
from typing import Any

from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import hash_file
from poseadapter.layout import Layout

METADATA_NAME = "metadata.jsonl"
ROW_DIGESTS_NAME = ".poseadapter.rows"
PENDING_DIGESTS_NAME = ".poseadapter.rows.pending"

_SORTED_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False)

RowDigests = dict[str, list[str]]  # maps a file name to the digests of its rows as last built


def read_digest_record(directory: Path) -> dict[str, Any]:
    """Return the digest record of the dataset in `directory`, or an empty dict if it has none."""
    pending_path, path = directory / PENDING_DIGESTS_NAME, directory / ROW_DIGESTS_NAME
    if pending_path.is_file() and read_json(pending_path)["metadata"] == hash_file(directory / METADATA_NAME):
        pending_path.replace(path)
    return read_json(path) if path.is_file() else {}


def is_row_as_built(row: Layout, row_digests: RowDigests) -> bool:
    """Return whether `row` has one of the `row_digests` of its file name."""
    return hash_row(row) in row_digests.get(str(row.file_name), ())


def hash_row(row: Layout) -> str:
    """Hash `row` independently of key order and number formatting, which other tools change on saving."""
    return hash_row_dict(row.to_dict())


def hash_row_dict(data: dict[str, Any]) -> str:
    """Return `hash_row` of the row whose `to_dict` is `data`."""
    text = _SORTED_ENCODER.encode(data).replace(".0,", ",").replace(".0]", "]").replace(".0}", "}")
    return hashlib.sha256(text.encode()).hexdigest()[:16]

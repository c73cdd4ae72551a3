"""Resume an annotation job from a format 1 journal.

Format 1 keyed a record by the row's index, so its records are valid only while the source dataset is unchanged.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from poseadapter.io.files import write_atomic
from poseadapter.io.fingerprints import hash_json
from poseadapter.migrations.review_decisions import MISSING_BOX

_SOURCE_DIGEST_NAME = "format1-source"
_DECISION_FIELDS = ("version", "id", "picture", "size", "category", "source_id", "added", "verdict", "labels")


class JournalRow(NamedTuple):
    """A source row's current journal `key`, with the values from which format 1 computed its key."""

    row_index: int
    key: str
    image_digest: str
    decisions: Sequence[BaseModel]  # the review decisions on its image


def save_source_digest(journal_directory: Path, previous_record: Mapping[str, Any]) -> None:
    """Save the source dataset's digest if `previous_record`, the output directory's record, is in format 1.

    Locking the directory replaces that record, and a later run still needs the digest.
    """
    if previous_record.get("version") == 1:
        write_atomic(journal_directory / _SOURCE_DIGEST_NAME, previous_record["inputs"]["dataset"])


def _compute_format1_key(row: JournalRow) -> str:
    records = [
        {name: record[name] for name in _DECISION_FIELDS} | {"box": record["box"] or MISSING_BOX}
        for record in (decision.model_dump() for decision in row.decisions)
    ]
    return hash_json([row.row_index, row.image_digest, records])


def migrate_journal_records(
    journal_directory: Path,
    source_digest: str,
    records: Mapping[str, dict[str, Any]],
    rows: Iterable[JournalRow],
) -> list[dict[str, Any]]:
    """Return the format 1 `records` of `rows` under their current keys.

    The result is empty if `source_digest` differs from that of the dataset that format 1 annotated.
    """
    path = journal_directory / _SOURCE_DIGEST_NAME
    if not path.is_file() or path.read_text() != source_digest:
        return []
    key_pairs = ((_compute_format1_key(row), row.key) for row in rows)
    return [records[old] | {"key": new} for old, new in key_pairs if old in records and new not in records]

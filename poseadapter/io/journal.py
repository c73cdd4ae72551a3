"""Append-only JSON Lines files that remain readable after the writing process is killed."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from poseadapter.errors import PoseAdapterError


def append_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Append `records` to `path` and fsync it. A file lock allows concurrent writers."""
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.seek(0)
                complete_lines, newline, last_line = file.read().rpartition(b"\n")
                if _parse_record(last_line) is None:
                    file.truncate(len(complete_lines + newline))
                else:
                    file.write(b"\n")
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def read_records(path: Path) -> list[dict[str, Any]]:
    """Return the records in `path`, oldest first. A missing file has none, and a truncated last line is ignored."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    records = []
    for line_number, line in enumerate(lines, start=1):
        if (record := _parse_record(line)) is not None:
            records.append(record)
        elif line.strip() and line_number < len(lines):
            raise PoseAdapterError(f"{path}, line {line_number} is damaged. Fix or remove that line.")
    return records


def _parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None

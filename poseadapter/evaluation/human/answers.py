"""An append-only store of raters' answers."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from poseadapter.errors import PoseAdapterError
from poseadapter.io.journal import append_records, read_records

VERSION = 1
ANSWERS_NAME = "answers.jsonl"


class AnswerStore:
    """`by_rater[rater][key]` is the rater's current answer to question `key`, in chronological order."""

    def __init__(self, directory: Path, records: list[dict[str, Any]] | None = None) -> None:
        """Load the answers in `directory`, or only `records` if it is given."""
        self.path = directory / ANSWERS_NAME
        self.by_rater: dict[str, dict[str, bool]] = defaultdict(dict)
        for record in read_records(self.path) if records is None else records:
            if record.get("version") != VERSION:
                raise PoseAdapterError(
                    f"Expected answers of version {VERSION} in {self.path}, got {record.get('version')}."
                )
            self._apply_record(record)

    def save_answer(self, rater: str, key: str, passed: bool | None) -> None:
        """Append the answer of `rater` to question `key`. `passed=None` deletes the previous answer."""
        record = {"version": VERSION, "rater": rater, "key": key, "passed": passed}
        append_records(self.path, [record])
        self._apply_record(record)

    def _apply_record(self, record: dict[str, Any]) -> None:
        rater_answers = self.by_rater[record["rater"]]
        rater_answers.pop(record["key"], None)
        if record["passed"] is not None:
            rater_answers[record["key"]] = record["passed"]

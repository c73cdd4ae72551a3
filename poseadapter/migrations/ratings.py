"""Rating directories, and rating results in reports, that earlier releases wrote.

Format 1 questions have no per-layout digest. Formats 1 and 2 hashed the layouts together with their `meta` fields, and
identified the results in a report by directory name, or not at all.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.output_directory import InputMigration, read_job_record

type Entry = Mapping[str, Any]


def matches_format1_layouts(ratings_directory: Path, candidates: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether `ratings_directory` was created for one of `candidates`.

    Format 1 stored one digest of all layouts, in the frame of the images, but not which frame that was. Each candidate
    maps case names to serialised layouts in one possible frame.
    """
    return read_job_record(ratings_directory).get("inputs", {}).get("cases") in map(hash_json, candidates)


def create_cases_migration(questions_file: Path, questions: Sequence[Entry], digest_with_meta: str) -> InputMigration:
    """Return a `migrate_inputs` callback for a record that has `cases` in place of `layouts`.

    The record is accepted if `cases` equals `digest_with_meta`, or `questions_file` has the layouts of `questions`.
    """

    def list_layouts(entries: Sequence[Entry]) -> set[tuple[str, str | None]]:
        return {(entry["case"], entry.get("layout")) for entry in entries}

    def migrate_inputs(stored_record: Entry) -> Entry:
        if not (stored_digest := stored_record["inputs"].get("cases")):
            return {}
        stored_questions = read_json(questions_file)["questions"] if questions_file.is_file() else []
        is_unchanged = list_layouts(stored_questions) == list_layouts(questions)
        return {"layouts": None, "cases": stored_digest if is_unchanged else digest_with_meta}

    return migrate_inputs


def is_summary_of_prefix(results: Entry, answers: Sequence[Entry], summarise: Callable[[int], Entry]) -> bool:
    """Return whether `results`, which has no digest of its answers, summarises a prefix of `answers`.

    `summarise` returns the results of the given number of leading `answers`.
    """
    expected_count = sum(row["answers"] for row in results["rows"] if row["subset"] == "overall")
    answered: set[tuple[str, str]] = set()
    for length, answer in enumerate(answers, 1):
        (answered.discard if answer["passed"] is None else answered.add)((answer["rater"], answer["key"]))
        if len(answered) == expected_count and _list_rates(summarise(length)) == _list_rates(results):
            return True
    return expected_count == 0


def _list_rates(results: Entry) -> list[Any]:
    return [results["raters"], *((row["metric"], row["subset"], round(row["percent"], 6)) for row in results["rows"])]

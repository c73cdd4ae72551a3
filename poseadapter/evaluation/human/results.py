"""Acc_BOV (Table 2) and the user study's approval rates (Table 4), with inter-rater agreement."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from poseadapter.data.identity import serialize_without_ids
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import Case
from poseadapter.evaluation.human.answers import ANSWERS_NAME, AnswerStore
from poseadapter.evaluation.human.questions import QUESTIONS_NAME, VERSION, compute_layout_digest
from poseadapter.evaluation.intervals import compute_bootstrap_interval
from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.journal import read_records
from poseadapter.migrations.ratings import is_summary_of_prefix, matches_format1_layouts

Entry = dict[str, Any]


def compute_agreement(votes: Iterable[Sequence[bool]]) -> tuple[float | None, float | None]:
    """Return the percentage of agreeing rater pairs and Krippendorff's alpha. `votes` has one list per question.

    Both require a question with at least two answers. Alpha is also None when all answers are equal.
    """
    multi_rated = [answers for answers in votes if len(answers) > 1]
    answer_count, pass_count = sum(map(len, multi_rated)), sum(map(sum, multi_rated))
    if not answer_count:
        return None, None
    observed_disagreement = (
        sum(2 * sum(answers) * (len(answers) - sum(answers)) / (len(answers) - 1) for answers in multi_rated)
        / answer_count
    )
    expected_disagreement = 2 * pass_count * (answer_count - pass_count) / (answer_count * (answer_count - 1))
    return 100 * (
        1 - observed_disagreement
    ), 1 - observed_disagreement / expected_disagreement if expected_disagreement else None


def compute_results(ratings_directory: Path) -> dict[str, Entry]:
    """Return each method's results. A question contributes the fraction of its raters who answered yes."""
    task, methods = _read_questions(ratings_directory)
    answers = AnswerStore(ratings_directory)
    return {method: _summarise_answers(task, questions, answers) for method, questions in methods.items()}


@dataclass(frozen=True)
class ImageRatings:
    """The `questions` on one method's images in the rating `directory`, and their `answers` in chronological order."""

    directory: Path
    task: str
    questions: list[Entry]
    answers: list[Entry]

    @classmethod
    def read(cls, directory: Path, cases: Sequence[Case], images: Sequence[Path]) -> Self:
        """Read the ratings of the method whose image hashes match `images`, one per case.

        Raise if the ratings were collected for different layouts.
        """
        task, methods = _read_questions(directory)
        image_digests = {case.name: hash_file(image) for case, image in zip(cases, images, strict=True)}
        for questions in methods.values():
            if all(image_digests.get(question["case"]) == question["picture"] for question in questions):
                _check_layouts(directory, questions, {case.name: case for case in cases})
                keys = {question["key"] for question in questions}
                answers = [record for record in read_records(directory / ANSWERS_NAME) if record.get("key") in keys]
                return cls(directory, task, questions, answers)
        raise PoseAdapterError(f"{directory} rates other images than these: those of {', '.join(methods)}.")

    def summarise_answers(self, answer_count: int | None = None) -> Entry:
        """Return the results of the first `answer_count` answers, or of all, with a digest that identifies them."""
        answers = self.answers[:answer_count]
        results = _summarise_answers(self.task, self.questions, AnswerStore(self.directory, answers))
        return results | {"answer_count": len(answers), "answers_digest": hash_json(answers)}

    def supersedes(self, results: Entry) -> bool:
        """Return whether `results` in a report came from these ratings, possibly before more answers were appended."""
        if results["task"] != self.task:
            return False
        if "answers_digest" not in results:
            return is_summary_of_prefix(results, self.answers, self.summarise_answers)
        return hash_json(self.answers[: results["answer_count"]]) == results["answers_digest"]


def _check_layouts(ratings_directory: Path, questions: list[Entry], cases: dict[str, Case]) -> None:
    if "layout" in questions[0]:
        changed_names = {
            question["case"]
            for question in questions
            if question["layout"] != compute_layout_digest(cases[question["case"]].layout)
        }
    else:
        names = {question["case"] for question in questions}
        candidates = (
            {name: serialize_without_ids(cases[name].fit_layout_to_frame(square)) for name in names}
            for square in (False, True)
        )
        changed_names = set() if matches_format1_layouts(ratings_directory, candidates) else names
    if changed_names:
        raise PoseAdapterError(
            f"{ratings_directory} was rated against other layouts than these: {', '.join(sorted(changed_names)[:10])}. "
            "Restore the layouts, or rate the images again in a new directory."
        )


def _read_questions(ratings_directory: Path) -> tuple[str, dict[str, list[Entry]]]:
    if not (ratings_directory / QUESTIONS_NAME).is_file():
        raise PoseAdapterError(
            f"{ratings_directory} contains no ratings. Expected the --out directory of `poseadapter rate`."
        )
    stored = read_json(ratings_directory / QUESTIONS_NAME)
    if stored["version"] != VERSION:
        raise PoseAdapterError(f"{ratings_directory} was written by a newer PoseAdapter. Upgrade to read it.")
    methods = defaultdict(list)
    for question in stored["questions"]:
        methods[question["method"]].append(question)
    return stored["task"], methods


def _summarise_answers(task: str, questions: list[Entry], answers: AnswerStore) -> Entry:
    groups = defaultdict(list)
    for question in questions:
        subset = question["subset"]
        for group in dict.fromkeys(["overall", *(["single"] if str(subset).startswith("single") else []), subset]):
            if group:
                groups[question["metric"], group].append(question)
    keys = {question["key"] for question in questions}
    rows = [
        {"metric": metric, "subset": subset, **row}
        for (metric, subset), group in sorted(groups.items(), key=lambda item: (item[0][1] != "overall", item[0][::-1]))
        if (row := _score_questions(group, answers))
    ]
    return {
        "task": task,
        "raters": sum(not keys.isdisjoint(rater_answers) for rater_answers in answers.by_rater.values()),
        "rows": rows,
    }


def _score_questions(questions: list[Entry], answers: AnswerStore) -> Entry | None:
    by_case = defaultdict(list)
    for question in questions:
        if votes := [
            rater_answers[question["key"]]
            for rater_answers in answers.by_rater.values()
            if question["key"] in rater_answers
        ]:
            by_case[question["case"]].append(votes)
    if not by_case:
        return None
    answered = [votes for case in by_case.values() for votes in case]
    sums = [100 * sum(map(fmean, case)) for case in by_case.values()]
    low, high = compute_bootstrap_interval(sums, [len(case) for case in by_case.values()])
    agreement, alpha = compute_agreement(answered)
    return {
        "percent": sum(sums) / len(answered),
        "low": low,
        "high": high,
        "items": len(answered),
        "unanswered": len(questions) - len(answered),
        "answers": sum(map(len, answered)),
        "agreement": agreement,
        "alpha": alpha,
    }

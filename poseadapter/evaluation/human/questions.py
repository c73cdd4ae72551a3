"""Rating questions, and the directory that stores them with their answers."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from poseadapter.data.identity import serialize_without_ids
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import Benchmark, Case
from poseadapter.evaluation.sources import FileImageSource
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout
from poseadapter.migrations.ratings import create_cases_migration

VERSION = 1
QUESTIONS_NAME = "questions.json"

Task = Literal["orientation", "study"]
Frame = Literal["square", "native"] | None


@dataclass(frozen=True)
class Question:
    """One yes-or-no question about one method's image of one case."""

    method: str
    case: Case
    layout: Layout  # the case's layout, in the image's frame
    image: Path
    image_digest: str  # the image's SHA-256
    metric: str
    object_index: int | None = None

    @property
    def key(self) -> str:
        """An opaque id that does not reveal the method. Methods with byte-identical images share it."""
        return hash_json([self.case.name, self.image_digest, self.metric, self.object_index])[:24]


def compute_layout_digest(layout: Layout) -> str:
    """Hash the fields of `layout` that a rating depends on: the prompt, captions, boxes and angles."""
    return hash_json([layout.full_prompt, [[item.caption, item.box, item.angles] for item in layout.objects]])[:24]


def _list_question_targets(layout: Layout, task: Task) -> list[tuple[str, int | None]]:
    oriented_indices = [index for index, item in enumerate(layout.objects) if item.angles]
    if task == "orientation":
        return [("acc_bov", index) for index in oriented_indices]
    applicability = {
        "text": True,
        "orientation": oriented_indices,
        "position": any(item.box for item in layout.objects),
    }
    return [(metric, None) for metric, is_applicable in applicability.items() if is_applicable]


def make_questions(
    task: Task, cases: Sequence[Case], methods: Mapping[str, Path], limit: int | None, seed: int, frame: Frame
) -> list[Question]:
    """Build each method's questions on the same `cases`: all of them, or a sample of `limit` drawn with `seed`."""
    cases = [case for case in cases if _list_question_targets(case.layout, task)]
    if not cases:
        raise PoseAdapterError("No object in this benchmark has an azimuth, so there is no direction to verify.")
    if limit is not None and limit < len(cases):
        cases = random.Random(seed).sample(cases, limit)
    questions = []
    for method, directory in methods.items():
        source = FileImageSource.from_directory(Benchmark(method, cases), directory, frame)
        for case, image in zip(cases, source.files, strict=True):
            layout, image_digest = case.fit_layout_to_frame(source.square), hash_file(image)
            questions += [
                Question(method, case, layout, image, image_digest, *target)
                for target in _list_question_targets(layout, task)
            ]
    return questions


@contextmanager
def lock_ratings_directory(directory: Path, task: Task, questions: Sequence[Question]) -> Iterator[None]:
    """Lock `directory` and write `questions` to it. Raise if it was created for different images."""
    entries = [
        {
            "key": question.key,
            "method": question.method,
            "case": question.case.name,
            "subset": question.case.subset,
            "picture": question.image_digest,
            "layout": compute_layout_digest(question.case.layout),
            "metric": question.metric,
            "object": question.object_index,
        }
        for question in questions
    ]
    layouts = {question.case.name: question.layout for question in questions}
    inputs = {
        "task": task,
        "layouts": hash_json({name: compute_layout_digest(layout) for name, layout in layouts.items()}),
        "pictures": {
            method: hash_json(sorted(entry["key"] for entry in entries if entry["method"] == method))
            for method in {question.method for question in questions}
        },
    }
    digest_with_meta = hash_json({name: serialize_without_ids(layout) for name, layout in layouts.items()})
    migration = create_cases_migration(directory / QUESTIONS_NAME, entries, digest_with_meta)
    with lock_output_directory(directory, "rate", inputs, migrate_inputs=migration):
        content = json.dumps({"version": VERSION, "task": task, "questions": entries})
        write_output(directory / QUESTIONS_NAME, content, "backup")
        yield

"""Annotate a dataset in batches, distributed over ranks and resumably.

Each rank appends completed rows to a separate journal. A row's key hashes its labels, image and review decisions, so a
run can resume with any number of ranks, and a rerun annotates only the rows that changed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from poseadapter.data.annotation.annotator import AnnotationConfig, Annotator, load_annotator
from poseadapter.data.annotation.labels import LABELS, is_provisional
from poseadapter.data.annotation.steps import AnnotationSample
from poseadapter.data.building import BROKEN_IMAGE, UNAPPLIED, DatasetBuildStats
from poseadapter.data.dataset import Dataset, read_dataset
from poseadapter.data.decisions import Decision, DecisionStore, apply_decisions_to_row
from poseadapter.data.derived_datasets import save_derived_dataset
from poseadapter.data.identity import with_ids
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import compute_model_fingerprint, hash_file, hash_json
from poseadapter.io.images import open_image
from poseadapter.io.journal import append_records, read_records
from poseadapter.io.output_directory import lock_output_directory, read_job_record
from poseadapter.layout import Layout
from poseadapter.migrations import format1
from poseadapter.migrations.annotation_journal import JournalRow, migrate_journal_records, save_source_digest
from poseadapter.migrations.job_record import create_format1_migration
from poseadapter.ranks import Ranks

JOURNAL_DIRECTORY = ".annotation"
JOURNAL_VERSION = 2
_MODEL_FIELDS = ("detector", "orientation", "captioner")

AnnotatorLoader = Callable[[AnnotationConfig, Sequence[Layout], str | None], Annotator]
JournalRecord = dict[str, Any]


@dataclass(frozen=True)
class _Task:
    index: int
    key: str
    image_digest: str
    decisions: list[Decision]


def annotate_dataset(
    source: Path,
    output_directory: Path,
    config: AnnotationConfig,
    *,
    decisions: Path | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    device: str | None = None,
    ranks: Ranks = Ranks(),  # noqa: B008
    load_models: AnnotatorLoader = load_annotator,
) -> DatasetBuildStats | None:
    """Annotate `source` into `output_directory`. Return the statistics on the main rank, and None on the others."""
    dataset, stats = read_dataset(source, strict=False, apply_decisions=False), DatasetBuildStats(sources=[source])
    if not dataset.rows:
        raise PoseAdapterError("\n".join([f"{source} has no rows to annotate.", *dataset.problems]))
    config.validate_rows(dataset.rows)
    source_dataset = SourceDataset(source, output_directory, stats, decisions)
    journal_path = output_directory / JOURNAL_DIRECTORY / f"rank-{ranks.index}.jsonl"
    with _lock_output(source_dataset, output_directory, config) if ranks.is_main else nullcontext():
        ranks.wait_for_everyone()
        completed = _read_journals(output_directory)
        # A run with `limit` retains the rows that a longer run has already completed.
        completed_names = {record["row"]["file_name"] for record in completed.values()}
        row_indices = [
            index
            for index, row in enumerate(dataset.rows)
            if limit is None or index < limit or row.file_name in completed_names
        ]
        problems: list[str] = []
        tasks = ranks.gather(
            list(_create_tasks(dataset, ranks.get_shard(row_indices), source_dataset.decisions, problems))
        )
        tasks.sort(key=lambda task: task.index)
        journal_rows = (JournalRow(task.index, task.key, task.image_digest, task.decisions) for task in tasks)
        if migrated := migrate_journal_records(journal_path.parent, source_dataset.digest, completed, journal_rows):
            append_records(journal_path, ranks.get_shard(migrated))
            completed |= {record["key"]: record for record in migrated}
        pending = [task for task in tasks if task.key not in completed]
        if rank_tasks := ranks.get_shard(pending):
            annotator = load_models(
                config, [_prepare_row(dataset, task) for task in rank_tasks], ranks.resolve_device(device)
            )
            with tqdm(total=len(rank_tasks), desc="Annotating", unit="image", disable=not ranks.is_main) as progress:
                for start in range(0, len(rank_tasks), batch_size):
                    batch = rank_tasks[start : start + batch_size]
                    append_records(journal_path, _annotate_tasks(annotator, dataset, batch, batch_size, problems))
                    progress.update(len(batch))
        problems = ranks.gather(problems)
        if not ranks.is_main:
            return None
        stats.problems.update({"bad rows": dataset.problems, BROKEN_IMAGE: problems})
        completed = _read_journals(output_directory)
        records = [completed[task.key] for task in tasks if task.key in completed]
        save_derived_dataset(
            output_directory,
            _iter_annotated_rows(source_dataset, records, output_directory),
            stats,
            [source_dataset],
            decisions,
        )
    if resumed_count := len(tasks) - len(pending):
        stats.notes.append(f"{resumed_count:,} images were already done.")
    if remaining_count := len(dataset) - len(row_indices):
        stats.notes.append(_format_time_estimate(records, remaining_count))
    return stats


@contextmanager
def _lock_output(source_dataset: SourceDataset, output_directory: Path, config: AnnotationConfig) -> Iterator[None]:
    def fingerprint_models(fingerprint: Callable[[str | None], str | None]) -> dict[str, str | None]:
        return {field_name: fingerprint(getattr(config, field_name)) for field_name in _MODEL_FIELDS}

    inputs = {"dataset": source_dataset.digest, **asdict(config), **fingerprint_models(compute_model_fingerprint)}
    previous_record = read_job_record(output_directory)
    with lock_output_directory(
        output_directory,
        "dataset annotate",
        inputs,
        may_change=["dataset"],
        sources=[source_dataset.root],
        migrate_inputs=create_format1_migration(lambda: fingerprint_models(format1.hash_annotator)),
    ):
        save_source_digest(output_directory / JOURNAL_DIRECTORY, previous_record)
        yield


def _read_journals(output_directory: Path) -> dict[str, JournalRecord]:
    return {
        record["key"]: record
        for path in sorted(output_directory.glob(f"{JOURNAL_DIRECTORY}/*.jsonl"))
        for record in read_records(path)
    }


def _create_tasks(
    dataset: Dataset, indices: list[int], decision_store: DecisionStore, problems: list[str]
) -> Iterator[_Task]:
    for index in tqdm(indices, desc="Reading", unit="image", delay=5, leave=False):
        path = dataset.get_image_path(dataset.rows[index])
        try:
            image_digest = hash_file(path)
        except OSError as error:
            problems.append(f"{path} cannot be read: {error.strerror}.")
            continue
        row = with_ids(dataset.rows[index], path)
        row_decisions = decision_store.find_decisions(row, path)
        key = hash_json(
            [
                apply_decisions_to_row(row, row_decisions).to_dict(),
                image_digest,
                [decision.revision for decision in row_decisions],
            ]
        )
        yield _Task(index, key, image_digest, row_decisions)


def _prepare_row(dataset: Dataset, task: _Task) -> Layout:
    row = dataset.rows[task.index]
    return apply_decisions_to_row(with_ids(row, dataset.get_image_path(row)), task.decisions)


def _annotate_tasks(
    annotator: Annotator, dataset: Dataset, tasks: list[_Task], batch_size: int, problems: list[str]
) -> list[JournalRecord]:
    start_time = time.monotonic()
    batch = []
    for task in tasks:
        row = _prepare_row(dataset, task)
        try:
            batch.append((task, AnnotationSample(row, open_image(dataset.get_image_path(row)), task.decisions)))
        except PoseAdapterError as error:
            problems.append(str(error))
    annotator.annotate_batch([sample for _, sample in batch], batch_size)
    shared_fields = {"version": JOURNAL_VERSION, "seconds": (time.monotonic() - start_time) / len(tasks)}
    return [
        {**shared_fields, "key": task.key, "row": sample.row.to_dict(), "counts": +sample.counts}
        for task, sample in batch
    ]


def _iter_annotated_rows(
    source_dataset: SourceDataset, records: list[JournalRecord], output_directory: Path
) -> Iterator[Layout]:
    def iter_labelled_rows() -> Iterator[Layout]:
        for record in records:
            stats.counts.update(record["counts"])
            if (row := Layout.parse(record["row"])).objects:
                yield row

    stats = source_dataset.stats
    for row in source_dataset.copy_rows(iter_labelled_rows(), output_directory):
        # Format 1 decisions identify a copy whose EXIF data was removed only by the digest of that copy.
        yield (
            row := source_dataset.decisions.apply_to_row(
                row, output_directory / str(row.file_name), stats.problems[UNAPPLIED]
            )
        )
        provisional_labels = (label for item in row.objects for label in LABELS if is_provisional(item, label))
        stats.counts.update(f"labels still provisional: {label}" for label in provisional_labels)


def _format_time_estimate(records: list[JournalRecord], remaining_count: int) -> str:
    seconds_per_image = fmean(record["seconds"] for record in records)
    duration = timedelta(seconds=round(seconds_per_image * remaining_count))
    return (
        f"This was a trial. At {seconds_per_image:.2f} s an image, the other {remaining_count:,} take about "
        f"{duration} on one device. Rerun without --limit to continue."
    )

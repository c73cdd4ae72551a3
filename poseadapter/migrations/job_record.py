"""Read the job record (`.poseadapter.json`) of an output directory that an earlier release wrote."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from poseadapter.io.output_directory import InputMigration, read_job_record


def create_format1_migration(compute_inputs: Callable[[], Mapping[str, Any]]) -> InputMigration:
    """Return a `migrate_inputs` callback that calls `compute_inputs` only if the stored record is in format 1."""
    return lambda stored_record: compute_inputs() if stored_record["version"] == 1 else {}


def may_hold_original_images(dataset: Path) -> bool:
    """Return whether `dataset` has no job record, or is in format 1, which hard-linked the user's original images."""
    return (read_job_record(dataset) or read_job_record(dataset.resolve().parent)).get("version", 1) == 1

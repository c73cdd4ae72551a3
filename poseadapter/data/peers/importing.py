"""Conversion of a peer's cases to layout files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from poseadapter.data.building import DatasetBuildStats, track_progress
from poseadapter.data.image_files import FileNameAllocator
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout
from poseadapter.migrations import format1
lazy from poseadapter.data.peers.formats import FORMATS, PeerCase


def import_layouts(files: Sequence[Path], format_name: str, output_directory: Path) -> DatasetBuildStats:
    """Write one JSON layout per case of `files` to `output_directory`. Invalid cases are reported and skipped."""
    for path in files:
        if not path.is_file():
            raise PoseAdapterError(f"{path} is not a file. Pass the individual {format_name} files.")
    stats, names, cases = DatasetBuildStats(), FileNameAllocator(), []
    for case in track_progress(_iter_cases(files, format_name, stats), "cases"):
        with stats.record_errors("cases skipped"):
            cases.append(_read_case(case, format_name))
    is_mixed = len({layout.meta.get("edition") for _, layout in cases}) > 1
    inputs = {"format": format_name, "files": [hash_file(path) for path in files]}
    with lock_output_directory(output_directory, "layout import", inputs):
        for stem, layout in cases:
            stem = stem.replace("_", f"_{layout.meta['edition']}_", 1) if is_mixed else stem
            path = output_directory / names.allocate_name(f"{make_file_stem(stem)}.json")
            # A format 1 file is not rewritten, because evaluation reports depend on its content.
            if not format1.is_imported_layout(path, layout, format_name):
                write_output(path, layout.to_json(), "keep")
            stats.count_row(layout)
        if not stats.row_count:
            raise PoseAdapterError(f"Found no {format_name} case. Check --format.\n{stats.format_summary()}".rstrip())
    return stats


def make_file_stem(name: str) -> str:
    """Return `name` as a non-empty file stem of at most 100 word characters and hyphens."""
    return re.sub(r"[^\w-]+", "_", name)[:100].rjust(1, "_")


def _iter_cases(files: Sequence[Path], format_name: str, stats: DatasetBuildStats) -> Iterator[PeerCase]:
    for path in files:
        with stats.record_errors("files skipped"):
            yield from FORMATS[format_name](path)


def _read_case(case: PeerCase, format_name: str) -> tuple[str, Layout]:
    try:
        stem, data = case.read()
    except PoseAdapterError as error:
        raise PoseAdapterError(f"{case.location}: {error}") from None
    return stem, Layout.parse(data | {"meta": {"source": format_name, **data.get("meta", {})}}, case.location)

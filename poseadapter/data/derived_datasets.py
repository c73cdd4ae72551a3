"""Derive a dataset from existing ones: curate, merge, split, or sample a benchmark."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

from poseadapter.data.building import BROKEN_IMAGE, REPORT_NAME, DatasetBuildStats, save_dataset
from poseadapter.data.curation import curate_row
from poseadapter.data.decisions.store import SPLIT_KIND
from poseadapter.data.holdout import select_holdout_groups
from poseadapter.data.identity import with_ids
from poseadapter.data.image_files import FileNameAllocator
from poseadapter.data.settings import BENCHMARK_SIZES, CurationRules
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.data.splits import SPLIT_NAMES
from poseadapter.data.subsets import infer_subset
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.output_directory import lock_output_directory, remove_outputs
from poseadapter.layout import Layout


def save_derived_dataset(
    directory: Path,
    rows: Iterable[Layout],
    stats: DatasetBuildStats,
    sources: Sequence[SourceDataset],
    decisions: Path | None = None,
) -> None:
    """Call `save_dataset`, then delete unreferenced images of earlier runs. The source dataset still has them."""
    rows = (with_ids(row, directory / str(row.file_name)) for row in rows)
    file_names = save_dataset(directory, rows, stats, [source.decisions for source in sources], decisions)
    remove_outputs(directory, keep={REPORT_NAME, *file_names})


def curate_dataset(
    source: Path, output_directory: Path, rules: CurationRules, decisions: Path | None = None
) -> DatasetBuildStats:
    """Write `source` to `output_directory` with the review decisions, and then `rules`, applied."""
    stats = DatasetBuildStats([source])
    source_dataset = SourceDataset(source, output_directory, stats, decisions)

    def iter_curated_rows() -> Iterator[Layout]:
        for row in source_dataset.iter_rows():
            rejected = row.meta.get("rejected")
            stats.counts["objects dropped: rejected in review"] += len(rejected) if isinstance(rejected, list) else 0
            if curated_row := curate_row(row, rules, stats.counts):
                yield curated_row

    inputs = {"dataset": source_dataset.digest, **asdict(rules)}
    with lock_output_directory(output_directory, "dataset curate", inputs, may_change=["dataset"], sources=[source]):
        save_derived_dataset(
            output_directory,
            source_dataset.copy_rows(iter_curated_rows(), output_directory),
            stats,
            [source_dataset],
            decisions,
        )
    return stats


def merge_datasets(
    sources: Sequence[Path],
    output_directory: Path,
    counts: Sequence[int] = (),
    seed: int = 0,
    decisions: Path | None = None,
) -> DatasetBuildStats:
    """Merge `sources`, taking `counts` random rows from each, or all rows. Colliding image names are changed."""
    if counts and len(counts) != len(sources):
        raise PoseAdapterError(f"--counts has {len(counts)} numbers for {len(sources)} datasets. Give one for each.")
    if len({source.resolve() for source in sources}) < len(sources):
        raise PoseAdapterError(f"Expected each dataset once, got a duplicate in {', '.join(map(str, sources))}.")
    stats, name_allocator = DatasetBuildStats(sources), FileNameAllocator()
    source_datasets = [SourceDataset(source, output_directory, stats, decisions) for source in sources]

    def iter_eligible_rows(source_dataset: SourceDataset) -> Iterator[Layout]:
        for row in source_dataset.iter_rows():
            if row.objects or not row.meta.get("rejected"):
                yield row
            else:
                stats.counts["images dropped: every object rejected in review"] += 1

    def iter_merged_rows() -> Iterator[Layout]:
        for source_dataset, count in zip_longest(source_datasets, counts):
            source_name = source_dataset.root.resolve().name
            rows = (
                iter_eligible_rows(source_dataset)
                if count is None
                else source_dataset.take_valid_rows(shuffle_rows(iter_eligible_rows(source_dataset), seed), count)
            )
            copied_count = 0
            for row in rows:
                with stats.record_errors(BROKEN_IMAGE):
                    copied_row = source_dataset.copy_row(
                        row, output_directory, name_allocator.allocate_name(str(row.file_name), source_name)
                    )
                    copied_count += 1
                    yield copied_row.replace(meta={"source": source_name, "group": _get_group(row)} | row.meta)
            stats.counts[f"rows from {source_name}"] += copied_count
            if count is not None and copied_count < count:
                stats.notes.append(f"{source_dataset.root} has only {copied_count:,} of the {count:,} rows requested.")

    inputs = {
        "datasets": [source_dataset.digest for source_dataset in source_datasets],
        "counts": list(counts),
        "seed": seed,
    }
    with lock_output_directory(output_directory, "dataset merge", inputs, may_change=["datasets"], sources=sources):
        save_derived_dataset(output_directory, iter_merged_rows(), stats, source_datasets, decisions)
    return stats


def split_dataset(
    source: Path, output_directory: Path, test_fraction: float = 0.05, seed: int = 0, decisions: Path | None = None
) -> DatasetBuildStats:
    """Write `train/` and `test/` in `output_directory`, with about `test_fraction` of each source's rows in `test/`.

    Rows with the same `group`, such as the frames of a clip or the crops of an image, are in the same split.
    """
    if not 0 < test_fraction < 1:
        raise PoseAdapterError(f"Expected 0 < --test < 1, such as 0.05, got {test_fraction:g}.")
    stats = DatasetBuildStats([source])
    source_dataset = SourceDataset(source, output_directory, stats, decisions)
    rows = list(source_dataset.iter_rows())
    test_groups = _select_test_groups(rows, test_fraction, seed)
    if not test_groups:
        raise PoseAdapterError(f"{source} cannot be split: it needs at least two images from different clips.")
    inputs = {"dataset": source_dataset.digest, "test": test_fraction, "seed": seed}
    with lock_output_directory(output_directory, SPLIT_KIND, inputs, may_change=["dataset"], sources=[source]):
        for split in SPLIT_NAMES:
            initial_row_count, split_rows = (
                stats.row_count,
                (row for row in rows if (_get_group(row) in test_groups) == (split == "test")),
            )
            save_derived_dataset(
                output_directory / split,
                source_dataset.copy_rows(split_rows, output_directory / split),
                stats,
                [source_dataset],
                decisions,
            )
            stats.notes.append(f"{output_directory / split} has {stats.row_count - initial_row_count:,} rows.")
    return stats


def sample_benchmark(
    source: Path,
    output_directory: Path,
    sizes: Mapping[str, int] = BENCHMARK_SIZES,
    seed: int = 0,
    decisions: Path | None = None,
) -> DatasetBuildStats:
    """Sample the paper's three subsets from the objects that have both a box and angles.

    An image's rank depends only on its name and `seed`. After review rejects an image, a rerun therefore retains all
    the others and adds the next candidate.
    """
    stats = DatasetBuildStats([source])
    source_dataset = SourceDataset(source, output_directory, stats, decisions)
    rows = shuffle_rows(source_dataset.iter_rows(), seed)
    candidates: defaultdict[str, list[Layout]] = defaultdict(list)
    for row in rows:
        objects = [item for item in row.objects if item.box and item.angles]
        if row.meta.get("rejected"):
            stats.counts["images passed over: rejected in review"] += 1
        elif not objects:
            stats.counts["images passed over: no object with a box and angles"] += 1
        else:
            subset = str(infer_subset(row.replace(objects=objects, meta=None)))
            candidates[subset].append(row.replace(objects=objects, meta=row.meta | {"subset": subset}))
    if not candidates:
        raise PoseAdapterError(
            f"{source} has no object with a box and angles. `poseadapter dataset annotate` adds them."
        )
    sampled = []
    for subset, size in sizes.items():
        subset_rows = source_dataset.take_valid_rows(candidates[subset], size)
        sampled += subset_rows
        stats.counts[f"sampled for {subset}"] = len(subset_rows)
        if len(subset_rows) < size:
            stats.notes.append(f"{subset} is short: {source} has only {len(subset_rows):,} of the {size:,} requested.")
    if any(str(row.meta.get("split")).startswith("train") for row in sampled):
        stats.notes.append("These images come from a training split. The paper samples from COCO's validation split.")
    inputs = {"dataset": source_dataset.digest, "sizes": dict(sizes), "seed": seed}
    with lock_output_directory(output_directory, "dataset benchmark", inputs, may_change=["dataset"], sources=[source]):
        save_derived_dataset(
            output_directory, source_dataset.copy_rows(sampled, output_directory), stats, [source_dataset], decisions
        )
    return stats


def _get_group(row: Layout) -> str:
    return str(row.meta.get("group", row.file_name))


def shuffle_rows(rows: Iterable[Layout], seed: int) -> list[Layout]:
    """Return `rows` in a pseudorandom order whose sort key depends only on `seed` and the row's file name."""
    return sorted(rows, key=lambda row: hash_json([seed, row.file_name]))


def _select_test_groups(rows: list[Layout], test_fraction: float, seed: int) -> set[str]:
    groups_by_source = defaultdict(list)
    for row in rows:
        groups_by_source[str(row.meta.get("source"))].append(_get_group(row))
    counts = ((groups, math.ceil(round(test_fraction * len(groups), 6))) for groups in groups_by_source.values())
    return {group for groups, count in counts for group in select_holdout_groups(groups, count, seed)}

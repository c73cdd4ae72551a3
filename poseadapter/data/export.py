"""Export a dataset as Parquet, which Hugging Face `datasets` loads without losing rows or columns.

`datasets` infers a JSONL file's columns from its first rows, and an image directory's splits from file names such as
`test-2.png`. Parquet declares its schema and the dataset card lists the files, so nothing is inferred.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats
from poseadapter.data.image_files import read_sanitized_bytes
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.data.splits import find_dataset_splits
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import rename_to_backup
from poseadapter.io.output_directory import lock_output_directory, remove_outputs, stage_output_file, write_output
from poseadapter.layout import Layout
from poseadapter.layout.meshes import get_mesh_name

SHARD_BYTES = 400 * 2**20
_GROUP_ROWS = 100
_TEXT, _NUMBER = pa.string(), pa.float64()
_OBJECT = pa.struct(
    {"caption": _TEXT, "category": _TEXT, "box": pa.list_(_NUMBER), "depth": _NUMBER, "mesh": _TEXT}
    | {"azimuth": _NUMBER, "polar": _NUMBER, "rotation": _NUMBER, "meta": _TEXT}
)
_SCHEMA = pa.schema(
    {"image": pa.struct({"bytes": pa.binary(), "path": _TEXT}), "file_name": _TEXT, "version": pa.int64()}
    | {"prompt": _TEXT, "background": _TEXT, "full_prompt": _TEXT, "objects": pa.list_(_OBJECT)}
    | {"width": pa.int64(), "height": pa.int64(), "aspect": _NUMBER, "meta": _TEXT},
    metadata={"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})},
)
_DATASET_CARD = """
# Layouts with boxes and angles

{stats.row_count:,} images with {stats.object_count:,} objects, {stats.oriented_count:,} of them with angles, \
exported by PoseAdapter.
Each image stays under its source's licence.

| Column | Meaning |
| --- | --- |
| `full_prompt` | `prompt`, or else the captions and `background` joined |
| `objects.box` | x min, y min, x max, y max, as fractions of the image from its top left |
| `objects.azimuth` | Degrees: 0 faces the viewer and 90 faces image-left. Null means no orientation. |
| `objects.polar` | Degrees: positive means that the camera is above |
| `objects.rotation` | Degrees: positive is counter-clockwise |
| `objects.depth` | Smaller is nearer. Null means that the box that ends lower is nearer. |
| `objects.mesh` | The name of the object's proxy or mesh file, if its layout gave one |
| `meta`, `objects.meta` | JSON text: the source, and what made each label |
"""


def export_dataset(source: Path, output_directory: Path) -> DatasetBuildStats:
    """Write Parquet shards with embedded images. `source` is a dataset, or the output of `dataset split`."""
    stats = DatasetBuildStats([source])
    source_datasets = {
        split: SourceDataset(root, output_directory, stats) for split, root in find_dataset_splits(source).items()
    }
    inputs = {split: source_dataset.digest for split, source_dataset in source_datasets.items()}
    with lock_output_directory(output_directory, "dataset export", inputs, may_change=True, sources=[source]):
        shards = [
            name
            for split, source_dataset in source_datasets.items()
            for name in _write_split(source_dataset, output_directory, split)
        ]
        # A glob pattern stays valid in an edited card when a later export has a different number of shards.
        files = [{"split": split, "path": f"data/{split}-*.parquet"} for split in source_datasets]
        header = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": files}]})
        write_output(output_directory / "README.md", f"---\n{header}---\n{_DATASET_CARD.format(stats=stats)}", "keep")
        remove_outputs(output_directory, keep=[*shards, "README.md"])
        for stale_shard in sorted(
            set(output_directory.glob("data/*.parquet")) - {output_directory / name for name in shards}
        ):
            if re.fullmatch(r"(train|test)-\d{5}", stale_shard.stem):  # the card's pattern would load its rows too
                stats.notes.append(
                    f"{stale_shard} is not part of this export, and is now {rename_to_backup(stale_shard).name}."
                )
    return stats


def _write_split(source_dataset: SourceDataset, output_directory: Path, split: str) -> list[str]:
    shard_names: list[str] = []
    records = _iter_records(source_dataset)
    for first_record in records:
        shard_names.append(f"data/{split}-{len(shard_names):05d}.parquet")
        remaining_records, shard_bytes = chain([first_record], records), 0
        with (
            stage_output_file(output_directory / shard_names[-1], "backup") as temporary_path,
            pq.ParquetWriter(temporary_path, _SCHEMA) as writer,
        ):
            while shard_bytes < SHARD_BYTES and (row_group := list(islice(remaining_records, _GROUP_ROWS))):
                table = pa.Table.from_pylist(row_group, _SCHEMA)
                writer.write_table(table)
                shard_bytes += table.nbytes
    if not shard_names:
        raise PoseAdapterError(
            f"{source_dataset.root} has no valid row to export.\n{source_dataset.stats.format_summary()}".rstrip()
        )
    return shard_names


def _iter_records(source_dataset: SourceDataset) -> Iterator[dict[str, Any]]:
    for row in source_dataset.iter_rows(assign_ids=False):
        with source_dataset.stats.record_errors(BROKEN_IMAGE):
            image = {"bytes": read_sanitized_bytes(source_dataset.get_image_path(row)), "path": row.file_name}
            yield {"image": image} | _build_record(source_dataset.stats.count_row(row))


def _build_record(row: Layout) -> dict[str, Any]:
    """Return the column values of `row`. `meta` has no fixed schema, so it is stored as JSON text."""
    objects = [
        item.to_dict() | {"meta": json.dumps(item.meta), "mesh": get_mesh_name(item.mesh)} for item in row.objects
    ]
    return row.to_dict() | {"full_prompt": row.full_prompt, "objects": objects, "meta": json.dumps(row.meta)}

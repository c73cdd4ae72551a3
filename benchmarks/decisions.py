"""Measure how the CPU time of applying review decisions scales with the row count.

Every row has a decision, and every image has the same size in bytes, which is the worst case for the lookup.
"""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.identity import get_image_identity, get_object_id, with_ids
from poseadapter.io.fingerprints import hash_file
from poseadapter.layout import Layout

ROW_COUNTS, REPEATS = (2_000, 20_000), 3
BOXES = [0.1, 0.1, 0.4, 0.9], [0.5, 0.1, 0.9, 0.9]


def write_dataset(root: Path, row_count: int, version: int) -> Path:
    """Write `row_count` rows, and a decisions file in format `version` that rejects each row's first object."""
    root.mkdir(parents=True)
    rows, lines = [], []
    for index in range(row_count):
        (image_path := root / f"{index}.png").write_bytes(index.to_bytes(100))
        objects = [{"caption": "a car", "category": "car", "box": box} for box in BOXES]
        row = Layout.parse({"file_name": image_path.name, "objects": objects})
        record = {"version": version, "id": str(index), "picture": hash_file(image_path), "size": 100}
        record |= {"category": "car", "box": BOXES[0], "verdict": "reject"}
        if version == 2:
            identity = get_image_identity(row := with_ids(row, image_path))
            record |= {"revision": f"r{index}", "image": identity.id, "name": identity.name}
            record |= {"object": get_object_id(row.objects[0]), "others": [["car", BOXES[1]]]}
        rows.append(row)
        lines.append(json.dumps(record) + "\n")
    write_rows(root, rows)
    (root.parent / "review.jsonl").write_text("".join(lines))
    return root


def measure_cpu_seconds(root: Path) -> float:
    """Return the CPU time of reading the dataset at `root` and applying its decisions."""
    start = time.process_time()
    rows = read_dataset(root).rows
    elapsed = time.process_time() - start
    assert all(len(row.objects) == 1 for row in rows)
    return elapsed


if __name__ == "__main__":
    print("| Decisions file | 2,000 rows | 20,000 rows | Ratio |\n| --- | ---: | ---: | ---: |")
    for version in (2, 1):
        with TemporaryDirectory() as directory:
            roots = [write_dataset(Path(directory, str(count), "dataset"), count, version) for count in ROW_COUNTS]
            small_time, large_time = map(
                min, zip(*([measure_cpu_seconds(root) for root in roots] for _ in range(REPEATS)), strict=True)
            )
        print(f"| Format {version} | {small_time:.2f} s | {large_time:.2f} s | {large_time / small_time:.1f} |")

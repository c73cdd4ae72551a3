"""The trainer's startup time against the dataset size, excluding the model and the caches.

    python benchmarks/training_startup.py [--rows 11000 110000] [--photos DIR]

Each size starts twice in a fresh process. The first start reads every file; the second uses the metadata cache.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path


def make_dataset(root: Path, count: int, photos: Path | None) -> None:
    """Rows with unique prompts and captions, over links to a few images: `photos`, or rendered JPEGs."""
    from poseadapter.data.synthetic import random_layout, render

    root.mkdir()
    layouts = [random_layout(0, index) for index in range(200)]
    images = [path.read_bytes() for path in sorted(photos.glob("*.jpg"))] if photos else []
    originals = [root / f"original-{index}.jpg" for index in range(len(images) or 20)]
    for index, path in enumerate(originals):
        if images:
            path.write_bytes(images[index])
        else:
            render(layouts[index], (640, 480)).save(path, quality=95)
    with (root / "metadata.jsonl").open("w") as file:
        for index, layout, original in zip(range(count), cycle(layouts), cycle(originals), strict=False):
            row = layout.to_dict() | {"file_name": f"{index}.jpg", "prompt": f"{layout.full_prompt}, {index} " * 3}
            for number, item in enumerate(row["objects"]):
                item["caption"] += f" that is number {number} in image {index}"
            (root / row["file_name"]).hardlink_to(original)
            file.write(json.dumps(row) + "\n")


def get_peak_memory_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def time_startup(root: Path) -> None:
    """Time a new process up to the first step's examples, excluding the models and the caches."""
    start_time = time.perf_counter()
    from poseadapter.cli.train import compose_config
    from poseadapter.training import run  # noqa: F401  (its imports are part of the wait)
    from poseadapter.training.rows import ImageMetadataCache, check_rows
    from poseadapter.training.sampler import BatchSampler

    imported, libraries = time.process_time(), get_peak_memory_gb()
    config = compose_config([f"data.root={root}", "output_dir=unused"])
    metadata_cache = ImageMetadataCache(root / "cache")
    data = check_rows(config, 512, metadata_cache)
    metadata_cache.save()
    del metadata_cache
    data.get_fingerprints()
    BatchSampler(data.rows, config.data, config.train.batch_size, config.seed).get_batch(0)
    print(
        f"{len(data.rows):>8,} rows: {time.perf_counter() - start_time:5.1f} s wall, {time.process_time():5.1f} s CPU "
        f"({imported:.1f} s of it imports), {get_peak_memory_gb():.3f} GB peak ({libraries:.3f} GB of it imports)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[11_000, 110_000])
    parser.add_argument("--photos", type=Path, help="a directory of JPEGs to use as the images")
    parser.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        return time_startup(arguments.start)
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            make_dataset(Path(directory) / "data", count, arguments.photos)
            for label in ("first start ", "second start"):
                print(label, end=" ", flush=True)
                subprocess.run([sys.executable, __file__, "--start", f"{directory}/data"], check=True)


if __name__ == "__main__":
    main()

"""Time `poseadapter dataset coco` on synthetic annotations the size of train2017, and on a tenth of that.

Objects have polygons, so the file is as large as the real one. Images are small, so the timings exclude the disk I/O
of copying real images. A quarter of the images have metadata to remove.
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

IMAGE_COUNT, OBJECT_COUNT = 118_000, 860_000


def write_source(root: Path, fraction: float) -> int:
    """Write `fraction` of a train2017-sized COCO dataset to `root`, and return its instances file's size in bytes."""
    rng, image_count = random.Random(0), round(IMAGE_COUNT * fraction)
    for directory in ("annotations", "train2017"):
        (root / directory).mkdir(parents=True)
    files = [io.BytesIO() for _ in range(4)]
    for index, file in enumerate(files):
        Image.new("L", (64, 48)).save(file, "JPEG", comment="" if index else "a camera's note")
    images = [{"id": n, "file_name": f"{n:012d}.jpg", "width": 64, "height": 48} for n in range(image_count)]
    for n in range(image_count):
        (root / "train2017" / f"{n:012d}.jpg").write_bytes(files[n % 4].getvalue())
    categories = [{"id": n, "name": f"thing {n}"} for n in range(80)]
    polygon = json.dumps([[round(rng.uniform(0, 640), 2) for _ in range(56)]], separators=(",", ":"))
    path = root / "annotations" / "instances_train2017.json"
    with path.open("w") as text:
        text.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for n in range(round(OBJECT_COUNT * fraction)):
            box = [round(rng.uniform(1, 24), 2) for _ in range(4)]
            label = {"id": n, "image_id": rng.randrange(image_count), "category_id": n % 80, "iscrowd": 0, "bbox": box}
            text.write(
                f'{"," * bool(n)}{{"segmentation":{polygon},"area":{box[2] * box[3] / 2},{json.dumps(label)[1:]}'
            )
        text.write("]}")
    captions = [{"image_id": n // 5, "caption": f"A sentence about image number {n}."} for n in range(5 * image_count)]
    path.with_name("captions_train2017.json").write_text(json.dumps({"annotations": captions}))
    return path.stat().st_size


def measure_conversions(fraction: float, checkouts: list[Path]) -> None:
    """Convert `fraction` of train2017 with each of `checkouts` simultaneously, and print the CPU time and memory."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        size = write_source(source := Path(temporary_directory, "coco"), fraction)
        command = [sys.executable, "-m", "poseadapter", "dataset", "coco", source, "--out"]
        processes = [
            subprocess.Popen([*command, source.with_name(str(index))], cwd=checkout, stdout=subprocess.DEVNULL)
            for index, checkout in enumerate(checkouts)
        ]
        for checkout, process in zip(checkouts, processes, strict=True):
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"The conversion failed with wait status {status}.")
            peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            summary = f"{usage.ru_utime:.1f} s user, {usage.ru_stime:.1f} s system, {peak_bytes / 1e9:.2f} GB peak"
            print(f"{checkout}: {fraction:.0%} of train2017, {size / 1e6:.0f} MB: {summary}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 1], help="Fractions of train2017's size.")
    parser.add_argument(
        "--against", type=Path, nargs="*", default=[], help="Other checkouts, which run simultaneously."
    )
    options = parser.parse_args()
    for fraction in options.fractions:
        measure_conversions(fraction, [Path(__file__).resolve().parents[1], *options.against])

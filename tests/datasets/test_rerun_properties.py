"""Random user edits, decisions and source changes, interleaved with reruns of each command that writes a dataset."""

import json
import random
from functools import partial

import pytest
from PIL import Image

from poseadapter.annotators.interfaces import Orientation
from poseadapter.data.annotation.annotator import AnnotationConfig
from poseadapter.data.annotation.job import annotate_dataset
from poseadapter.data.calibration import calibrate_dataset
from poseadapter.data.curation import get_review_record
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.derived_datasets import curate_dataset, merge_datasets, sample_benchmark, split_dataset
from poseadapter.data.detection_export import export_detections
from poseadapter.data.export import export_dataset
from poseadapter.data.identity import get_object_id, list_all_objects
from poseadapter.data.kitti_export import export_kitti
from poseadapter.data.review import DatasetReview, open_review
from poseadapter.data.settings import CalibrationConfig, CurationRules
from poseadapter.data.sources.coco import read_coco
from poseadapter.data.sources.images import read_images
from poseadapter.data.sources.kitti import read_kitti
from poseadapter.data.synthetic import write_dataset
from poseadapter.dataset_generation import job, subjects
from poseadapter.dataset_generation.scenes import SceneSampler
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.layout import Layout
from poseadapter.ranks import Ranks


def create_noise_image(rng):
    return Image.frombytes("RGB", (40, 20), rng.randbytes(40 * 20 * 3))


class Source:
    """One set of images and labels in `root`, in KITTI, COCO and CSV format, and as the dataset `root / "read"`."""

    def __init__(self, root, rng):
        self.root, self.rng, self.frames = root, rng, {}
        for directory in ("kitti/label_2", "kitti/image_2", "kitti/calib"):
            (root / directory).mkdir(parents=True)
        self.images, self.dataset = root / "kitti/image_2", root / "read"
        for _ in range(6):
            self.add_frame()

    def add_frame(self):
        name = f"{len(self.frames):06d}"
        self.frames[name] = self.rng.sample([1, 14, 27], self.rng.randint(1, 2))
        create_noise_image(self.rng).save(self.images / f"{name}.png")
        (self.root / f"kitti/calib/{name}.txt").write_text("P2: 50 0 20 0 0 50 10 0 0 0 1 0\n")

    def change_labels_and_images(self):
        self.add_frame()
        name = self.rng.choice(list(self.frames))
        self.frames[name] = self.frames[name][1:]
        path = self.rng.choice(sorted(self.images.iterdir()))
        image = Image.open(path)
        image.putpixel((0, 0), tuple(self.rng.randbytes(3)))
        image.save(path)

    def write_labels(self):
        for name, edges in self.frames.items():
            lines = [f"Car 0 0 0 {x} 4 {x + 10} 16 2 2 4 0 1 9 1\n" for x in edges]
            (self.root / f"kitti/label_2/{name}.txt").write_text("".join(lines))
        boxes = [(name, x) for name, edges in self.frames.items() for x in edges]
        labels = {
            "images": [{"id": name, "file_name": f"{name}.png", "width": 40, "height": 20} for name in self.frames],
            "categories": [{"id": 1, "name": "car"}],
            "annotations": [{"image_id": name, "category_id": 1, "bbox": [x, 4, 10, 12]} for name, x in boxes],
        }
        (self.root / "coco.json").write_text(json.dumps(labels))
        lines = [f"{name}.png,car,{x},4,{x + 10},16\n" for name, x in boxes]
        (self.root / "labels.csv").write_text("file_name,category,x_min,y_min,x_max,y_max\n" + "".join(lines))
        read_kitti(self.root / "kitti", self.dataset)


class ConstantEstimator:
    def estimate(self, images, detections):
        return [[Orientation(0, 0, 0, 0.9)] for _ in images]


def generate_scenes(source, output_directory):
    """Run `dataset generate` with a random count."""
    scenes = SceneSampler(subjects.from_categories(["truck"]), max_objects=2, toys=True)
    return job.GenerationJob(scenes, source.rng.randint(3, len(source.frames) + 2), output_directory).run(
        lambda _, seeds: [create_noise_image(random.Random(seed)) for seed in seeds],
        {},
        Evaluators(None, None),
        Ranks(),
    )


DATASET_COMMANDS = {
    "kitti": lambda source, out: read_kitti(source.root / "kitti", out),
    "kitti crops": lambda source, out: read_kitti(source.root / "kitti", out, crops=2),
    "coco": lambda source, out: read_coco(source.images, out, annotations=source.root / "coco.json"),
    "images": lambda source, out: read_images(source.images, out, source.root / "labels.csv"),
    "curate": lambda source, out: curate_dataset(source.dataset, out, CurationRules()),
    "merge": lambda source, out: merge_datasets([source.dataset], out),
    "split": lambda source, out: split_dataset(source.dataset, out, 0.2),
    "benchmark": lambda source, out: sample_benchmark(source.dataset, out),
    "annotate": lambda source, out: annotate_dataset(source.dataset, out, AnnotationConfig(None, None, None)),
    "calibrate": lambda source, out: calibrate_dataset(
        source.dataset, out, CalibrationConfig(), "a", ConstantEstimator
    ),
    "generate": generate_scenes,
    "synthetic": lambda _, out: write_dataset(out, 4, sizes=[(32, 32)], max_objects=2),
}
EXPORT_COMMANDS = {"parquet": export_dataset, "kitti": export_kitti} | {
    name: partial(export_detections, label_format=name) for name in ("coco", "yolo")
}


def replace_file(path, write):
    """Replace `path` with a new file, so that its hard links in other datasets are unchanged. Return its bytes."""
    path.unlink(missing_ok=True)
    write(path)
    return path.read_bytes()


def retouch_image(path, rng):
    image = Image.open(path).convert("RGB")
    image.putpixel((1, 1), tuple(rng.randbytes(3)))
    return replace_file(path, image.save)


def make_decision(review, rng, caption):
    """Add, rename or reject a random object. Return the decision's id, and the expected verdict and caption."""
    index = rng.randrange(len(review))
    key, objects = review.get_image_key(index), review.get_objects(index)
    if not objects or rng.random() < 0.4:
        object_id = review.add_object(key, caption)[0]
    else:
        object_id, verdict = get_object_id(rng.choice(objects)), rng.choice(["accept", "accept", "reject"])
        review.decide_object(key, object_id, verdict, {"caption": caption} if verdict == "accept" else {})
    (item,) = (item for item in review.get_objects(index) if get_object_id(item) == object_id)
    return get_review_record(item)["id"], (get_review_record(item)["verdict"], item.caption)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("command", DATASET_COMMANDS)
def test_rerun_loses_no_changed_file_or_decision(tmp_path, monkeypatch, read_files, command, seed):
    monkeypatch.setattr(job, "verify_images", lambda images, layouts, *_: layouts)
    rng, output_directory = random.Random(f"{command}/{seed}"), tmp_path / "datasets/out"
    source = Source(tmp_path / "source", rng)
    user_files, added_images, backgrounds, decisions = {}, {}, {}, {}
    for iteration in range(5):
        source.write_labels()
        stats = DATASET_COMMANDS[command](source, output_directory)
        roots = [path.parent for path in sorted(output_directory.rglob("metadata.jsonl"))]
        rows = [(root, row) for root in roots for row in read_dataset(root).rows]

        contents = list(read_files(output_directory).values())
        assert all(content in contents for content in user_files.values())
        assert all(any(text.encode() in content for content in contents) for text in backgrounds.values())
        images_by_prompt = {row.prompt: (root / row.file_name).read_bytes() for root, row in rows}
        assert {prompt: images_by_prompt.get(prompt) for prompt in added_images} == added_images
        applied = {
            get_review_record(item).get("id"): (get_review_record(item).get("verdict"), item.caption)
            for _, row in rows
            for item in list_all_objects(row)
        }
        problems = "" if command == "synthetic" else "".join(stats.list_portable_problems())
        for decision_id, (verdict, caption) in decisions.items():
            if decision_id in applied:
                assert applied[decision_id] == (verdict, caption)
            elif verdict == "accept" and command != "benchmark":  # a benchmark samples only some images and objects
                assert decision_id in problems

        root = rng.choice(roots)
        stored_rows = read_dataset(root, apply_decisions=False).rows
        built_indices = [index for index, row in enumerate(stored_rows) if row.prompt not in added_images]
        path = root / stored_rows[rng.choice(built_indices)].file_name
        user_files[path] = retouch_image(path, rng)
        row = stored_rows[index := rng.choice(built_indices)]
        stored_rows[index] = row.replace(background=f"edit {iteration}")
        backgrounds[row.file_name] = f"edit {iteration}"
        # The next source frame, or a higher count, has this name.
        added_path = path.with_name(f"{len(source.frames):06d}.png")
        if not added_path.exists():
            added_images[f"mine {iteration}"] = replace_file(added_path, create_noise_image(rng).save)
            file_name = added_path.relative_to(root).as_posix()
            stored_rows.append(Layout.parse({"file_name": file_name, "prompt": f"mine {iteration}"}))
        write_rows(root, stored_rows)
        decisions.update([make_decision(DatasetReview(root), rng, f"object {iteration}")])  # an interrupted review
        if rng.random() < 0.7:
            with open_review(root) as review:
                decisions.update(make_decision(review, rng, f"object {iteration} {number}") for number in range(2))
        source.change_labels_and_images()


@pytest.mark.parametrize("command", EXPORT_COMMANDS)
def test_export_rerun_loses_no_changed_file(tmp_path, read_files, command):
    rng, output_directory = random.Random(command), tmp_path / "out"
    source, user_contents = Source(tmp_path / "source", rng), []
    for iteration in range(5):
        source.write_labels()
        EXPORT_COMMANDS[command](source.dataset, output_directory)
        files = read_files(output_directory)
        assert all(any(content in actual for actual in files.values()) for content in user_contents)
        paths = sorted(path for path in files if not path.name.startswith("."))
        for path in [*rng.sample(paths, 2), rng.choice(paths).with_stem(f"{len(source.frames):06d}")]:
            user_contents.append(f"edit {iteration} of {path.name}".encode())
            with path.open("ab") as file:
                file.write(user_contents[-1])
        source.change_labels_and_images()

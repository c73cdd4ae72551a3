"""Export a dataset with its angles in COCO or YOLO format, for training a detector or a pose estimator."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from poseadapter.data.annotation.labels import get_object_name, is_provisional
from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats
from poseadapter.data.image_files import STORED_SUFFIXES, FileNameAllocator, check_canvas, read_sanitized_bytes
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.data.splits import find_dataset_splits
from poseadapter.data.synthetic.masks import recover_instance_masks
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image, read_upright_size
from poseadapter.io.output_directory import lock_output_directory, remove_outputs, write_output
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box

_ANGLE_CONVENTION = (
    "Angles are in degrees. Azimuth 0 faces the viewer and 90 faces image-left; polar is positive when the camera is "
    "above; rotation is positive counter-clockwise."
)


class _ExportedImage(NamedTuple):
    """An exported image's file name, size and row, and the objects that have a box."""

    name: str
    size: tuple[int, int]
    row: Layout
    boxes: list[tuple[LayoutObject, Box]]
    mask_fields: list[dict[str, Any]]  # COCO's `segmentation` and `area` for each of `boxes`, or empty


def export_detections(source: Path, output_directory: Path, label_format: str) -> DatasetBuildStats:
    """Write `images/SPLIT/` and labels in `label_format`, "coco" or "yolo". `source` may be a `split` output."""
    stats = DatasetBuildStats([source])
    datasets = {
        split: SourceDataset(root, output_directory, stats) for split, root in find_dataset_splits(source).items()
    }
    inputs = {split: dataset.digest for split, dataset in datasets.items()}
    with lock_output_directory(
        output_directory, f"dataset export --format {label_format}", inputs, may_change=True, sources=[source]
    ):
        splits = {
            split: _copy_images(dataset, output_directory / "images" / split, with_masks=label_format == "coco")
            for split, dataset in datasets.items()
        }
        classes = sorted(
            {get_object_name(item) for images in splits.values() for image in images for item, _ in image.boxes}
        )
        written_paths = [f"images/{split}/{image.name}" for split, images in splits.items() for image in images]
        for name, text in (_generate_coco_files if label_format == "coco" else _generate_yolo_files)(splits, classes):
            write_output(output_directory / name, text)
            written_paths.append(name)
        remove_outputs(output_directory, keep=written_paths)
    if label_format == "yolo" and "test" not in splits:
        stats.notes.append("data.yaml validates on the training images. Export the output of `dataset split` instead.")
    return stats


def _copy_images(dataset: SourceDataset, image_directory: Path, with_masks: bool) -> list[_ExportedImage]:
    stats, name_allocator, images = dataset.stats, FileNameAllocator(), []
    for row in dataset.iter_rows():
        boxes = [(item, item.box) for item in row.objects if item.box]
        stats.counts["objects dropped: no box"] += len(row.objects) - len(boxes)
        if not boxes:
            stats.counts["images skipped: no object with a box"] += 1
            continue
        with stats.record_errors(BROKEN_IMAGE):
            path = dataset.get_image_path(row)
            check_canvas(row, path, size := read_upright_size(path))
            # YOLO names a label file by the image's stem, so a.jpg and a.png must differ in more than the suffix.
            stem = PurePosixPath(
                name_allocator.allocate_image_name(PurePosixPath(str(row.file_name)).with_suffix(".jpeg"))
            ).stem
            name = stem + STORED_SUFFIXES.get(path.suffix.lower(), ".jpg")
            write_output(image_directory / name, read_sanitized_bytes(path))
            stats.count_row(row.model_copy(update={"objects": [item for item, _ in boxes]}))
            stats.counts["boxes still provisional"] += sum(is_provisional(item, "box") for item, _ in boxes)
            stats.counts["objects classed by caption: no category"] += sum(not item.category for item, _ in boxes)
            masks = None
            if with_masks and row.meta.get("source") == "synthetic":
                masks = recover_instance_masks(row, open_image(path))
                stats.counts["rendered scenes without masks: the labels or the image were edited"] += masks is None
            images.append(_ExportedImage(name, size, row, boxes, [_encode_mask(mask) for mask in masks or []]))
    if not images:
        raise PoseAdapterError(
            f"{dataset.root} has no image with a box to export. `dataset annotate` detects boxes.\n"
            f"{stats.format_summary()}"
        )
    return images


def _generate_coco_files(splits: Mapping[str, list[_ExportedImage]], classes: list[str]) -> Iterator[tuple[str, str]]:
    info = {"contributor": "PoseAdapter", "description": _ANGLE_CONVENTION, "version": "1"}
    category_ids = {name: number for number, name in enumerate(classes, 1)}
    categories = [{"id": number, "name": name, "supercategory": name} for name, number in category_ids.items()]
    for split, images in splits.items():
        licences: dict[str, int] = {}
        image_entries: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        captions: list[dict[str, Any]] = []
        for number, (name, size, row, boxes, mask_fields) in enumerate(
            images, 1
        ):  # in COCO's evaluation, id 0 means no match
            image_entries.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
            if isinstance(licence := row.meta.get("licence"), str):
                image_entries[-1]["license"] = licences.setdefault(licence, len(licences) + 1)
            if group := row.meta.get("group"):
                image_entries[-1]["group"] = str(group)
            for (item, box), mask in zip(boxes, mask_fields or [{}] * len(boxes), strict=True):
                ids = {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category_ids[get_object_name(item)],
                }
                annotations.append(ids | _build_coco_annotation(item, box, size) | mask)
            if (row.prompt or row.background) and not is_provisional(row, "prompt"):
                captions.append({"id": number, "image_id": number, "caption": row.full_prompt})
        shared_fields = {
            "info": info,
            "licenses": [{"id": licence_id, "name": name} for name, licence_id in licences.items()],
            "images": image_entries,
        }
        yield (
            f"annotations/instances_{split}.json",
            json.dumps(shared_fields | {"categories": categories, "annotations": annotations}),
        )
        yield f"annotations/captions_{split}.json", json.dumps(shared_fields | {"annotations": captions})


def _build_coco_annotation(item: LayoutObject, box: Box, size: tuple[int, int]) -> dict[str, Any]:
    x0, y0, x1, y1 = (fraction * side for fraction, side in zip(box, size * 2, strict=True))
    bbox = [round(value, 4) for value in (x0, y0, x1 - x0, y1 - y0)]
    fill = item.meta.get("fill")
    area = bbox[2] * bbox[3] * (fill if isinstance(fill, int | float) else 1)
    extra_fields = {
        "caption": None if is_provisional(item, "caption") else item.caption,
        "orientation": item.angles and dict(zip(("azimuth", "polar", "rotation"), item.angles, strict=True)),
        "depth": item.depth,
    }
    standard_fields = {"bbox": bbox, "area": round(area, 4), "iscrowd": 0, "segmentation": []}
    return standard_fields | {key: value for key, value in extra_fields.items() if value is not None}


def _encode_mask(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """Return the `area` of `mask`, and its `segmentation` as column-major run lengths that start with zeros."""
    run_starts = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
    counts = np.diff(run_starts, prepend=0, append=mask.size).tolist()
    return {"segmentation": {"size": list(mask.shape), "counts": counts}, "area": int(mask.sum())}


def _generate_yolo_files(splits: Mapping[str, list[_ExportedImage]], classes: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each file's path and text. Angles have separate files: Ultralytics reads extra columns as a polygon."""
    class_ids = {name: class_id for class_id, name in enumerate(classes)}
    for split, images in splits.items():
        for image in images:
            labels, angles = [], []
            for item, (x0, y0, x1, y1) in image.boxes:
                coordinates = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
                labels.append(
                    " ".join([str(class_ids[get_object_name(item)]), *(f"{value:.7f}" for value in coordinates)])
                )
                angles.append(" ".join([labels[-1], *map(str, item.angles or ["nan"] * 3)]))
            name = PurePosixPath(image.name).with_suffix(".txt")
            yield f"labels/{split}/{name}", "\n".join(labels) + "\n"
            yield f"angles/{split}/{name}", "\n".join(angles) + "\n"
    split_directories = {"train": "images/train", "val": f"images/{'test' if 'test' in splits else 'train'}"}
    header = "# angles/ repeats each line of labels/, and adds azimuth, polar and rotation, or nan.\n"
    header += f"# {_ANGLE_CONVENTION}\n"
    yield "data.yaml", header + yaml.safe_dump(split_directories | {"names": dict(enumerate(classes))}, sort_keys=False)

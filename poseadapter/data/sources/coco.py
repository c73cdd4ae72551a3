"""Reader for COCO-format detection data, including labelling tools' exports and `dataset export` with angles."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats, build_dataset, track_progress
from poseadapter.data.decisions import DecisionStore
from poseadapter.data.image_files import FileNameAllocator, copy_image, copy_unrotated_image
from poseadapter.data.sources.coco_frames import FrameResolver, Size
from poseadapter.data.sources.coco_labels import CocoImage, CocoLabels, Instance, read_instances, read_prompts
from poseadapter.data.sources.coco_paths import ImageDirectory, find_annotations, get_split_name
from poseadapter.data.sources.files import require_directory
from poseadapter.data.sources.labels import NO_OBJECTS, create_labelled_object, normalize_box, select_largest_objects
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_file
from poseadapter.layout import Layout, LayoutObject

_ANGLES = ("azimuth", "polar", "rotation")
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9A-Za-z]+(?=\.\w+$)")  # distinguishes augmented copies of an image


def read_coco(
    source: Path,
    output_directory: Path,
    split: str | None = None,
    annotations: Path | None = None,
    categories: Sequence[str] = (),
    captions: bool = True,
    exif: bool | None = None,
    decisions: Path | None = None,
) -> DatasetBuildStats:
    """Convert `split`, or the images labelled in the file `annotations`. Empty `categories` selects all.

    `exif` specifies whether the boxes were drawn after applying the EXIF orientation. None infers it from the file.
    """
    require_directory(source)
    stats = DatasetBuildStats([source, *([annotations.parent] if annotations else [])])
    annotations = annotations or find_annotations(source, split, stats.notes)
    split = get_split_name(annotations)
    caption_file = annotations.with_name(f"captions_{split}.json")
    labels = read_instances(annotations, stats)
    prompts = read_prompts(caption_file, stats) if captions and caption_file.exists() else {}
    image_directory = ImageDirectory(source, annotations, [image.file_name for image in labels.images])
    frame_resolver = FrameResolver(labels, image_directory, exif)
    reader = _CocoReader(
        labels, prompts, _select_categories(labels, categories), split, image_directory, frame_resolver, stats
    )
    inputs = {
        "annotations": hash_file(annotations),
        "captions": hash_file(caption_file) if prompts else None,
        "categories": sorted(categories),
    }
    return build_dataset(
        output_directory,
        "coco",
        inputs,
        partial(reader.iter_rows, output_directory),
        stats,
        decisions,
        [source, annotations],
    )


def _select_categories(labels: CocoLabels, categories: Sequence[str]) -> dict[str, str]:
    """Return the names of the requested `categories`, keyed by id."""
    names, requested = labels.categories, {name.replace("_", " ").casefold() for name in categories}
    if unknown := requested - {name.casefold() for name in names.values()}:
        raise PoseAdapterError(
            f"--categories names {', '.join(sorted(unknown))}, but the labels have {', '.join(sorted(names.values()))}."
        )
    return {key: name for key, name in names.items() if not requested or name.casefold() in requested}


@dataclass
class _CocoReader:
    labels: CocoLabels
    prompts: dict[str, str]
    category_names: dict[str, str]
    split: str
    image_directory: ImageDirectory
    frame_resolver: FrameResolver
    stats: DatasetBuildStats

    def iter_rows(self, output_directory: Path, decision_store: DecisionStore) -> Iterator[Layout]:
        names, has_decisions = FileNameAllocator(), len(decision_store) > 0
        for image in track_progress(self._select_unique_images(), "images"):
            with self.stats.record_errors(BROKEN_IMAGE):
                has_added_object = has_decisions and self._has_added_object(image, decision_store)
                if not (instances := self._filter_instances(image)) and not has_added_object:
                    self.stats.counts[NO_OBJECTS] += 1
                    continue
                relative_path = self.image_directory.locate(image.file_name)
                image_path = self.image_directory.path / relative_path
                frame = self.frame_resolver.resolve(image, image_path)
                objects = select_largest_objects(list(self._iter_objects(instances, image, frame.size)), self.stats)
                name = names.allocate_image_name(relative_path)
                if not objects and not has_added_object:
                    self.stats.counts[NO_OBJECTS] += 1
                    continue
                fields = self._build_row_fields(image, relative_path)
                row = Layout.parse({"file_name": name, **fields}, name).model_copy(update={"objects": objects})
                (copy_image if frame.needs_transpose else copy_unrotated_image)(image_path, output_directory / name)
                yield row
        self.stats.notes += self.frame_resolver.get_notes()

    def _has_added_object(self, image: CocoImage, decision_store: DecisionStore) -> bool:
        with suppress(PoseAdapterError):  # a missing image is reported only if it has labels
            path = self.image_directory.path / self.image_directory.locate(image.file_name)
            return decision_store.has_added_object(
                Layout.parse({"file_name": path.name, "meta": {"source": "coco"}}), path
            )
        return False

    def _select_unique_images(self) -> list[CocoImage]:
        """Return the images whose id is unique. Manually merged files can contain duplicate ids."""
        by_id: defaultdict[str, dict[str, CocoImage]] = defaultdict(dict)
        for image in self.labels.images:
            by_id[str(image.id)].setdefault(image.file_name, image)
        unlisted = (entries for key, entries in self.labels.instances.items() if key not in by_id)
        self.stats.counts["objects dropped: their image is not listed"] += sum(map(len, unlisted))
        images: list[CocoImage] = []
        for key, entries in by_id.items():
            if len(entries) == 1:
                images += entries.values()
            else:
                self.stats.problems["images skipped: their id is not unique"] += [
                    f"{name} shares the id {key}, so its boxes are ambiguous." for name in map(_get_basename, entries)
                ]
        return images

    def _filter_instances(self, image: CocoImage) -> list[Instance]:
        instances = []
        for instance in self.labels.instances.get(str(image.id), []):
            if (key := str(instance.category_id)) not in self.category_names:
                reason = "other" if key in self.labels.categories else "unlisted"
                self.stats.counts[f"objects dropped: {reason} category"] += 1
            elif instance.is_crowd:
                self.stats.counts["objects dropped: crowd region"] += 1
            else:
                instances.append(instance)
        return instances

    def _iter_objects(self, instances: list[Instance], image: CocoImage, size: Size) -> Iterator[LayoutObject]:
        is_label_studio_export = self.labels.is_label_studio_export
        for instance in instances:
            # Label Studio scales percentages by the upright size for rectangles, and the declared size for polygons.
            scale = (image.size or size) if is_label_studio_export and instance.outline else size
            if (corners := instance.corners) is None or (box := normalize_box(corners, scale)) is None:
                self.stats.counts["objects dropped: empty box"] += 1
                continue
            orientation = instance.orientation
            angles = (
                tuple(map(orientation.get, _ANGLES))
                if isinstance(orientation, dict) and orientation.keys() == {*_ANGLES}
                else None
            )
            category = self.category_names[str(instance.category_id)]
            caption = instance.caption if isinstance(instance.caption, str) else None
            depth = instance.depth if isinstance(instance.depth, int | float) else None
            meta: dict[str, Any] = {
                key: value for key, value in (("id", instance.id), ("fill", instance.fill)) if value is not None
            }
            try:
                if angles or caption or depth is not None:
                    yield create_labelled_object("coco", category, box, angles, caption=caption, depth=depth, **meta)
                else:  # `box` is already valid, and validating each object would take a tenth of the conversion time
                    template = _create_template_object(category)
                    yield template.model_copy(update={"box": box, "meta": template.meta | meta})
            except PoseAdapterError as error:
                self.stats.problems["annotations skipped: bad entry"].append(
                    f"{_get_basename(image.file_name)}: {error}"
                )

    def _build_row_fields(self, image: CocoImage, relative_path: PurePosixPath) -> dict[str, Any]:
        group = image.group if isinstance(image.group, str) else f"coco/{_ROBOFLOW_COPY.sub('', str(relative_path))}"
        meta: dict[str, Any] = {"source": "coco", "split": self.split, "id": image.id, "group": group}
        if licence := self.labels.licences.get(str(image.license)):
            meta["licence"] = licence
        if prompt := self.prompts.get(str(image.id)):
            meta["made_by"] = {"prompt": "coco"}
        return {"prompt": prompt, "meta": meta}


@lru_cache(maxsize=4096)
def _create_template_object(category: str) -> LayoutObject:
    return create_labelled_object("coco", category, (0, 0, 1, 1))


def _get_basename(file_name: str) -> str:
    return PureWindowsPath(file_name).name  # accepts both path separators

"""Validate every row and image before a model loads, and store the fields that training needs."""

import hashlib
import json
import logging
import os
import pickle
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from poseadapter.data.dataset import iter_rows
from poseadapter.data.holdout import select_holdout_groups
from poseadapter.data.image_files import check_canvas
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json, replace_atomically
from poseadapter.io.images import open_image, read_upright_size
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box
from poseadapter.layout.objects import WORLD_POSE_KEYS
from poseadapter.training import transforms
from poseadapter.training.config import DataConfig, TrainConfig
from poseadapter.training.transforms import ANGLE_KEYS, Size

logger = logging.getLogger(__name__)

_IMAGE_TRAILERS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # the last bytes of a complete JPEG and PNG
_CHUNK_SIZE = 64
_TEMPLATE_OBJECT = LayoutObject.model_construct(
    caption=""
)  # copying it is several times as fast as constructing an object
_NON_CONDITION_KEYS = ("mesh", "category", "meta", "name", "image", *WORLD_POSE_KEYS)  # rows are projected to 2.5D


class Row(NamedTuple):
    """A validated row. Boxes are relative to the full upright image, whose `window` is resized to `size`."""

    source: str
    content_hash: str
    size: Size
    may_flip: bool
    group: str
    has_objects: bool
    packed: bytes  # the remaining fields, pickled to save memory

    @property
    def path(self) -> str:
        """The path of the image file."""
        return pickle.loads(self.packed)[0]

    @property
    def window(self) -> Box:
        """The crop window used for training."""
        return pickle.loads(self.packed)[1]

    @property
    def prompt(self) -> str:
        """The full prompt."""
        return pickle.loads(self.packed)[2]

    @property
    def items(self) -> tuple[LayoutObject, ...]:
        """The row's objects, with all their keys."""
        keys, objects = LayoutObject.model_fields, pickle.loads(self.packed)[3]
        return tuple(_TEMPLATE_OBJECT.model_copy(update=dict(zip(keys, values, strict=True))) for values in objects)


class ImageMetadataCache:
    """A persistent cache of each image's content hash and upright size, invalidated when the file changes."""

    def __init__(self, cache_dir: Path) -> None:
        self._path = cache_dir / "pictures-v1.json"
        self._entries: dict[str, str] = read_json(self._path) if self._path.is_file() else {}
        self._changed = False

    def get_metadata(self, path: str) -> tuple[str, Size]:
        """Return the content hash and size of the image at `path`. Raise if it is missing, truncated or invalid."""
        try:
            stat = os.stat(path)  # noqa: PTH116  (a Path for each row doubles the time of a repeated check)
            key = _compute_short_digest(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"))
            if key not in self._entries:
                self._entries[key], self._changed = self._read_metadata(path), True
        except OSError as error:
            raise PoseAdapterError(f"{path} is missing or cannot be read: {error.strerror}.") from None
        content_hash, width, height = self._entries[key].split()
        return content_hash, (int(width), int(height))

    @staticmethod
    def _read_metadata(path: str) -> str:
        width, height = read_upright_size(path)
        content = Path(path).read_bytes()
        if not content.endswith(_IMAGE_TRAILERS):  # possibly truncated; decoding every image would take minutes
            open_image(path)
        return f"{_compute_short_digest(content)} {width} {height}"

    def save(self) -> None:
        """Write the cache to disk if it has new entries."""
        if self._changed:
            with replace_atomically(self._path) as temporary_path, temporary_path.open("w") as file:
                json.dump(self._entries, file)


def _compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]  # 80 bits avoid collisions among a million images


def _list_conditions(item: LayoutObject) -> list[Any]:
    """Return the values of `item` to fingerprint. Unset keys are omitted, so a new key preserves stored hashes."""
    excluded_keys = ("caption", "box", *ANGLE_KEYS, *_NON_CONDITION_KEYS)
    extra_conditions = [pair for pair in vars(item).items() if pair[1] is not None and pair[0] not in excluded_keys]
    return [item.caption, item.box, item.angles, *extra_conditions]


@dataclass
class CheckedRows:
    """The training rows and the held-out validation rows."""

    rows: list[Row]
    held_out: list[Row]

    def iter_texts(self) -> Iterator[str]:
        """Yield every prompt and caption."""
        for row in (*self.rows, *self.held_out):
            yield row.prompt
            yield from (item.caption for item in row.items)

    def check_has_layouts(self) -> None:
        """Raise if no row has an object, and warn if no object has angles."""
        if not any(row.has_objects for row in self.rows):
            raise PoseAdapterError("No row has any object to learn from. `poseadapter dataset annotate` finds them.")
        if not any(item.angles for row in self.rows for item in row.items):
            logger.warning("No object has angles, so this run learns boxes alone. `dataset annotate` estimates them.")

    def get_fingerprints(self) -> dict[str, Any]:
        """Return each source's row count, image hash and label hash, so that an error can name what changed."""
        record = {}
        for source, count in Counter(row.source for row in self.rows).items():
            images, labels = hashlib.sha256(), hashlib.sha256()
            for row in self.rows:
                if row.source == source:
                    images.update(row.content_hash.encode())
                    labels.update(json.dumps((row.prompt, list(map(_list_conditions, row.items)))).encode())
            record[source] = {"rows": count, "pictures": images.hexdigest()[:16], "labels": labels.hexdigest()[:16]}
        return record


def check_rows(config: TrainConfig, resolution: int, metadata_cache: ImageMetadataCache) -> CheckedRows:
    """Read and validate every dataset of `config` at `resolution`. One error lists all invalid rows."""
    reader = _RowReader(config.data, resolution, metadata_cache)
    rows = [row for key, source in config.data.all_sources.items() for row in reader.read(key, source.root)]
    validation = config.validation
    held_out = reader.read("validation.root", validation.root) if validation.root else []
    if reader.errors:
        heading = f"The data has {len(reader.errors):,} bad rows. Fix or remove them:"
        raise PoseAdapterError("\n".join([heading, *reader.errors]))
    if reader.cropped_object_count:
        logger.warning(
            f"Cropping removes {reader.cropped_object_count:,} objects from their images and layouts. "
            "More aspect buckets reduce cropping: data.aspects=[0.75,1,1.33]."
        )
    if not held_out and validation.holdout:
        return _split_holdout(rows, min(validation.rows, max(1, round(validation.holdout * len(rows)))))
    return CheckedRows(rows, _remove_training_overlap(held_out, rows))


def _remove_training_overlap(validation: list[Row], training: list[Row]) -> list[Row]:
    """Return the `validation` rows that share neither an image nor a group with the `training` rows."""
    if not validation:
        return []
    content_hashes, groups = {row.content_hash for row in training}, {row.group for row in training}
    disjoint_rows = [row for row in validation if row.content_hash not in content_hashes and row.group not in groups]
    if not disjoint_rows:
        raise PoseAdapterError(
            "Every row of validation.root shares its image or its group with the training data, so nothing is held "
            "out. Use `poseadapter dataset split`, or unset validation.root and set validation.holdout=0.05."
        )
    if overlap_count := len(validation) - len(disjoint_rows):
        logger.warning(f"Validation excludes {overlap_count:,} rows whose image or group is also in the training data.")
    return disjoint_rows


def _split_holdout(rows: list[Row], count: int) -> CheckedRows:
    """Hold out about `count` rows in complete groups, chosen by content regardless of the seed and row order."""
    holdout_groups = select_holdout_groups((row.group for row in rows), count)
    training_rows = [row for row in rows if row.group not in holdout_groups]
    if not holdout_groups or not training_rows:
        raise PoseAdapterError("There are too few distinct images or groups for a holdout. Set validation.holdout=0.")
    return CheckedRows(training_rows, [row for row in rows if row.group in holdout_groups])


class _RowReader:
    def __init__(self, data: DataConfig, resolution: int, metadata_cache: ImageMetadataCache) -> None:
        self.data, self.metadata_cache = data, metadata_cache
        self.buckets = transforms.compute_bucket_sizes(resolution, data.aspects)
        self.errors: list[str] = []
        self.cropped_object_count = 0

    def read(self, source: str, root: Path) -> list[Row]:
        previous_error_count, rows = len(self.errors), []
        layouts = iter(tqdm(iter_rows(root, self.errors), f"Checking {source}", unit="row", disable=None, delay=2))
        with ThreadPoolExecutor(max(1, self.data.workers)) as pool:
            while chunk := list(islice(layouts, _CHUNK_SIZE * max(1, self.data.workers))):
                paths = [f"{root}{os.sep}{layout.file_name}" for layout in chunk]
                path_chunks = [paths[start : start + _CHUNK_SIZE] for start in range(0, len(paths), _CHUNK_SIZE)]
                results = (
                    result for chunk_results in pool.map(self._inspect_images, path_chunks) for result in chunk_results
                )
                for layout, path, result in zip(chunk, paths, results, strict=True):
                    if isinstance(result, str):
                        self.errors.append(result)
                        continue
                    try:
                        check_canvas(layout, path, result[1])
                        rows.append(self._build_row(source, layout, path, *result))
                    except PoseAdapterError as error:
                        self.errors.append(str(error))
        if not rows and len(self.errors) == previous_error_count:
            raise PoseAdapterError(f"{root} has no rows. Set {source} to a dataset with at least one image.")
        return rows

    def _inspect_images(self, paths: list[str]) -> list[tuple[str, Size] | str]:
        results: list[tuple[str, Size] | str] = []
        for path in paths:
            try:
                results.append(self.metadata_cache.get_metadata(path))
            except PoseAdapterError as error:
                results.append(str(error))
        return results

    def _build_row(self, source: str, layout: Layout, path: str, content_hash: str, size: Size) -> Row:
        layout = layout.to_projection()  # crops, flips and dropout act on 2.5D objects
        bucket = transforms.find_nearest_bucket(size, self.buckets)
        window = transforms.compute_crop_window(size, bucket, [item.box for item in layout.objects if item.box])
        if window != transforms.FULL_WINDOW:
            min_visible = max(self.data.min_visible, 1e-6)
            visible_objects = [
                item
                for item in layout.objects
                if item.box is None or transforms.compute_visible_fraction(item.box, window) >= min_visible
            ]
            if len(visible_objects) < len(layout.objects):
                self.cropped_object_count += len(layout.objects) - len(visible_objects)
                layout = layout.model_copy(update={"objects": visible_objects})
        prompt, keys = layout.full_prompt, LayoutObject.model_fields
        items = [tuple(getattr(item, key) for key in keys) for item in layout.objects]
        text = " ".join([prompt, *(item.caption for item in layout.objects)])
        may_flip = self.data.flip and (self.data.sided_captions == "swap" or not transforms.has_side_words(text))
        group = layout.meta.get("group")
        packed = pickle.dumps((path, window, prompt, items))
        return Row(source, content_hash, bucket, may_flip, f"{group}" if group else content_hash, bool(items), packed)

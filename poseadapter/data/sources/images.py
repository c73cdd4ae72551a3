"""Reader for a directory of images, with optional caption files and an object table."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats, build_dataset, track_progress
from poseadapter.data.curation import USER_LABEL_ORIGIN
from poseadapter.data.image_files import STORED_SUFFIXES, FileNameAllocator, copy_image
from poseadapter.data.sources import captions
from poseadapter.data.sources.files import hash_source_files, iter_source_files
from poseadapter.data.sources.labels import select_largest_objects
from poseadapter.data.sources.object_table import TableEntry, read_object_table
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import read_upright_size
from poseadapter.layout import Layout

_BAD_CAPTION = "captions skipped: unreadable"


def read_images(
    source: Path, output_directory: Path, table: Path | None = None, decisions: Path | None = None
) -> DatasetBuildStats:
    """Copy every image under `source`, with its caption and the objects that the spreadsheet `table` lists for it."""
    stats = DatasetBuildStats([source, *([table.parent] if table else [])])
    files = [
        path
        for path in iter_source_files(source, stats)
        if not (table and path.name == table.name and path.samefile(table))
    ]
    overlays = captions.find_overlays(files)
    stats.counts["images skipped: overlay of a generated image"] += len(overlays)
    index = _ImageIndex(
        source, [path for path in files if path.suffix.lower() in STORED_SUFFIXES and path not in overlays]
    )
    entries: defaultdict[Path, list[TableEntry]] = defaultdict(list)
    for entry in read_object_table(table, stats.notes) if table else []:
        if image_path := index.match(entry, stats):
            entries[image_path].append(entry)
    prompts = _read_prompts([path for path in files if path.suffix.lower() not in STORED_SUFFIXES], index, stats)
    names, sizes = FileNameAllocator(), {}
    # On a name collision, an image whose suffix is unchanged has priority.
    for image_path in sorted(
        index.image_paths, key=lambda path: STORED_SUFFIXES[path.suffix.lower()] != path.suffix.lower()
    ):
        with stats.record_errors(BROKEN_IMAGE):
            sizes[image_path] = names.allocate_image_name(image_path.relative_to(source)), read_upright_size(image_path)
    rows = {
        image_path: _build_row(
            name,
            _load_generation_layout(image_path, size, stats),
            size,
            entries[image_path],
            prompts.get(image_path),
            stats,
        )
        for image_path, (name, size) in sorted(sizes.items())
    }

    def iter_copied_rows() -> Iterator[Layout]:
        for image_path, row in track_progress(rows.items(), "images"):
            with stats.record_errors(BROKEN_IMAGE):
                copy_image(image_path, output_directory / str(row.file_name))
                yield row

    inputs = {"photos": hash_source_files(source, index.image_paths), "csv": table and hash_file(table)}
    return build_dataset(output_directory, "images", inputs, lambda _: iter_copied_rows(), stats, decisions)


class _ImageIndex:
    """Looks up images by trailing path components, case-insensitively and with or without the file extension."""

    def __init__(self, source: Path, image_paths: list[Path]) -> None:
        if not image_paths:
            raise PoseAdapterError(
                f"{source} contains no images. Supported extensions: {', '.join(sorted(STORED_SUFFIXES))}."
            )
        if any(image_path.suffix.lower() in (".heic", ".heif") for image_path in image_paths):
            require_extra("dataset", "pillow_heif")
        self.source, self.image_paths = source, image_paths
        self._exact = {image_path.relative_to(source).as_posix(): [image_path] for image_path in image_paths}
        self._by_name: defaultdict[str, list[tuple[str, Path]]] = defaultdict(list)
        for image_path in image_paths:
            for variant in image_path.absolute(), image_path.absolute().with_suffix(""):
                self._by_name[_normalize_name(variant.name)].append((_normalize_name(variant), image_path))

    def find(self, name: str) -> list[Path]:
        """Return all images that match `name`."""
        key = _normalize_name(name)
        candidates = self._by_name.get(key.rpartition("/")[2], [])
        return self._exact.get(name) or [
            image_path for path, image_path in candidates if path == key or path.endswith(f"/{key}")
        ]

    def find_relative(self, file: Path, name: str) -> list[Path]:
        """Return the images that match `name` as a path relative to the directory of `file`."""
        path = file.parent / PureWindowsPath(name).as_posix()
        exact = path.is_relative_to(self.source) and self._exact.get(path.relative_to(self.source).as_posix())
        return exact or self.find(str(path.absolute()))

    def match(self, entry: TableEntry, stats: DatasetBuildStats) -> Path | None:
        """Return the image that `entry` names. No match is reported in `stats`, and several raise an error."""
        matches = self.find(entry.file_name)
        if len(matches) > 1:
            choices = ", ".join(image_path.relative_to(self.source).as_posix() for image_path in matches[:5])
            raise PoseAdapterError(f"{entry.location}: {entry.file_name} could be any of {choices}. Use one of those.")
        if not matches:
            stats.problems["lines skipped: no such photo"].append(_format_missing_image(entry))
        return matches[0] if matches else None


def _normalize_name(name: object) -> str:
    return unicodedata.normalize("NFC", PureWindowsPath(str(name)).as_posix()).casefold()


def _format_missing_image(entry: TableEntry) -> str:
    return f"{entry.location}: no image is named {PureWindowsPath(entry.file_name).name}."


def _read_prompts(files: list[Path], index: _ImageIndex, stats: DatasetBuildStats) -> dict[Path, str]:
    """Return the prompts in the non-image `files` by image path. Metadata files take precedence over caption files."""
    prompts: dict[Path, str] = {}
    for path in sorted(files, key=lambda path: path.name.lower() not in captions.METADATA_NAMES):
        with stats.record_errors(_BAD_CAPTION):
            if path.name.lower() in captions.METADATA_NAMES:
                matches = list(_iter_metadata_prompts(path, index, stats))
            elif path.suffix.lower() not in captions.CAPTION_SUFFIXES or not (
                image_paths := index.find_relative(path, path.stem)
            ):
                stats.counts[f"files skipped: not an image ({path.suffix.lower() or 'no suffix'})"] += 1
                continue
            elif text := captions.read_caption(path):
                matches = [(image_path, text) for image_path in image_paths]
            else:
                stats.counts["captions skipped: blank, or only numbers"] += 1
                continue
            for image_path, text in matches:
                stats.counts["captions skipped: the image has another"] += prompts.setdefault(image_path, text) != text
    return prompts


def _iter_metadata_prompts(path: Path, index: _ImageIndex, stats: DatasetBuildStats) -> Iterator[tuple[Path, str]]:
    unused_keys: set[str] = set()
    for location, record in captions.iter_metadata_records(path):
        with stats.record_errors(_BAD_CAPTION):
            entry = captions.parse_metadata_entry(location, record, unused_keys)
            if not (image_paths := index.find_relative(path, entry.file_name)):
                stats.problems["lines skipped: no such photo"].append(_format_missing_image(entry))
            elif entry.prompt:
                yield from ((image_path, entry.prompt) for image_path in image_paths)
    if unused_keys:
        ignored = ", ".join(sorted(unused_keys)[:10])
        stats.notes.append(f"Read only captions from {path.name}, and not {ignored}. --csv reads a table of objects.")


def _load_generation_layout(image_path: Path, size: tuple[int, int], stats: DatasetBuildStats) -> Layout:
    with stats.record_errors("layouts in PNGs skipped"):
        return captions.read_recorded_layout(image_path, size) or Layout.parse({})
    return Layout.parse({})


def _build_row(
    name: str,
    recorded_layout: Layout,
    size: tuple[int, int],
    entries: list[TableEntry],
    caption: str | None,
    stats: DatasetBuildStats,
) -> Layout:
    """Build the dataset row of one image. The user's `entries` and `caption` override `recorded_layout`."""
    table_objects = [item for entry in entries if (item := entry.to_object(size))]
    objects = select_largest_objects(table_objects, stats) or recorded_layout.objects
    prompts = [captions.validate_prompt(entry.prompt, entry.location) for entry in entries if entry.prompt]
    prompts += [caption] if caption else []
    stats.counts["captions skipped: the image has another"] += max(0, len(set(prompts)) - 1)
    prompt = prompts[0] if prompts else recorded_layout.prompt
    meta: dict[str, Any] = {"source": "images"} | recorded_layout.meta
    if prompts:
        meta["made_by"] = {"prompt": USER_LABEL_ORIGIN}
    elif not (objects or recorded_layout.full_prompt):
        prompt, meta["provisional"] = "a photo", ["prompt"]
    return recorded_layout.replace(file_name=name, prompt=prompt, objects=objects, meta=meta)

"""Discovery of the annotations file and the image directory in COCO downloads and labelling tools' exports."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from poseadapter.errors import PoseAdapterError

_ROBOFLOW = "_annotations.coco.json"
# The first pattern that matches anything is used.
_PATTERNS = (
    "annotations/instances_*.json",  # COCO, CVAT and `dataset export`
    f"*/{_ROBOFLOW}",
    _ROBOFLOW,
    "result.json",  # Label Studio
    "annotations.json",  # labelme
    "instances_*.json",  # X-AnyLabeling, and its later versions below
    "coco_*.json",
    "annotations/coco_*.json",
)
_SAMPLE_SIZE = 200
_SEPARATOR, _ROOT = re.compile(r"[\\/]|\?d="), re.compile(r"[\\/]|[A-Za-z]:|\w+://")


def get_split_name(annotations: Path) -> str:
    """Return the name of the split that the file `annotations` labels."""
    if annotations.name == _ROBOFLOW:
        return annotations.absolute().parent.name
    return annotations.stem.removeprefix("instances_")


def find_annotations(source: Path, split: str | None, notes: list[str]) -> Path:
    """Return the annotations file of `split`, by default that of the training split or the only one with images."""
    paths = next(filter(None, (sorted(source.glob(pattern)) for pattern in _PATTERNS)), None)
    if not paths:
        raise PoseAdapterError(
            f"{source} has no annotations/instances_*.json, result.json, annotations.json or {_ROBOFLOW}. "
            "Pass the directory of the unpacked download or export, or a COCO-format file with --annotations."
        )
    paths_by_split = {get_split_name(path): path for path in paths}
    if split is None:  # the annotations archive has every split, whichever images were downloaded
        available_splits = [
            name for name in paths_by_split if (source / name).is_dir() or (source / "images" / name).is_dir()
        ] or [*paths_by_split]
        matches = [name for name in available_splits if name.lower().startswith("train")] or available_splits
    else:
        matches = (
            [split]
            if split in paths_by_split
            else [name for name in paths_by_split if name.lower().startswith(split.lower())]
        )
    if len(matches) != 1:
        raise PoseAdapterError(f"{source} has the splits {', '.join(paths_by_split)}. Name one of them with --split.")
    if split is None and len(paths_by_split) > 1:
        notes.append(f"Read {matches[0]}. --split chooses another of {', '.join(paths_by_split)}.")
    return paths_by_split[matches[0]]


class ImageDirectory:
    """The directory that contains most of the images in `file_names`. Resolved paths never escape it.

    Searching several directories per image could substitute another split's `1.jpg` for a missing one.
    """

    def __init__(self, source: Path, annotations: Path, file_names: Sequence[str]) -> None:
        split, annotations_directory = get_split_name(annotations), annotations.parent
        directories = [source / split, source / "images" / split, source / "images", source]
        if annotations_directory.resolve().is_relative_to(source.resolve()):
            directories = (
                [annotations_directory, *directories]
                if annotations.name == _ROBOFLOW
                else [*directories, annotations_directory / "images", annotations_directory]
            )
        sample = file_names[:: max(1, len(file_names) // _SAMPLE_SIZE)]
        self.path = max(
            filter(Path.is_dir, directories), key=lambda directory: sum(bool(_find_image(directory, n)) for n in sample)
        )
        self._aliases: defaultdict[PurePosixPath, set[str]] = defaultdict(set)
        for name in file_names:
            if not _is_contained_path(name) and (relative_path := _find_image(self.path, name)):
                self._aliases[relative_path].add(name)

    def locate(self, file_name: str) -> PurePosixPath:
        """Return the path of the image `file_name` relative to this directory."""
        relative_path = _find_image(self.path, file_name)
        if relative_path is None and _is_contained_path(file_name):
            raise PoseAdapterError(f"{self.path.joinpath(*_split_path(file_name))} is missing.")
        if relative_path is None:
            name = "".join(_split_path(file_name)[-1:])
            raise PoseAdapterError(f"The file_name of {name!r} is outside the image directory. Copy the image into it.")
        if len(self._aliases.get(relative_path, ())) > 1:
            raise PoseAdapterError(
                f"Several file_names end in {relative_path}. Use paths relative to the image directory."
            )
        return relative_path


def _split_path(file_name: str) -> list[str]:
    return [part for part in _SEPARATOR.split(file_name) if part not in ("", ".")]


def _is_contained_path(file_name: str) -> bool:
    parts = _split_path(file_name)
    return bool(parts) and ".." not in parts and not _ROOT.match(file_name)


def _find_image(directory: Path, file_name: str) -> PurePosixPath | None:
    """Return the path of `file_name` relative to `directory`, or None if there is no such file.

    Label Studio writes server paths and URLs, so these are matched by their trailing components.
    """
    if _is_contained_path(file_name):
        parts = _split_path(file_name)
        suffixes = [parts, parts[1:]] if parts[0] == directory.name else [parts]
    else:
        variants = (_split_path(file_name), _split_path(unquote(file_name)))
        suffixes = [parts[start:] for parts in variants for start in range(len(parts))]
        suffixes = [suffix for suffix in suffixes if not any(part == ".." or ":" in part for part in suffix)]
    # Unlike Path.is_file, os.path.isfile returns False for a name that is too long.
    names = map("/".join, suffixes)
    return next((PurePosixPath(name) for name in names if os.path.isfile(f"{directory}/{name}")), None)  # noqa: PTH113

"""Benchmark layouts and their ground-truth images."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from unicodedata import normalize

from PIL import Image

from poseadapter.data.dataset import METADATA_NAME, Dataset, read_dataset
from poseadapter.data.identity import serialize_without_ids
from poseadapter.data.subsets import infer_subset
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.images import has_aspect, read_upright_size
from poseadapter.layout import Layout, LayoutError, LayoutLike
from poseadapter.layout.fields import MAX_FOV
from poseadapter.rendering.file_records import identify_files_by_content

JOURNAL_NAME = "scores.jsonl"

type BenchmarkLike = str | os.PathLike[str] | Dataset | Iterable[LayoutLike] | Mapping[str, LayoutLike]


@dataclass(frozen=True)
class Case:
    """One benchmark layout.

    `name` is its file path relative to the benchmark, without the suffix. `image` is the ground-truth image, if any.
    """

    name: str
    layout: Layout
    image: Path | None

    @property
    def subset(self) -> str | None:
        """The subset computed from the current angles, which overrides a stale subset stored in the row."""
        return infer_subset(self.layout)

    @property
    def aspect(self) -> float:
        """The aspect ratio (width / height) of the frame that the boxes are normalised to."""
        layout = self.layout
        if self.image and self.image.is_file():
            width, height = read_upright_size(self.image)
            return width / height
        return layout.width / layout.height if layout.width and layout.height else layout.aspect or 1.0

    def fit_layout_to_frame(self, square: bool) -> Layout:
        """Return the layout without a pixel size, at its aspect ratio or, if `square`, letterboxed in a square."""
        aspect = self.aspect
        if not square or aspect == 1:
            return self.layout.replace(width=None, height=None, aspect=aspect)
        scales = (min(1, aspect), min(1, 1 / aspect)) * 2
        layout = self.layout.to_projection()
        objects = [
            item.replace(box=item.box and [0.5 + (x - 0.5) * scale for x, scale in zip(item.box, scales, strict=True)])
            for item in layout.objects
        ]
        return layout.replace(
            width=None, height=None, aspect=1.0, objects=objects, camera=_letterbox_camera(layout, scales)
        )


def _letterbox_camera(layout: Layout, scales: Sequence[float]) -> dict[str, Any] | None:
    """Return the camera of the square in which the frame of `layout` takes up the fractions `scales`."""
    if not (camera := layout.camera):
        return None
    return {
        "fov": min(MAX_FOV, 2 * math.degrees(math.atan(math.tan(math.radians(camera.fov) / 2) / scales[0]))),
        "principal_point": [0.5 + (x - 0.5) * scale for x, scale in zip(camera.principal_point, scales, strict=False)],
    }


@dataclass(frozen=True)
class Benchmark:
    """The cases of a dataset or of a directory of layout files."""

    name: str
    cases: list[Case]

    @property
    def is_rendered(self) -> bool:
        return all(case.layout.meta.get("source") == "synthetic" for case in self.cases)

    @property
    def digest(self) -> str:
        """A hash of the case names and layout contents, including `meta`."""
        return hash_json(
            [
                hash_json([case.name, serialize_without_ids(identify_files_by_content(case.layout))])
                for case in self.cases
            ]
        )

    @property
    def labels_digest(self) -> str:
        """A hash of the case names, subsets and layouts without `meta`, in which a review records its verdicts."""

        def hash_labels(layout: Layout) -> str:
            data = identify_files_by_content(layout).to_dict()
            return hash_json(data | {"meta": None, "objects": [item | {"meta": None} for item in data["objects"]]})

        return hash_json([[case.name, case.subset, hash_labels(case.layout)] for case in self.cases])


def load_benchmark(source: BenchmarkLike) -> Benchmark:
    """Convert `source` to a `Benchmark`: a path, a `Dataset`, or layouts in a list or by name.

    A layout in a list is named after its file, or else after its index.
    """
    if isinstance(source, str | os.PathLike):
        return read_benchmark(source)
    if isinstance(source, Dataset):
        return _create_benchmark(source.root.resolve().name, _list_dataset_cases(source), source.root)
    if isinstance(source, Layout) or (isinstance(source, Mapping) and isinstance(source.get("objects"), list)):
        raise PoseAdapterError("Expected a list of layouts, got a single layout. Write [layout].")
    cases = []
    for key, value in source.items() if isinstance(source, Mapping) else enumerate(source):
        layout = Layout.coerce(value, f"layouts[{key!r}]")
        file_name = Path(value).name if isinstance(value, str | os.PathLike) else layout.file_name
        name = key if isinstance(key, str) else strip_suffix(file_name) if file_name else f"{key:06d}"
        if not name or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise PoseAdapterError(f"Expected each layout's name to be a relative file name, got {name!r}.")
        cases.append(Case(name, layout, None))
    return _create_benchmark("layouts", cases, "the benchmark")


def _list_dataset_cases(dataset: Dataset) -> list[Case]:
    return [
        Case(strip_suffix(str(row.file_name)), row.with_files_from(dataset.root), dataset.get_image_path(row))
        for row in dataset.rows
    ]


def read_benchmark(path: str | os.PathLike[str]) -> Benchmark:
    """Read the dataset or the directory of layout files at `path`. The error lists every invalid file."""
    root = Path(path)
    if (root / METADATA_NAME).is_file():
        cases = _list_dataset_cases(read_dataset(root))
    else:
        cases, errors = [], []
        for name in _list_files(root, {".json"}):
            if (root / name).with_name(JOURNAL_NAME).exists():  # skip evaluation output directories
                continue
            try:
                cases.append(Case(strip_suffix(name), Layout.load(root / name), None))
            except LayoutError as error:
                errors.append(str(error))
        raise_on_errors(f"Invalid layout files in {root}", errors)
    return _create_benchmark(root.resolve().name, cases, root)


def _create_benchmark(name: str, cases: list[Case], origin: Path | str) -> Benchmark:
    """Check that `cases` is not empty and has unique names. Errors name `origin`."""
    if not cases:
        raise PoseAdapterError(f"{origin} contains no layouts. Expected a dataset or a directory of layout files.")
    duplicate_names = [
        name for name, count in Counter(normalize_name(case.name) for case in cases).items() if count > 1
    ]
    raise_on_errors(f"Images are matched by name, so row names in {origin} must be unique. Duplicates", duplicate_names)
    return Benchmark(name, cases)


def get_ground_truth_images(cases: Sequence[Case]) -> list[Path]:
    """Return the ground-truth image path of each of `cases`."""
    images = [case.image for case in cases if case.image]
    if len(images) < len(cases):
        raise PoseAdapterError("A layout directory has no ground-truth images. Pass a dataset, or use --images.")
    raise_on_errors("Missing dataset images", [str(image) for image in images if not image.is_file()])
    return images


def find_image_files(directory: str | Path) -> dict[str, Path]:
    """Return every image under `directory`, keyed by its relative path."""
    suffixes = {suffix for suffix, image_format in Image.registered_extensions().items() if image_format in Image.OPEN}
    return {name: Path(directory) / name for name in _list_files(Path(directory), suffixes)}


def find_aspect_mismatches(cases: Iterable[Case], images: Iterable[Path], square: bool) -> list[str]:
    """List the `images` whose aspect ratio differs from their frame's by more than token rounding allows."""
    sizes = ((case, read_upright_size(image)) for case, image in zip(cases, images, strict=True))
    return [
        f"{case.name} ({width} x {height})"
        for case, (width, height) in sizes
        if not has_aspect((width, height), 1 if square else case.aspect)
    ]


def raise_on_errors(summary: str, errors: Sequence[str]) -> None:
    """Raise a `PoseAdapterError` that lists `errors` under `summary`, unless `errors` is empty."""
    if errors:
        raise PoseAdapterError("\n  ".join([f"{summary} ({len(errors):,}):", *errors]))


def _list_files(root: Path, suffixes: set[str]) -> list[str]:
    """List relative paths under `root` with one of `suffixes`, excluding hidden files such as macOS's ._ files."""
    if not root.is_dir():
        raise PoseAdapterError(f"{root} is not a directory.")
    names = (file.relative_to(root) for file in root.rglob("*") if file.suffix.lower() in suffixes and file.is_file())
    return sorted(name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts))


def strip_suffix(name: str) -> str:
    """Return the relative path `name` without its file suffix."""
    return str(PurePosixPath(name).with_suffix(""))


def normalize_name(name: str) -> str:
    """Apply NFC normalisation and case folding to `name`, as case-insensitive file systems do."""
    return normalize("NFC", name).casefold()

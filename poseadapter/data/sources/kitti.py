"""Reader for KITTI's 3D object labels."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats, build_dataset, track_progress
from poseadapter.data.cuboid_labels import CuboidLabel, Intrinsics
from poseadapter.data.decisions import DecisionStore
from poseadapter.data.sources.files import hash_source_files, require_directory
from poseadapter.data.sources.labels import (
    compute_pose_angles,
    compute_pose_depth,
    create_labelled_object,
    normalize_box,
)
from poseadapter.data.sources.streets import iter_street_rows
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_text
from poseadapter.io.images import read_upright_size
from poseadapter.layout import Layout, LayoutObject

_CATEGORY_NAMES = {"pedestrian": "person", "person_sitting": "person"}
_IGNORED_TYPES = ("dontcare", "misc")
OCCLUSION_BY_LEVEL = {0: 0.0, 1: 0.3, 2: 0.7}  # KITTI's levels as occluded fractions; level 3 means unknown
_NUMERIC_FIELD_COUNT = 14
UNSET_POSITION, UNSET_YAW = -1000, -10


def read_kitti(
    source: Path, output_directory: Path, crops: int = 0, decisions: Path | None = None
) -> DatasetBuildStats:
    """Convert every labelled frame in `source` to `crops` square crops. 0 disables cropping."""
    require_directory(source)
    labels, images = _find_directory(source, "label_2"), _find_directory(source, "image_2")
    frames = sorted(labels.glob("[!.]*.txt"))
    try:
        calibration_directory = _find_directory(source, "calib")
    except PoseAdapterError:  # labelling tools export 2D boxes alone, which need no camera
        calibration_directory = labels.with_name("calib")
    inputs = {
        "labels": hash_source_files(source, [*frames, *(calibration_directory / frame.name for frame in frames)]),
        "crops": crops,
    }
    stats = DatasetBuildStats([source])

    def iter_rows(decision_store: DecisionStore) -> Iterator[Layout]:
        for frame in track_progress(frames, "frames"):
            with stats.record_errors(BROKEN_IMAGE):
                candidates = [images / (frame.stem + suffix) for suffix in (".png", ".jpg", ".jpeg")]
                image = next(filter(Path.is_file, candidates), candidates[0])
                size = read_upright_size(image)
                get_intrinsics = cache(partial(_read_intrinsics, calibration_directory / frame.name, size))
                objects = list(_iter_objects(frame, get_intrinsics, size, stats))
                meta: dict[str, Any] = {"source": "kitti", "id": frame.stem, "group": f"kitti/{frame.stem}"}
                if any("cuboid" in item.meta for item in objects):
                    meta["intrinsics"] = get_intrinsics().to_dict()
                yield from iter_street_rows(
                    image, output_directory / image.name, objects, crops, meta, stats, decision_store
                )

    return build_dataset(output_directory, "kitti", inputs, iter_rows, stats, decisions)


def _find_directory(source: Path, name: str) -> Path:
    """Return the directory `name` under `source`. KITTI's three archives may be unpacked together or separately."""
    for directory in (source / "training" / name, source / name, *sorted(source.glob(f"*/training/{name}"))):
        if directory.is_dir():
            return directory
    raise PoseAdapterError(
        f"{source} has no training/{name}. Pass the directory with KITTI's training/image_2, label_2 and calib."
    )


def _read_intrinsics(path: Path, size: tuple[int, int]) -> Intrinsics:
    """Return the intrinsics of the left colour camera, whose images have `size`, from the calibration file `path`."""
    entries = dict(line.strip().partition(":")[::2] for line in read_text(path).splitlines())
    try:
        projection = np.array(entries["P2"].split(), dtype=float).reshape(3, 4)
        return Intrinsics(
            focal_length=(projection.diagonal()[:2] / size).tolist(),
            principal_point=(projection[:2, 2] / size).tolist(),
            reference_offset=np.linalg.solve(projection[:, :3], projection[:, 3]).tolist(),
        )
    except KeyError, ValueError:
        raise PoseAdapterError(f'{path} has no line "P2:" with the 12 numbers of a projection.') from None


def _iter_objects(
    path: Path, get_intrinsics: Callable[[], Intrinsics], size: tuple[int, int], stats: DatasetBuildStats
) -> Iterator[LayoutObject]:
    for index, line in enumerate(read_text(path).splitlines()):
        if not line.strip():
            continue
        object_type, *fields = line.lower().split()
        location = f"{path}, line {index + 1}"
        truncation, occlusion, _, *corners, height, width, length, x, y, z, yaw = _parse_numbers(fields, location)
        if object_type in _IGNORED_TYPES:
            stats.counts["objects dropped: DontCare or Misc"] += 1
            continue
        if (box := normalize_box(corners, size)) is None:
            stats.counts["objects dropped: empty box"] += 1
            continue
        angles = depth = cuboid = None
        # Labels with no 3D box fill its fields with zeros, or with the development kit's -1, -1000 and -10.
        if min(height, width, length) > 0 and any((x, y, z)) and UNSET_POSITION not in (x, y, z):
            # The label gives the centre of the bottom face, in the frame of the reference camera.
            centre = np.add(get_intrinsics().reference_offset, [x, y - height / 2, z])
            depth = compute_pose_depth(centre)
            if yaw != UNSET_YAW:
                angles = compute_pose_angles((math.cos(yaw), 0, -math.sin(yaw)), (0, -1, 0), centre, location)
            cuboid = CuboidLabel(centre=centre.round(5).tolist(), size=(length, width, height), angles=angles).to_dict()
        stats.counts["angles unset: placeholders in the 3D fields"] += angles is None
        visibility: dict[str, Any] = {
            "occlusion": OCCLUSION_BY_LEVEL.get(int(occlusion)),
            "truncation": max(0, truncation),
        }
        yield create_labelled_object(
            "kitti",
            _CATEGORY_NAMES.get(object_type, object_type),
            box,
            angles,
            depth=depth,
            id=index,
            cuboid=cuboid,
            **visibility,
        )


def _parse_numbers(fields: list[str], location: str) -> list[float]:
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        numbers = []
    # Detection results append a score.
    if len(numbers) not in (_NUMERIC_FIELD_COUNT, _NUMERIC_FIELD_COUNT + 1) or not all(map(math.isfinite, numbers)):
        raise PoseAdapterError(
            f"{location} is not a KITTI label, "
            f"which is a type and {_NUMERIC_FIELD_COUNT} numbers: got {' '.join(fields)!r:.80} after the type."
        )
    return numbers[:_NUMERIC_FIELD_COUNT]

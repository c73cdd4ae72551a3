"""Export a dataset's cuboids and intrinsics in the format of KITTI's 3D object benchmark."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from poseadapter.data.annotation.labels import get_object_name
from poseadapter.data.building import DatasetBuildStats
from poseadapter.data.cuboid_labels import CuboidLabel, Intrinsics
from poseadapter.data.curation import get_meta_number
from poseadapter.data.image_files import check_canvas, copy_image, save_pixels
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.data.sources.kitti import OCCLUSION_BY_LEVEL, UNSET_POSITION, UNSET_YAW
from poseadapter.data.splits import find_dataset_splits
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image, read_upright_size
from poseadapter.io.output_directory import lock_output_directory, remove_outputs, write_output
from poseadapter.layout import Layout, LayoutObject

_UNKNOWN_OCCLUSION_LEVEL = 3
_MAX_TILT_DEGREES = 5
# Loaders require these entries. There is no point cloud, so the transforms only convert between the axis conventions.
_SENSOR_TRANSFORMS = {
    "R0_rect": np.eye(3),
    "Tr_velo_to_cam": np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]]),
    "Tr_imu_to_velo": np.eye(3, 4),
}


def export_kitti(source: Path, output_directory: Path) -> DatasetBuildStats:
    """Write `training/{image_2,label_2,calib}` and `ImageSets/`. `source` may be the output of `dataset split`."""
    stats = DatasetBuildStats([source])
    datasets = {
        split: SourceDataset(root, output_directory, stats) for split, root in find_dataset_splits(source).items()
    }
    all_rows = [(split, row) for split, dataset in datasets.items() for row in dataset.iter_rows()]
    rows = [(split, row) for split, row in all_rows if "intrinsics" in row.meta]
    stats.counts["images skipped: no intrinsics"] += len(all_rows) - len(rows)
    inputs = {split: dataset.digest for split, dataset in datasets.items()}
    no_rows_message = (
        f"{source} has no image with 3D labels. They come from `dataset kitti`, and from `dataset generate` on a real "
        "model with categories of known size. Use --format coco or yolo for boxes and angles."
    )
    if not rows:
        raise PoseAdapterError(no_rows_message)
    with lock_output_directory(
        output_directory, "dataset export --format kitti", inputs, may_change=True, sources=[source]
    ):
        written_names: list[str] = []
        frames_by_split: dict[str, list[str]] = {split: [] for split in datasets}
        for frame, (split, row) in zip(_allocate_frame_names([row for _, row in rows]), rows, strict=True):
            with stats.record_errors("images skipped: broken image or 3D label"):
                written_names += _write_frame(datasets[split], row, output_directory, frame)
                frames_by_split[split].append(frame)
        if not written_names:
            raise PoseAdapterError(f"{no_rows_message}\n{stats.format_summary()}")
        for split, frames in frames_by_split.items():
            written_names.append(f"ImageSets/{'val' if split == 'test' else split}.txt")
            write_output(output_directory / written_names[-1], "".join(f"{frame}\n" for frame in frames))
        remove_outputs(output_directory, keep=written_names)
    return stats


def _allocate_frame_names(rows: Sequence[Layout]) -> list[str]:
    """Return the images' stems if they are distinct six-digit numbers, and otherwise number the rows from 0."""
    stems = [PurePosixPath(str(row.file_name)).stem for row in rows]
    if len(set(stems)) == len(stems) and all(re.fullmatch("[0-9]{6}", stem) for stem in stems):
        return stems
    return [f"{index:06d}" for index in range(len(rows))]


def _write_frame(dataset: SourceDataset, row: Layout, output_directory: Path, frame: str) -> list[str]:
    """Write the image, labels and calibration of `row`, and return their paths relative to `output_directory`."""
    path = dataset.get_image_path(row)
    check_canvas(row, path, size := read_upright_size(path))
    try:
        intrinsics = Intrinsics.from_row(row)
        assert intrinsics is not None
        labels = "".join(_iter_label_lines(row, intrinsics, size, dataset.stats))
    except PoseAdapterError as error:
        raise PoseAdapterError(f"{path}: {error}") from None
    matrices = dict.fromkeys(("P0", "P1", "P2", "P3"), intrinsics.compute_projection_matrix(size)) | _SENSOR_TRANSFORMS
    calibration = "".join(
        f"{name}: {' '.join(f'{value:.12e}' for value in matrix.flat)}\n" for name, matrix in matrices.items()
    )
    names = [f"training/image_2/{frame}.png", f"training/label_2/{frame}.txt", f"training/calib/{frame}.txt"]
    if path.suffix.lower() == ".png":
        copy_image(path, output_directory / names[0])
    else:
        save_pixels(open_image(path), output_directory / names[0])
    write_output(output_directory / names[1], labels)
    write_output(output_directory / names[2], calibration)
    dataset.stats.count_row(row.model_copy(update={"objects": [item for item in row.objects if item.box]}))
    return names


def _iter_label_lines(
    row: Layout, intrinsics: Intrinsics, size: tuple[int, int], stats: DatasetBuildStats
) -> Iterator[str]:
    for item in row.objects:
        if item.box is None:
            stats.counts["objects dropped: no box"] += 1
            continue
        alpha, *fields = _compute_3d_fields(CuboidLabel.from_object(item, intrinsics), intrinsics, stats)
        name = get_object_name(item)
        object_type = "Pedestrian" if name == "person" else "_".join(name.split()).capitalize()
        words = [object_type, f"{get_meta_number(item, 'truncation', 0):.2f}", str(_get_occlusion_level(item))]
        words += [f"{value:.2f}" for value in (alpha, *np.multiply(item.box, size * 2))]
        yield " ".join(words + [f"{value:.4f}" for value in fields]) + "\n"


def _compute_3d_fields(cuboid: CuboidLabel | None, intrinsics: Intrinsics, stats: DatasetBuildStats) -> list[float]:
    """Return alpha, height, width, length, x, y, z and rotation_y, with KITTI's placeholders for unknown values."""
    if cuboid is None:
        stats.counts["objects written with placeholders: no cuboid"] += 1
        return [UNSET_YAW, *[-1] * 3, *[UNSET_POSITION] * 3, UNSET_YAW]
    (length, width, height), (x, y, z) = cuboid.size, np.subtract(cuboid.centre, intrinsics.reference_offset).tolist()
    alpha: float = UNSET_YAW
    yaw = alpha
    if (rotation := cuboid.compute_rotation()) is not None:
        yaw = math.atan2(-rotation[2, 0], rotation[0, 0])
        alpha = math.remainder(yaw - math.atan2(x, z), math.tau)
        is_tilted = -rotation[1, 2] < math.cos(math.radians(_MAX_TILT_DEGREES))
        stats.counts["tilted objects written upright: KITTI stores only a yaw"] += bool(is_tilted)
    return [alpha, height, width, length, x, y + height / 2, z, yaw]


def _get_occlusion_level(item: LayoutObject) -> int:
    if (occlusion := get_meta_number(item, "occlusion", -1)) < 0:
        return _UNKNOWN_OCCLUSION_LEVEL
    return min(OCCLUSION_BY_LEVEL, key=lambda level: abs(OCCLUSION_BY_LEVEL[level] - occlusion))

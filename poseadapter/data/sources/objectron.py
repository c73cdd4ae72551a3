"""Reader for Objectron: short videos that orbit an object, with a 3D box in every frame."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.data.building import DatasetBuildStats, build_dataset, track_progress
from poseadapter.data.fronts import FrontAxes, apply_fronts, load_fronts, validate_front_keys
from poseadapter.data.image_files import save_pixels
from poseadapter.data.sources.files import hash_source_files, iter_source_files
from poseadapter.data.sources.labels import (
    compute_pose_angles,
    compute_pose_depth,
    create_labelled_object,
    create_labelled_row,
    normalize_box,
)
from poseadapter.data.sources.objectron_files import decode_video_frames, read_sequence
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import compute_box_area

# A bottle is round, a cup's handle is on either side, and a book's cover is normal to y with an unknown sign.
FRONTS = {
    **dict.fromkeys(("bike", "camera", "cereal box", "chair", "laptop", "shoe"), FrontAxes("+z", "+y")),
    **dict.fromkeys(("book", "bottle", "cup"), FrontAxes(None)),
}
_MIN_VISIBILITY = 0.1
# A hand-held phone can roll by 45 degrees, so only a larger roll indicates landscape orientation.
_LANDSCAPE_ROLL_DEGREES = 60
_MIN_UP_PROJECTION = 0.25  # below this the camera looks nearly straight down, and the up direction is undefined

# Labels use the landscape sensor's axes. This converts them to OpenCV's axes for the portrait image.
_TO_PORTRAIT = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
_CLOCKWISE = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])


@dataclass(frozen=True)
class _Clip:
    name: str  # such as chair/batch-1/0
    annotation: Path
    video: Path

    @property
    def category(self) -> str:
        return self.name.partition("/")[0].replace("_", " ")


def read_objectron(
    source: Path,
    output_directory: Path,
    frames: int = 4,
    categories: Sequence[str] = (),
    fronts: Path | None = None,
    max_side: int | None = None,
    decisions: Path | None = None,
) -> DatasetBuildStats:
    """Convert `frames` evenly spaced frames of each clip. `fronts` is a table that overrides the built-in one."""
    stats = DatasetBuildStats([source])
    clips = _find_clips(source, categories, stats)
    table = FRONTS | (load_fronts(fronts) if fronts else {})
    if fronts:  # one table may serve several partial downloads
        present = {f"objectron/{clip.name}" for clip in clips}
        object_keys = [key for key in table if "#" in key and key.partition("#")[0] in present]
        validate_front_keys(table, {*FRONTS, *(clip.category for clip in clips), *object_keys}, fronts)
    inputs = {
        "annotations": hash_source_files(source, [clip.annotation for clip in track_progress(clips, "clips")]),
        "fronts": hash_json(msgspec.to_builtins(table)),
        "frames": frames,
        "max_side": max_side,
    }
    # If `source` is annotations/ itself, the videos are outside it.
    stats.sources = [source, *{clip.video.parents[4] for clip in clips if not clip.video.is_relative_to(source)}]

    def iter_rows() -> Iterator[Layout]:
        for clip in track_progress(clips, "clips"):
            with stats.record_errors(f"clips skipped: {'broken' if clip.video.is_file() else 'no video'}"):
                yield from _convert_clip(clip, frames, table, max_side, output_directory, stats)

    return build_dataset(output_directory, "objectron", inputs, lambda _: iter_rows(), stats, decisions)


def _find_clips(source: Path, categories: Sequence[str], stats: DatasetBuildStats) -> list[_Clip]:
    clips = {}
    for path in iter_source_files(source, stats):
        if path.suffix != ".pbdata" or path.stem == "geometry":
            continue
        # Objectron's download notebook saves annotation.pbdata next to the video; its bucket has two trees.
        is_notebook_layout = path.stem == "annotation"
        parts = (path.parent if is_notebook_layout else path.with_suffix("")).absolute().parts[-3:]
        name, root = "/".join(parts), path.parents[min(3, len(path.parents) - 1)]
        clips[name] = _Clip(name, path, (path.parent if is_notebook_layout else root / "videos" / name) / "video.MOV")
    if not clips:
        raise PoseAdapterError(
            f"{source} has no annotations/<class>/<batch>/<number>.pbdata. "
            "Pass the directory that contains Objectron's annotations/ and videos/."
        )
    present, requested = {clip.category for clip in clips.values()}, {name.replace("_", " ") for name in categories}
    if requested - present:
        raise PoseAdapterError(
            f"--categories names {', '.join(sorted(requested - present))}, "
            f"but {source} has {', '.join(sorted(present))}."
        )
    return [clip for clip in clips.values() if not requested or clip.category in requested]


def _convert_clip(
    clip: _Clip,
    frame_count: int,
    fronts: Mapping[str, FrontAxes],
    max_side: int | None,
    output_directory: Path,
    stats: DatasetBuildStats,
) -> list[Layout]:
    if not clip.video.is_file():
        raise PoseAdapterError(f"{clip.video} is missing.")
    sequence = read_sequence(clip.annotation)
    visible_frames = [
        frame_index for frame_index, frame in enumerate(sequence.frames) if any(map(_is_in_view, frame.annotations))
    ]
    if not visible_frames:
        stats.counts["clips skipped: no object in view"] += 1
        return []
    quarter_turns, rows = _count_upright_rotations(sequence), {}
    for frame_index in sorted(
        {visible_frames[int((step + 0.5) * len(visible_frames) / frame_count)] for step in range(frame_count)}
    ):
        meta = {"source": "objectron", "group": f"objectron/{clip.name}", "frame": frame_index}
        name = f"{clip.name.replace('/', '_')}_{frame_index:04d}.jpg"
        objects = list(_iter_objects(clip, sequence, frame_index, quarter_turns, stats))
        if row := create_labelled_row(objects, stats, file_name=name, meta=meta):
            rows[frame_index] = apply_fronts(row, fronts, "objectron")
    if pending_frames := {
        frame_index for frame_index, row in rows.items() if not (output_directory / str(row.file_name)).exists()
    }:
        for frame_index, image in decode_video_frames(clip.video, pending_frames, len(sequence.frames)):
            # A re-encoded video may already have the portrait rotation applied.
            image = image.rotate(-90 * (quarter_turns + (image.width > image.height)), expand=True)
            if max_side:
                image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
            save_pixels(image, output_directory / str(rows[frame_index].file_name))
    return list(rows.values())


def _is_in_view(annotation: Any) -> bool:
    """Apply Objectron's evaluation criterion: visible, with the centre inside the image and in front of the camera."""
    if len(annotation.keypoints) != 9 or annotation.visibility <= _MIN_VISIBILITY:
        return False
    centre = min(annotation.keypoints, key=lambda point: point.id)
    return bool(0 < centre.point_2d.x < 1 and 0 < centre.point_2d.y < 1 and centre.point_3d.z < 0)


def _count_upright_rotations(sequence: Any) -> int:
    """Return the number of clockwise 90-degree rotations that make the portrait frames of `sequence` upright."""
    up_vectors = [frame.camera.view_matrix[1:12:4] for frame in sequence.frames if len(frame.camera.view_matrix) == 16]
    x, y, _ = _TO_PORTRAIT @ np.mean(up_vectors or [[0, 0, 0]], axis=0)
    roll = math.degrees(math.atan2(-x, -y))
    return round(roll / 90) % 4 if abs(roll) > _LANDSCAPE_ROLL_DEGREES and math.hypot(x, y) > _MIN_UP_PROJECTION else 0


def _iter_objects(
    clip: _Clip, sequence: Any, frame_index: int, quarter_turns: int, stats: DatasetBuildStats
) -> Iterator[LayoutObject]:
    categories = {item.id: item.category.replace("_", " ") for item in sequence.objects}
    rotation = np.linalg.matrix_power(_CLOCKWISE, quarter_turns)
    for annotation in sequence.frames[frame_index].annotations:
        points, image_points = _transform_keypoints(annotation, rotation) if _is_in_view(annotation) else (None, None)
        # A corner behind the camera projects to the wrong side.
        if points is None or image_points is None or not points[:, 2].min() > 0:
            stats.counts["objects dropped: out of view"] += 1
            continue
        # Keypoint 0 is the centre. From corner 1, corner 2 lies along +z and corner 3 along +y.
        pose = compute_pose_angles(points[2] - points[1], points[3] - points[1], points[0], str(clip.annotation))
        (x0, y0), (x1, y1) = image_points.min(axis=0).tolist(), image_points.max(axis=0).tolist()
        if (box := normalize_box((x0, y0, x1, y1))) is None:
            stats.counts["objects dropped: empty box"] += 1
            continue
        category = clip.category if clip.category in FRONTS else categories.get(annotation.object_id) or "object"
        truncation = max(0.0, round(1 - compute_box_area(box) / compute_box_area((x0, y0, x1, y1)), 3))
        yield create_labelled_object(
            "objectron",
            category,
            box,
            pose,
            projected=True,
            depth=compute_pose_depth(points[0]),
            id=annotation.object_id,
            truncation=truncation,
        )


def _transform_keypoints(annotation: Any, rotation: NDArray) -> tuple[NDArray, NDArray]:
    """Return the nine keypoints after `rotation`, in camera coordinates and as fractions of the image."""
    keypoints = sorted(annotation.keypoints, key=lambda point: point.id)
    points = np.array([(point.point_3d.x, point.point_3d.y, point.point_3d.z) for point in keypoints])
    image_points = np.array([(point.point_2d.x, point.point_2d.y) for point in keypoints])
    return points @ (rotation @ _TO_PORTRAIT).T, (image_points - 0.5) @ rotation[:2, :2].T + 0.5

"""Reader for Cityscapes 3D's vehicles and their 3D boxes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field
from scipy.spatial.transform import Rotation

from poseadapter.data.building import BROKEN_IMAGE, DatasetBuildStats, build_dataset, track_progress
from poseadapter.data.decisions import DecisionStore
from poseadapter.data.image_files import FileNameAllocator
from poseadapter.data.sources.files import hash_source_files, iter_source_files, read_typed_json
from poseadapter.data.sources.labels import (
    compute_pose_angles,
    compute_pose_depth,
    convert_xywh_to_corners,
    create_labelled_object,
    normalize_box,
)
from poseadapter.data.sources.streets import iter_street_rows
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import read_upright_size
from poseadapter.layout import Layout, LayoutObject

_LABEL_SUFFIX, _IMAGE_SUFFIX = "_gtBbox3d.json", "_leftImg8bit.png"
_VEHICLES = ("bicycle", "bus", "car", "caravan", "motorcycle", "trailer", "train", "truck")
# The sensor's axes are forward, left and up, like the vehicle's. OpenCV's are right, down and forward.
_SENSOR_TO_OPENCV = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])

Vector4 = tuple[float, float, float, float]


class _Box2D(Struct):
    amodal: Vector4
    modal: Vector4 | None = None


class _Box3D(Struct):
    center: tuple[float, float, float]
    rotation: Vector4


class _Object(Struct):
    label: str
    box_2d: _Box2D = field(name="2d")
    box_3d: _Box3D = field(name="3d")
    id: int | None = field(name="instanceId", default=None)
    occlusion: float = 0.0
    truncation: float = 0.0


class _Sensor(Struct):
    from_vehicle: tuple[Vector4, Vector4, Vector4] = field(name="sensor_T_ISO_8855")


class _LabelFile(Struct):
    sensor: _Sensor
    objects: list[_Object]
    width: Annotated[int, Meta(gt=0)] = field(name="imgWidth")
    height: Annotated[int, Meta(gt=0)] = field(name="imgHeight")


def read_cityscapes(
    source: Path, output_directory: Path, split: str | None = None, crops: int = 3, decisions: Path | None = None
) -> DatasetBuildStats:
    """Convert the labelled images of `split` (default: all) to `crops` square crops each. 0 disables cropping."""
    stats, names = DatasetBuildStats([source]), FileNameAllocator()
    files = list(iter_source_files(source, stats))
    images = {path.name.removesuffix(_IMAGE_SUFFIX): path for path in files if path.name.endswith(_IMAGE_SUFFIX)}
    labels = [path for path in files if path.name.endswith(_LABEL_SUFFIX) and split in (None, path.parent.parent.name)]
    if not labels:
        raise PoseAdapterError(
            f"{source} has no gtBbox3d/{split or '<split>'}/<city>/*{_LABEL_SUFFIX}. "
            "Pass the directory that contains Cityscapes' gtBbox3d/ and leftImg8bit/."
        )

    def iter_rows(decision_store: DecisionStore) -> Iterator[Layout]:
        for path in track_progress(labels, "images"):
            with stats.record_errors(BROKEN_IMAGE):
                frame = read_typed_json(path, _LabelFile, "a Cityscapes 3D label file")
                key = path.name.removesuffix(_LABEL_SUFFIX)
                image = images.get(key) or source.joinpath("leftImg8bit", *path.parts[-3:-1], key + _IMAGE_SUFFIX)
                width, height = read_upright_size(image)
                if abs(width * frame.height / (height * frame.width) - 1) > 0.01:  # a downscaled copy is valid
                    raise PoseAdapterError(
                        f"{image} is {width} x {height}, but its labels have the aspect ratio of "
                        f"{frame.width} x {frame.height}."
                    )
                meta = {"source": "cityscapes", "id": key, "group": f"cityscapes/{key}"}
                objects = list(_iter_objects(frame, str(path), stats))
                yield from iter_street_rows(
                    image,
                    output_directory / names.allocate_name(image.name),
                    objects,
                    crops,
                    meta,
                    stats,
                    decision_store,
                )

    inputs = {"labels": hash_source_files(source, labels), "crops": crops}
    return build_dataset(output_directory, "cityscapes", inputs, iter_rows, stats, decisions, [source / (split or "")])


def _iter_objects(frame: _LabelFile, location: str, stats: DatasetBuildStats) -> Iterator[LayoutObject]:
    to_camera = _SENSOR_TO_OPENCV @ np.array(frame.sensor.from_vehicle)
    for item in frame.objects:
        box = normalize_box(
            convert_xywh_to_corners(item.box_2d.modal or item.box_2d.amodal), (frame.width, frame.height)
        )
        if item.label not in _VEHICLES:
            stats.counts["objects dropped: not a vehicle"] += 1
        elif box is None or not any(item.box_3d.rotation):
            stats.counts["objects dropped: empty box"] += 1
        else:
            axes = to_camera[:, :3] @ Rotation.from_quat(item.box_3d.rotation, scalar_first=True).as_matrix()
            centre = to_camera @ (*item.box_3d.center, 1)
            yield create_labelled_object(
                "cityscapes",
                item.label,
                box,
                compute_pose_angles(axes[:, 0], axes[:, 2], centre, location),
                projected=item.box_2d.modal is None,
                depth=compute_pose_depth(centre),
                id=item.id,
                occlusion=item.occlusion,
                truncation=item.truncation,
            )

"""Align labelled poses with the orientation model's front convention (section 4 of the paper)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from poseadapter.annotators.interfaces import Detection, Orientation, OrientationEstimator
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.data.building import DatasetBuildStats, track_progress
from poseadapter.data.curation import has_front
from poseadapter.data.derived_datasets import save_derived_dataset, shuffle_rows
from poseadapter.data.fronts import (
    AXIS_ROTATIONS,
    FrontAxes,
    apply_fronts,
    get_category_key,
    get_instance_key,
    get_nominal_pose,
    load_fronts,
    save_fronts,
    validate_front_keys,
)
from poseadapter.data.identity import list_all_objects
from poseadapter.data.settings import CalibrationConfig, CurationRules
from poseadapter.data.source_dataset import SourceDataset
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import compute_model_fingerprint
from poseadapter.io.images import open_image
from poseadapter.io.output_directory import lock_output_directory, read_job_record
from poseadapter.layout import Layout
from poseadapter.layout.geometry import Angles, compute_rotation_matrix
from poseadapter.migrations import format1
from poseadapter.migrations.job_record import create_format1_migration

FRONTS_NAME = "fronts.json"
# Any two choices of axes are at least 90 degrees apart, so no view can agree with both.
TOLERANCE_DEGREES = 40.0
MIN_AGREEING_VIEWS = 3
_BATCH_SIZE = 16


@dataclass(frozen=True)
class _View:
    row: Layout
    detection: Detection
    pose: Angles


def select_front(poses: Sequence[Angles], estimates: Sequence[Orientation], min_agreement: float) -> FrontAxes:
    """Return the axes under which most `poses` are within `TOLERANCE_DEGREES` of their `estimates`.

    The front is None if fewer than `MIN_AGREEING_VIEWS` views, or a fraction below `min_agreement`, agree.
    """
    # The rotation from each labelled frame to the estimated one. It is constant across views if the two only name axes
    # differently, and a rotation's trace is 1 + 2 cos(its angle).
    relative_rotations = np.array(
        [
            compute_rotation_matrix(*pose).T @ compute_rotation_matrix(*estimate.angles)
            for pose, estimate in zip(poses, estimates, strict=True)
        ]
    )
    cosines = (np.einsum("cij,vij->cv", np.array(list(AXIS_ROTATIONS.values())), relative_rotations) - 1) / 2
    is_confident = np.array([estimate.confidence >= CurationRules.min_confidence for estimate in estimates])
    votes = ((cosines >= math.cos(math.radians(TOLERANCE_DEGREES))) & is_confident).sum(axis=1)
    agreement = float(votes.max() / len(poses))
    has_agreement = votes.max() >= MIN_AGREEING_VIEWS and agreement >= min_agreement
    front, up = list(AXIS_ROTATIONS)[votes.argmax()] if has_agreement else (None, None)
    return FrontAxes(front, up, round(agreement, 3), len(poses))


def calibrate_dataset(
    source: Path,
    output_directory: Path,
    config: CalibrationConfig,
    model: str,
    load_estimator: Callable[[], OrientationEstimator],
) -> DatasetBuildStats:
    """Write the dataset with aligned poses, and `fronts.json`. `load_estimator` loads the estimator named `model`.

    An existing `fronts.json` in `output_directory` is reused, so a rerun applies manual edits to it. If the dataset has
    changed, only its new categories and objects are estimated.
    """
    stats = DatasetBuildStats([source])
    source_dataset = SourceDataset(source, output_directory, stats)
    rows = list(source_dataset.iter_rows())
    views = _sample_views(rows, config)
    if not views:
        raise PoseAdapterError(
            f"{source} has no labelled pose to calibrate. `poseadapter dataset objectron` imports labelled poses."
        )
    if missing_categories := set(config.categories) - {
        view.detection.label for key_views in views.values() for view in key_views
    }:
        raise PoseAdapterError(f"{source} has no labelled pose for {', '.join(sorted(missing_categories))}.")
    inputs = {"dataset": source_dataset.digest, "model": compute_model_fingerprint(model), **asdict(config)}
    label_origin = f"pose, aligned with {get_portable_name(model)}"
    fronts_path, is_dataset_changed = (
        output_directory / FRONTS_NAME,
        read_job_record(output_directory).get("inputs", {}).get("dataset") != source_dataset.digest,
    )
    with lock_output_directory(
        output_directory,
        "dataset calibrate",
        inputs,
        may_change=["dataset"],
        sources=[source],
        migrate_inputs=create_format1_migration(lambda: {"model": format1.hash_annotator(model)}),
    ):
        fronts = load_fronts(fronts_path) if fronts_path.exists() else {}
        objects = [(row, item) for row in rows for item in list_all_objects(row)]
        validate_front_keys(
            fronts,
            {key for row, item in objects for key in (get_category_key(item), get_instance_key(row, item))},
            fronts_path,
        )
        if (is_dataset_changed or not fronts_path.exists()) and (new_keys := sorted(views.keys() - fronts.keys())):
            estimator = load_estimator()
            fronts |= {
                key: _estimate_front(views[key], source_dataset, estimator, config)
                for key in track_progress(new_keys, "fronts")
            }
            save_fronts(fronts_path, fronts)
        _record_fronts(fronts, stats)
        save_derived_dataset(
            output_directory,
            source_dataset.copy_rows((apply_fronts(row, fronts, label_origin) for row in rows), output_directory),
            stats,
            [source_dataset],
        )
    return stats


def _sample_views(rows: list[Layout], config: CalibrationConfig) -> dict[str, list[_View]]:
    """Sample up to `config.samples` views for each category, or for each object in `config.per_clip` categories."""
    views: defaultdict[str, list[_View]] = defaultdict(list)
    for row in shuffle_rows(rows, config.seed):
        for item in row.objects:
            category, pose = get_category_key(item), get_nominal_pose(item)
            if item.box and pose and has_front(item) and category in (config.categories or [category]):
                key_views = views[get_instance_key(row, item) if category in config.per_clip else category]
                if len(key_views) < config.samples:
                    key_views.append(_View(row, Detection(category, item.box, 1.0), pose))
    return views


def _estimate_front(
    views: list[_View], source_dataset: SourceDataset, estimator: OrientationEstimator, config: CalibrationConfig
) -> FrontAxes:
    poses, estimates = [], []
    for start in range(0, len(views), _BATCH_SIZE):
        images, detections = [], []
        for view in views[start : start + _BATCH_SIZE]:
            with suppress(PoseAdapterError):  # an unreadable image is reported when its row is copied
                images.append(open_image(source_dataset.get_image_path(view.row)))
                detections.append([view.detection])
                poses.append(view.pose)
        estimates += [orientations[0] for orientations in estimator.estimate(images, detections)] if images else []
    return select_front(poses, estimates, config.min_agreement) if poses else FrontAxes(None, None, 0.0, 0)


def _record_fronts(fronts: dict[str, FrontAxes], stats: DatasetBuildStats) -> None:
    for key, front_axes in fronts.items():
        if "#" in key:
            stats.counts[f"single objects {'aligned' if front_axes.front else 'left without angles'}"] += 1
        else:
            description = (
                f"front {front_axes.front}, up {front_axes.up}"
                if front_axes.front
                else "no front agreed, so angles stay unset"
            )
            stats.notes.append(
                f"{key}: {description} ({front_axes.agreement or 0:.0%} of {front_axes.samples or 0} views agree)."
            )

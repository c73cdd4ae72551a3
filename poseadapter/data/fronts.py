"""The front and up axes of a labelled 3D box.

Axes use Objectron's names: a box's nominal front is +z, its top is +y and its left is +x. An object's `meta["pose"]`
holds the angles of those nominal axes, from which the angles for any other choice of axes are computed.
"""

import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from poseadapter.data.curation import has_user_angles, with_angles
from poseadapter.data.sources.files import read_typed_json
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import write_atomic
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Angles, compute_rotation_matrix, convert_matrix_to_angles

Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]
_DIRECTIONS: dict[Axis, tuple[int, int, int]] = {
    "+z": (1, 0, 0),
    "-z": (-1, 0, 0),
    "+x": (0, 1, 0),
    "-x": (0, -1, 0),
    "+y": (0, 0, 1),
    "-y": (0, 0, -1),
}
# The 24 axis-aligned rotations. Each matrix has the new front, left and up as columns, in the nominal frame.
AXIS_ROTATIONS: dict[tuple[Axis, Axis], NDArray] = {
    (front, up): np.stack([front_vector, np.cross(up_vector, front_vector), up_vector], axis=1)
    for front, front_vector in _DIRECTIONS.items()
    for up, up_vector in _DIRECTIONS.items()
    if front[1] != up[1]
}


class FrontAxes(msgspec.Struct, forbid_unknown_fields=True):
    """A choice of axes. Calibration also sets `agreement` and `samples`. If `front` is None, angles stay unset."""

    front: Axis | None
    up: Axis | None = "+y"
    agreement: float | None = None
    samples: int | None = None


class _FrontsFile(msgspec.Struct, forbid_unknown_fields=True):
    fronts: dict[str, FrontAxes]
    version: Literal[1] = 1


def load_fronts(path: Path) -> dict[str, FrontAxes]:
    """Load the fronts at `path`, keyed by `get_category_key` or `get_instance_key`."""
    fronts = read_typed_json(path, _FrontsFile, "a table of fronts").fronts
    for key, front_axes in fronts.items():
        if front_axes.front and (front_axes.front, front_axes.up) not in AXIS_ROTATIONS:
            raise PoseAdapterError(
                f'{path}: "{key}" has "up" {front_axes.up}, expected an axis perpendicular to {front_axes.front}.'
            )
    return {key if "#" in key else key.replace("_", " "): front_axes for key, front_axes in fronts.items()}


def validate_front_keys(fronts: Mapping[str, FrontAxes], valid_keys: Collection[str], path: Path) -> None:
    """Raise if a key of `fronts` is not in `valid_keys`. Calibrated objects are exempt: they may have been removed."""
    for key, front_axes in fronts.items():
        if key not in valid_keys and not ("#" in key and front_axes.samples is not None):
            candidates = {name.casefold(): name for name in valid_keys if ("#" in name) == ("#" in key)}
            close_matches = get_close_matches(key.casefold(), candidates, n=1)
            hint = (
                f'Did you mean "{candidates[close_matches[0]]}"?'
                if close_matches
                else f"Use one of {', '.join(sorted(candidates.values())[:30])}."
            )
            raise PoseAdapterError(f'{path}: "{key}" matches no {"object" if "#" in key else "category"}. {hint}')


def save_fronts(path: Path, fronts: Mapping[str, FrontAxes]) -> None:
    """Write `fronts` in the format of `load_fronts`."""
    write_atomic(path, json.dumps(msgspec.to_builtins(_FrontsFile(dict(fronts))), indent=1) + "\n")


def get_category_key(item: LayoutObject) -> str:
    """Return the key of the category of `item`. Underscores become spaces, as in `load_fronts`."""
    return (item.category or item.caption).replace("_", " ")


def get_instance_key(row: Layout, item: LayoutObject) -> str:
    """Return the key that identifies one physical object across all frames of its clip."""
    return f"{row.meta.get('group', row.file_name)}#{item.meta.get('id', 0)}"


def get_nominal_pose(item: LayoutObject) -> Angles | None:
    """Return the angles of the labelled axes of `item`, or None if a model or a user set its angles."""
    pose = item.meta.get("pose")
    if "review" in item.meta or "confidence" in item.meta or has_user_angles(item):
        return None
    return msgspec.convert(pose, Angles) if _is_angles(pose) else item.angles


def apply_fronts(row: Layout, fronts: Mapping[str, FrontAxes], made_by: str) -> Layout:
    """Return `row` with angles recomputed for each object that has an entry in `fronts`."""

    def align_object(item: LayoutObject) -> LayoutObject:
        pose, front_axes = (
            get_nominal_pose(item),
            fronts.get(get_instance_key(row, item), fronts.get(get_category_key(item))),
        )
        if pose is None or front_axes is None:
            return item
        item = item.replace(meta=item.meta | {"pose": list(pose)})
        if front_axes.front is None or front_axes.up is None:
            return with_angles(item, None, made_by, "front unknown")
        return with_angles(
            item,
            convert_matrix_to_angles(compute_rotation_matrix(*pose) @ AXIS_ROTATIONS[front_axes.front, front_axes.up]),
            made_by,
        )

    return row.replace(objects=[align_object(item) for item in row.objects])


def _is_angles(value: object) -> bool:
    return isinstance(value, list) and len(value) == 3 and all(isinstance(part, int | float) for part in value)

"""Inference of whether a COCO file's boxes refer to the stored pixels or to the EXIF-oriented (upright) image.

The format does not specify this. Label Studio, CVAT, labelme and X-AnyLabeling display images upright, while scripts
and older tools often do not. The declared size is evidence only for 90-degree rotations, and Label Studio always
declares the stored size.
"""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from poseadapter.data.sources.coco_labels import CocoImage, CocoLabels, Instance
from poseadapter.data.sources.coco_paths import ImageDirectory
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import get_exif_orientation, open_raw_image, read_upright_size

Size = tuple[int, int]
_MAX_EXTENT_RATIO = 1.05  # boxes often extend slightly beyond the image


class LabelFrame(NamedTuple):
    """The coordinate frame in which an image's boxes were drawn."""

    needs_transpose: bool  # whether the image has an EXIF orientation that was applied during labelling
    size: Size


class FrameResolver:
    """Resolves each image's `LabelFrame`. `apply_exif` overrides the inference where the declared size is ambiguous."""

    def __init__(self, labels: CocoLabels, image_directory: ImageDirectory, apply_exif: bool | None) -> None:
        self._labels, self._image_directory, self._apply_exif = labels, image_directory, apply_exif
        self._inferred_count = 0

    def resolve(self, image: CocoImage, path: Path) -> LabelFrame:
        """Return the frame of `image`. Raise if the size of the file at `path` differs from the declared size."""
        is_transposed, stored_size, upright_size = _read_orientation_info(path)
        if image.size not in (None, stored_size, upright_size):
            raise PoseAdapterError(
                f"{path} is {stored_size[0]} x {stored_size[1]}, "
                f"but its labels are for {image.width} x {image.height}. Restore the original image."
            )
        if not is_transposed or image.size == upright_size != stored_size:
            return LabelFrame(is_transposed, upright_size)
        self._inferred_count += 1
        return LabelFrame(True, upright_size) if self._is_labelled_upright else LabelFrame(False, stored_size)

    def get_notes(self) -> list[str]:
        """Return a note for the user if any frame was inferred."""
        if not self._inferred_count or self._apply_exif is not None:
            return []
        view, option = ("upright", "--no-exif") if self._is_labelled_upright else ("as stored", "--exif")
        return [
            f"Images with an EXIF orientation ({self._inferred_count:,}) were assumed to be labelled {view}. "
            f"If `dataset inspect` shows misaligned boxes, add {option}."
        ]

    @cached_property
    def _is_labelled_upright(self) -> bool:
        """One decision per file, from the exporting tool or else from the images with 90-degree rotations."""
        if self._apply_exif is not None:
            return self._apply_exif
        if self._labels.is_label_studio_export or self._labels.contributor == "COCO Consortium":
            return self._labels.is_label_studio_export
        votes, declares_stored_size = 0, False
        for image in self._labels.images:
            with suppress(PoseAdapterError):  # reported when the image is converted
                _, stored_size, upright_size = _read_orientation_info(
                    self._image_directory.path / self._image_directory.locate(image.file_name)
                )
                if stored_size != upright_size and image.size in (None, stored_size):
                    instances = self._labels.instances.get(str(image.id), [])
                    votes += _contains_boxes(instances, upright_size) - _contains_boxes(instances, stored_size)
                    declares_stored_size |= image.size == stored_size
        return votes > 0 if votes else not declares_stored_size


def _read_orientation_info(path: Path) -> tuple[bool, Size, Size]:
    """Return whether `path` has a non-identity EXIF orientation, its stored size and its upright size."""
    with open_raw_image(path) as image:
        is_transposed = get_exif_orientation(image) != 1
    return is_transposed, image.size, read_upright_size(path) if is_transposed else image.size


def _contains_boxes(instances: list[Instance], size: Size) -> bool:
    boxes = filter(None, (instance.corners for instance in instances))
    return all(x <= size[0] * _MAX_EXTENT_RATIO and y <= size[1] * _MAX_EXTENT_RATIO for _, _, x, y in boxes)

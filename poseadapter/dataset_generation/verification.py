"""Verify generated images against their layouts. The evaluators receive images and labels, never boxes or angles."""

from collections.abc import Sequence

from PIL.Image import Image

from poseadapter.annotators.interfaces import Detection, Orientation
from poseadapter.annotators.matching import match_detections
from poseadapter.data.cuboid_labels import Intrinsics, fit_cuboid_label
from poseadapter.data.curation import has_front
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.scoring import ANGLE_TOLERANCE
from poseadapter.layout import Layout, LayoutObject, MeshFile
from poseadapter.layout.geometry import compute_box_area, compute_box_iou, subtract_angles
from poseadapter.layout.meshes import get_mesh_name
from poseadapter.rendering.cuboid_fitting import create_camera

MIN_IOU = 0.5
TILT_TOLERANCE = 30.0  # for the polar angle and the rotation
MIN_EXTRA_AREA = 0.01  # An unrequested object with a smaller area counts as background.

# These rejection reasons are stored in journals and in build.json.
MISSING_OBJECT = "an object that is missing or outside its box"
EXTRA_OBJECT = "an object that was not asked for"
WRONG_ORIENTATION = "an object that faces the wrong way"


def verify_images(
    images: Sequence[Image], layouts: Sequence[Layout], evaluators: Evaluators, categories: Sequence[str]
) -> list[Layout | str]:
    """Return, for each of `images`, its layout with the detected boxes, or the reason for rejecting it.

    An image is also rejected if it contains an unlabelled object of one of `categories`.
    """
    assert evaluators.detector and evaluators.orientation
    labels = [[evaluators.get_label(item) for item in layout.objects] for layout in layouts]
    detections = evaluators.detector.detect(images, [list(dict.fromkeys([*names, *categories])) for names in labels])
    matched = [_match_objects(*arguments) for arguments in zip(layouts, labels, detections, strict=True)]
    estimates = evaluators.orientation.estimate(
        images, [[] if isinstance(result, str) else result for result in matched]
    )
    return [
        matches
        if isinstance(matches, str)
        else _build_labelled_layout(layout, matches, angles, evaluators.detector.name)
        for layout, matches, angles in zip(layouts, matched, estimates, strict=True)
    ]


def _match_objects(layout: Layout, labels: list[str], detections: list[Detection]) -> list[Detection] | str:
    expected = [(label, item.box) for label, item in zip(labels, layout.objects, strict=True)]
    matches = [match for match in match_detections(expected, detections, MIN_IOU) if match]
    if len(matches) < len(expected):
        return MISSING_OBJECT
    unmatched = (
        detection
        for detection in detections
        if all(compute_box_iou(detection.box, match.box) < MIN_IOU for match in matches)
    )
    return (
        EXTRA_OBJECT if any(compute_box_area(detection.box) >= MIN_EXTRA_AREA for detection in unmatched) else matches
    )


def _build_labelled_layout(
    layout: Layout, matches: list[Detection], estimates: list[Orientation], detector: str
) -> Layout | str:
    """Return the 2.5D row of `layout`. The cuboids of a 3D layout are fitted to the detected boxes."""
    intrinsics = Intrinsics.from_camera(create_camera(layout, (1, 1))) if layout.is_3d else None
    objects = []
    for item, match, estimate in zip(layout.objects, matches, estimates, strict=True):
        meta: dict = {"made_by": {"box": detector}}
        item = item.replace(box=[round(float(value), 4) for value in match.box])
        if intrinsics and item.size:
            meta["cuboid"] = fit_cuboid_label(item, item.size, intrinsics).to_dict()
            item = item.replace(size=None)
            if not (item.mesh or has_front(item)):
                item = item.replace(azimuth=None, polar=0, rotation=0)
        if not _matches_orientation(item, estimate):
            return WRONG_ORIENTATION
        if item.angles:
            meta["estimated_angles"] = [round(angle, 1) for angle in estimate.angles]
        if isinstance(item.mesh, MeshFile):  # The dataset is shared without its meshes.
            meta["mesh"] = get_mesh_name(item.mesh)
            item = item.replace(mesh=None)
        objects.append(item.replace(meta=meta))
    return layout.replace(objects=objects, camera=None, meta=intrinsics and {"intrinsics": intrinsics.to_dict()})


def _matches_orientation(item: LayoutObject, estimate: Orientation) -> bool:
    if item.angles is None:
        return True
    azimuth, *tilts = (abs(subtract_angles(a, b)) for a, b in zip(item.angles, estimate.angles, strict=True))
    return azimuth <= ANGLE_TOLERANCE and max(tilts) <= TILT_TOLERANCE

"""Draw a 3D layout's cuboids over its image, and its plan view: the objects and the camera, seen from above."""

import math
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import FACE_INDICES, UNIT_CORNERS, clip_polygon
from poseadapter.layout.overlay import AXIS_COLOURS, BOX_COLOURS, create_blank_canvas, open_overlay
from poseadapter.layout.projection import CameraPose, compute_camera_pose
from poseadapter.layout.schema import Layout

_EDGES = np.array([(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1])
_GRID_COLOUR, _CAMERA_COLOUR = "#d9d5cc", "#444444"
_PLAN_MARGIN = 1.25


def draw_cuboids(canvas: Image.Image, layout: Layout) -> Image.Image:
    """Draw the edges of each 3D object's cuboid on `canvas` in place, with its front face tinted, and return it."""
    camera, pose = _get_camera(layout)
    with open_overlay(canvas) as painter:
        for index in (index for index in layout.far_to_near() if layout.objects[index].position):
            corners = pose.transform_object(layout.objects[index]).transform_points(UNIT_CORNERS)
            colour = BOX_COLOURS[index % len(BOX_COLOURS)]
            for polygon in corners[FACE_INDICES[0]], *corners[_EDGES]:
                if len(visible := clip_polygon(polygon, camera.frustum_planes)):
                    points = (camera.project_points(visible) * (painter.width, painter.height)).ravel().tolist()
                    if len(polygon) > 2:
                        painter.draw.polygon(points, f"{colour}50")
                    else:
                        painter.draw.line(points, colour, max(1, painter.stroke_width // 2))
    return canvas


def draw_plan_view(layout: Layout, side: int) -> Image.Image:
    """Return a square plan view of `side` pixels, with +x to the right and +y up, on a metric grid."""
    camera, pose = _get_camera(layout)
    world_corners = {
        index: pose.transform_object(item).transform_points(UNIT_CORNERS) @ pose.rotation + pose.position
        for index, item in enumerate(layout.objects)
        if item.position
    }
    points = np.vstack([pose.position, *world_corners.values()])[:, :2]
    centre, span = (points.min(axis=0) + points.max(axis=0)) / 2, _PLAN_MARGIN * np.ptp(points, axis=0).max()
    canvas = create_blank_canvas((1, 1), side)
    with open_overlay(canvas) as painter:

        def to_pixels(world_points: NDArray[np.float64]) -> list[tuple[float, float]]:
            pixels = ((np.atleast_2d(world_points)[:, :2] - centre) * (1, -1) / span + 0.5) * painter.width
            return [(x, y) for x, y in pixels.tolist()]

        step = 10.0 ** math.floor(math.log10(span / 3))
        for offset in np.arange(-16, 17) * step:
            ((x, y),) = to_pixels((centre / step).round() * step + offset)
            painter.draw.line((x, 0, x, painter.height), _GRID_COLOUR, 2)
            painter.draw.line((0, y, painter.width, y), _GRID_COLOUR, 2)
        for ray in camera.unproject_points([(0, 0.5), (1, 0.5)]) @ pose.rotation:
            end = pose.position + 2 * span * ray / np.linalg.norm(ray)
            painter.draw.line(to_pixels(np.array([pose.position, end])), _CAMERA_COLOUR, 2)
        painter.draw.circle(to_pixels(pose.position)[0], 3 * painter.stroke_width, _CAMERA_COLOUR)
        for index, corners in sorted(world_corners.items(), key=lambda entry: entry[1][:, 2].max()):
            colour, middle = BOX_COLOURS[index % len(BOX_COLOURS)], corners.mean(axis=0)
            for face in corners[FACE_INDICES]:
                painter.draw.polygon(to_pixels(face), colour)
            front = corners[FACE_INDICES[0]].mean(axis=0) - middle
            tail, tip = to_pixels(np.array([middle, middle + front * (1 + 0.04 * span / np.linalg.norm(front))]))
            painter.draw_arrow(tail, tip, AXIS_COLOURS[0], painter.stroke_width, has_arrowhead=True)
        for index, corners in world_corners.items():
            x, y = max(to_pixels(corners))  # the rightmost corner
            label, colour = layout.objects[index].name or str(index + 1), BOX_COLOURS[index % len(BOX_COLOURS)]
            painter.draw_label(label, (x + 3 * painter.stroke_width, y - painter.line_height), colour, index)
        painter.draw_label(f"From above, +y up. Grid: {step:g} m", (0, 0), "white", 0)
    return canvas


def _get_camera(layout: Layout) -> tuple[Camera, CameraPose]:
    if not (layout.is_3d and layout.camera):
        raise ValueError('Expected a layout with an object that has a "position".')
    camera = Camera(layout.image_aspect, layout.camera.fov, layout.camera.principal_point)
    return camera, compute_camera_pose(layout.camera, layout.objects)

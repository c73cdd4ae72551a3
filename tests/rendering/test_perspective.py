"""Perspective renders of layouts, against hand calculations and the closed-form CNOCS map."""

import numpy as np
import pytest
import trimesh

from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_box_iou
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.rendering.guide import render_clay, render_guide
from poseadapter.rendering.maps import render_cuboid_depth_map, render_depth_map, render_instance_map

# Level, 1 m above the ground, with a focal length of half the image's width.
CAMERA = {"position": [0, 0, 1], "look_at": [0, 1, 1], "fov": 90}
CUBE = {"caption": "a cube", "position": [0, 5, 0], "size": [2, 2, 2], "heading": -90}
SIZE = 128, 128


def create_scene(*objects, camera=CAMERA):
    return Layout(camera=camera, objects=list(objects))


def compute_mask_box(mask):
    rows, columns = np.nonzero(mask)
    return np.divide([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], mask.shape[::-1] * 2)


@pytest.fixture
def cube_mesh(tmp_path):
    """A cube whose red channel rises from 0 at its back to 255 at its front."""
    mesh = trimesh.creation.box()
    mesh.visual.vertex_colors = [(255 * (z > 0), 0, 255, 255) for _, _, z in mesh.vertices]
    mesh.export(tmp_path / "cube.ply")
    return str(tmp_path / "cube.ply")


def test_the_depth_order_of_cuboids_equals_a_depth_buffer(cube_mesh):
    """Meshes are depth-tested at each pixel, while plain cuboids and CNOCS maps follow the depth order."""
    random = np.random.default_rng(0)
    cells = [(x, y) for x in (-3, 0, 3) for y in (4, 7, 10)]
    for _ in range(8):
        objects = [
            CUBE | {"position": [x, y, 0], "size": random.uniform(0.3, (2.7, 1, 3)), "heading": random.uniform(0, 360)}
            for x, y in cells
        ]
        scene = create_scene(*objects, camera=CAMERA | {"position": [random.uniform(-0.3, 0.3), 0, 1.2], "fov": 100})
        expected = render_instance_map(scene.replace(objects=[item | {"mesh": cube_mesh} for item in objects]), SIZE)
        assert (render_instance_map(scene, SIZE) != expected).mean() < 5e-4
        assert (render_cnocs(scene, SIZE).any(axis=2) != (expected >= 0)).mean() < 5e-4


def test_intersecting_meshes_occlude_each_other(cube_mesh):
    beams = [CUBE | {"size": [4, 0.2, 2], "heading": heading, "mesh": cube_mesh} for heading in (45, -45)]
    indices = render_instance_map(create_scene(*beams), SIZE)
    assert (indices[64, 56], indices[64, 72]) == (0, 1)


def test_a_wall_that_passes_the_camera_is_clipped():
    scene = create_scene({"caption": "a wall", "position": [2.05, 3, 0], "size": [0.1, 14, 2]})
    assert compute_mask_box(render_instance_map(scene, SIZE) == 0) == pytest.approx((0.6, 0.25, 1, 0.75), abs=0.01)


def test_vertex_colours_are_interpolated_in_perspective(cube_mesh):
    scene = create_scene(CUBE | {"position": [2, 5, 0], "size": [6, 2, 2], "mesh": cube_mesh})
    red, _, blue = np.asarray(render_guide(scene, SIZE).image, float)[64, 76:92].T
    distances = 64 / (np.arange(76, 92) + 0.5 - 64)  # of the side at x = 1, which spans 2 m to 8 m
    assert red / blue == pytest.approx((8 - distances) / 6, abs=0.02)


def test_the_depth_map_is_inverse_depth_with_the_ground():
    depth = np.asarray(render_depth_map(create_scene(CUBE), SIZE))
    nearest_ground = 64 / 63.5
    assert (depth[0, 0], depth[127, 0]) == (0, 255)
    assert depth[64, 64] == round(255 * nearest_ground / 4)
    assert depth[95, 0] == pytest.approx(255 * nearest_ground / (64 / 31.5), abs=1)


def test_the_cuboid_depth_map_is_linear_with_a_ground_and_a_backdrop():
    """LooseControl's editor shows a box at 13.6 units, of a range of 50, before a backdrop at 43."""
    scene = create_scene(CUBE | {"caption": "a car", "position": [0, 13.6, 0]})
    image = render_cuboid_depth_map(scene, SIZE)
    depth = 50 * (1 - np.asarray(image)[..., 0] / 255)
    assert image.mode == "RGB"
    assert (depth[64, 64], depth[0, 0], depth[71, 0]) == pytest.approx((12.6, 43, 64 / 7.5), abs=0.1)


def test_clay_shows_every_boxed_object_in_grey_on_a_ground():
    objects = [
        {"caption": "a red car", "mesh": "car", "box": (0.05, 0.55, 0.5, 0.8), "azimuth": 60, "polar": 10},
        {"caption": "a green gramophone", "box": (0.6, 0.4, 0.9, 0.8), "azimuth": 30, "polar": 10},
        {"caption": "a lamp", "box": (0.1, 0.1, 0.25, 0.4)},
        {"caption": "a kite"},
    ]
    pixels = np.asarray(render_clay(Layout(objects=objects), SIZE))
    assert (pixels == pixels[..., :1]).all()
    assert pixels[0, 64, 0] > pixels[127, 64, 0]
    for item in objects[:3]:
        scene = Layout(objects=[item])
        is_clay = np.asarray(render_clay(scene, SIZE))[..., 0] < 185
        is_clay[round(item["box"][3] * 128) + 1 :] = False  # the shadow
        assert compute_box_iou(compute_mask_box(is_clay), item["box"]) > 0.7


def test_an_object_within_a_larger_box_or_cuboid_is_visible():
    sofa, cat = {"caption": "a sofa", "mesh": "none"}, {"caption": "a cat", "mesh": "cat"}
    flat = Layout(
        objects=[sofa | {"box": (0.05, 0.3, 0.95, 0.9)}, cat | {"box": (0.35, 0.42, 0.6, 0.68), "azimuth": 90}]
    )
    for scene in flat, create_scene(sofa | {"position": [0, 2, 0], "heading": -90}, cat | {"position": [0, 2, 0.4]}):
        expected = render_instance_map(scene.select_objects([1]), SIZE) == 0
        assert expected.any() and ((render_instance_map(scene, SIZE) == 1) == expected).all()


def test_size_and_fov_recover_a_3d_cuboid_from_its_projection():
    scene = create_scene(CUBE | {"position": [2, 5, 0], "size": [3, 1, 1.5], "heading": 20})
    expected, flat = render_cnocs(scene, SIZE), scene.to_projection()
    assert np.abs(render_cnocs(flat, SIZE) - expected).mean() < 1e-3
    assert np.abs(render_cnocs(flat.replace(camera=None), SIZE) - expected).mean() > 3e-3

import numpy as np
import pytest
from PIL import ImageOps

from poseadapter.data.synthetic import COLOURS, KINDS, random_layout, render
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.layout.geometry import compute_rotation_matrix, flip_angles, flip_box
from poseadapter.rendering.palette import ACCENTS
from poseadapter.rendering.renderer import ProxyView
from poseadapter.rendering.toys import TOYS


def make_layout(*objects):
    keys = ("caption", "box", "azimuth", "polar", "rotation")
    return Layout.parse(
        {"background": "on grass", "objects": [dict(zip(keys, item, strict=False)) for item in objects]}
    )


def render_array(layout, size=128, **options):
    return np.asarray(render(layout, size, **options), dtype=int)


def compute_colour_centroid(image, rgb, tolerance=45):
    rows, columns = np.nonzero(np.abs(image - rgb).max(axis=-1) < tolerance)
    return np.array([columns.mean(), rows.mean()]) / len(image)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(128, 128), (176, 96)])
def test_a_toy_fills_its_box_to_the_pixel(kind, size):
    box = np.array([0.1, 0.25, 0.9, 0.7])
    for azimuth in range(0, 360, 50):
        changed = render_array(make_layout((f"a red {kind}", list(box), azimuth, 20, 10)), size) != render_array(
            make_layout(), size
        )
        rows, columns = np.nonzero(changed.any(axis=-1))
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(box * (size * 2), abs=1)


def test_angles_follow_convention():
    def locate_beak(*angles):
        return compute_colour_centroid(
            render_array(make_layout(("a blue duck", [0.1, 0.1, 0.9, 0.9], *angles))), ACCENTS["orange"]
        )

    assert locate_beak(90)[0] < 0.25 < 0.75 < locate_beak(270)[0]
    assert locate_beak(0)[0] == pytest.approx(0.5, abs=0.01)
    assert locate_beak(0, 40)[1] > locate_beak(0, 0)[1] + 0.1  # from above, what is near is low
    assert locate_beak(0, 0, 30)[0] < 0.47  # counter-clockwise, the top leans left


@pytest.mark.parametrize("kind", KINDS)
def test_hidden_surfaces_match_a_depth_buffer(kind):
    """Ray casting against the unsplit faces must give the same material as drawing the BSP faces in order."""
    random, faces = np.random.default_rng(0), TOYS[kind]()

    def intersect_rays(polygon, normal, matrix, rays):
        projected = polygon @ matrix[1:].T
        edges, offsets = np.roll(projected, -1, axis=0) - projected, rays[:, None] - projected
        sides = edges[:, 0] * offsets[..., 1] - edges[:, 1] * offsets[..., 0]
        view_normal = matrix @ normal
        depth = (normal @ polygon[0] - rays @ view_normal[1:]) / view_normal[0]
        return np.where((sides > 0).all(axis=1) | (sides < 0).all(axis=1), depth, -np.inf)

    for angles in random.uniform((0, -60, -30), (360, 80, 30), (10, 3)):
        matrix, rays = compute_rotation_matrix(*angles), random.uniform((-1.2, -0.8), (1.2, 1.8), (1500, 2))
        front = [face for face in faces if face.normal @ matrix[0] > 1e-3]
        depths = np.array(
            [intersect_rays(face.points, face.normal, matrix, rays) + 1e-9 * i for i, face in enumerate(front)]
        )
        labels = np.array([f"{face.material} {face.normal}" for face in front])
        expected = np.where(np.isfinite(depths.max(axis=0)), labels[depths.argmax(axis=0)], "")
        view, actual = ProxyView(kind, tuple(angles)), np.full(len(rays), "", dtype=object)
        for i in view.order:
            covered = np.isfinite(
                intersect_rays(view.mesh.points[view.mesh.spans[i]], view.mesh.normals[i], matrix, rays)
            )
            actual[covered] = f"{view.mesh.materials[i]} {view.mesh.normals[i]}"
        assert (expected != "").sum() > 100
        assert list(actual) == list(expected)


def test_rendering_commutes_with_horizontal_flip():
    for index in range(8):
        layout = random_layout(0, index)
        mirrored = make_layout(
            *((item.caption, flip_box(item.box), *flip_angles(item.angles)) for item in layout.objects)
        )
        difference = render_array(mirrored.replace(background=layout.background)) - ImageOps.mirror(render(layout))
        assert np.abs(difference).mean() < 0.5


def test_larger_y_max_is_nearer_in_either_order():
    far, near = ("a red truck", [0.2, 0.1, 0.8, 0.8], 90), ("a blue truck", [0.2, 0.2, 0.8, 0.9], 90)
    image = render_array(make_layout(far, near))
    assert (image == render_array(make_layout(near, far))).all()
    assert image[64, 80].argmax() == np.argmax(COLOURS["blue"])


def test_dusk_changes_the_background_and_not_the_toy():
    layout = make_layout(("a red truck", [0.2, 0.2, 0.8, 0.8], 90))
    change = np.abs(render_array(layout, style="dusk") - render_array(layout)).max(axis=-1)
    assert change[:20].min() > 40
    assert change[64, 80] == 0


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (make_layout(("a red zebra", [0, 0, 1, 1], 0)), "truck, chair"),
        (make_layout(("a red truck", [0, 0, 1, 1])), "azimuth"),
        (make_layout().replace(background="on the moon"), "on grass"),
    ],
)
def test_unrenderable_layout_is_rejected(layout, message):
    with pytest.raises(PoseAdapterError, match=message):
        render(layout)

"""Edit accuracy of the trained demo, by the toy evaluator. `benchmarks/editing.py` measures it on more scenes."""

from pathlib import Path

import numpy as np

from poseadapter import Layout
from poseadapter.data.synthetic import random_layout, render
from poseadapter.editing import edit
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.layout.geometry import compute_box_iou, subtract_angles
from poseadapter.sampling import Settings, draw
from poseadapter.turntable import draw_frames, orbit, sweep


def make_layout(caption, box, azimuth):
    return Layout(objects=[{"caption": caption, "box": box, "azimuth": azimuth, "polar": 15}], background="on sand")


def matches_layout(image, layout):
    """Return whether `image` contains only the single object of `layout`, in its box and at its azimuth."""
    toys, (item,) = ToyJudge().toys(image), layout.objects
    is_in_box = len(toys) == 1 and compute_box_iou(toys[0].box, item.box) >= 0.5
    return is_in_box and abs(subtract_angles(toys[0].angles[0], item.azimuth)) <= 45


def test_edit_moves_object_to_new_pose(demo_pipe):
    passed = 0
    for caption in "a red truck", "a blue truck", "a yellow duck", "a red duck", "a blue dog", "a magenta dog":
        before, after = (
            make_layout(caption, (0.02, 0.04, 0.54, 0.44), 70),
            make_layout(caption, (0.42, 0.52, 0.98, 0.95), 290),
        )
        passed += matches_layout(edit(demo_pipe, draw(demo_pipe, before, Settings()), before, after), after)
    assert passed >= 4


def test_removing_the_only_object_leaves_the_background(demo_pipe):
    before = make_layout("a red truck", (0.2, 0.25, 0.8, 0.75), 45)
    after = before.replace(objects=[])
    edited = np.asarray(edit(demo_pipe, render(before), before, after), float)
    assert np.abs(edited - np.asarray(render(after)))[32:96, 26:102].mean() < 10


def test_a_turntable_follows_the_requested_azimuth(demo_pipe):
    layouts = sweep(make_layout("a red truck", (0.28, 0.24, 0.72, 0.76), 0), frames=8, toys=True)
    assert sum(map(matches_layout, draw_frames(demo_pipe, layouts), layouts, strict=True)) >= 5


def test_the_demo_follows_an_orbit(demo_pipe):
    layouts, errors = orbit(Layout.load(Path(__file__).parents[2] / "examples/orbit.json"), frames=6), []
    for image, layout in zip(draw_frames(demo_pipe, layouts), layouts, strict=True):
        toys = ToyJudge().toys(image)
        for item in layout.objects:
            toy = max(toys, key=lambda toy, box=item.box: compute_box_iou(toy.box, box))
            errors.append(abs(subtract_angles(toy.angles[0], item.azimuth)))
    assert np.mean(np.array(errors) <= 22.5) >= 0.9


def test_default_margin_leaves_no_object_fragments(demo_pipe):
    before = random_layout(5, 0, 1, 1)
    after, image = before.replace(objects=[]), draw(demo_pipe, before, Settings())

    def compute_max_error(**margin):
        return np.abs(
            np.asarray(edit(demo_pipe, image, before, after, **margin), int) - np.asarray(render(after))
        ).max()

    assert compute_max_error(margin=0) > 100 and compute_max_error() < 20


def test_wide_photo_is_edited_at_supported_size(demo_pipe):
    before = make_layout("a red truck", (0.1, 0.1, 0.3, 0.9), 70)
    photo = render(before, (750, 125)).resize((3000, 500))
    assert edit(demo_pipe, photo, before, before.replace(objects=[]), Settings(steps=2)).size == (3000, 500)

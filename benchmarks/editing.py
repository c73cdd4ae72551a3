"""Edits and turntables on the demo, scored by the toy evaluator, which never receives the layout.

python benchmarks/editing.py [--edits 50] [--turntables 6] [--sheet FILE.png]

An edit passes if the evaluator detects the object in its new box (IoU 0.5) at its new azimuth (22.5 degrees), and
finds nothing in the old box that the new layout does not account for.
"""

import argparse
import statistics
import time
from collections import Counter
from itertools import count
from random import Random

from poseadapter.data.synthetic import KINDS, random_layout, render
from poseadapter.editing import edit
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.layout.geometry import compute_box_iou, subtract_angles
from poseadapter.sampling import ModelOptions, Settings, draw, load_pipeline
from poseadapter.turntable import contact_sheet, draw_frames, sweep

SEED = 4242
CHANGES = ("move", "turn", "move", "add", "remove")
FRAMES = 12


def iter_toys(kind, start):
    """Yield objects of `kind` with their natural aspect ratios, from a separate seed, beginning at scene `start`."""
    for index in count(start):
        yield from (item for item in random_layout(SEED + 1, index, 2, 2).objects if item.category == kind)


def make_edit(index, change):
    """Return the layouts before and after `change`, and the object before and after it."""
    for attempt in count():
        scene = random_layout(SEED, 1000 * index + attempt, 1, 3)
        item, *others = scene.objects
        if change == "add":
            return scene.replace(objects=others), scene, None, item
        if change == "remove":
            return scene, scene.replace(objects=others), item, None
        if change == "turn":
            new = item.replace(azimuth=item.azimuth + Random(index).uniform(60, 300))
        else:
            new = next(iter_toys(item.category, 1000 * index + 10 * attempt)).replace(caption=item.caption)
            if any(compute_box_iou(new.box, other.box) > 0.05 for other in scene.objects):
                continue
        return scene, scene.replace(objects=[new, *others]), item, new


def find_toy(toys, item):
    """Return the detection in `toys` that matches the caption and box of `item`, or None."""
    return next(
        (toy for toy in toys if toy.caption == item.caption and compute_box_iou(toy.box, item.box) >= 0.5), None
    )


def compute_azimuth_error(toy, item):
    return abs(subtract_angles(toy.angles[0], item.azimuth)) if toy else 180


def score_edits(pipe, evaluator, total, source):
    attempted, passed, pairs = Counter(), Counter(), []
    for index in range(total):
        change, settings = CHANGES[index % len(CHANGES)], Settings(seed=index)
        before, after, old, new = make_edit(index, change)
        image = draw(pipe, before, settings) if source == "drawn" else render(before)
        edited = edit(pipe, image, before, after, settings)
        toys = evaluator.toys(edited)
        expected_toys = [find_toy(toys, item) for item in after.objects]
        is_at_target = new is None or compute_azimuth_error(find_toy(toys, new), new) <= 22.5
        is_removed = old is None or not any(
            compute_box_iou(toy.box, old.box) > 0.1 for toy in toys if toy not in expected_toys
        )
        attempted[change] += 1
        passed[change] += is_at_target and is_removed
        pairs += [image, edited]
    detail = ", ".join(f"{change} {passed[change]}/{attempted[change]}" for change in attempted)
    print(f"edits of {source} images: {passed.total()} of {total} pass ({detail})", flush=True)
    return pairs


def score_turntables(pipe, evaluator, total):
    errors, images = [], []
    for index in range(total):
        item = next(iter_toys(KINDS[index % len(KINDS)], 100 * index))
        layouts = sweep(random_layout(SEED, index).replace(objects=[item]), frames=FRAMES, toys=True)
        for layout, image in zip(layouts, draw_frames(pipe, layouts, Settings(seed=index)), strict=True):
            errors.append(compute_azimuth_error(find_toy(evaluator.toys(image), item), layout.objects[0]))
            images.append(image)
    print(
        f"{total} turntables of {FRAMES} frames: {sum(e <= 22.5 for e in errors)} of {len(errors)} frames within 22.5 "
        f"degrees, median error {statistics.median(errors):.1f} (an object that is not found counts as 180)"
    )
    return images


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--edits", type=int, default=50)
    parser.add_argument("--turntables", type=int, default=6)
    parser.add_argument("--sheet", help="save every image here")
    arguments = parser.parse_args()
    pipe, evaluator = load_pipeline(ModelOptions()), ToyJudge()
    pipe.set_progress_bar_config(disable=True)
    wall, cpu = time.perf_counter(), time.process_time()
    images = [p for source in ("drawn", "rendered") for p in score_edits(pipe, evaluator, arguments.edits, source)]
    images += score_turntables(pipe, evaluator, arguments.turntables)
    print(f"{time.perf_counter() - wall:.0f} s wall, {time.process_time() - cpu:.0f} s CPU")
    if arguments.sheet:
        contact_sheet(images).save(arguments.sheet)


if __name__ == "__main__":
    main()

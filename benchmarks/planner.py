"""Measure how often a language model plans a valid layout with the expected objects and spatial relations.

python benchmarks/planner.py [--llm ID_OR_DIR] [--server URL]
"""

import argparse
import time

from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import DIRECTIONS, compute_box_area, compute_box_iou, subtract_angles
from poseadapter.planner import PlannerOptions, load_llm, plan


def get_centre_x(item):
    return (item.box[0] + item.box[2]) / 2


def get_centre_y(item):
    return (item.box[1] + item.box[3]) / 2


def is_facing(item, direction):
    return item.azimuth is not None and abs(subtract_angles(item.azimuth, DIRECTIONS[direction])) <= 45


def is_facing_towards(item, other):
    return get_centre_x(item) != get_centre_x(other) and is_facing(
        item, "right" if get_centre_x(item) < get_centre_x(other) else "left"
    )


def is_facing_away(item, other):
    return get_centre_x(item) != get_centre_x(other) and is_facing(
        item, "left" if get_centre_x(item) < get_centre_x(other) else "right"
    )


def are_separated(*items):
    return all(compute_box_iou(a.box, b.box) < 0.3 for index, a in enumerate(items) for b in items[:index])


# An instruction, the words that each object's caption must contain, and a predicate on those objects in that order.
CASES = [
    ("two chairs facing each other", ["chair"] * 2, lambda a, b: is_facing_towards(a, b) and is_facing_towards(b, a)),
    ("a red car facing right", ["red car"], lambda a: is_facing(a, "right")),
    ("an elephant seen from behind", ["elephant"], lambda a: is_facing(a, "back")),
    ("a cat looking at the camera", ["cat"], lambda a: is_facing(a, "front")),
    ("a blue bicycle pointing left on a beach", ["blue bicycle"], lambda a: is_facing(a, "left")),
    (
        "a dog to the left of a sofa",
        ["dog", "sofa"],
        lambda a, b: get_centre_x(a) < get_centre_x(b) and are_separated(a, b),
    ),
    (
        "a lamp to the right of a bed",
        ["lamp", "bed"],
        lambda a, b: get_centre_x(a) > get_centre_x(b) and are_separated(a, b),
    ),
    ("a plane above a boat", ["plane", "boat"], lambda a, b: get_centre_y(a) < get_centre_y(b) and are_separated(a, b)),
    ("a cat under a table", ["cat", "table"], lambda a, b: get_centre_y(a) > get_centre_y(b)),
    (
        "three sheep in a row, all facing left",
        ["sheep"] * 3,
        lambda *s: are_separated(*s) and all(is_facing(a, "left") for a in s),
    ),
    ("two cowboys standing back to back", ["cowboy"] * 2, lambda a, b: is_facing_away(a, b) and is_facing_away(b, a)),
    (
        "a lion and a zebra facing each other",
        ["lion", "zebra"],
        lambda a, b: is_facing_towards(a, b) and is_facing_towards(b, a),
    ),
    (
        "a bus on the left and a taxi on the right",
        ["bus", "taxi"],
        lambda a, b: get_centre_x(a) < 0.5 < get_centre_x(b),
    ),
    ("a small bird in the top right corner", ["bird"], lambda a: get_centre_x(a) > 0.6 and get_centre_y(a) < 0.4),
    (
        "a big bear next to a tiny mouse",
        ["bear", "mouse"],
        lambda a, b: compute_box_area(a.box) > 2 * compute_box_area(b.box),
    ),
    (
        "a teapot between two cups",
        ["teapot", "cup", "cup"],
        lambda a, b, c: (get_centre_x(b) - get_centre_x(a)) * (get_centre_x(c) - get_centre_x(a)) < 0,
    ),
    ("a truck driving towards the viewer in the desert", ["truck"], lambda a: is_facing(a, "front")),
    ("a dog chasing a ball", ["dog", "ball"], is_facing_towards),
    ("four penguins on the ice", ["penguin"] * 4, are_separated),
    (
        "a laptop on a desk",
        ["laptop", "desk"],
        lambda a, b: get_centre_y(a) < get_centre_y(b) and b.box[0] < get_centre_x(a) < b.box[2],
    ),
]


def match_objects(layout, names):
    """Return the objects of `layout` in the order of `names`, or None unless they match one-to-one."""
    if any(item.caption.lower().startswith(("two ", "three ", "four ")) for item in layout.objects):
        return None  # a plural caption would generate several objects in one box
    unmatched, matches = list(layout.objects), []
    for name in names:
        match = next((item for item in unmatched if all(word in item.caption.lower() for word in name.split())), None)
        if match is None:
            return None
        matches.append(unmatched.pop(unmatched.index(match)))
    return None if unmatched else matches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server")
    arguments = parser.parse_args()
    llm = load_llm(PlannerOptions(arguments.llm, arguments.server, timeout=1800))
    valid_count = object_match_count = relation_match_count = 0
    wall, cpu = time.perf_counter(), time.process_time()
    for instruction, names, check_relations in CASES:
        try:
            layout = plan(instruction, llm)
        except PoseAdapterError as error:
            print(f"invalid    {instruction}: {error}")
            continue
        matches = match_objects(layout, names)
        is_correct = bool(matches and check_relations(*matches))
        valid_count, object_match_count, relation_match_count = (
            valid_count + 1,
            object_match_count + bool(matches),
            relation_match_count + is_correct,
        )
        description = "; ".join(f"{item.caption} {item.box} {item.azimuth}" for item in layout.objects)
        print(
            f"{'right' if is_correct else 'relation' if matches else 'objects':10} {instruction}: {description}",
            flush=True,
        )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"\n{llm.name} on {len(CASES)} instructions")
    print(
        f"valid: {valid_count}; right objects: {object_match_count}; "
        f"right objects and relations: {relation_match_count}"
    )
    print(f"seconds a plan: {wall / len(CASES):.1f} wall, {cpu / len(CASES):.1f} CPU")


if __name__ == "__main__":
    main()

"""Random layouts of toys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from random import Random
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Angles, Box, compute_box_area, intersect_boxes
from poseadapter.layout.order import sort_far_to_near
from poseadapter.rendering.palette import BACKGROUNDS, COLOURS, HELD_OUT, KINDS
from poseadapter.rendering.renderer import ProxyView

HeldOutMode = Literal["include", "exclude", "only"]
DepthMode = Literal["none", "random", "pairs"]

MAX_OBJECTS = 4
MAX_ASPECT = 3
# Lengths are fractions of the square root of the image area.
# The geometric mean of a box's sides, by the number of objects in the scene.
BOX_SIZE_RANGES = {1: (0.3, 0.8), 2: (0.3, 0.58), 3: (0.3, 0.5), 4: (0.29, 0.45)}
BOX_SIDE_RANGE = (0.22, 0.88)
MAX_STRETCH = 1.35
MIN_VISIBLE_FRACTION = 0.74  # Measured on coarse masks, so it has a margin above the documented 70%.
MIN_DEPTH_GAP = 0.03  # Minimum y max difference of overlapping boxes, so that their order is unambiguous.
MIN_OVERLAP_FRACTION = 0.14  # Of each silhouette, when an overlap is forced to make `depth` visible.
MAX_COVERED, MAX_COVERED_WITH_DEPTH = 0.3, 0.5  # of the farther box


@dataclass
class _Toy:
    view: ProxyView
    angles: Angles
    box: Box
    depth: int | None

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        return self.view.render_silhouette(self.box, 96)


def random_layout(
    seed: int,
    index: int,
    min_objects: int = 1,
    max_objects: int = MAX_OBJECTS,
    held_out: HeldOutMode = "include",
    aspect: float = 1.0,
    *,
    kinds: Sequence[str] = KINDS,
    depth: DepthMode = "none",
) -> Layout:
    """Sample scene `index` of the sequence determined by `seed`, for an image with the aspect ratio `aspect`.

    With `depth` "random", the depth order is random, and half of the multi-object scenes are forced to have an
    overlap. With "pairs", there are two overlapping toys, whose depths contradict the box order if `index` is odd.
    """
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise PoseAdapterError(
            f"Expected the longer side to be at most {MAX_ASPECT} times the shorter, got {aspect=:g}."
        )
    if not 1 <= min_objects <= max_objects <= MAX_OBJECTS:
        raise PoseAdapterError(
            f"A scene contains 1 to {MAX_OBJECTS} objects, and the minimum cannot exceed the maximum; "
            f"got {min_objects} to {max_objects}."
        )
    random = Random(f"{seed}/{index}")
    count = random.randint(min_objects, max_objects)
    if depth == "pairs" and not min_objects <= (count := 2) <= max_objects:
        raise PoseAdapterError("--depth pairs makes scenes of two objects. Leave out --min-objects and --max-objects.")
    pairs = _sample_colours_and_kinds(random, count, held_out, kinds)
    depths: Sequence[int | None] = [None] * count if depth == "none" else random.sample(range(1, count + 1), count)
    overlapping = depth == "pairs" or (depth == "random" and random.random() < 0.5)
    toys = None
    while toys is None:
        toys = _arrange_toys(random, [kind for _, kind in pairs], depths, overlapping, aspect)
    if depth == "pairs":
        for depth_rank, toy in enumerate(sorted(toys, key=lambda toy: toy.box[3], reverse=index % 2 == 0), 1):
            toy.depth = depth_rank
    objects = [
        LayoutObject(
            caption=f"a {colour} {kind}",
            category=kind,
            box=toy.box,
            azimuth=toy.angles[0],
            polar=toy.angles[1],
            rotation=toy.angles[2],
            depth=toy.depth,
        )
        for (colour, kind), toy in zip(pairs, toys, strict=True)
    ]
    random.shuffle(objects)
    background = random.choice(list(BACKGROUNDS))
    layout_aspect = None if aspect == 1 else aspect
    return Layout.parse(
        {"objects": objects, "background": background, "aspect": layout_aspect, "meta": {"source": "synthetic"}}
    )


def _sample_colours_and_kinds(
    random: Random, count: int, held_out: HeldOutMode, kinds: Sequence[str]
) -> list[tuple[str, str]]:
    """Sample `count` (colour, kind) pairs with distinct colours."""
    allowed = {
        "include": list(product(COLOURS, KINDS)),
        "exclude": [pair for pair in product(COLOURS, KINDS) if pair not in HELD_OUT],
        "only": list(HELD_OUT),
    }[held_out]
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise PoseAdapterError(f"{unknown[0]!r} is not a kind of toy. Choose from: {', '.join(KINDS)}.")
    allowed = [pair for pair in allowed if pair[1] in kinds]
    pairs: list[tuple[str, str]] = []
    for _ in range(count):
        if not allowed:
            raise PoseAdapterError(
                f"These kinds leave colours for {len(pairs)} objects in a scene. Add kinds, or lower --max-objects."
            )
        pairs.append(random.choice(allowed))
        allowed = [pair for pair in allowed if pair[0] != pairs[-1][0]]
    return pairs


def _arrange_toys(
    random: Random, kinds: list[str], depths: Sequence[int | None], overlapping: bool, aspect: float
) -> list[_Toy] | None:
    """Sample a pose and a box per toy, or return None on failure. `overlapping` forces the first two to overlap."""
    toys: list[_Toy] = []
    for kind, depth in zip(kinds, depths, strict=True):
        roll = random.uniform(-20, 20) * random.choice((0, 0.3, 1, 1))
        angles = (random.randrange(3600) / 10, round(random.uniform(-5, 40), 1), round(roll, 1) + 0)
        view = ProxyView(kind, angles)
        for _ in range(60):
            toy = _Toy(view, angles, _sample_box(random, view.aspect, BOX_SIZE_RANGES[len(kinds)], aspect), depth)
            if _is_valid_placement(toy, toys) and not (
                overlapping and len(toys) == 1 and not _has_valid_overlap(toy, toys[0])
            ):
                toys.append(toy)
                break
        else:
            return None
    return toys


def _sample_box(random: Random, toy_aspect: float, sizes: tuple[float, float], aspect: float) -> Box:
    frame = math.sqrt(aspect), 1 / math.sqrt(aspect)
    size = random.uniform(sizes[0], min(sizes[1], BOX_SIZE_RANGES[1][1] * min(frame)))
    skew = math.sqrt(toy_aspect * MAX_STRETCH ** random.uniform(-1, 1))
    width, height = (
        min(max(side, BOX_SIDE_RANGE[0]) / frame_side, BOX_SIDE_RANGE[1])
        for side, frame_side in zip((size * skew, size / skew), frame, strict=True)
    )
    x, y = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
    return round(x, 3), round(y, 3), round(x + width, 3), round(y + height, 3)


def _has_valid_overlap(a: _Toy, b: _Toy) -> bool:
    """Return whether `a` and `b` overlap enough, and both remain sufficiently visible in either depth order."""
    if not compute_box_area(intersect_boxes(a.box, b.box)):
        return False
    overlap_area = np.count_nonzero(a.mask & b.mask)
    return all(
        MIN_OVERLAP_FRACTION <= overlap_area / np.count_nonzero(toy.mask) <= 1 - MIN_VISIBLE_FRACTION for toy in (a, b)
    )


def _is_valid_placement(candidate: _Toy, existing_toys: list[_Toy]) -> bool:
    """Return whether all toys remain sufficiently visible with `candidate`. Boxes are tested before masks."""
    overlaps = False
    for toy in existing_toys:
        far, near = sorted((candidate.box, toy.box), key=lambda box: box[3])
        width = min(far[2], near[2]) - max(far[0], near[0])
        height = far[3] - max(far[1], near[1])
        if width > 0 and height > 0:
            covered_fraction = width * height / ((far[2] - far[0]) * (far[3] - far[1]))
            limit = MAX_COVERED if candidate.depth is None else MAX_COVERED_WITH_DEPTH
            if covered_fraction > limit or near[3] - far[3] < MIN_DEPTH_GAP:
                return False
            overlaps = True
    if not overlaps:
        return True
    occluder_mask = np.zeros_like(candidate.mask)
    toys = [*existing_toys, candidate]
    for index in reversed(sort_far_to_near([toy.box for toy in toys], [toy.depth for toy in toys])):
        toy = toys[index]
        if np.count_nonzero(toy.mask & ~occluder_mask) < MIN_VISIBLE_FRACTION * np.count_nonzero(toy.mask):
            return False
        occluder_mask |= toy.mask
    return True

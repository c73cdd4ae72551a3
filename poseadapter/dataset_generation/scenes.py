"""Sample layouts with uniformly distributed azimuths: 3D scenes for real models, and 2.5D scenes for toy models."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import numpy as np

from poseadapter.data.curation import has_front
from poseadapter.data.synthetic.scenes import BOX_SIZE_RANGES, MAX_STRETCH
from poseadapter.data.synthetic.scenes import MAX_OBJECTS as MAX_TOY_OBJECTS
from poseadapter.dataset_generation.ground_placement import MAX_OVERLAP, sample_ground_positions
from poseadapter.dataset_generation.subjects import Subject
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.fields import MIN_LENGTH
from poseadapter.layout.geometry import Box, compute_box_area, intersect_boxes
from poseadapter.rendering.file_records import identify_files_by_content
from poseadapter.rendering.guide import create_proxy_view
from poseadapter.rendering.nouns import extract_colour, find_proxy_name, with_article
from poseadapter.rendering.palette import BACKGROUNDS, COLOURS, KINDS, PROXY_COLOURS

MAX_SIDE = 0.9
MAX_OBJECTS = 8
MAX_SIZE_RATIO = 5.0  # between the diagonals of two categories in one scene; a car's is 4.2 times a chair's
SCALE_JITTER, PROPORTION_JITTER = 0.1, 0.05
MAX_PHOTO_STRETCH = 1.1

_DEFAULT_BACKGROUNDS = ("in a park", "in a courtyard", "in a photo studio", "in a large hall", "outdoors at sunset")
_BACKGROUNDS_BY_PROXY = {
    "car van truck bus bicycle motorcycle": (
        "on a city street",
        "on a country road",
        "in a car park",
        "on a snowy road",
    ),
    "animal horse dog cat bird duck house": ("in a meadow", "in a farmyard", "in a forest clearing", "in the snow"),
    "chair sofa bed": ("in a bright room", "in a loft", "in a showroom", "on a terrace"),
    "laptop screen camera shoe": ("on a wooden table", "on a carpet", "in a photo studio"),
    "boat": ("on a lake", "in a harbour", "at sea"),
    "fish": ("underwater", "in an aquarium"),
    "plane": ("on a runway", "in a hangar"),
    "train": ("at a railway station", "in a rail yard"),
}
_ANIMATE_PROXIES = {
    "person",
    "animal",
    "horse",
    "dog",
    "cat",
    "bird",
    "duck",
    "fish",
    None,
}  # None is an unknown category.


@dataclass(frozen=True)
class SceneSampler:
    """A seeded, unbounded sequence of layouts. `toys` restricts it to the vocabulary and poses of rendered scenes."""

    subjects: Sequence[Subject]
    seed: int = 0
    min_objects: int = 1
    max_objects: int = 3
    backgrounds: Sequence[str] = ()
    toys: bool = False
    resolution: int | None = None

    def __post_init__(self) -> None:
        limit = MAX_TOY_OBJECTS if self.toys else MAX_OBJECTS
        if not 1 <= self.min_objects <= self.max_objects <= limit:
            raise PoseAdapterError(
                f"Expected 1 <= --min-objects <= --max-objects <= {limit}{' on a toy model' * self.toys}, "
                f"got {self.min_objects} and {self.max_objects}."
            )
        if self.min_objects > 1 and (captions := self.list_unsized_captions()):
            raise PoseAdapterError(
                f"--min-objects {self.min_objects} needs objects of known size, and these have none, so each must be "
                f"alone in its scene: {', '.join(captions):.300}. Remove them, or use --min-objects 1."
            )
        if self.toys and (colour_count := self._count_toy_colours()) < self.min_objects:
            raise PoseAdapterError(
                f"--min-objects {self.min_objects} needs as many colours, because each toy in a scene has its own, but "
                f"the captions have {colour_count}. Add captions of other colours, or lower --min-objects."
            )

    def describe(self) -> dict[str, Any]:
        """Return every input that determines the layouts, with meshes identified by content."""
        subjects = [
            [identify_files_by_content(Layout.parse({"objects": [subject.item]})).to_dict(), subject.allows_colour]
            for subject in self.subjects
        ]
        return {
            "subjects": hash_json(subjects),
            "seed": self.seed,
            "objects": [self.min_objects, self.max_objects],
            "backgrounds": list(self.backgrounds),
            "resolution": self.resolution,
        }

    def build_example_layouts(self) -> list[Layout]:
        """Return one layout per subject and per explicit background, for validation before a model loads."""
        random = Random(0)
        items = [
            self._assign_pose(random, self._assign_colour(random, subject), 0).replace(box=(0, 0, 1, 1))
            for subject in self.subjects
        ]
        layouts = [self._build_layout([item], self._list_backgrounds(item)[0]) for item in items]
        return layouts + [self._build_layout(items[:1], background) for background in self.backgrounds]

    def list_categories(self) -> list[str]:
        """Return the categories that must not appear without a label."""
        categories = dict.fromkeys(subject.item.category for subject in self.subjects if subject.item.category)
        return list(KINDS if self.toys else categories)

    def list_unsized_captions(self) -> list[str]:
        """Return the captions of the subjects that are sampled alone and in 2.5D, because their size is unknown."""
        return [] if self.toys else [subject.item.caption for subject in self.subjects if subject.size is None]

    def sample_layout(self, index: int, attempt: int = 0) -> Layout:
        """Sample scene `index`. Every `attempt` has the same objects and azimuths, so retries do not bias them."""
        random, objects = Random(f"{self.seed}/{index}/{attempt}"), self.sample_objects(index)
        background = random.choice(self._list_backgrounds(objects[0]))
        if not self.toys and objects[0].size:
            random.shuffle(objects)
            scene = sample_ground_positions(objects, np.random.default_rng(random.getrandbits(64)))
            return Layout.parse(scene | {"background": background, "width": self.resolution})
        objects = _assign_boxes(random, objects, self.toys)
        random.shuffle(objects)
        return self._build_layout(objects, background)

    def sample_objects(self, index: int) -> list[LayoutObject]:
        """Sample the objects of scene `index`, with angles and no boxes. The first one cycles through `subjects`."""
        random = Random(f"{self.seed}/{index}")
        count, polar = random.randint(self.min_objects, self.max_objects), random.triangular(-5, 35, 8)
        if not self.toys:
            subjects = self._sample_comparable_subjects(random, index % len(self.subjects), count)
            return [
                self._assign_pose(random, _assign_size(random, self._assign_colour(random, subject), subject), polar)
                for subject in subjects
            ]
        objects = [self._assign_colour(random, self.subjects[index % len(self.subjects)])]
        for iteration in itertools.count():
            if len(objects) == count or (iteration >= 100 * count and len(objects) >= self.min_objects):
                break
            item = self._assign_colour(random, random.choice(self.subjects))
            # The evaluator distinguishes toys by colour.
            if extract_colour(item.caption) not in [extract_colour(other.caption) for other in objects]:
                objects.append(item)
        return [self._assign_pose(random, item, polar) for item in objects]

    @cached_property
    def _diagonals(self) -> np.ndarray:
        return np.array([math.hypot(*subject.size) if subject.size else math.nan for subject in self.subjects])

    def _sample_comparable_subjects(self, random: Random, first_index: int, count: int) -> list[Subject]:
        """Sample `count` subjects within `MAX_SIZE_RATIO` of each other. One of unknown size is returned alone."""
        indices = [first_index]
        while len(indices) < count and self.subjects[first_index].size:
            lower, upper = (
                self._diagonals[indices].max() / MAX_SIZE_RATIO,
                self._diagonals[indices].min() * MAX_SIZE_RATIO,
            )
            indices.append(
                random.choice(np.flatnonzero((lower <= self._diagonals) & (self._diagonals <= upper)).tolist())
            )
        return [self.subjects[index] for index in indices]

    def _count_toy_colours(self) -> int:
        colours: set[str | None] = set()
        for subject in self.subjects:
            colour = extract_colour(subject.item.caption)
            colours.update(COLOURS if subject.allows_colour and not colour else [colour])
        return len(colours)

    def _build_layout(self, objects: list[LayoutObject], background: str) -> Layout:
        return Layout.parse({"objects": objects, "background": background, "width": self.resolution})

    def _assign_colour(self, random: Random, subject: Subject) -> LayoutObject:
        item = subject.item
        if not subject.allows_colour or extract_colour(item.caption):
            return item
        if not self.toys and (item.mesh or find_proxy_name(item.caption) in _ANIMATE_PROXIES or random.random() < 0.25):
            return item
        colours = list(COLOURS) if self.toys else [name for name in PROXY_COLOURS if name not in ("cyan", "magenta")]
        return item.replace(caption=with_article(f"{random.choice(colours)} {item.category}"))

    def _assign_pose(self, random: Random, item: LayoutObject, polar: float) -> LayoutObject:
        if not (item.mesh or has_front(item)):
            return item
        # In a 3D scene, the camera then replaces the polar angle and the rotation.
        polar = random.uniform(-5, 40) if self.toys else polar + random.uniform(-3, 3)
        rotation = random.uniform(-1, 1) * random.choice((0, 6, 20, 20) if self.toys else (0, 0, 0, 5))
        return item.replace(azimuth=random.randrange(3600) / 10, polar=round(polar, 1), rotation=round(rotation, 1))

    def _list_backgrounds(self, item: LayoutObject) -> Sequence[str]:
        if self.backgrounds or self.toys:
            return self.backgrounds or list(BACKGROUNDS)
        proxy = find_proxy_name(item.category or item.caption)
        return next(
            (backgrounds for proxies, backgrounds in _BACKGROUNDS_BY_PROXY.items() if proxy in proxies.split()),
            _DEFAULT_BACKGROUNDS,
        )


def _assign_size(random: Random, item: LayoutObject, subject: Subject) -> LayoutObject:
    """Return `item` with a random variation of the size of `subject`. A mesh keeps its proportions."""
    if subject.size is None:
        return item
    scale, jitter = 1 + random.uniform(-SCALE_JITTER, SCALE_JITTER), 0 if item.mesh else PROPORTION_JITTER
    lengths = (length * scale * (1 + random.uniform(-jitter, jitter)) for length in subject.size)
    return item.replace(size=[max(MIN_LENGTH, round(length, 4)) for length in lengths])


def _assign_boxes(random: Random, objects: list[LayoutObject], toys: bool) -> list[LayoutObject]:
    """Assign each of `objects` a box with about its proxy's aspect ratio, shrinking the boxes until all fit."""
    stretch = MAX_STRETCH if toys else MAX_PHOTO_STRETCH
    views = [create_proxy_view(item.replace(box=(0, 0, 1, 1)), toys, aspect=None) for item in objects]
    aspects = [view.aspect if view else 1.5 ** random.uniform(-1, 1) for view in views]
    scale = 1.0
    while True:
        boxes: list[Box] = []
        for aspect in aspects:
            size = scale * random.uniform(*BOX_SIZE_RANGES[len(objects)])
            candidates = (_sample_box(random, size, aspect * stretch ** random.uniform(-1, 1)) for _ in range(40))
            boxes += next(([box] for box in candidates if all(_is_separated(box, other) for other in boxes)), [])
        if len(boxes) == len(objects):
            return [item.replace(box=box) for item, box in zip(objects, boxes, strict=True)]
        scale *= 0.98


def _sample_box(random: Random, size: float, aspect: float) -> Box:
    skew = math.sqrt(min(max(aspect, 1 / 8), 8))
    size = min(size, MAX_SIDE / max(skew, 1 / skew))
    width, height = size * skew, size / skew
    x, y = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
    return round(x, 3), round(y, 3), round(x + width, 3), round(y + height, 3)


def _is_separated(a: Box, b: Box) -> bool:
    return compute_box_area(intersect_boxes(a, b)) <= MAX_OVERLAP * min(compute_box_area(a), compute_box_area(b))

"""Typical metric sizes of object categories. The values are model-labelled estimates, not measurements."""

import re
from functools import lru_cache
from itertools import product

from poseadapter.layout.noun_phrases import split_at_head_noun

Size = tuple[float, float, float]
"""Length (front to back), width and height, in metres."""

DEFAULT_SIZE: Size = (1.0, 1.0, 1.0)

# Each key lists the categories that share a size. A flat object stands upright with its face to the front, unless it
# normally lies flat. An elongated object points to the front.
_SIZES_BY_GROUP: dict[str, Size] = {
    # People
    "person, man, woman, lady, gentleman, pedestrian, detective, astronaut, soldier, robot": (0.4, 0.55, 1.72),
    "child, kid, boy, girl": (0.3, 0.4, 1.25),
    "face, head": (0.21, 0.16, 0.24),
    "cyclist": (1.76, 0.6, 1.74),
    # Vehicles
    "bicycle, bike": (1.75, 0.55, 1.05),
    "car, auto, automobile, sedan, hatchback, taxi": (4.2, 1.75, 1.48),
    "sports car, race car, supercar, ferrari, lamborghini, porsche": (4.5, 1.95, 1.2),
    "suv, jeep": (4.6, 1.9, 1.75),
    "van, minivan, ambulance": (5.1, 1.9, 2.15),
    "pickup, pickup truck": (5.5, 2.0, 1.9),
    "truck, lorry, fire engine": (8.0, 2.5, 3.2),
    "bus": (12.0, 2.55, 3.1),
    "double decker, double decker bus": (10.5, 2.55, 4.4),
    "motorcycle, motorbike, scooter": (2.1, 0.8, 1.15),
    "train, tram": (20.0, 2.8, 3.8),
    "locomotive": (15.0, 3.0, 4.2),
    "airplane, aeroplane, plane, aircraft, airliner, jet": (38.0, 35.0, 12.0),
    "helicopter": (12.0, 8.0, 3.5),
    "boat": (6.0, 2.2, 1.8),
    "ship": (100.0, 16.0, 25.0),
    "bulldozer": (5.5, 3.2, 3.2),
    "tractor": (4.2, 2.2, 2.8),
    # Outdoor objects
    "traffic light": (0.35, 0.35, 1.05),
    "fire hydrant, hydrant": (0.32, 0.36, 0.78),
    "stop sign": (0.05, 0.75, 0.75),
    "parking meter": (0.2, 0.25, 1.4),
    "bench": (0.6, 1.6, 0.85),
    "hot dog stand, food stand, stall, kiosk": (1.2, 2.0, 2.3),
    "house, cottage": (8.0, 10.0, 7.0),
    # Animals
    "bird": (0.25, 0.1, 0.18),
    "chicken, hen, rooster": (0.48, 0.24, 0.55),
    "duck": (0.5, 0.22, 0.36),
    "eagle": (0.85, 0.6, 0.7),
    "flamingo": (0.8, 0.3, 1.3),
    "fish": (0.35, 0.07, 0.14),
    "cat, kitten": (0.6, 0.18, 0.35),
    "dog, puppy, retriever, labrador, husky": (0.95, 0.3, 0.7),
    "fox": (0.95, 0.22, 0.5),
    "wolf": (1.4, 0.4, 0.9),
    "lion, lioness, tiger": (2.3, 0.65, 1.25),
    "horse": (2.4, 0.65, 2.0),
    "deer": (1.7, 0.5, 1.5),
    "sheep, goat": (1.2, 0.5, 0.9),
    "pig": (1.4, 0.5, 0.8),
    "cow, bull": (2.4, 0.8, 1.5),
    "elephant": (5.0, 2.2, 3.1),
    "bear": (2.0, 0.85, 1.15),
    "zebra": (2.2, 0.6, 1.7),
    "giraffe": (3.2, 0.9, 5.0),
    # Accessories
    "backpack": (0.2, 0.32, 0.46),
    "umbrella": (1.0, 1.0, 0.85),
    "handbag": (0.14, 0.34, 0.3),
    "tie": (0.02, 0.08, 0.55),
    "suitcase": (0.26, 0.45, 0.68),
    "shoe, sneaker": (0.29, 0.1, 0.12),
    "watch, wristwatch": (0.06, 0.045, 0.07),
    # Sports equipment
    "frisbee": (0.27, 0.27, 0.03),
    "skis": (1.7, 0.25, 0.1),
    "snowboard": (1.55, 0.28, 0.1),
    "sports ball, ball": (0.22, 0.22, 0.22),
    "kite": (0.1, 0.9, 1.0),
    "baseball bat": (0.84, 0.07, 0.07),
    "baseball glove": (0.12, 0.24, 0.29),
    "skateboard": (0.8, 0.2, 0.11),
    "surfboard": (2.0, 0.53, 0.12),
    "tennis racket": (0.03, 0.27, 0.69),
    # Tableware and food
    "bottle": (0.075, 0.075, 0.26),
    "perfume bottle": (0.04, 0.07, 0.11),
    "wine glass": (0.08, 0.08, 0.21),
    "cup, mug": (0.1, 0.1, 0.1),
    "fork": (0.19, 0.025, 0.02),
    "knife": (0.23, 0.025, 0.015),
    "spoon": (0.18, 0.04, 0.02),
    "bowl": (0.17, 0.17, 0.07),
    "banana": (0.19, 0.04, 0.07),
    "apple, orange": (0.08, 0.08, 0.08),
    "sandwich": (0.12, 0.12, 0.06),
    "broccoli": (0.13, 0.13, 0.15),
    "carrot": (0.19, 0.03, 0.03),
    "hot dog": (0.18, 0.06, 0.05),
    "pizza": (0.32, 0.32, 0.03),
    "donut, doughnut": (0.09, 0.09, 0.035),
    "cake": (0.23, 0.23, 0.12),
    "cereal box": (0.06, 0.2, 0.3),
    # Furniture
    "chair": (0.52, 0.48, 0.88),
    "armchair": (0.85, 0.85, 0.92),
    "car seat": (0.52, 0.45, 0.65),
    "couch, sofa": (0.92, 2.1, 0.85),
    "potted plant": (0.4, 0.4, 0.7),
    "bed": (2.1, 1.55, 0.95),
    "dog bed, cat bed": (0.6, 0.8, 0.2),
    "dining table, table": (0.9, 1.6, 0.75),
    "desk": (0.7, 1.4, 0.75),
    "toilet": (0.7, 0.4, 0.78),
    # Electronics and appliances
    "tv, television": (0.22, 1.1, 0.7),
    "monitor": (0.2, 0.58, 0.45),
    "laptop": (0.26, 0.33, 0.22),
    "mouse": (0.11, 0.06, 0.04),
    "remote, remote control": (0.18, 0.045, 0.02),
    "keyboard": (0.14, 0.44, 0.03),
    "cell phone, phone, smartphone": (0.009, 0.072, 0.15),
    "camera, dslr": (0.13, 0.14, 0.1),
    "microwave": (0.38, 0.5, 0.29),
    "oven": (0.62, 0.6, 0.88),
    "toaster": (0.18, 0.28, 0.19),
    "sink": (0.45, 0.58, 0.25),
    "refrigerator, fridge": (0.7, 0.75, 1.78),
    # Other indoor objects
    "book": (0.03, 0.15, 0.23),
    "clock": (0.06, 0.3, 0.3),
    "vase": (0.15, 0.15, 0.3),
    "scissors": (0.2, 0.08, 0.012),
    "teddy bear": (0.22, 0.28, 0.36),
    "hair drier, hair dryer": (0.23, 0.09, 0.23),
    "toothbrush": (0.19, 0.014, 0.02),
}
CATEGORY_SIZES = {category: size for group, size in _SIZES_BY_GROUP.items() for category in group.split(", ")}
_PLURAL_SUFFIXES = ("", "s", "es")
_HEAD_NOUNS = {category.split()[-1] + suffix for category, suffix in product(CATEGORY_SIZES, _PLURAL_SUFFIXES)}
# The last word of each of these is a category of another size.
_UNSIZED_COMPOUNDS = {
    *("flower bed", "river bed", "truck bed", "sea lion", "sea horse"),
    *("corn dog", "gummy bear", "water jet", "hand truck"),
}


@lru_cache(maxsize=1024)
def find_category_size(text: str) -> Size | None:
    """Look up the longest category that ends at the head noun of `text`: "dog bed" or "bed" in "a dog bed"."""
    words = re.findall(r"[^\W_]+", " ".join(split_at_head_noun(text, _HEAD_NOUNS)[0]))
    for start, plural_suffix in product(range(len(words)), _PLURAL_SUFFIXES):
        category = " ".join(words[start:]).removesuffix(plural_suffix)
        if category in CATEGORY_SIZES or category in _UNSIZED_COMPOUNDS:
            return CATEGORY_SIZES.get(category)
    return None

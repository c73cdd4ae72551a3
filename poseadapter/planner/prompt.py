"""The planner's system prompt and few-shot examples."""

import json
from difflib import SequenceMatcher
from typing import Any

from poseadapter.planner.schema import Limits

Message = dict[str, str]

EXAMPLE_COUNT = 2

SYSTEM_PROMPT = """\
You lay out pictures. Reply with JSON alone. Give one entry for each object that the request names, and no others.
caption: the object and its looks, with no words for place or direction.
facing: where its front points. front is towards the viewer, back is away, left and right are the picture's. \
none is for things with no front.
x, y: its centre, in percent from the left and from the top. width, height: its size, in percent. \
Nearer objects are lower and larger.
background: the setting. camera: degrees above the objects; 0 is level."""

_KEYS = ("caption", "x", "y", "width", "height", "facing")
_LEFT, _RIGHT = (25, 58, 38, 48), (75, 58, 38, 48)
_CENTRE, _TOP, _BOTTOM = (50, 54, 62, 60), (50, 22, 36, 30), (50, 72, 54, 42)
# Each is a request, its background, and its objects as (caption, x, y, width, height, facing).
_EXAMPLES: list[tuple[Any, ...]] = [
    ("a brown horse facing left in a field", "in a field", ("a brown horse", *_CENTRE, "left")),
    ("a black motorbike facing right", "on a road", ("a black motorbike", *_CENTRE, "right")),
    ("a tram seen from behind", "in a city", ("a tram", *_CENTRE, "back")),
    ("a grey owl looking at the viewer at night", "at night", ("a grey owl", *_CENTRE, "front")),
    ("a snail in the bottom left corner", "in a garden", ("a snail", 18, 82, 28, 26, "right")),
    ("two robots facing each other", "in a workshop", ("a robot", *_LEFT, "right"), ("a robot", *_RIGHT, "left")),
    ("two swans back to back", "on a lake", ("a swan", *_LEFT, "left"), ("a swan", *_RIGHT, "right")),
    (
        "a knight and a dragon facing each other",
        "in a cave",
        ("a knight", *_LEFT, "right"),
        ("a dragon", *_RIGHT, "left"),
    ),
    (
        "a white goat to the right of a green tractor",
        "on a farm",
        ("a white goat", *_RIGHT, "front-left"),
        ("a green tractor", *_LEFT, "front-right"),
    ),
    (
        "a piano to the left of an armchair",
        "in a room",
        ("a piano", *_LEFT, "front-right"),
        ("an armchair", *_RIGHT, "front-left"),
    ),
    (
        "a fox on the left and a rabbit on the right, in the snow",
        "in the snow",
        ("a fox", *_LEFT, "front-right"),
        ("a rabbit", *_RIGHT, "front-left"),
    ),
    ("a balloon above a van", "on a road", ("a balloon", *_TOP, "none"), ("a van", *_BOTTOM, "front-left")),
    ("a frog under a lantern", "in a garden", ("a frog", *_BOTTOM, "front"), ("a lantern", *_TOP, "none")),
    ("three geese in a row facing right", "on a pond", *[("a goose", x, 58, 28, 30, "right") for x in (18, 50, 82)]),
]


def _select_examples(instruction: str) -> list[tuple[Any, ...]]:
    """Return the examples most similar to `instruction`, the closest last, since small models have recency bias."""
    words = instruction.lower().split()
    return sorted(_EXAMPLES, key=lambda example: SequenceMatcher(None, example[0].split(), words).ratio())[
        -EXAMPLE_COUNT:
    ]


def build_messages(instruction: str, limits: Limits) -> list[Message]:
    """Build the chat messages: the system prompt with `limits`, the few-shot examples, then `instruction`."""
    system_prompt = SYSTEM_PROMPT
    for key, choices in (("caption", limits.captions), ("background", limits.backgrounds)):
        if choices:
            system_prompt += f"\nFor this request, take the nearest {key} among: {', '.join(choices)}."
    messages = [{"role": "system", "content": system_prompt}]
    for request, background, *objects in _select_examples(instruction):
        object_entries = [dict(zip(_KEYS, values, strict=True)) for values in objects]
        reply = json.dumps({"objects": object_entries, "background": background, "camera": 10}, separators=(",", ":"))
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return [*messages, {"role": "user", "content": instruction}]

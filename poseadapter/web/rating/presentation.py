"""The text and the image overlay of a rating question."""

from typing import Any

from poseadapter.evaluation.human.questions import Question
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import get_direction_name

DIRECTION_DESCRIPTIONS = {
    "front": "↓ towards you",
    "front-left": "↙ towards you and to your left",
    "left": "← to your left",
    "back-left": "↖ away from you and to your left",
    "back": "↑ away from you",
    "back-right": "↗ away from you and to your right",
    "right": "→ to your right",
    "front-right": "↘ towards you and to your right",
}
STUDY_QUESTIONS = {
    "text": ("Does the image match the text?", "Every object is there, with its own colour, material and look."),
    "orientation": (
        "Does every object face as asked?",
        "Red is the front and blue is up. A red dot points towards you, and a red ring points away.",
    ),
    "position": ("Is every object where its box is?", "Each object fills its box and stays inside it."),
}


def build_overlay_layout(question: Question) -> Layout:
    """Return the layout to draw over the image of `question`."""
    objects = question.layout.objects
    if question.object_index is None:
        overlay_objects = [
            {"caption": f"{number}: {item.caption:.60}", "box": item.box}
            | (_get_angles(item) if question.metric == "orientation" else {})
            for number, item in enumerate(objects, 1)
            if question.metric != "text"
        ]
    elif (item := objects[question.object_index]).box:  # the box identifies the object; axes would bias the rater
        overlay_objects = [{"caption": "asked for here", "box": item.box}] if len(objects) > 1 else []
    else:
        overlay_objects = [
            {"caption": "not this one", "box": x.box} for x in objects if x.box and x.caption == item.caption
        ]
    return Layout.parse({"objects": overlay_objects})


def _get_angles(item: LayoutObject) -> dict[str, Any]:
    return {"azimuth": item.azimuth, "polar": item.polar, "rotation": item.rotation}


def _get_direction(item: LayoutObject) -> str | None:
    return None if item.azimuth is None else get_direction_name(item.azimuth)


def format_question(question: Question) -> dict[str, Any]:
    """Return the subject, text and hint of `question`. `asked` lists the directions that the overlay shows."""
    if question.object_index is not None:
        return _format_object_question(question.layout, question.object_index)
    layout, (text, hint) = question.layout, STUDY_QUESTIONS[question.metric]
    captions = [item.caption for item in layout.objects if item.caption.rstrip(" .,") not in layout.full_prompt]
    requested_directions = [
        f"{number}: {item.caption}{'' if item.box else ', anywhere'}, facing {DIRECTION_DESCRIPTIONS[direction]}"
        for number, item in enumerate(layout.objects, 1)
        if question.metric == "orientation" and (direction := _get_direction(item))
    ]
    return {
        "subject": " · ".join([layout.full_prompt, *captions]),
        "asked": requested_directions,
        "question": text,
        "hint": hint,
    }


def _format_object_question(layout: Layout, index: int) -> dict[str, Any]:
    item = layout.objects[index]
    direction = get_direction_name(item.azimuth or 0)
    duplicate_indices = [n for n, other in enumerate(layout.objects) if not other.box and other.caption == item.caption]
    subject, text = item.caption, f"Is the object facing {direction}?"
    if index in duplicate_indices and len(duplicate_indices) > 1:
        # These objects are indistinguishable, so the n-th with this direction passes if at least n face it.
        required_count = sum(n <= index and _get_direction(layout.objects[n]) == direction for n in duplicate_indices)
        subject = f"{item.caption} ({len(duplicate_indices)} were asked for, anywhere in the image)"
        text = f"{'Is one' if required_count == 1 else f'Are at least {required_count}'} of them facing {direction}?"
    hint = f"Its front points {DIRECTION_DESCRIPTIONS[direction]}. Ignore where it is. If it is missing, answer no."
    return {"subject": subject, "question": text, "hint": hint}

"""Build the captioner's questions, and convert its answers into captions."""

import re
from collections.abc import Iterable

MAX_PROMPT_TOKENS = 64  # leaves a margin below CLIP's limit of 75 tokens
MAX_CAPTION_TOKENS = 32

_PREAMBLE = re.compile(
    r"^(in )?(the|this) (image|photo|photograph|picture)"
    r"(,| shows| depicts| features| is of| there is| there are| we can see| I can see)+ ",
    re.IGNORECASE,
)


def build_prompt_question(names: Iterable[str]) -> str:
    """Build the question for the full prompt of an image whose objects are `names`."""
    objects = ", ".join(dict.fromkeys(names))
    return (
        f"Describe this photo in one sentence. Mention its main objects ({objects}), how they relate, and the setting. "
        "Do not use the words left or right."
    )


def build_caption_question(name: str, neighbours: Iterable[str]) -> str:
    """Build the question for the crop of the object `name`, with `neighbours` as distractors (section 4)."""
    others = ", ".join(dict.fromkeys(f"any other {name}" if other == name else f"the {other}" for other in neighbours))
    return (
        f"This photo shows one {name}. Ignore {f'{others}, ' if others else ''}the background and which way it faces. "
        f"Write a short caption that names the {name} and describes how it looks."
    )


def clean_answer(answer: str) -> str:
    """Return the first sentence of `answer` without Markdown or a preamble, or "" if it has no words."""
    text = " ".join(re.sub(r"[*#`\"“”]", "", answer).split())
    text = _PREAMBLE.sub("", text)
    # A full stop after "St" or an initial does not end the sentence.
    sentence = re.split(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!?](?= |$)", text, maxsplit=1)[0].strip(" .,;:-")
    return sentence if re.search(r"\w", sentence) else ""


def ensure_object_name(caption: str, name: str) -> str:
    """Prefix `caption` with `name` if it lacks it, since a caption such as "black" identifies no object."""
    if re.search(rf"\b{re.escape(name)}(e?s)?\b", caption, re.IGNORECASE):
        return caption
    return f"{name}, {caption[0].lower()}{caption[1:]}"

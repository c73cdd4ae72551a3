"""The vocabulary of rendered scenes, and its RGB values."""

import re

from poseadapter.rendering.toys import TOYS

RGB = tuple[int, int, int]

KINDS = tuple(TOYS)
COLOURS: dict[str, RGB] = {
    "red": (240, 36, 40),
    "blue": (36, 76, 250),
    "yellow": (255, 226, 20),
    "green": (20, 200, 44),
    "cyan": (16, 222, 236),
    "magenta": (236, 40, 222),
}
ACCENTS: dict[str, RGB] = {"light": (255, 252, 240), "dark": (34, 32, 42), "orange": (255, 132, 8)}

NEUTRAL_GREY = "light grey"
TOY_DEFAULT_COLOURS = {"truck": "maroon", "chair": "brown", "duck": "yellow", "boat": "navy", "dog": "tan"}

# Proxies in a guide have more colours than rendered scenes, whose evaluator knows only those above.
PROXY_COLOURS: dict[str, RGB] = COLOURS | {
    "white": (250, 250, 248),
    "black": (52, 52, 58),
    "grey": (150, 152, 158),
    NEUTRAL_GREY: (235, 235, 235),
    "silver": (204, 208, 216),
    "brown": (146, 94, 54),
    "tan": (208, 164, 110),
    "beige": (228, 210, 178),
    "orange": (250, 136, 24),
    "gold": (226, 176, 62),
    "pink": (250, 156, 188),
    "purple": (132, 60, 196),
    "navy": (48, 66, 124),
    "teal": (24, 150, 152),
    "maroon": (140, 32, 44),
}
# Accents other than the toys' have no hue, which would imply a colour or a skin tone that the caption does not name.
PROXY_ACCENTS: dict[str, RGB] = ACCENTS | {
    "glass": (76, 76, 76),
    "metal": (188, 188, 188),
    "tail light": (96, 96, 96),
    "clay": (235, 235, 235),
    "hair": (88, 88, 88),
}

# Vertical gradients: (top colour, bottom colour).
BACKGROUNDS: dict[str, tuple[RGB, RGB]] = {
    "on grass": ((150, 176, 132), (116, 150, 104)),
    "on sand": ((204, 182, 146), (184, 156, 118)),
    "on snow": ((164, 180, 208), (184, 196, 216)),
}

# A style is a gradient blended over the background: (top colour, bottom colour, strength).
STYLES: dict[str, tuple[RGB, RGB, float]] = {
    "day": ((0, 0, 0), (0, 0, 0), 0.0),
    "dusk": ((128, 72, 120), (44, 48, 104), 0.75),
}

# Colour-kind pairs to keep out of training, to test whether a model composes the two.
HELD_OUT = (("green", "truck"), ("magenta", "chair"), ("cyan", "duck"), ("yellow", "plane"))


def parse_caption(caption: str) -> tuple[str | None, str | None]:
    """Return the colour and the kind in a `caption` such as "a red truck". Each is None if absent."""
    words = re.findall(r"[a-z]+", caption.lower())
    colour = next((word for word in words if word in COLOURS), None)
    return colour, next((word for word in words if word in KINDS), None)

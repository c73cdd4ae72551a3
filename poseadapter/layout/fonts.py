"""Find an installed font that has every character of a text."""

from contextlib import suppress
from functools import cache, lru_cache

from PIL import ImageFont

# Pillow searches the system's font directories for these, which cover Linux, macOS and Windows.
SYSTEM_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial.ttf", "arial.ttf", "segoeui.ttf"),
    *("NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "SourceHanSans-Regular.ttc", "wqy-microhei.ttc"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc", "msyh.ttc", "YuGothR.ttc", "malgun.ttf"),
)
_NONCHARACTER = "\uffff"  # in no font, so it is drawn as the placeholder glyph
_PROBE_SIZE = 24

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def find_font(text: str, size: int) -> Font | None:
    """Return Pillow's own font or else a system font that can draw all of `text` at `size`, or None."""
    for file in (None, *SYSTEM_FONT_FILES):
        if all(_has_glyph(file, character) for character in set(text)):
            return _load_font(file, size)
    return None


@lru_cache(maxsize=128)
def _load_font(file: str | None, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.load_default(size) if file is None else ImageFont.truetype(file, size)
    return None


@cache
def _has_glyph(file: str | None, character: str) -> bool:
    if (font := _load_font(file, _PROBE_SIZE)) is None:
        return False
    glyph, placeholder = (
        (font.getlength(text), font.getbbox(text), bytes(font.getmask(text))) for text in (character, _NONCHARACTER)
    )
    return glyph != placeholder

"""Parsing of JPEG segments and PNG and WebP chunks, which can contain metadata that Pillow does not report."""

import re
from collections.abc import Iterator

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Inside compressed data, 0xFF is followed only by a zero, a restart code or another 0xFF.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_START_OF_SCAN, _APP0 = b"\xff\xda", b"\xff\xe0"
_COLOUR_SEGMENTS = (b"JFIF", b"ICC_PROFILE", b"Adobe")
_PNG_CHUNKS = set(b"IHDR PLTE IDAT IEND tRNS bKGD cHRM cICP gAMA iCCP sBIT sRGB pHYs tIME".split())
_WEBP_CHUNKS = {b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"ANIM", b"ANMF"}


def strip_jpeg_metadata(content: bytes) -> bytes | None:
    """Return the JPEG `content` without metadata or trailing bytes, or None if it is truncated.

    Pixel data and colour space are preserved. Pillow can only remove metadata by re-encoding, which is slow and lossy.
    """
    segments, match = [content[:2]], _MARKER.search(content, 2)
    while match and (marker := match[0]) != JPEG_END:
        start = match.start()
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        match = _MARKER.search(content, end)
        if marker == _START_OF_SCAN and match:
            segments.append(content[start : match.start()])
        elif marker < _APP0 or content.startswith(_COLOUR_SEGMENTS, start + 4):
            segments.append(content[start:end])
    return b"".join([*segments, JPEG_END]) if match else None


def is_metadata_free_png(content: bytes) -> bool:
    """Return whether the PNG `content` has only pixel, display and modification time chunks."""
    return content.endswith(b"IEND\xaeB`\x82") and _PNG_CHUNKS.issuperset(_iter_png_chunk_types(content))


def is_metadata_free_webp(content: bytes) -> bool:
    """Return whether the WebP `content` has only pixel and colour space chunks."""
    has_declared_size = len(content) == 8 + int.from_bytes(content[4:8], "little")
    return has_declared_size and _WEBP_CHUNKS.issuperset(_iter_webp_chunk_types(content))


def _iter_png_chunk_types(content: bytes) -> Iterator[bytes]:
    start = 8
    while start < len(content):
        yield content[start + 4 : start + 8]
        start += 12 + int.from_bytes(content[start : start + 4])


def _iter_webp_chunk_types(content: bytes) -> Iterator[bytes]:
    start = 12
    while start < len(content):
        yield content[start : start + 4]
        size = int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8 + size + size % 2

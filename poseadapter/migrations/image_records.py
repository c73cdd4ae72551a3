"""PNG records of formats 1 and 2, which predate the ControlNet route."""

from typing import Any


def migrate_image_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` in the current format. Its `notice` says why the image may no longer repeat exactly."""
    options = record.get("options")
    if not isinstance(options, dict) or "controlnet" in options:
        return record
    notice = None
    if any(name in str(record.get("control")) for name in ("regional attention", "a guide image")):
        notice = "its regional attention and guide image have changed since"
    elif options.get("fast") and options.get("speedup") in (None, 28 / 12):
        notice, options = "fast mode's schedule has changed since", options | {"speedup": None}
    return record | {"options": options | {"controlnet": "none"}, "notice": notice}

"""An object's three labels (box, angles and caption), and the origin of each in `meta["made_by"]`."""

from collections.abc import Mapping
from typing import Any

from poseadapter.data.curation import get_meta_dict, with_angles
from poseadapter.layout import Layout, LayoutObject

LABELS = ("box", "angles", "caption")


def get_object_name(item: LayoutObject) -> str:
    """Return the name that identifies `item` in a model query: its category, or else its caption."""
    return item.category or item.caption


def get_meta_list(meta: Mapping[str, Any], key: str) -> list[Any]:
    """Return the list at `meta[key]`. A single value is wrapped in a list."""
    value = meta.get(key) or []
    return value if isinstance(value, list) else [value]


def is_provisional(row_or_object: Layout | LayoutObject, label: str) -> bool:
    """Return whether a source reader marked `label` as a placeholder."""
    return label in get_meta_list(row_or_object.meta, "provisional")


def finalize_label(meta: Mapping[str, Any], label: str, origin: str) -> dict[str, Any]:
    """Return a copy of `meta` with `label` attributed to `origin` and no longer provisional."""
    provisional = [other for other in get_meta_list(meta, "provisional") if other != label]
    result = {**meta, "made_by": {**get_meta_dict(meta, "made_by"), label: origin}, "provisional": provisional}
    if not provisional:
        del result["provisional"]
    return result


def with_label(item: LayoutObject, label: str, value: Any, origin: str) -> LayoutObject:
    """Return a copy of `item` with `label` set to `value` by `origin`. Angles are three numbers, or None."""
    meta = finalize_label(item.meta, label, origin)
    if label != "angles":
        return item.replace(**{label: value}, meta=meta)
    meta.pop("confidence", None)
    return with_angles(item.replace(meta=meta), value, origin, reason=f"no orientation in {origin}")

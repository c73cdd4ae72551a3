"""The subsets of the paper's benchmark."""

from poseadapter.layout import Layout
from poseadapter.layout.geometry import is_back_view

SUBSETS = ("single-front", "single-back", "multi")


def infer_subset(row: Layout) -> str | None:
    """Infer the subset from the objects of `row`, falling back to `meta["subset"]` if none has an azimuth.

    A row stored as single-object stays single-object if its additional objects have no azimuth.
    """
    stored_subset = row.meta.get("subset")
    azimuths = [item.azimuth for item in row.objects if item.azimuth is not None]
    if len(row.objects) > 1 and not (stored_subset in SUBSETS[:2] and len(azimuths) < 2):
        return "multi"
    if azimuths:
        return "single-back" if is_back_view(azimuths[0]) else "single-front"
    return str(stored_subset) if stored_subset in SUBSETS else None

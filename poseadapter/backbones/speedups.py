"""The range of fast mode's speedup. Importing this module does not import torch."""

from poseadapter.errors import PoseAdapterError

DEFAULT_SPEEDUP, MAX_SPEEDUP = 2.5, 6.0


def check_speedup(speedup: float, distilled: bool | None) -> None:
    """Raise if `speedup` is out of range, or if the model is `distilled`."""
    if not 1 < speedup <= MAX_SPEEDUP:
        raise PoseAdapterError(f"Expected a speedup above 1 and at most {MAX_SPEEDUP:g}, got {speedup:g}.")
    if distilled:
        raise PoseAdapterError(
            "Fast mode requires a base model, but this one is already distilled to a few steps. Omit --fast and "
            "--speedup (enable_fast in Python). --compile supports distilled models."
        )

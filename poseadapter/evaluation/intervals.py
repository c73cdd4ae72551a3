"""Bootstrap confidence intervals. Objects in one image are correlated, so the resampling unit is the image."""

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
RESAMPLE_COUNT = 2000
SEED = 0
_BATCH_SIZE = 100  # resamples per batch, which bounds memory use


def compute_bootstrap_interval(sums: ArrayLike, counts: ArrayLike) -> tuple[float, float]:
    """Return the percentile interval of sum(`sums`) / sum(`counts`). Both have one entry per image."""
    table = np.array([sums, counts], dtype=np.float64)
    totals, sizes = table[:, table[1] > 0]
    rng = np.random.default_rng(SEED)
    index_batches = (
        rng.integers(len(sizes), size=(_BATCH_SIZE, len(sizes))) for _ in range(RESAMPLE_COUNT // _BATCH_SIZE)
    )
    means = [totals[indices].sum(axis=1) / sizes[indices].sum(axis=1) for indices in index_batches]
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)

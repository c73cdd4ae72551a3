"""Sample the rows of each step. The order depends only on the seed and the step, so resuming needs no state."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from poseadapter.layout.geometry import get_direction_name
from poseadapter.training.config import DataConfig
from poseadapter.training.rows import Row

MAX_OVERSAMPLING = 10.0  # the maximum weight that rebalancing assigns to a rare direction


def slice_for_rank[T](batch: Sequence[T], rank: int, world_size: int) -> Sequence[T]:
    """Return the slice of `batch` for `rank`. Sizes differ by at most one: 24 on 7 ranks is 4, 4, 4, 3, 3, 3, 3."""
    size, remainder = divmod(len(batch), world_size)
    start = rank * size + min(rank, remainder)
    return batch[start : start + size + (rank < remainder)]


def compute_row_weights(rows: Sequence[Row], data: DataConfig, skip_empty: bool = False) -> np.ndarray:
    """Return the sampling probability of each of `rows`. A source's total is proportional to its weight."""
    weights = _compute_direction_weights(rows, data.rebalance) if data.rebalance else np.ones(len(rows))
    if skip_empty:
        weights *= [row.has_objects for row in rows]
    for key, source in data.all_sources.items():
        in_source = np.array([row.source == key for row in rows])
        if weights[in_source].any():
            weights[in_source] *= source.weight / weights[in_source].sum()
    return weights / weights.sum()


def _compute_direction_weights(rows: Sequence[Row], power: float) -> np.ndarray:
    directions = [[get_direction_name(item.angles[0]) for item in row.items if item.angles] for row in rows]
    counts = Counter(name for names in directions for name in names)
    oversampling = {
        name: min(counts.total() / len(counts) / count, MAX_OVERSAMPLING) ** power for name, count in counts.items()
    }
    return np.array([sum(oversampling[name] for name in names) / len(names) if names else 1.0 for names in directions])


class BatchSampler:
    """Sample full batches of `rows`, each from one aspect bucket.

    With equal weights, an epoch contains each row once, apart from rounding each bucket to full batches.
    With `skip_empty`, rows without objects have zero weight.
    """

    def __init__(
        self, rows: Sequence[Row], data: DataConfig, batch_size: int, seed: int, skip_empty: bool = False
    ) -> None:
        self.rows, self.batch_size, self.seed = rows, batch_size, seed
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self._weights = compute_row_weights(rows, data, skip_empty)
        bucket_indices = {size: index for index, size in enumerate(sorted({row.size for row in rows}))}
        self._buckets = np.array([bucket_indices[row.size] for row in rows])
        self._get_epoch_indices = lru_cache(2)(self._shuffle_epoch)

    def get_batch(self, step: int) -> list[Row]:
        """Return the rows of the global batch after `step` completed steps."""
        epoch, position = divmod(step, self.steps_per_epoch)
        return [self.rows[index] for index in self._get_epoch_indices(epoch)[position]]

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, 0, epoch])
        order = rng.permutation(len(self.rows))
        weights, buckets = self._weights[order], self._buckets[order]
        batches = []
        for bucket, count in enumerate(_allocate_counts(np.bincount(buckets, weights), self.steps_per_epoch, rng)):
            rows, probabilities = order[buckets == bucket], weights[buckets == bucket]
            sampled = rows.repeat(
                _allocate_counts(
                    probabilities if probabilities.any() else probabilities + 1, count * self.batch_size, rng
                )
            )
            batches.append(rng.permutation(sampled).reshape(count, self.batch_size))
        return rng.permutation(np.concatenate(batches))


def _allocate_counts(weights: np.ndarray, total: int, rng: np.random.Generator) -> np.ndarray:
    """Split `total` into integer counts in proportion to `weights`, with unbiased stochastic rounding."""
    cumulative = np.cumsum(weights)
    return np.diff(np.floor(cumulative / cumulative[-1] * total + rng.uniform(1e-4, 1 - 1e-4)), prepend=0).astype(int)

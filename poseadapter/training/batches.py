"""Load each rank's micro-batches in the sampler's order, prefetching them on worker threads."""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poseadapter.errors import PoseAdapterError
from poseadapter.training.config import TrainConfig
from poseadapter.training.device_transfer import pin_tensors
from poseadapter.training.encoders import Encoders, split_into_chunks
from poseadapter.training.examples import Example, sample_example
from poseadapter.training.objective import Batch
from poseadapter.training.sampler import BatchSampler, slice_for_rank

logger = logging.getLogger(__name__)

LoadedExamples = list[tuple[Example, Tensor]]


class RankBatches(NamedTuple):
    """One rank's micro-batches for one step, and their examples in the same order."""

    batches: list[Batch]
    examples: list[Example]


def build_micro_batches(loaded: LoadedExamples, encoders: Encoders, config: TrainConfig) -> RankBatches:
    """Encode `loaded` examples into the fewest single-size batches of at most `train.micro_batch` samples."""
    loaded = sorted(loaded, key=lambda pair: pair[0].row.size)
    batches = [
        encoders.build_batch([example for example, _ in chunk], [fetched for _, fetched in chunk], config.objective)
        for _, same_size in groupby(loaded, lambda pair: pair[0].row.size)
        for chunk in split_into_chunks(list(same_size), config.train.micro_batch)
    ]
    return RankBatches(batches, [example for example, _ in loaded])


class BatchLoader:
    """Load one rank's micro-batches for each step, in pinned memory. Workers prepare them during earlier steps.

    The workers are threads, not processes, because image decoding and torch release the GIL.
    """

    def __init__(
        self, sampler: BatchSampler, encoders: Encoders, config: TrainConfig, rank: int = 0, world_size: int = 1
    ) -> None:
        self.sampler, self.encoders, self.config = sampler, encoders, config
        self.rank, self.world_size = rank, world_size
        self._reported_paths: set[str] = set()

    def sample_examples(self, step: int) -> Sequence[Example]:
        """Return this rank's examples for `step`.

        Every rank samples the global batch and slices it, so the samples do not depend on the world size.
        """
        rng = np.random.default_rng([self.config.seed, 1, step])
        batch = [
            sample_example(row, self.config.data, self.config.applied_dropout, rng)
            for row in self.sampler.get_batch(step)
        ]
        return slice_for_rank(batch, self.rank, self.world_size)

    def iter_batches(self, steps: range) -> Generator[RankBatches]:
        """Yield the micro-batches of `steps`. Offloaded encoders move to the device once per lookahead window."""
        live_modules = self.encoders.get_live_modules()
        if all(module.device.type == self.encoders.device.type for module in live_modules):
            yield from self._prefetch(steps)
            return
        # The window size is in steps and equal on every rank, so all ranks pause at the same step.
        window_size = max(1, self.config.cache.lookahead * self.world_size // self.config.train.batch_size)
        for window in split_into_chunks(steps, window_size):
            with self.encoders.on_device(live_modules):
                prefetched = deque(self._prefetch(window))
            while prefetched:
                yield prefetched.popleft()

    def _prefetch(self, steps: Iterable[int]) -> Iterator[RankBatches]:
        workers, device = self.config.data.workers, self.encoders.device
        if not workers:
            yield from map(self._load_step, steps)
            return
        # A new thread defaults to GPU 0, where pinning memory would create a CUDA context for every rank.
        set_device = partial(torch.cuda.set_device, torch.cuda.current_device()) if device.type == "cuda" else None
        with ThreadPoolExecutor(workers, initializer=set_device) as pool:
            yield from pool.map(self._load_step, steps, buffersize=workers)

    def _load_step(self, step: int) -> RankBatches:
        loaded = [self._fetch(example) for example in self.sample_examples(step)]
        batches, examples = build_micro_batches(loaded, self.encoders, self.config)
        return RankBatches([pin_tensors(batch, self.encoders.device) for batch in batches], examples)

    def _fetch(self, example: Example) -> tuple[Example, Tensor]:
        """Fetch `example`. An unreadable row is replaced by a random one, which preserves the batch size."""
        data, rows = self.config.data, self.sampler.rows
        for _ in range(data.max_unreadable):
            try:
                return example, self.encoders.fetch(example)
            except PoseAdapterError as error:
                error_message = str(error)
            if example.row.path not in self._reported_paths:
                self._reported_paths.add(example.row.path)
                logger.warning(f"{error_message} It is skipped and replaced by another row.")
            rng = np.random.default_rng(example.seed)
            example = sample_example(rows[int(rng.integers(len(rows)))], data, self.config.applied_dropout, rng)
        raise PoseAdapterError(
            f"{data.max_unreadable} consecutive images could not be read. The last error: {error_message} "
            "Check the dataset's disk, then run the same command to resume."
        )

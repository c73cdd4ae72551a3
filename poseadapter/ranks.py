"""Sharding of independent work across the processes of `accelerate launch` or `torchrun`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

lazy import torch
lazy from accelerate import PartialState
lazy from accelerate.utils import gather_object

# A rank that resumes with no pending work blocks until the other ranks finish their shards.
_COLLECTIVE_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    """The rank `index` of this process, the world size `count`, and the GPU `device` assigned to it, if any."""

    index: int = 0
    count: int = 1
    device: str | None = None

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def resolve_device(self, requested: str | None) -> str | None:
        """Return the `requested` device, mapping None and "cuda" to this rank's GPU if it has one."""
        return (self.device or requested) if requested in (None, "cuda") else requested

    def get_shard[T](self, items: Sequence[T]) -> list[T]:
        """Return this rank's shard of `items`, which must be identical on all ranks."""
        return list(items[self.index :: self.count])

    def gather[T](self, items: Sequence[T]) -> list[T]:
        """Return the concatenation of all ranks' `items` on every rank."""
        if self.count == 1:
            return list(items)
        return gather_object(list(items))

    def wait_for_everyone(self) -> None:
        """Block until every rank reaches this barrier."""
        self.gather([])


@contextmanager
def init_ranks(device: str | None = None) -> Iterator[Ranks]:
    """Initialise the process group for `device`, and destroy it on exit. A single process does not import torch."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    # Only small Python objects are exchanged, so the gloo backend suffices for GPUs too.
    state = PartialState(
        cpu=device == "cpu" or not torch.cuda.is_available(), backend="gloo", timeout=_COLLECTIVE_TIMEOUT
    )
    try:
        yield Ranks(
            state.process_index, state.num_processes, str(state.device) if state.device.type == "cuda" else None
        )
    finally:
        state.destroy_process_group()

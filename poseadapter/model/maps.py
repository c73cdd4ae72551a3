"""Attention maps: the weight that each image token gives to each object."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from poseadapter.attention.streams import BlockControl, Control, Stream
from poseadapter.backbones.latents import Grid
from poseadapter.model.adapter import PoseAdapterModel
from poseadapter.model.batch import LayoutBatch
from poseadapter.model.field import compute_compositing_weights, find_nearest_objects


@contextmanager
def attention_maps(adapter: PoseAdapterModel) -> Iterator[dict[str, Tensor]]:
    """Record the maps of the last pipeline call within the block. The images are unchanged.

    When the block ends, the dict holds a (B, N, rows, columns) tensor for each part that the adapter has. "local" and
    "global" are the streams' attention weights, averaged over heads, blocks and steps, with an object's part tokens
    added up. "field" is each object's share of the field.
    """
    recorder, maps = _Recorder(), dict[str, Tensor]()
    hooks = [adapter.register_forward_hook(recorder.start_recording, with_kwargs=True)]
    if adapter.field is not None:
        hooks.append(adapter.field.opacity.register_forward_hook(recorder.record_opacity))
    try:
        yield maps
    finally:
        for hook in hooks:
            hook.remove()
    for name, total in recorder.totals.items():
        maps[name] = (total / recorder.counts[name]).mT.unflatten(-1, recorder.grid)[:, : recorder.object_count].cpu()


class _Recorder:
    """Accumulates (B, L, N) weights under the name of each stream, and of the field."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()
        self.opacity: Tensor | None = None

    def record_opacity(self, _layer: Any, _inputs: Any, logits: Tensor) -> None:
        self.opacity = logits.detach().float().sigmoid()

    def start_recording(
        self, _adapter: Any, args: tuple[Any, ...], kwargs: dict[str, Any], control: Control
    ) -> Control:
        """Reset the totals, and return `control` with streams that record their attention weights."""
        arguments = dict(zip(("batch", "grid"), args, strict=False)) | kwargs
        batch: LayoutBatch = arguments["batch"]
        self.grid: Grid = arguments["grid"]
        self.padded_object_count, self.object_count = batch.present.shape[1], int(batch.present.sum(dim=1).max())
        self.totals, self.counts = {}, Counter()
        if self.opacity is not None:
            indices, covered = find_nearest_objects(batch.to(self.opacity.device), self.grid)
            shares = compute_compositing_weights(self.opacity[..., 0] * covered)
            self.add(
                "field", shares.new_zeros(*shares.shape[:2], self.padded_object_count).scatter_add(2, indices, shares)
            )
        return control._replace(blocks=tuple(map(self._wrap_streams, control.blocks)))

    def _wrap_streams(self, block: BlockControl) -> BlockControl:
        streams = {"local": block.local_stream, "global": block.global_stream}
        local, global_stream = (
            stream and _RecordingStream.from_stream(stream, self, name) for name, stream in streams.items()
        )
        return block._replace(local_stream=local, global_stream=global_stream)

    def add(self, name: str, weights: Tensor) -> None:
        by_object = weights.unflatten(-1, (self.padded_object_count, -1)).sum(dim=-1)
        self.totals[name] = self.totals.get(name, 0) + by_object
        self.counts[name] += 1


class _RecordingStream(Stream):
    recorder: _Recorder
    name: str

    @classmethod
    def from_stream(cls, stream: Stream, recorder: _Recorder, name: str) -> _RecordingStream:
        recording = cls(*stream)
        recording.recorder, recording.name = recorder, name
        return recording

    def compute_attention(self, query: Tensor) -> Tensor:
        with torch.no_grad():
            scores = query.float() @ self.keys.float().mT / query.shape[-1] ** 0.5 + self.mask.bias
            self.recorder.add(self.name, (scores.softmax(dim=-1) * self.mask.active).mean(dim=1))
        return super().compute_attention(query)

"""Initialization of an adapter with a modified architecture from a saved adapter's weights."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from diffusers.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from poseadapter.errors import PoseAdapterError
from poseadapter.model.adapter import PoseAdapterModel

_PER_BLOCK_KEY = re.compile(r"(projections|field_outputs)\.(\d+)\.(.+)")


class TransferResult(NamedTuple):
    """The modified adapter, and the names of the parameters that it does not share with the saved adapter."""

    adapter: PoseAdapterModel
    new: list[str]  # these keep their initial values
    unused: list[str]

    def __str__(self) -> str:
        reused_count = len(self.adapter.state_dict()) - len(self.new)
        new, unused = _summarize_names(self.new), _summarize_names(self.unused)
        return f"It keeps {reused_count} tensors. New: {new}. No longer used: {unused}."


def _summarize_names(names: list[str]) -> str:
    """Join `names`, merging those that differ only in a layer index or a weight or bias suffix."""
    patterns = (re.sub(r"\.\d+", ".*", re.sub(r"\.(weight|bias)$", "", name)) for name in names)
    return ", ".join(dict.fromkeys(patterns)) or "none"


def transfer_adapter_weights(
    directory: Path, adapter_class: type[PoseAdapterModel] = PoseAdapterModel, /, **overrides: Any
) -> TransferResult:
    """Build `adapter_class` from the config in `directory` and `overrides`, and load each tensor that matches."""
    config: Any = PoseAdapterModel.load_config(directory)
    adapter: Any = adapter_class.from_config(config, **overrides)
    try:
        saved = load_file(directory / SAFETENSORS_WEIGHTS_NAME)
    except SafetensorError as error:
        raise PoseAdapterError(f"The weights in {directory} are damaged: {error}") from None
    initial = adapter.state_dict()
    old_blocks = sorted(set(config.get("control_blocks") or range(config["blocks"])))
    remapped = dict(_remap_block_index(*pair, old_blocks, adapter.controlled_blocks) for pair in saved.items())
    if "gates.weight" in remapped and "gates.weight" in initial:
        by_block, remapped["gates.weight"] = (
            zip(old_blocks, remapped["gates.weight"], strict=True),
            initial["gates.weight"],
        )
        for block, gate in by_block:
            if block in adapter.controlled_blocks:
                remapped["gates.weight"][adapter.controlled_blocks.index(block)] = gate
    reused = {name: value for name, value in remapped.items() if name in initial and initial[name].shape == value.shape}
    adapter.load_state_dict(reused, strict=False)
    return TransferResult(
        adapter, [name for name in initial if name not in reused], [name for name in remapped if name not in reused]
    )


def _remap_block_index(name: str, value: Tensor, old_blocks: list[int], new_blocks: list[int]) -> tuple[str, Tensor]:
    """Renumber the key `name` from its index in `old_blocks` to the same block's index in `new_blocks`."""
    if not (match := _PER_BLOCK_KEY.fullmatch(name)):
        return name, value
    block = old_blocks[int(match[2])]
    index = new_blocks.index(block) if block in new_blocks else f"(block {block})"
    return f"{match[1]}.{index}.{match[3]}", value

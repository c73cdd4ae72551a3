"""Readers for format 1. Its digests only recognise stored data, and are never recorded in new output."""

import hashlib
from pathlib import Path
from typing import Any

lazy import torch
lazy from torch import nn

from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.layout import Layout


def is_imported_layout(path: Path, layout: Layout, format_name: str) -> bool:
    """Return whether `path` contains `layout` as `layout import` wrote it, with only the source in `meta`."""
    return path.is_file() and path.read_bytes() == layout.replace(meta={"source": format_name}).to_json().encode()


def hash_adapter(directory: Path) -> str:
    """Return the `adapter_digest` that a PNG record stored for the adapter in `directory`."""
    return hash_json([hash_file(file) for file in sorted(directory.glob("*.safetensors"))])


def hash_initial_weights(directory: Path | None) -> str | None:
    """Return the `init_from` digest that a training run stored for the weights in `directory`."""
    files = [*directory.glob("*.safetensors"), *directory.glob("*/*.safetensors")] if directory else []
    return hash_json(sorted(map(hash_file, files)))[:16] if files else None


def hash_annotator(model: str | None) -> str | None:
    """Return the identifier of `model` in the job records of `dataset annotate` and `dataset calibrate`."""
    if model is None or not (path := Path(model)).exists():
        return model
    files = filter(Path.is_file, [path, *path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])
    return hash_json(sorted(map(hash_file, files)))


def hash_frozen_modules(*modules: nn.Module | None) -> str:
    """Return the digest of `modules` used for a checkpoint's `backbone` and in cache directory names."""
    hasher = hashlib.sha256()
    for module in filter(None, modules):
        for weight in (weight for name, weight in module.state_dict().items() if ".lora_" not in name):
            values = weight.flatten()
            sample = torch.cat([values[:512], values[:: max(1, len(values) // 16)]])
            hasher.update(f"{weight.shape} {weight.dtype}".encode() + sample.float().cpu().numpy().tobytes())
    return hasher.hexdigest()[:16]


def hash_pipeline(components: dict[str, Any], adapter_config: dict[str, Any]) -> str:
    """Return the `weights` digest of an evaluation's images. `adapter_config` has the adapter's public settings."""
    hasher = hashlib.sha256()
    for name, module in sorted(components.items()):
        if isinstance(module, torch.nn.Module):
            for key, tensor in sorted(module.state_dict().items()):
                hasher.update(f"{name}.{key}".encode())
                hasher.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hash_json([hasher.hexdigest(), adapter_config])

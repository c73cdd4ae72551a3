"""Content hashes of files, JSON values and model weights."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import torch
lazy from numpy.typing import NDArray
lazy from torch import Tensor, nn

from poseadapter.errors import PoseAdapterError

type Weights = nn.Module | Mapping[str, Tensor] | str | os.PathLike[str] | None

_LARGE_FILE_BYTES = 64 * 2**20
_SLICE_COUNT, _SLICE_LENGTH = 4, 256  # the slices sampled from each tensor
_MIN_MAGNITUDE = 2.0**-16  # below this, float16 cannot represent every bfloat16 value
_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1"}

_SORTED_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False)

_digest_cache: dict[tuple[int, ...], str] = {}


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 of the file at `path`. Digests of large files are cached until the file changes."""
    with Path(path).open("rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        if stat.st_size < _LARGE_FILE_BYTES:
            return hashlib.sha256(file.read()).hexdigest()
        cache_key = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if cache_key not in _digest_cache:
            _digest_cache[cache_key] = hashlib.file_digest(file, "sha256").hexdigest()
        return _digest_cache[cache_key]


def hash_json(value: Any) -> str:
    """Return the SHA-256 of the JSON-serialisable `value`, independent of key order."""
    return hashlib.sha256(_SORTED_ENCODER.encode(value).encode()).hexdigest()


def compute_weights_fingerprint(*sources: Weights, lora: bool = False) -> str:
    """Return a fingerprint of `sources` (modules, state dicts, files or directories) from samples of their tensors.

    Samples are rounded to bfloat16 and keys are ignored, so a safetensors directory and the module loaded from it have
    the same fingerprint for any sharding and dtype. The exception is a float32 file loaded as float16, which is rounded
    twice: pass its directory instead. A module's LoRA layers are included only if `lora` is true. Hashing files does
    not import torch.
    """
    digests: set[str] = set()  # tied weights count once, as they do in a file
    for source in sources:
        if isinstance(source, str | os.PathLike):
            digests.update(_hash_weight_files(Path(source)))
        elif isinstance(source, Mapping):
            digests.update(_hash_state_dict(source))
        elif source is not None:
            digests.update(
                _hash_state_dict({k: v for k, v in source.state_dict().items() if lora or ".lora_" not in k})
            )
    return f"w2-{hash_json(sorted(digests))[:24]}"


def compute_model_fingerprint(model: str | None) -> str | None:
    """Return the identifier of `model` for a job record: a Hub id unchanged, or a local model's fingerprint."""
    return compute_weights_fingerprint(model) if model is not None and Path(model).exists() else model


def _get_sample_slices(element_count: int) -> list[slice]:
    """Return the slices to sample from a flat tensor: all of a small tensor, or evenly spaced parts of a large one."""
    if element_count <= _SLICE_COUNT * _SLICE_LENGTH:
        return [slice(0, element_count)]
    starts = (index * (element_count - _SLICE_LENGTH) // (_SLICE_COUNT - 1) for index in range(_SLICE_COUNT))
    return [slice(start, start + _SLICE_LENGTH) for start in starts]


def _hash_tensor_sample(shape: Sequence[int], sample: NDArray) -> str:
    bits = sample.astype("<f4").view("<u4")
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view("<f4")  # to the nearest even bfloat16
    values = np.where(np.abs(rounded) >= _MIN_MAGNITUDE, rounded, 0).astype("<f4")
    return hashlib.sha256(f"{list(shape)}".encode() + values.tobytes()).hexdigest()


def _hash_state_dict(state_dict: Mapping[str, Tensor]) -> Iterator[str]:
    for tensor in state_dict.values():
        if tensor.is_floating_point() or tensor.dtype == torch.uint8:  # quantised weights are stored as bytes
            flat = tensor.detach().as_subclass(torch.Tensor).flatten()
            sample = torch.cat([flat[sample_slice] for sample_slice in _get_sample_slices(len(flat))])
            yield _hash_tensor_sample(tensor.shape, sample.cpu().float().numpy())


def _hash_weight_files(path: Path) -> Iterator[str]:
    """Yield the tensor digests of the safetensors files at `path`, or full-file digests if it has none.

    A directory is searched together with its immediate subdirectories.
    """
    candidates = [*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")] if path.is_dir() else [path]
    files = [file for file in candidates if not file.is_dir()]
    for file in [file for file in files if file.suffix == ".safetensors"] or files:
        try:
            yield from _hash_safetensors(file) if file.suffix == ".safetensors" else [hash_file(file)]
        except ValueError, KeyError, TypeError, AttributeError:
            raise PoseAdapterError(f"{file} is damaged or truncated. Download or copy it again.") from None


def _hash_safetensors(path: Path) -> Iterator[str]:
    """Yield each tensor's digest. The file is parsed directly, because safetensors needs torch to read bfloat16."""
    with path.open("rb", buffering=0) as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_size, _LARGE_FILE_BYTES)))
        for entry in header.values():
            if dtype := _NUMPY_DTYPES.get(entry.get("dtype")):
                item_size, parts = np.dtype(dtype).itemsize, []
                for sample_slice in _get_sample_slices(math.prod(entry["shape"])):
                    file.seek(8 + header_size + entry["data_offsets"][0] + sample_slice.start * item_size)
                    count = sample_slice.stop - sample_slice.start
                    parts.append(np.frombuffer(file.read(count * item_size), dtype, count))
                sample = np.concatenate(parts)
                if entry["dtype"] == "BF16":
                    sample = (sample.astype("<u4") << 16).view("<f4")
                yield _hash_tensor_sample(entry["shape"], sample)

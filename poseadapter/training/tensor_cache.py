"""A disk cache of encoder outputs in memory-mapped shards, addressed by the input and the encoder."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from poseadapter.io.files import replace_atomically, sync_to_disk, translate_disk_full_errors
from poseadapter.io.fingerprints import hash_json

CacheEntry = dict[str, Tensor]

VERSION = 1
_KEYS = "keys"
_KEY_BYTES = 16
_BOUNDS = ".bounds"  # suffix of the offsets tensor for concatenated variable-length values


def _hash_key(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=_KEY_BYTES).digest()


class TensorCache:
    """The cached outputs of `kind` under `root`, for one `encoder`, which any JSON value can describe."""

    def __init__(self, root: Path, kind: str, encoder: Any) -> None:
        self.kind = kind
        self.directory = root / f"{kind}-{hash_json([VERSION, encoder])[:16]}"
        self._opened_paths: set[Path] = set()
        self._index: dict[bytes, tuple[CacheEntry, int]] = {}
        self._open_new_shards()

    def __contains__(self, key: str) -> bool:
        return _hash_key(key) in self._index

    def __getitem__(self, key: str) -> CacheEntry:
        shard, index = self._index[_hash_key(key)]

        def read_tensor(name: str) -> Tensor:
            bounds = shard.get(name + _BOUNDS)
            return shard[name][index if bounds is None else slice(*bounds[index : index + 2].tolist())]

        return {name: read_tensor(name) for name in shard if not name.endswith(_BOUNDS)}

    def fill[T](
        self,
        chunks: Iterable[Sequence[T]],
        get_key: Callable[[T], str],
        encode: Callable[[Sequence[T]], tuple[Sequence[T], Sequence[CacheEntry]]],
    ) -> None:
        """Encode the missing items of `chunks`, writing one shard per chunk.

        `get_key` returns an item's key. `encode` returns the items that it could read, and their entries.

        Every rank calls this with the same chunks. Each processes the unlocked chunks, then waits for the others, and
        processes any whose lock holder has died. No collective operation is used, so none can time out.
        """
        missing = filter(None, ([item for item in chunk if get_key(item) not in self] for chunk in chunks))
        pending_shards = {
            self.directory / f"{hash_json([get_key(item) for item in items])[:32]}.safetensors": items
            for items in missing
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        completed: set[Path] = set()
        with tqdm(
            total=len(pending_shards), desc=f"Caching {self.kind}", unit="shard", disable=None, delay=2
        ) as progress_bar:
            for blocking, path in product((False, True), pending_shards):
                if path in completed:
                    continue
                with suppress(Timeout), FileLock(path.with_suffix(".lock"), blocking=blocking):
                    if not path.exists():
                        items, entries = encode(pending_shards[path])
                        self._write(path, [get_key(item) for item in items], entries)
                    completed.add(path)
                    progress_bar.update()
        self._open_new_shards()

    @staticmethod
    def _write(path: Path, keys: list[str], entries: Sequence[CacheEntry]) -> None:
        if not keys:
            return
        shard = {_KEYS: torch.frombuffer(bytearray(b"".join(map(_hash_key, keys))), dtype=torch.uint8)}
        for name in entries[0]:
            values = [entry[name] for entry in entries]
            if len({value.shape for value in values}) == 1:
                shard[name] = torch.stack(values).cpu()
            else:
                shard[name] = torch.cat(values).cpu()
                shard[name + _BOUNDS] = torch.tensor([0, *accumulate(map(len, values))])
        with translate_disk_full_errors(path), replace_atomically(path) as temporary_path:
            save_file(shard, temporary_path)
            sync_to_disk(temporary_path)

    def _open_new_shards(self) -> None:
        for path in sorted(set(self.directory.glob("*.safetensors")) - self._opened_paths):
            try:
                shard = load_file(path)
            except SafetensorError:  # truncated by an interrupted copy; its entries are encoded again
                path.unlink(missing_ok=True)
                continue
            keys = shard.pop(_KEYS).numpy().tobytes()
            for index, start in enumerate(range(0, len(keys), _KEY_BYTES)):
                self._index[keys[start : start + _KEY_BYTES]] = shard, index
            self._opened_paths.add(path)

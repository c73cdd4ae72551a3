"""The local models and files that an image depends on, identified by content so that a PNG holds no absolute path."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from poseadapter.backbones import model_resolver
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import compute_weights_fingerprint, hash_file
from poseadapter.io.locations import find_location, register_location
from poseadapter.migrations import format1
from poseadapter.sampling.models import ModelOptions

MODEL_SOURCES = "model", "base_model", "adapter", "lora", "controlnet"  # the fields of `ModelOptions` that hold paths
GUIDE = "guide"
_RESERVED_NAMES = model_resolver.DEMO, "scenedesigner", "none"


def compute_model_digests(options: ModelOptions) -> dict[str, str]:
    """Return the digest of each local model in `options`, by field name."""
    digests = {kind: register_source(kind, getattr(options, kind)) for kind in MODEL_SOURCES}
    return {kind: digest for kind, digest in digests.items() if digest is not None}


def register_source(kind: str, name: str | None) -> str | None:
    """Return the digest of the source `name` and register its location, or return None if it is not a local path."""
    if name is None or name in _RESERVED_NAMES or not Path(name).exists():
        return None
    digest = next(_iter_digests(kind, Path(name)))
    register_location(digest, name)
    return digest


def find_source(kind: str, name: str, digest: str, png_path: Path) -> str:
    """Return the path of the source that the PNG at `png_path` records as `name`. Raise if it is missing or changed."""
    for path in Path(name), png_path.parent / Path(name).name, find_location(digest):
        with suppress(PoseAdapterError):
            if path is not None and path.exists() and digest in _iter_digests(kind, path):
                return name if path == Path(name) else str(path)
    option = "--" + kind.replace("_", "-")
    raise PoseAdapterError(
        f"{png_path} was generated with the {kind.replace('_', ' ')} {name}, which is missing here or has changed. "
        f"Name the one to use with {option}."
    )


def to_portable_path(name: str | None) -> str | None:
    """Return `name` as a Hub id, as a path relative to the working directory, or else as its last component."""
    if name is None or name in _RESERVED_NAMES or not Path(name).exists():
        return name
    path, portable = Path(name).resolve(), model_resolver.get_portable_name(name)
    # If the working directory is above the home directory, a relative path reveals as much as an absolute one.
    use_relative = path.is_relative_to(Path.cwd()) and Path.cwd() not in (Path(path.anchor), *Path.home().parents)
    if portable in (path.name, f"./{path.name}") and use_relative:
        return f"./{path.relative_to(Path.cwd()).as_posix()}"
    return portable


def _iter_digests(kind: str, path: Path) -> Iterator[str]:
    """Yield the digest of the source at `path`, and then any that an earlier format recorded."""
    if kind == GUIDE:
        yield hash_file(path)
    elif kind == "adapter":
        directory = model_resolver.resolve_adapter_directory(str(path))
        yield compute_weights_fingerprint(directory)
        yield format1.hash_adapter(directory)
    else:
        yield compute_weights_fingerprint(path)

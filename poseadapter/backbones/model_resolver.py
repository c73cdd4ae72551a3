"""Conversion of backbone and adapter paths to portable names, and resolution of names to files."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

lazy import huggingface_hub

from poseadapter.backbones.families import DEFAULT_BACKBONE
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.io.hub import is_hub_id, translate_download_errors

DEMO = "demo"
DEMO_DIRECTORY = Path(__file__).parents[1] / "demo" / "weights"
DEMO_ADAPTER = DEMO_DIRECTORY / "adapter"
INDEX_NAME = "model_index.json"
# An adapter directory contains these if they were trained with the adapter.
LORA_FILE, TRANSFORMER = "pytorch_lora_weights.safetensors", "transformer"
ADAPTER_SUBDIRECTORIES = "pose_adapter", "adapter"  # in a saved pipeline; in a training run or the demo
_ADAPTER_FILES = "config.json", "diffusion_pytorch_model*", LORA_FILE, f"{TRANSFORMER}/*"


class ModelFiles(NamedTuple):
    """The location of a backbone's files."""

    source: str  # a directory, a hub id or a single-file checkpoint
    base_model: str | None = None  # for a single file: the directory or hub id of the other components

    @property
    def pipeline(self) -> str:
        """The directory or hub id that contains `model_index.json`."""
        return self.base_model or self.source


def get_portable_name(name_or_dir: str | Path) -> str:
    """Return a machine-independent name for `name_or_dir`: "demo", a hub id, or the last path component."""
    name = str(name_or_dir)
    if name_or_dir == DEMO or (is_hub_id(name) and not Path(name).exists()):
        return name
    if Path(name).is_file():  # in the Hub's cache it is a link to a file that is named by its hash
        return Path(name).name
    directory = Path(name).resolve()
    if directory.is_relative_to(DEMO_DIRECTORY.resolve()):
        return DEMO
    hub_cache_match = re.search(r"models--([^/]+?)--([^/]+)/snapshots/", directory.as_posix())
    if hub_cache_match:
        return "/".join(hub_cache_match.groups())
    return f"./{DEMO}" if directory.name == DEMO else directory.name  # "demo" alone is the bundled model


def remove_config_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without the `*name_or_path` keys that diffusers and transformers add when they load a model."""
    return {key: value for key, value in config.items() if not key.endswith("name_or_path")}


def remove_json_config_paths(text: str) -> str:
    """Apply `remove_config_paths` to the JSON string `text`."""
    return json.dumps(remove_config_paths(json.loads(text)), indent=2) + "\n"


def resolve_backbone(name: str | Path) -> str:
    """Return the absolute directory or the hub id that `name` refers to."""
    if name == DEMO:
        return str(DEMO_DIRECTORY)
    if Path(name, INDEX_NAME).is_file():
        return str(Path(name).absolute())
    if is_hub_id(str(name)) and not Path(name).exists() and not _has_checkpoint_suffix(name):
        return str(name)
    raise PoseAdapterError(
        f'The model "{name}" was not found: expected a directory with a {INDEX_NAME}, a .safetensors or .gguf file, or '
        f"a hub id such as {DEFAULT_BACKBONE}. Specify it with --model, or backbone.name in training."
    )


def find_model(
    name: str | Path | None, base_model: str | Path | None = None, adapter: Path | None = None
) -> ModelFiles:
    """Resolve the backbone `name`, defaulting to the one that the adapter in the directory `adapter` was trained on.

    `base_model` supplies the other components if the backbone is a single-file checkpoint.
    """
    config = read_json(adapter / "config.json") if adapter and (adapter / "config.json").is_file() else {}
    source = name or _find_training_backbone(adapter, config)
    if not Path(source).is_file():
        if base_model:
            resolve_backbone(source)
            raise PoseAdapterError(f"A base model is valid only with a single-file checkpoint, got {source}.")
        return ModelFiles(resolve_backbone(source))
    if Path(source).suffix not in (".safetensors", ".gguf"):
        raise PoseAdapterError(f"Expected a single-file checkpoint to be a .safetensors or .gguf file, got {source}.")
    if not base_model and adapter and (recorded := config.get("base_model") or config.get("backbone")):
        base_model = _find_backbone_by_name(recorded, adapter, None if config.get("base_model") else config)
    if not base_model:
        raise PoseAdapterError(
            f"{source} is a single-file checkpoint, so a base model must supply its config, text encoders and VAE. "
            f"Name the model that it was made from, such as {DEFAULT_BACKBONE}, with --base-model (base_model= in "
            "Python, backbone.base_model in training)."
        )
    return ModelFiles(str(Path(source).absolute()), resolve_backbone(base_model))


def _has_checkpoint_suffix(name: str | Path) -> bool:
    return Path(name).suffix in (".safetensors", ".ckpt", ".gguf")


def _find_training_backbone(adapter: Path | None, config: dict[str, Any]) -> str:
    if adapter and adapter.name in ADAPTER_SUBDIRECTORIES and (adapter.parent / INDEX_NAME).is_file():
        return str(adapter.parent.absolute())
    if not (adapter and config.get("backbone")):
        raise PoseAdapterError(f"{adapter} does not name its backbone. Set --model, or backbone.name in training.")
    return _find_backbone_by_name(config["backbone"], adapter, config)


def _find_backbone_by_name(name: str, adapter: Path, config: dict[str, Any] | None) -> str:
    """Resolve `name` from an adapter's config: a hub id, or a path in the working directory or above `adapter`.

    The weights must have the fingerprint in `config`. If `config` has none, all candidates must have equal weights.
    """
    nearby_paths = (path / name for path in (Path.cwd(), *adapter.resolve().parents))
    candidates = [DEMO_DIRECTORY] if name == DEMO else dict.fromkeys(nearby_paths)
    models = [path for path in candidates if path.is_file() or (path / INDEX_NAME).is_file()]
    fingerprints = {str(path): compute_backbone_fingerprint(path) for path in models}
    expected_fingerprint = (config or {}).get("backbone_fingerprint")
    matches = [path for path, fingerprint in fingerprints.items() if expected_fingerprint in (None, fingerprint)]
    if matches and len({fingerprints[path] for path in matches}) == 1:
        return matches[0]
    if not fingerprints or (is_hub_id(name) and not matches and not Path(name).exists()):
        return name
    reason = f"{' and '.join(matches)} hold different weights"
    reason = reason if matches else f"{next(iter(fingerprints))} does not have the weights that it was trained on"
    raise PoseAdapterError(
        f'The adapter {adapter} names its backbone "{name}", but {reason}. '
        "Name the backbone to use: --model, or backbone.name in training."
    )


def compute_backbone_fingerprint(source: Path) -> str | None:
    """Return the fingerprint of the transformer weights in the directory or file `source`, or None if not local."""
    weights = source if source.is_file() else source / TRANSFORMER
    return compute_weights_fingerprint(weights) if weights.exists() else None


def resolve_adapter_directory(name: str | Path, subfolder: str | None = None, **hub_options: Any) -> Path:
    """Return the directory of the adapter `name`, downloading it with `hub_options` if `name` is a hub id.

    If `name`, or its `subfolder`, is a training run or a saved pipeline, return the adapter inside it.
    """
    if name == DEMO:
        return DEMO_ADAPTER

    def download_files(*files: Path) -> Path:
        if Path(name).exists() or not is_hub_id(str(name)):
            return Path(name)
        with translate_download_errors(str(name)):
            patterns = [file.as_posix() for file in files]
            return Path(str(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, **hub_options)))

    subdirectories = [Path(subfolder or "", subdirectory) for subdirectory in ("", *ADAPTER_SUBDIRECTORIES)]
    # `name` may be a backbone's id.
    root = download_files(*(subdirectory / "config.json" for subdirectory in subdirectories))
    for subdirectory in subdirectories:
        if is_adapter_directory(root / subdirectory):
            return download_files(*(subdirectory / file for file in _ADAPTER_FILES)) / subdirectory
    raise PoseAdapterError(
        f"{name} is not an adapter: it has no PoseAdapterModel config.json. Expected a training run's adapter "
        "directory, one of its checkpoints, or a hub id."
    )


def is_adapter_directory(directory: Path) -> bool:
    """Return whether `directory` contains the config of a `PoseAdapterModel`."""
    config = directory / "config.json"
    return config.is_file() and read_json(config).get("_class_name") == "PoseAdapterModel"


def find_bundled_adapter(backbone: str | Path) -> Path | None:
    """Return the adapter directory inside the model directory `backbone`, or None if there is none."""
    listed = read_local_index(str(backbone)).get("pose_adapter", [None])[0]  # an unlisted directory may be stale
    directory = Path(backbone, ADAPTER_SUBDIRECTORIES[0 if listed else 1])
    return directory if is_adapter_directory(directory) else None


def read_local_index(backbone: str) -> dict[str, Any]:
    """Return the `model_index.json` of `backbone`, or an empty dictionary for a hub id."""
    path = Path(backbone) / INDEX_NAME
    return read_json(path) if path.is_file() else {}


def get_model_source(transformer: Any) -> str | None:
    """Return the model directory, hub id or single file that `transformer` was loaded from."""
    source = transformer.config.get("_name_or_path")
    return source and str(Path(source).parent if Path(source).name == TRANSFORMER else source)


def get_model_name(transformer: Any) -> str | None:
    """Return the portable name of the model that `transformer` was loaded from."""
    return (source := get_model_source(transformer)) and get_portable_name(source)

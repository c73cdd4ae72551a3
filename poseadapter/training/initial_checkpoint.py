"""Resolve the backbone and initial weights of a run without loading a model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from poseadapter.backbones import model_resolver
from poseadapter.backbones.families import load_training_support
from poseadapter.backbones.model_resolver import LORA_FILE, TRANSFORMER
from poseadapter.backbones.protocol import Backbone
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.config import TrainConfig

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "config.json"
PAPER_RESOLUTION = 512


@dataclass(frozen=True)
class InitialCheckpoint:
    """The backbone and initial weights of a run, with the settings that default to their values."""

    files: model_resolver.ModelFiles
    family: Backbone
    distilled: bool | None  # None if neither its config nor its name indicates it
    weights: Path | None  # the directory that `init_from` resolves to
    resolution: int
    t5: bool
    text_length: int
    vocabulary: list[str] | None

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        """Resolve each setting from `config`, then from `init_from`, then from the backbone."""
        weights = _find_weights(config.init_from) if config.init_from else None
        adapter_config = read_json(weights / ADAPTER_CONFIG) if weights and (weights / ADAPTER_CONFIG).is_file() else {}
        files = model_resolver.find_model(config.backbone.name, config.backbone.base_model, weights)
        family, model_index, distilled = PoseAdapterPipeline.read_metadata(files)
        defaults = model_index.get("call_defaults") or {}

        def resolve_setting(requested: Any, key: str, fallback: Any) -> Any:
            return next(
                value
                for value in (requested, adapter_config.get(key), defaults.get(key), fallback)
                if value is not None
            )

        return cls(
            files,
            family,
            distilled,
            weights,
            resolve_setting(config.data.resolution, "resolution", PAPER_RESOLUTION),
            resolve_setting(config.backbone.t5, "use_t5", True),
            resolve_setting(
                config.backbone.max_sequence_length,
                "max_sequence_length",
                family.recipe.defaults["max_sequence_length"],
            ),
            model_index.get("vocabulary"),
        )

    def complete_config(self, config: TrainConfig) -> TrainConfig:
        """Return `config` with the family's default LoRA targets, unless it sets `backbone.lora.targets`."""
        lora = config.backbone.lora
        lora = lora.model_copy(
            update={"targets": lora.targets or list(load_training_support(self.family.name).lora_targets)}
        )
        return config.model_copy(update={"backbone": config.backbone.model_copy(update={"lora": lora})})

    def check_not_distilled(self) -> None:
        """Raise if the backbone is distilled: it does not predict the flow velocity, so training would undo that."""
        name = model_resolver.get_portable_name(self.files.source)
        if self.distilled:
            raise PoseAdapterError(
                f"{name} is distilled to a few steps, and training on it would undo the distillation. Set "
                "backbone.name to its base model, or add backbone.allow_distilled=true to train on it anyway."
            )
        if self.distilled is None:
            logger.warning(f"{name} does not declare whether it is distilled. It is trained as a base model.")

    def get_fingerprints(self) -> dict[str, Any]:
        """Return the backbone's portable name and the hash of the initial weights. They contain no paths."""
        return {
            "backbone.name": model_resolver.get_portable_name(self.files.source),
            **(
                {"backbone.base_model": model_resolver.get_portable_name(base)}
                if (base := self.files.base_model)
                else {}
            ),
            "init_from": compute_weights_fingerprint(self.weights) if self.weights else None,
        }


def _find_weights(name: str) -> Path:
    """Resolve `name` to an adapter directory, or to the output of a LoRA-only or transformer-only run."""
    if model_resolver.read_local_index(name):
        if adapter := model_resolver.find_bundled_adapter(name):
            return adapter
        raise PoseAdapterError(
            f"init_from={name} is a model with no adapter. To train on it, set backbone.name={name}."
        )
    if name != model_resolver.DEMO and ((Path(name) / LORA_FILE).is_file() or (Path(name) / TRANSFORMER).is_dir()):
        return Path(name)
    return model_resolver.resolve_adapter_directory(name)

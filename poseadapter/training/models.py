"""Load the models of a run, and save the weights that differ from the backbone's."""

import logging
from pathlib import Path
from typing import Any

import torch
from diffusers.training_utils import cast_training_params
lazy import peft

from poseadapter.backbones import model_resolver
from poseadapter.backbones.float8 import dequantize_float8_layers
from poseadapter.backbones.model_resolver import TRANSFORMER
from poseadapter.devices import choose_dtype
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.model import PoseAdapterModel
from poseadapter.model.backbone_weights import FineTunedWeights, check_weights_match
from poseadapter.model.storage import TARGET_KEY, get_backbone_metadata
from poseadapter.model.transfer import transfer_adapter_weights
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.config import LoraConfig, TrainConfig
from poseadapter.training.customization import check_adapter_reloads, resolve_adapter_class
from poseadapter.training.encoders import list_text_encoders
from poseadapter.training.initial_checkpoint import InitialCheckpoint
from poseadapter.training.objective import FlowObjective, resolve_loss_function

logger = logging.getLogger(__name__)


def resolve_compute_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    """Return the dtype of frozen weights and of computation for `config.precision` on `device`."""
    if config.precision == "auto" and device.type == "cuda":
        return choose_dtype(device)
    return torch.bfloat16 if config.precision == "bf16" else torch.float32


class _TrainingPipeline(PoseAdapterPipeline):
    """A pipeline with an explicit execution device, which diffusers cannot infer from offloaded components."""

    _execution_device = torch.device("cpu")


class TrainingModels:
    """The pipeline and objective on the CPU, with the weights of `checkpoint`, or of `initial` if it is None."""

    def __init__(
        self, config: TrainConfig, initial: InitialCheckpoint, device: torch.device, checkpoint: Path | None = None
    ) -> None:
        self.dtype = dtype = resolve_compute_dtype(config, device)
        torch.manual_seed(config.seed)
        weights = checkpoint or initial.weights
        fine_tuned = (FineTunedWeights.read(weights) if weights else None) or FineTunedWeights()
        # An adapter trained on a fine-tuned transformer requires it, so that transformer is saved too.
        self.saves_transformer = config.backbone.train or fine_tuned.transformer is not None

        dtypes = {
            "default": dtype,
            "vae": torch.float32,
            TRANSFORMER: torch.float32 if config.backbone.train else dtype,
        }
        omitted_components: dict[str, Any] = (
            {} if initial.t5 else dict.fromkeys(initial.family.text.optional_components)
        )
        self.pipe = _TrainingPipeline.from_pretrained(
            *initial.files, dtype=dtypes, pose_adapter=None, **omitted_components
        )
        if getattr(self.pipe.transformer, "is_quantized", False):
            raise PoseAdapterError("backbone.name has GGUF or bitsandbytes weights. Train on 16-bit or float8 weights.")
        dequantize_float8_layers(self.pipe.transformer)
        if fine_tuned.transformer:
            check_weights_match(fine_tuned.transformer, self.pipe.transformer.state_dict())
            self.pipe.transformer.load_state_dict(fine_tuned.transformer)
        self.pipe._execution_device = device
        self.pipe.set_progress_bar_config(disable=True)
        transformer = self.pipe.transformer.requires_grad_(config.backbone.train)

        adapter = None
        if config.model is not None:
            if weights and model_resolver.is_adapter_directory(weights):
                adapter = _load_adapter(weights, config, resuming=checkpoint is not None)
                adapter.check_compatible(transformer)
                adapter.fine_tuned_weights = None  # they are already loaded into the transformer, and are saved from it
                adapter.model_card = None  # it describes the earlier run
            else:
                adapter = resolve_adapter_class(config).from_transformer(transformer, **config.model_arguments)
            check_adapter_reloads(adapter)
            adapter.register_to_config(
                **get_backbone_metadata(transformer),
                resolution=initial.resolution,
                use_t5=all(getattr(self.pipe, name) is not None for name in initial.family.text.optional_components),
                max_sequence_length=initial.text_length,
            )
            self.pipe.register_modules(pose_adapter=adapter)
        lora = fine_tuned.lora
        self._saves_lora = bool(lora or config.backbone.lora.rank)
        if lora and config.backbone.train:
            raise PoseAdapterError(
                "init_from has a LoRA, so the backbone cannot train. Set backbone.lora.rank instead."
            )
        if self._saves_lora:
            _add_lora(transformer, config.backbone.lora, lora)
        loss = resolve_loss_function(config.objective.loss)
        self.objective = FlowObjective(transformer, adapter, config.objective.box_weight, dtype == torch.bfloat16, loss)
        # Loaded weights are memory-mapped at an arbitrary alignment, and kernel rounding depends on alignment.
        for weight in self.objective.parameters():
            if weight.requires_grad or self.saves_transformer:
                weight.data = weight.data.clone()

    def get_frozen_modules(self) -> list[torch.nn.Module | None]:
        """Return the modules that a checkpoint depends on but does not contain."""
        pipe = self.pipe
        transformer = None if self.saves_transformer else pipe.transformer
        return [pipe.vae, *(getattr(pipe, name) for name in list_text_encoders(pipe)), transformer]

    def save(self, directory: Path) -> None:
        """Write the weights to `directory`, in the format that `load_pose_adapter` and `init_from` accept."""
        transformer, adapter = self.objective.transformer, self.objective.adapter
        if adapter:
            adapter.save_pretrained(directory)
        if self._saves_lora:
            self.pipe.save_lora_weights(directory, peft.get_peft_model_state_dict(transformer))
        if self.saves_transformer:
            FineTunedWeights.from_transformer(transformer).write(directory)


def _load_adapter(directory: Path, config: TrainConfig, resuming: bool) -> PoseAdapterModel:
    """Load the adapter in `directory`. With `init_partial`, apply `config.model` to it unless `resuming`."""
    adapter_class, model_settings = resolve_adapter_class(config), config.model_arguments
    if config.init_partial and not resuming:
        transfer = transfer_adapter_weights(directory, adapter_class, **model_settings)
        logger.info(f"The adapter starts from {config.init_from}. {transfer}")
        return transfer.adapter
    if adapter_class.get_target() and not read_json(directory / adapter_class.config_name).get(TARGET_KEY):
        raise PoseAdapterError(
            f"{config.init_from} is not a {adapter_class.__name__}. Add init_partial=true to start from its weights."
        )
    adapter = adapter_class.from_pretrained(directory, dtype=torch.float32)
    if model_settings.get("field_width") and adapter.field is None:
        raise PoseAdapterError(f"{config.init_from} has no field. Add init_partial=true to add one.")
    return adapter


def _add_lora(transformer: Any, config: LoraConfig, saved_state: dict[str, torch.Tensor] | None) -> None:
    """Add a LoRA to `transformer` and load `saved_state`, which stays frozen if `config.rank` is 0.

    Alpha equals the rank, so the weights file alone describes the LoRA.
    """
    state = {key.removeprefix(f"{TRANSFORMER}."): value for key, value in (saved_state or {}).items()}
    ranks = {key.removesuffix(".lora_A.weight"): len(value) for key, value in state.items() if ".lora_A." in key}
    rank = max(ranks.values(), default=config.rank)
    if config.rank not in (0, rank):
        raise PoseAdapterError(
            f"init_from has a LoRA of rank {rank}. Set backbone.lora.rank to {rank}, or 0 to freeze it."
        )
    try:
        transformer.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(ranks) or config.targets))
    except ValueError as error:
        raise PoseAdapterError(f"backbone.lora.targets does not match the backbone: {error}") from None
    cast_training_params(transformer)  # before loading, or the weights would be rounded to bfloat16
    if state:
        peft.set_peft_model_state_dict(transformer, state)
    if not config.rank:
        transformer.requires_grad_(False)

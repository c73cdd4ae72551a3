"""Validation of a run's adapter class and loss function, which a user's code may replace."""

import logging
import sys
from typing import Any

import torch
from pydantic import PositiveInt, TypeAdapter, ValidationError

from poseadapter.errors import PoseAdapterError
from poseadapter.io.user_code import compute_code_fingerprint
from poseadapter.model import PoseAdapterModel
from poseadapter.training.config import TrainConfig
from poseadapter.training.objective import resolve_loss_function

logger = logging.getLogger(__name__)

_INTERPRETER_KEY = "python"


def resolve_adapter_class(config: TrainConfig) -> type[PoseAdapterModel]:
    """Import the class that `model._target_` names. The default is `PoseAdapterModel`."""
    return PoseAdapterModel.resolve_subclass(config.model_target, "model._target_")


def check_model_settings(config: TrainConfig) -> None:
    """Validate the `model` settings and `objective.loss` of `config` before the backbone loads."""
    resolve_loss_function(config.objective.loss)
    parameters, builtin_parameters = (
        resolve_adapter_class(config).get_init_parameters(),
        PoseAdapterModel.get_init_parameters(),
    )
    for name, value in config.model_arguments.items():
        if name not in parameters:
            raise PoseAdapterError(f"model.{name} is not a setting. The adapter has {', '.join(sorted(parameters))}.")
        if name in builtin_parameters:  # a subclass validates its own arguments
            annotation = builtin_parameters[name].annotation
            try:
                TypeAdapter(PositiveInt if annotation is int else annotation).validate_python(value, strict=True)
            except ValidationError as error:
                raise PoseAdapterError(f"model.{name}={value!r}: {error.errors()[0]['msg']}.") from None


def check_adapter_reloads(adapter: PoseAdapterModel) -> None:
    """Raise if `adapter` is of a user's class that its config cannot rebuild, so that no checkpoint would load."""
    if not (target := adapter.get_target()):
        return
    if unsaved_names := sorted(adapter.get_init_parameters().keys() - adapter.config.keys()):
        raise PoseAdapterError(
            f"{target} does not save its argument {unsaved_names[0]}. Decorate its __init__ with "
            "diffusers.configuration_utils.register_to_config."
        )
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            type(adapter).from_config(adapter.config)
    except TypeError as error:
        raise PoseAdapterError(
            f"{target} cannot be rebuilt from its config: {error}. Declare each argument that it passes to "
            "super().__init__ as a parameter, and pass on the others as **kwargs."
        ) from None


def fingerprint_user_code(config: TrainConfig) -> dict[str, str]:
    """Return the fingerprints of the user's loss function and adapter class, by setting, and the Python version."""
    targets: dict[str, Any] = {}
    if config.objective.loss:
        targets["objective.loss"] = resolve_loss_function(config.objective.loss)
    if config.model_target:
        targets["model._target_"] = resolve_adapter_class(config)
    fingerprints = {setting: compute_code_fingerprint(target) for setting, target in targets.items()}
    return fingerprints and fingerprints | {_INTERPRETER_KEY: sys.implementation.cache_tag}


def check_user_code_unchanged(config: TrainConfig, recorded: dict[str, str], current: dict[str, str]) -> None:
    """Raise if the `current` fingerprints differ from those `recorded` in the run's latest checkpoint."""
    if current and recorded.get(_INTERPRETER_KEY) != current[_INTERPRETER_KEY]:
        logger.warning(
            "The checkpoint was written by another version of PoseAdapter or Python, so changes to your loss "
            "function or adapter class since then cannot be detected."
        )
    elif changed_settings := [setting for setting in current if recorded.get(setting) != current[setting]]:
        raise PoseAdapterError(
            f"The code of {' and '.join(changed_settings)} has changed since {config.output_dir} was trained with it. "
            "Restore the code, or choose a new output directory, and add init_from=DIR to continue from these weights."
        )

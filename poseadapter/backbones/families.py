"""The registry of model families.

Each family is a module or package here that defines `BACKBONE`, `TRAINING_SUPPORT`, `ORIGINAL_LAYER_NAMES` and
`MODEL_FACTORY`. The built-in families import the last three lazily, so sampling does not load them.
"""

import re
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

lazy from diffusers import DiffusionPipeline, ModelMixin
lazy from torch import Tensor

from poseadapter.errors import PoseAdapterError
lazy from poseadapter.backbones.denoiser import PassConditioning
lazy from poseadapter.backbones.model_factory import ModelFactory
lazy from poseadapter.backbones.protocol import Backbone
lazy from poseadapter.backbones.training_support import TrainingSupport


class Family(NamedTuple):
    """What identifies a family before torch is imported."""

    title: str
    module: str  # its name in this package
    classes: tuple[str, ...]  # the transformer's class name, then any others that `model_index.json` must list


FAMILIES = {
    "sd3": Family("Stable Diffusion 3 and 3.5", "sd3", ("SD3Transformer2DModel",)),
    "flux2": Family("FLUX.2 klein", "flux2", ("Flux2Transformer2DModel", "Qwen3ForCausalLM")),
    "z-image": Family("Z-Image", "z_image", ("ZImageTransformer2DModel",)),
}
DEFAULT_FAMILY = "sd3"
DEFAULT_BACKBONE = "stabilityai/stable-diffusion-3.5-medium"


def check_family(family: str) -> None:
    """Raise unless `family` is a key of `FAMILIES`."""
    if family not in FAMILIES:
        raise PoseAdapterError(f'"{family}" is not a model family. Choose one of {", ".join(FAMILIES)}.')


def _import_family(family: str) -> ModuleType:
    check_family(family)
    return import_module(f"{__package__}.{FAMILIES[family].module}")


def load_backbone(family: str) -> Backbone:
    """Return the sampling interface of `family`."""
    return _import_family(family).BACKBONE


def load_training_support(family: str) -> TrainingSupport:
    """Return the training interface of `family`."""
    return _import_family(family).TRAINING_SUPPORT


def load_original_layer_names(family: str) -> dict[str, str]:
    """Return regular expressions that map diffusers' layer names to those of the original checkpoints of `family`."""
    return _import_family(family).ORIGINAL_LAYER_NAMES


def load_model_factory(family: str) -> ModelFactory:
    """Return the factory of randomly initialised models of `family`."""
    return _import_family(family).MODEL_FACTORY


def get_backbone(model: ModelMixin | DiffusionPipeline) -> Backbone:
    """Return the backbone of `model`, which is a transformer or a pipeline."""
    check_variant(type(model).__name__)
    transformer = getattr(model, "transformer", model)
    class_names = {base.__name__ for base in type(getattr(transformer, "_orig_mod", transformer)).__mro__}
    for name, family in FAMILIES.items():
        if family.classes[0] in class_names:
            return load_backbone(name)
    raise _create_unsupported_error(f"This {type(model).__name__}")


def predict_velocity(transformer: ModelMixin, x_t: Tensor, sigma: Tensor, conditioning: PassConditioning) -> Tensor:
    """Predict the velocity at `x_t` and the (B,) noise levels `sigma`, with a `transformer` of any family."""
    return get_backbone(transformer).denoiser.predict_velocity(transformer, x_t, sigma, conditioning)


def identify_family(name: str, index: dict[str, Any]) -> str:
    """Return the family of the model `name` from its `model_index.json`. Raise for others, such as SDXL or FLUX.1."""
    check_variant(name, index.get("_class_name", ""))
    class_names = {entry[-1] for entry in index.values() if isinstance(entry, list | tuple) and entry}
    for key, family in FAMILIES.items():
        if class_names.issuperset(family.classes):
            return key
    raise _create_unsupported_error(f"{name} ({index.get('_class_name', 'an unknown pipeline')})")


def check_variant(*names: str) -> None:
    """Raise if any of a model's `names`, such as its path or its pipeline's class, is of an unsupported variant."""
    if any(re.search(r"klein[\W_]?(\d+b[\W_]?)?kv", name, re.IGNORECASE) for name in names):
        raise PoseAdapterError(
            f"{names[0]} is FLUX.2-klein-9B-kv, which is not supported: its reference images attend only to "
            "themselves, which layout attention does not reproduce. Use black-forest-labs/FLUX.2-klein-9B."
        )


def _create_unsupported_error(model: str) -> PoseAdapterError:
    titles = ", ".join(family.title for family in FAMILIES.values())
    return PoseAdapterError(f"{model} is not of a supported family: {titles}. Use one such as {DEFAULT_BACKBONE}.")

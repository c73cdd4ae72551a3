"""Choosing and loading the ControlNet of a pipeline."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline, SD3ControlNetModel, SD3Transformer2DModel
from pydantic import Field

from poseadapter.errors import PoseAdapterError
from poseadapter.io import hub
from poseadapter.io.files import read_json
from poseadapter.layout.strict_model import StrictModel

logger = logging.getLogger(__name__)

SCENEDESIGNER, NO_CONTROLNET = "scenedesigner", "none"
SCENEDESIGNER_HUB_ID = "FudanCVL/SceneDesigner"
# SceneDesigner's published settings. A `call_defaults.json` beside another ControlNet's config overrides them.
PUBLISHED_DEFAULTS = {"num_inference_steps": 35, "guidance_scale": 7.0, "controlnet_end": 15 / 35, "resolution": 512}
_SD35_MEDIUM_CONFIG = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "attention_head_dim": 64,
    "in_channels": 16,
    "qk_norm": "rms_norm",  # SD3 Medium has the same dimensions, without this and the dual attention
}
_SHARED_DIMENSIONS = "num_attention_heads", "attention_head_dim", "in_channels", "patch_size", "joint_attention_dim"


class _CallDefaults(StrictModel):
    """The content of a ControlNet's `call_defaults.json`."""

    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: float | None = Field(None, ge=0, allow_inf_nan=False)
    controlnet_end: float | None = Field(None, gt=0, le=1)
    resolution: int | None = Field(None, ge=16)


class ControlNetMixin(DiffusionPipeline):
    """The ControlNet of `PoseAdapterPipeline`. It is not among `components`, which stock pipelines must accept."""

    controlnet: SD3ControlNetModel | None = None  # None until it is loaded
    _controlnet_source: str | None = None  # None selects the model's default
    _controlnet_defaults: dict[str, Any] = {}

    @property
    def controlnet_name(self) -> str | None:
        """The ControlNet that layout calls use, even if it is not loaded yet: "scenedesigner", a path or None."""
        if self._controlnet_source is None:
            return SCENEDESIGNER if self.pose_adapter is None and is_sd35_medium(self.transformer.config) else None
        return None if self._controlnet_source == NO_CONTROLNET else self._controlnet_source

    def load_controlnet(self, source: str | Path | SD3ControlNetModel | None, **hub_options: Any) -> None:
        """Load a ControlNet that takes CNOCS maps: "scenedesigner", a directory or a model. None disables it."""
        if source is None or source == NO_CONTROLNET:
            self.controlnet, self._controlnet_source, self._controlnet_defaults = None, NO_CONTROLNET, {}
            return
        if not isinstance(self.transformer, SD3Transformer2DModel):
            raise PoseAdapterError(
                f"A ControlNet requires a Stable Diffusion 3 model, got {type(self.transformer).__name__}. Generate a "
                "draft with SD3.5 Medium, and pass it to this model with --guide."
            )
        if source == SCENEDESIGNER and not is_sd35_medium(self.transformer.config):
            raise PoseAdapterError("SceneDesigner's ControlNet requires SD3.5 Medium. Use --controlnet none.")
        defaults, dtype = dict[str, Any](), self.transformer.dtype
        if isinstance(source, SD3ControlNetModel):
            controlnet, name = source, source.config.get("_name_or_path") or type(source).__name__
        elif source == SCENEDESIGNER:
            controlnet, name = _download_scenedesigner(dtype, hub_options), SCENEDESIGNER
        else:
            directory = Path(source)
            if (directory / "controlnet").is_dir():  # a local copy of SceneDesigner's repository
                directory /= "controlnet"
            if (file := directory / "call_defaults.json").is_file():
                defaults = _CallDefaults.parse(read_json(file), str(file)).model_dump(exclude_none=True)
            controlnet, name = _load_directory(directory, dtype), str(source)
        _check_compatible(controlnet, self.transformer)
        self.controlnet, self._controlnet_source, self._controlnet_defaults = controlnet, str(name), defaults

    def get_controlnet(self) -> SD3ControlNetModel:
        """Return the ControlNet of `controlnet_name`, loading the default one on first use."""
        if self.controlnet is None:
            controlnet = _download_scenedesigner(self.transformer.dtype, {})
            _check_compatible(controlnet, self.transformer)
            self.controlnet = controlnet
        return self.controlnet

    def share_controlnet(self, other: ControlNetMixin) -> None:
        """Use the ControlNet of the pipeline `other`, or its choice of none."""
        self.controlnet, self._controlnet_source = other.controlnet, other._controlnet_source
        self._controlnet_defaults = other._controlnet_defaults

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the pipeline as in diffusers. A ControlNet follows it off a device, and onto one at a call."""
        super().to(*args, **kwargs)
        if self.controlnet is not None and self.controlnet.device.type not in ("meta", self.transformer.device.type):
            self.controlnet.to("cpu")
        return self


def is_sd35_medium(config: Mapping[str, Any]) -> bool:
    """Return whether a transformer's `config` is that of SD3.5 Medium, for which SceneDesigner was trained."""
    has_dimensions = all(config.get(name) == value for name, value in _SD35_MEDIUM_CONFIG.items())
    return has_dimensions and bool(config.get("dual_attention_layers"))


def _download_scenedesigner(dtype: torch.dtype, hub_options: dict[str, Any]) -> SD3ControlNetModel:
    logger.warning(
        f"Loading SceneDesigner's ControlNet from https://huggingface.co/{SCENEDESIGNER_HUB_ID} (1.5B parameters, "
        "downloaded on first use). Its terms are its authors', so check them there."
    )
    try:
        with hub.translate_download_errors(SCENEDESIGNER_HUB_ID):
            return SD3ControlNetModel.from_pretrained(
                SCENEDESIGNER_HUB_ID, subfolder="controlnet", dtype=dtype, **hub_options
            )
    except (ValueError, RuntimeError) as error:
        raise PoseAdapterError(
            f"SceneDesigner's ControlNet could not be loaded: {error} To generate without it, pass --controlnet none "
            "(pipe.load_controlnet(None) in Python)."
        ) from None


def _load_directory(directory: Path, dtype: torch.dtype) -> SD3ControlNetModel:
    config_file = directory / "config.json"
    if not config_file.is_file() or read_json(config_file).get("_class_name") != SD3ControlNetModel.__name__:
        raise PoseAdapterError(
            f'Expected the ControlNet to be "{SCENEDESIGNER}", "{NO_CONTROLNET}" or the directory of an '
            f"SD3ControlNetModel, got {directory}."
        )
    try:
        return SD3ControlNetModel.from_pretrained(directory, dtype=dtype)
    except (OSError, ValueError) as error:
        raise PoseAdapterError(f"The ControlNet in {directory} could not be loaded: {error}") from None


def _check_compatible(controlnet: SD3ControlNetModel, transformer: SD3Transformer2DModel) -> None:
    for name in (*_SHARED_DIMENSIONS, "pooled_projection_dim"):
        if (actual := controlnet.config[name]) != (expected := transformer.config[name]):
            raise PoseAdapterError(
                f"The ControlNet was made for another model: expected {name} {expected}, got {actual}."
            )

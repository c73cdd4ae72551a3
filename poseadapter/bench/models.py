"""Pipelines and adapters with random weights, for measuring speed and memory but not quality."""

from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import SD3ControlNetModel, SD3Transformer2DModel

from poseadapter.backbones.families import DEFAULT_FAMILY, load_backbone
from poseadapter.backbones.random_weights import build_random_components, init_random_weights
from poseadapter.model import PoseAdapterModel
from poseadapter.pipeline import PoseAdapterPipeline


def build_random_pipeline(
    size: str = "full",
    dtype: torch.dtype = torch.bfloat16,
    t5: bool = True,
    share: tuple[str, ...] = (),
    family: str = DEFAULT_FAMILY,
    device: torch.device | str = "cpu",
    **transformer_options: Any,
) -> PoseAdapterPipeline:
    """Build a pipeline with no adapter, and with T5 if `t5`. See `build_random_components` for the other arguments."""
    omitted = () if t5 else load_backbone(family).text.optional_components
    components = build_random_components(family, size, dtype, (*share, *omitted), device, **transformer_options)
    return PoseAdapterPipeline(**components | dict.fromkeys(omitted), is_distilled=False)


def build_random_adapter(transformer: Any, **config: Any) -> PoseAdapterModel:
    """Build an adapter for `transformer` with `config`, whose gates and values are non-zero."""
    with init_empty_weights():
        adapter = PoseAdapterModel.from_transformer(transformer, **config)
    return init_random_weights(adapter, transformer.dtype, device=transformer.device)


def build_random_controlnet(transformer: SD3Transformer2DModel) -> SD3ControlNetModel:
    """Build a ControlNet with half the blocks of `transformer`. On Medium, that is SceneDesigner's architecture."""
    with init_empty_weights():
        controlnet = SD3ControlNetModel.from_config(transformer.config, num_layers=transformer.config.num_layers // 2)
    return init_random_weights(controlnet, transformer.dtype, device=transformer.device)

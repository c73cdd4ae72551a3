"""Each family's real classes with random weights, for measuring speed and memory but not quality."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel

from poseadapter.backbones.families import load_backbone, load_model_factory

MINIATURE_DEFAULTS = {"resolution": 64, "num_inference_steps": 4, "max_sequence_length": 64}


def save_miniature(family: str, output_directory: Path) -> None:
    """Save a tiny stock pipeline of `family` to `output_directory`, with `call_defaults` that keep it fast."""
    pipe = load_backbone(family).pipeline_class(**build_random_components(family, "tiny", torch.float32))
    # A miniature's tokens are bytes, and an editing model's prompt opens with an instruction.
    text_length = {"max_sequence_length": 256} if load_backbone(family).latents.supports_references else {}
    pipe.register_to_config(call_defaults=MINIATURE_DEFAULTS | text_length, is_distilled=False)
    pipe.save_pretrained(str(output_directory))


def build_random_components(
    family: str,
    size: str,
    dtype: torch.dtype,
    share: tuple[str, ...] = (),
    device: torch.device | str = "cpu",
    **transformer_options: Any,
) -> dict[str, Any]:
    """Build the components of a stock pipeline of `family`, where `size` is "full", "small" or "tiny".

    In the components named in `share`, layers of equal shape share weights, which saves memory at equal FLOPs.
    """
    backbone = load_backbone(family)
    with torch.device(device), init_empty_weights():
        components = load_model_factory(backbone.name).create_components(
            load_model_factory(backbone.name).sizes[size], **transformer_options
        )
    for name, component in components.items():
        if isinstance(component, nn.Module):
            init_random_weights(component, dtype, name in share, device)
            if isinstance(component, PreTrainedModel):
                component.tie_weights()
    return components


def init_random_weights(model: Any, dtype: torch.dtype, share: bool = False, device: torch.device | str = "cpu") -> Any:
    """Initialize the empty `model` with frozen random weights that keep activations near unit scale.

    Sampling billions of values takes minutes on a CPU, so each matrix tiles one random vector on `device`. If `share`
    is true, parameters with the same module type, name and shape share one tensor.
    """
    generator = torch.Generator().manual_seed(0)
    parameters: dict[Any, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in module.named_parameters(recurse=False):
            key = type(module), name, empty.shape
            if not (share and key in parameters):
                tile = torch.randn(min(empty.numel(), 100_003), generator=generator)
                if empty.dim() == 1:
                    tile = (name != "bias") + 0.1 * tile
                elif not isinstance(module, nn.Embedding):
                    tile = tile * empty[0].numel() ** -0.5
                values = tile.to(device, dtype).repeat(-(-empty.numel() // len(tile)))[: empty.numel()]
                parameters[key] = nn.Parameter(values.view(empty.shape).clone(), requires_grad=False)
            module._parameters[name] = parameters[key]
        if isinstance(module, nn.BatchNorm2d):  # statistics of 0 and 1 would hide a missed normalisation
            module.running_mean = 0.3 * torch.randn(module.num_features, generator=generator)
            module.running_var = 0.5 + torch.rand(module.num_features, generator=generator)
    return nn.Module.to(model, device, dtype).eval()

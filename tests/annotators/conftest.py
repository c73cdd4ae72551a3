import pytest
import torch


@pytest.fixture
def make_orientation_state_dict():
    """A factory of state dicts with the keys and shapes of Orient Anything V1, specified independently."""

    def create_state_dict(output_size=902, width=64, layer_count=2):
        shapes = {
            "dinov2.embeddings.cls_token": (1, 1, width),
            "dinov2.embeddings.mask_token": (1, width),
            "dinov2.embeddings.position_embeddings": (1, 1370, width),
        }
        weights = {
            "dinov2.embeddings.patch_embeddings.projection": (width, 3, 14, 14),
            "dinov2.layernorm": (width,),
            "down_sampler.net1.0": (output_size, width),
            "down_sampler.net2.0": (output_size, output_size),
        }
        for layer in (f"dinov2.encoder.layer.{n}" for n in range(layer_count)):
            for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
                weights[f"{layer}.attention.{name}"] = (width, width)
            weights |= {f"{layer}.mlp.fc1": (4 * width, width), f"{layer}.mlp.fc2": (width, 4 * width)}
            weights |= {f"{layer}.norm{n}": (width,) for n in (1, 2)}
            shapes |= {f"{layer}.layer_scale{n}.lambda1": (width,) for n in (1, 2)}
        for name, shape in weights.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        generator = torch.Generator().manual_seed(0)
        state = {key: torch.randn(shape, generator=generator) * 0.1 for key, shape in shapes.items()}
        for norm in ("down_sampler.net1.1", "down_sampler.net2.1"):
            state |= {f"{norm}.{name}": torch.ones(output_size) for name in ("weight", "running_var")}
            state |= {f"{norm}.{name}": torch.zeros(output_size) for name in ("bias", "running_mean")}
            state[f"{norm}.num_batches_tracked"] = torch.tensor(7)
        return state

    return create_state_dict

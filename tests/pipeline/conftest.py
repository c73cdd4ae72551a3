import inspect

import pytest
import torch
from safetensors.torch import save_file

from poseadapter import Layout, PoseAdapterPipeline
from poseadapter.backbones.families import FAMILIES


@pytest.fixture
def single_object_layout():
    return Layout.parse({"objects": [{"caption": "a red truck", "box": [0.5, 0, 1, 0.5], "azimuth": 45}]})


@pytest.fixture
def three_object_layout():
    objects = [
        {"caption": "a blue chair", "box": [0.1, 0.2, 0.5, 0.9], "azimuth": 200, "polar": 20},
        {"caption": "a duck", "azimuth": 90},
        {"caption": "a plane", "box": [0.4, 0.1, 0.9, 0.4]},
    ]
    return Layout.parse({"objects": objects, "background": "on grass"})


@pytest.fixture
def generate():
    """A function that returns the latents of a three-step pipeline call, with one image for each of `seeds`."""

    def call(pipe, seeds=(0,), **kwargs):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        defaults = {"num_inference_steps": 3, "guidance_scale": 3.0, "output_type": "latent", "generator": generators}
        return pipe(**defaults | kwargs).images

    return call


@pytest.fixture(params=list(FAMILIES))
def family(request):
    return request.param


@pytest.fixture
def make_stock_pipe():
    """A factory of diffusers pipelines that share the components of `pipe`. The default is text-to-image."""

    def build(pipe, pipeline_class=None, **overrides):
        pipeline_class = pipeline_class or pipe.backbone.pipeline_class
        parameters = inspect.signature(pipeline_class.__init__).parameters
        stock_pipe = pipeline_class(
            **{name: component for name, component in pipe.components.items() if name in parameters}, **overrides
        )
        stock_pipe.set_progress_bar_config(disable=True)
        return stock_pipe

    return build


@pytest.fixture
def generate_stock(generate, make_stock_pipe):
    """A function like `generate` that calls the stock diffusers pipeline on the components of `pipe`."""

    def call(pipe, **kwargs):
        sizes = {"height": 64, "width": 64, "max_sequence_length": pipe.defaults["max_sequence_length"]}
        return generate(make_stock_pipe(pipe), **sizes | kwargs)

    return call


@pytest.fixture
def assert_images_equal():
    return lambda actual, expected: torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture
def lora_state_dict(tiny_pipe):
    generator, weights = torch.Generator().manual_seed(0), {}
    for block in range(3):
        for layer in "attn.to_q", "attn.to_v", "attn.add_k_proj", "attn.to_out.0":
            name = f"transformer.transformer_blocks.{block}.{layer}"
            weights[f"{name}.lora_A.weight"] = torch.randn(2, 32, generator=generator) / 4
            weights[f"{name}.lora_B.weight"] = torch.randn(32, 2, generator=generator) / 4
    return weights


@pytest.fixture
def load_miniature(miniature):
    return lambda family="sd3": PoseAdapterPipeline.from_pretrained(miniature(family), dtype=torch.float32)


@pytest.fixture
def write_single_file(tmp_path):
    def write(weights, name="tuned", prefix=""):
        save_file({prefix + key: value for key, value in weights.items()}, tmp_path / f"{name}.safetensors")
        return tmp_path / f"{name}.safetensors"

    return write

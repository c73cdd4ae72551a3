"""Regional attention on a mock CUDA device, where it must be eligible for the flash kernel."""

import pytest
import torch
from diffusers.models.transformers.transformer_flux2 import Flux2AttnProcessor

from poseadapter import Layout
from poseadapter.backbones.families import FAMILIES

BOXES = [0, 0, 0.5, 0.5], [0.5, 0.25, 1, 1]
LAYOUT = Layout.parse({"objects": [{"caption": "a duck", "box": box} for box in BOXES], "background": "on sand"})
OPTIONS = {"layout": LAYOUT, "num_inference_steps": 2, "guidance_scale": 3.0, "output_type": "latent"}


@pytest.fixture
def record_masks(monkeypatch):
    """A function that returns a list of the mask shape, or None, of each later attention call within `modules`."""

    def start_recording(*modules):
        shapes, attend, active_modules = [], torch.nn.functional.scaled_dot_product_attention, []

        def record(query, key, value, attn_mask=None, *args, **kwargs):
            if active_modules:
                shapes.append(None if attn_mask is None else tuple(attn_mask.shape))
            return attend(query, key, value, attn_mask, *args, **kwargs)

        for module in modules:
            module.register_forward_pre_hook(lambda *_: active_modules.append(True))
            module.register_forward_hook(lambda *_: active_modules.clear())
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
        return shapes

    return start_recording


@pytest.mark.parametrize(("family", "t5"), [*((family, True) for family in FAMILIES), ("sd3", False)])
def test_regional_attention_and_merged_padding_pass_no_mask(make_pipe, gpus, record_masks, family, t5):
    pipe = make_pipe(family=family, t5=t5)
    pipe.unload_pose_adapter()
    options = OPTIONS | {"width": 64, "height": 64, "max_sequence_length": 48}
    expected = pipe(**options, generator=torch.Generator().manual_seed(0)).images
    shapes = record_masks(pipe.to("cuda").transformer)
    actual = pipe(**options, generator=torch.Generator().manual_seed(0)).images
    assert actual.is_cuda and set(shapes) == {None}
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-4)


def test_only_a_custom_processor_receives_a_dense_mask(make_pipe, gpus, record_masks):
    pipe = make_pipe(family="flux2").to("cuda")
    pipe.unload_pose_adapter()
    pipe.transformer.transformer_blocks[0].attn.set_processor(type("Custom", (Flux2AttnProcessor,), {})())
    custom_shapes = record_masks(pipe.transformer.transformer_blocks[0])
    stock_shapes = record_masks(*pipe.transformer.single_transformer_blocks)
    pipe(**OPTIONS, width=64, height=64, max_sequence_length=48)
    _, _, query_count, key_count = custom_shapes[-1]
    assert query_count == key_count > 48 + 16 and set(stock_shapes) == {None}

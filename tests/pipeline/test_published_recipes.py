"""The published choices that regional attention follows, on each family's real classes."""

import diffusers
import pytest
import torch

from poseadapter import Layout, PoseAdapterError, apply_layout
from poseadapter.backbones.families import identify_family, load_backbone
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.text_encoding import TextOptions
from poseadapter.pipeline.layout_conditioning import LayoutConditioning

BOXES = [0, 0, 0.5, 1], [0.5, 0, 1, 1]
LAYOUT = Layout.parse({"objects": [{"caption": "a dog", "box": box} for box in BOXES]})


def list_block_masks(pipe):
    """Return the dense mask of each joint block, or None, for two image tokens in two boxes."""
    denoiser, text = pipe.backbone.denoiser, TextEmbeddings(torch.zeros(1, 1, 1))
    conditioning = LayoutConditioning([LAYOUT], (1, 2), None, [[text, text]]).build_pass(denoiser, [text], 0)
    blocks = denoiser.add_layout(pipe.transformer, conditioning, {})["joint_attention_kwargs"]["layout"]
    points = denoiser.list_injection_points(pipe.transformer)
    masks = (block.mask for block, point in zip(blocks, points, strict=True) if not point.is_text_only)
    return [None if mask is None else mask.to_dense(torch.float32)[0, 0] for mask in masks]


def test_z_image_masks_only_even_blocks_and_never_separates_boxes(make_pipe):
    masks = list_block_masks(make_pipe(family="z-image", n_layers=4))
    assert [mask is not None for mask in masks] == [True, False, True, False]
    assert not masks[0][:2, :2].any()


@pytest.mark.parametrize(
    ("options", "first_image_token", "is_separated"),
    [({}, 0, True), ({"dual_attention_layers": ()}, 0, False), ({"family": "flux2"}, 3, True)],
    ids=["sd3.5-medium", "sd3.5-large", "klein"],
)
def test_boxes_are_separated_on_klein_and_with_dual_attention(make_pipe, options, first_image_token, is_separated):
    masks = list_block_masks(make_pipe(**options))
    assert {mask[first_image_token, first_image_token + 1].isinf().item() for mask in masks} == {is_separated}


@torch.no_grad()
def test_an_sd3_caption_represents_as_many_tokens_as_the_negative_prompt(tiny_pipe):
    (caption,) = tiny_pipe.backbone.text.encode_regions(tiny_pipe, ["a dog"], TextOptions(256))
    assert caption.repeats.sum() == 77 + 256 and caption.tokens.shape[1] < 16


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("sd3", {"qk_norm": "rms_norm", "dual_attention_layers": list(range(13))}, 4.5),
        ("sd3", {"qk_norm": "rms_norm", "dual_attention_layers": []}, 3.5),
        ("sd3", {"qk_norm": None, "dual_attention_layers": []}, 7.0),
        ("flux2", {}, 4.0),
        ("z-image", {}, 4.0),
    ],
)
def test_regional_guidance_scale_is_the_model_authors(family, config, expected):
    recipe = load_backbone(family).recipe
    assert (recipe.defaults | recipe.get_regional_defaults(config))["guidance_scale"] == expected


def test_variant_with_cached_references_is_rejected_by_name(make_pipe, make_stock_pipe):
    index = {"transformer": ["diffusers", "Flux2Transformer2DModel"], "text_encoder": ["", "Qwen3ForCausalLM"]}
    assert identify_family("black-forest-labs/FLUX.2-klein-9B", index) == "flux2"
    for name, class_name in ("org/FLUX.2-klein-9b-kv", "Flux2KleinPipeline"), ("local", "Flux2KleinKVPipeline"):
        with pytest.raises(PoseAdapterError, match="klein-9B-kv, which is not supported"):
            identify_family(name, index | {"_class_name": class_name})
    stock_pipe = make_stock_pipe(make_pipe(family="flux2"), diffusers.Flux2KleinKVPipeline)
    with pytest.raises(PoseAdapterError, match="klein-9B-kv"), apply_layout(stock_pipe, LAYOUT):
        pass

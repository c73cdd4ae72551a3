"""Computations that exact sampling caches or skips, and the changes that invalidate the caches."""

import copy

import pytest
import torch
from peft import LoraConfig

from poseadapter import Layout
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.pipeline import config
from poseadapter.pipeline.config import PaddingMultiples
from poseadapter.pipeline.embedding_cache import EmbeddingCache


def record_input_shapes(layer):
    """Return a list that records the input shape of each call of `layer`."""
    input_shapes = []
    layer.register_forward_pre_hook(lambda _, args: input_shapes.append(args[0].shape))
    return input_shapes


@pytest.mark.parametrize("use_adapter", [True, False])
def test_each_text_is_encoded_once_across_calls(make_pipe, family, single_object_layout, generate, use_adapter):
    pipe, item = make_pipe(family=family), single_object_layout.objects[0].replace(mesh="truck")
    if not use_adapter:
        pipe.unload_pose_adapter()
    options = {"width": 64, "height": 64, "max_sequence_length": 192, "num_inference_steps": 1}
    encoded = record_input_shapes(pipe.text_encoder.get_input_embeddings())
    first = generate(pipe, layout={"objects": [item]}, **options)
    assert len(encoded) == 3  # the caption, the prompt and the negative prompt
    moved = generate(pipe, layout={"objects": [item.replace(box=[0, 0, 0.5, 1], azimuth=200)]}, **options)
    assert torch.equal(generate(pipe, layout={"objects": [item]}, **options), first) and not torch.equal(moved, first)
    assert len(encoded) == 3


def test_cache_evicts_the_least_recently_used_embedding():
    cache, encoded = EmbeddingCache(max_bytes=2 * 4), []

    def encode(texts):
        encoded.extend(texts)
        return [TextEmbeddings(torch.full((1, 1, 1), float(ord(text)))) for text in texts]

    for text in "abacab":
        [embedding] = cache.get_or_encode([text], "options", [], torch.device("cpu"), encode)
        assert embedding.tokens.item() == ord(text)
    assert encoded == list("abcb") and cache.byte_count == 8


def fuse_lora(pipe):
    pipe.text_encoder.add_adapter(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    pipe.fuse_lora(components=["text_encoder"])
    pipe.unload_lora_weights()


def load_other_weights(pipe):
    pipe.text_encoder.load_state_dict({name: 2 * value for name, value in pipe.text_encoder.state_dict().items()})


def replace_tokenizer(pipe):
    tokenizer = copy.deepcopy(pipe.tokenizer)
    tokenizer.padding_side = "left"
    pipe.register_modules(tokenizer=tokenizer)


@pytest.mark.parametrize(
    "change",
    [
        replace_tokenizer,
        fuse_lora,
        load_other_weights,
        lambda pipe: pipe.register_modules(text_encoder_3=None),
        lambda pipe: {"negative_prompt": "a duck"},
        lambda pipe: {"negative_prompt_3": ["a duck"]},
        lambda pipe: {"max_sequence_length": 8},
    ],
)
def test_negative_prompt_cache_is_invalidated_by_changes(
    tiny_pipe, single_object_layout, generate, generate_stock, assert_images_equal, change
):
    generate(tiny_pipe, layout=single_object_layout)
    options = change(tiny_pipe) or {}
    assert_images_equal(
        generate(tiny_pipe, layout=single_object_layout, adapter_scale=0, **options),
        generate_stock(tiny_pipe, prompt=single_object_layout.full_prompt, **options),
    )


def test_unused_klein_text_encoder_layers_are_skipped(
    make_pipe, single_object_layout, generate, generate_stock, assert_images_equal
):
    pipe = make_pipe(family="flux2")
    layers = [record_input_shapes(layer.mlp) for layer in pipe.text_encoder.model.layers]
    options = {"text_encoder_out_layers": (2, 5, 9)}
    actual = generate(pipe, layout=single_object_layout, adapter_scale=0, **options)
    assert [bool(input_shapes) for input_shapes in layers] == [True] * 9 + [False] * 19
    assert_images_equal(actual, generate_stock(pipe, prompt=single_object_layout.full_prompt, **options))


@pytest.mark.parametrize(("height", "rows"), [(128, 1), (96, 2)])
def test_z_image_refines_its_text_once_and_its_image_for_one_branch(
    make_pipe, three_object_layout, generate, generate_stock, assert_images_equal, height, rows
):
    pipe, options = make_pipe(family="z-image"), {"width": 64, "height": height, "prompt": "a red truck on grass, " * 8}
    text, image = (
        record_input_shapes(layers[0].feed_forward)
        for layers in (pipe.transformer.context_refiner, pipe.transformer.noise_refiner)
    )
    actual = generate(pipe, layout=three_object_layout, adapter_scale=0, **options)
    assert len(text) == 1 and [shape[0] for shape in image] == [rows] * 3
    assert_images_equal(actual, generate_stock(pipe, **options))


def test_layouts_padded_to_share_shapes_give_the_same_images(
    make_pipe, family, generate, assert_images_equal, monkeypatch
):
    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    objects = [("a red truck", [0, 0, 0.2, 0.2]), ("a blue boat on snow", [0.3, 0.3, 0.6, 0.6])]
    layouts = [Layout.parse({"objects": [{"caption": text, "box": box, "azimuth": 30}]}) for text, box in objects]
    options = {"width": 128, "height": 128, "max_sequence_length": 48, "guide_strength": 1}
    unpadded = [generate(pipe, layout=layout, **options) for layout in layouts]
    monkeypatch.setattr(config, "choose_padding", lambda *_: PaddingMultiples(8, 64))
    attention = pipe.backbone.denoiser.list_injection_points(pipe.transformer)[2].attentions[0]
    shapes = record_input_shapes(
        getattr(attention, {"sd3": "add_k_proj", "flux2": "to_out", "z-image": "to_q"}[family])
    )
    for layout, expected in zip(layouts, unpadded, strict=True):
        assert_images_equal(generate(pipe, layout=layout, **options), expected)
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]
    assert len(set(shapes)) == (2 if family == "flux2" else 1)  # klein runs one pass per CFG branch

"""Control with no adapter: regional attention and the guide image, on each family's real classes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import StableDiffusion3Img2ImgPipeline, ZImageImg2ImgPipeline

from poseadapter import Layout, PoseAdapterError, PoseAdapterPipeline
from poseadapter.backbones.patching import patch_attributes
from poseadapter.backbones.text_encoding import TextOptions
from poseadapter.evaluation.rendered import ToyJudge, find_toy_in_box
from poseadapter.layout.geometry import subtract_angles
from poseadapter.model.regions import assign_token_groups
from poseadapter.pipeline.autoencoding import ImageCodec
from poseadapter.rendering.guide import render_guide

LEFT, RIGHT = [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]


@pytest.fixture
def pipe(make_pipe, family):
    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    pipe.register_to_config(call_defaults={"resolution": 64, "max_sequence_length": 48, "guide_strength": 0.5})
    return pipe


def make_two_object_layout(left, right="a blue dog", mesh=None, **fields):
    objects = [{"caption": left, "box": LEFT, "mesh": mesh, **fields}, {"caption": right, "box": RIGHT, **fields}]
    return Layout.parse({"objects": objects, "background": "on sand"})


def capture_image_tokens(pipe, block, run, layout):
    """Return the (4, 4, D) image tokens that `block` outputs for the last batch row in the first step."""
    outputs = []
    with block.register_forward_hook(lambda *call: outputs.append(call[-1])):
        run(pipe, layout=layout, num_inference_steps=1, guide_strength=0)
    tokens = outputs[-1][-1] if isinstance(outputs[-1], tuple) else outputs[-1]
    return tokens[-1, :16].view(4, 4, -1)


def test_caption_affects_only_the_tokens_in_its_box(pipe, generate):
    # Z-Image's text has been through its refiner by then, so a leak there would show too.
    first = pipe.backbone.denoiser.list_injection_points(pipe.transformer)[0].block
    a, b = (
        capture_image_tokens(pipe, first, generate, make_two_object_layout(caption))
        for caption in ("a red truck", "a cyan duck")
    )
    expected = torch.zeros(4, 4, dtype=torch.bool)
    expected[:2, :2] = True
    assert torch.equal((a - b).abs().amax(-1) > 1e-5, expected)


@pytest.mark.parametrize("family", ["z-image"])
def test_captions_are_isolated_in_the_text_refiner(pipe, generate):
    outputs = []
    pipe.transformer.context_refiner[-1].register_forward_hook(lambda *call: outputs.append(call[-1][-1]))
    for caption in "a red truck", "a cyan duck":
        generate(pipe, layout=make_two_object_layout(caption), num_inference_steps=1)
    background_length, caption_length = (
        pipe.backbone.text.encode_texts(pipe, [text], 48).row_lengths[0] for text in ("on sand", "a red truck")
    )
    changed = ((outputs[0] - outputs[1]).abs().amax(-1) > 1e-5).nonzero()[:, 0]
    assert changed.tolist() == list(range(background_length, background_length + caption_length))


def test_unconditional_rows_match_the_stock_model(pipe, family, generate, generate_stock, assert_images_equal):
    """Guidance is linear, so two scales give the unconditional velocity: u = c - (v - c) / (g - 1)."""
    shift = -1 if family == "z-image" else 0

    def compute_unconditional(call, **options):
        at_scale_1, at_scale_3 = (
            call(pipe, num_inference_steps=1, guidance_scale=g + shift, **options) for g in (1, 3)
        )
        return at_scale_1 - (at_scale_3 - at_scale_1) / 2

    assert_images_equal(
        compute_unconditional(generate, layout=make_two_object_layout("a red truck"), guide_strength=0),
        compute_unconditional(generate_stock, prompt="a dog"),
    )


def test_a_batch_matches_single_calls(pipe, three_object_layout, generate, assert_images_equal):
    layouts = [make_two_object_layout("a red truck", azimuth=30), three_object_layout, Layout(prompt="a boat")]
    singles = [generate(pipe, [seed], layout=layout) for seed, layout in enumerate(layouts)]
    assert_images_equal(generate(pipe, range(3), layout=layouts), torch.cat(singles))


@pytest.mark.parametrize("family", ["flux2"])
@pytest.mark.parametrize("options", [{}, {"layout_guidance_scale": 2.0}])
def test_separate_cfg_passes_match_batched_and_only_one_is_masked(
    pipe, three_object_layout, generate, assert_images_equal, options
):
    options = options | {
        "layout": [make_two_object_layout("a red truck", azimuth=30), three_object_layout],
        "guide_strength": 0,
    }
    with patch_attributes([(pipe.backbone.recipe, "batches_branches", True)]):
        batched = generate(pipe, range(2), **options)
    assert_images_equal(generate(pipe, range(2), **options), batched)
    masks, attention = [], pipe.backbone.denoiser.list_injection_points(pipe.transformer)[0].attentions[0]
    attention.register_forward_pre_hook(lambda *call: masks.append(call[2]["layout"].mask), with_kwargs=True)
    generate(pipe, range(2), num_inference_steps=1, **options)
    assert masks.pop() is not None and set(masks) == {None}


@pytest.mark.parametrize("family", ["sd3"])
@pytest.mark.parametrize("longest", ["a big red truck!!!", "a red truck " * 30])
@torch.no_grad()
def test_caption_tokens_match_the_stock_encoding(pipe, assert_images_equal, longest):
    captions = ["a dog", longest]
    stock = pipe.encode_prompt(captions, None, None, do_classifier_free_guidance=False, max_sequence_length=48)[0]
    for caption, padded, actual in zip(
        captions, stock, pipe.backbone.text.encode_regions(pipe, captions, TextOptions(48)), strict=True
    ):
        clip, t5 = (len(tokenizer(caption).input_ids) + 1 for tokenizer in (pipe.tokenizer, pipe.tokenizer_3))
        assert_images_equal(actual.tokens[0], torch.cat([padded[:77][:clip], padded[77:][:t5]]))
        assert actual.repeats.sum() == 77 + 48


def test_zero_adapter_scale_matches_the_stock_model(pipe, generate, generate_stock, assert_images_equal):
    layout = make_two_object_layout("a red truck", mesh="truck", azimuth=30)
    baseline = generate_stock(pipe, prompt=layout.full_prompt)
    assert_images_equal(generate(pipe, layout=layout, adapter_scale=0), baseline)
    assert_images_equal(generate(pipe, layout=layout, regions=False, guide_strength=0), baseline)
    for options in {"regions": False}, {"guide_strength": 0}:
        assert (generate(pipe, layout=layout, **options) - baseline).abs().max() > 0.01
    with pytest.raises(PoseAdapterError, match="guide strength"):
        generate(pipe, layout=layout, adapter_scale=0.5)


@pytest.mark.parametrize(
    ("family", "img2img"), [("sd3", StableDiffusion3Img2ImgPipeline), ("z-image", ZImageImg2ImgPipeline)]
)
@torch.no_grad()
def test_full_canvas_guide_matches_stock_img2img(pipe, img2img, make_stock_pipe, generate, assert_images_equal):
    layout = make_two_object_layout("a red truck", mesh="truck", azimuth=30)
    options = {"num_inference_steps": 8, "max_sequence_length": 48, "width": 64, "height": 64}
    # Given latents, the stock pipeline does not sample the VAE, so both take the same noise from the generator.
    guide_latents = ImageCodec.from_pipeline(pipe).encode_images([render_guide(layout, 64).image])
    stock_pipe = make_stock_pipe(pipe, img2img)
    stock_pipe.image_processor.preprocess = lambda image, **_: image
    expected = generate(stock_pipe, prompt=layout.full_prompt, image=guide_latents, strength=0.625, **options)
    assert_images_equal(
        generate(pipe, layout=layout, regions=False, guide_area="canvas", guide_strength=0.375, **options), expected
    )


@pytest.mark.parametrize("family", ["sd3", "z-image"])
def test_automatic_proxy_constrains_latents_only_with_an_explicit_guide_strength(pipe, generate):
    layout = {"objects": [{"caption": "a red car", "box": [0.1, 0.4, 0.9, 0.68], "azimuth": 90}]}
    assert pipe.describe_control(layout) == "regional attention"
    assert '"a red car" is given only in words' in pipe.control_notes(layout)[0]
    assert torch.equal(generate(pipe, layout=layout), generate(pipe, layout=layout, guide_strength=0))
    assert pipe.describe_control(layout, guide_strength=0.5) == "regional attention and a guide image"
    assert (generate(pipe, layout=layout, guide_strength=0.5) - generate(pipe, layout=layout)).abs().max() > 0.01


@pytest.mark.parametrize("family", ["sd3", "z-image"])
def test_guide_affects_only_latents_near_its_proxies(pipe, generate):
    layout = make_two_object_layout("a red truck", "a blue glimmer", mesh="truck", azimuth=30)
    options = {"layout": layout, "num_inference_steps": 1, "regions": False}
    changed = (generate(pipe, **options, guide_strength=1) - generate(pipe, **options, guide_strength=0)).abs().amax(
        (0, 1)
    ) > 1e-5
    covered = torch.from_numpy(render_guide(layout, 64).coverage).view(8, 8, 8, 8).sum((1, 3)) > 0
    near = torch.zeros(8, 8, dtype=torch.bool)
    near[:5, :5], near[4:, 4:] = True, False  # the truck's box and a margin, but none of the other object's box
    assert covered[:4, :4].any() and not (covered & ~near).any() and torch.equal(changed, near)


@pytest.mark.parametrize("family", ["sd3"])
def test_direction_is_appended_to_the_caption_without_a_proxy(pipe, generate, assert_images_equal, caplog):
    layout = make_two_object_layout("a red truck", "a blue glimmer", mesh="truck", azimuth=90)
    with_direction = layout.objects[1].replace(caption="a blue glimmer, in side view, facing left", azimuth=None)
    assert_images_equal(
        generate(pipe, layout=layout),
        generate(pipe, layout=layout.replace(objects=[layout.objects[0], with_direction])),
    )
    generate(pipe, layout=layout)
    assert [message for message in caplog.messages if "weak" in message] == pipe.control_notes(layout)
    assert '"a blue glimmer"' in caplog.text and "truck" not in caplog.text


def test_with_an_adapter_only_a_named_mesh_is_guided(tiny_pipe, single_object_layout, generate):
    with_mesh = single_object_layout.replace(objects=[single_object_layout.objects[0].replace(mesh="bus")])
    assert tiny_pipe.describe_control(single_object_layout) == "the adapter"
    assert tiny_pipe.describe_control(with_mesh) == "the adapter and a guide image"
    assert (generate(tiny_pipe, layout=with_mesh) - generate(tiny_pipe, layout=single_object_layout)).abs().max() > 0.01
    assert (
        "depth"
        in tiny_pipe.control_notes(
            single_object_layout.replace(objects=[single_object_layout.objects[0].replace(depth=1)])
        )[0]
    )


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([{"box": [0, 0, 0.75, 1]}, {"box": [0.25, 0, 1, 0.9]}], [1, 1, 1, 2]),  # the box that ends lower is nearer
        ([{"box": [0, 0, 0.75, 1], "depth": 2}, {"box": [0.25, 0, 1, 0.9], "depth": 1}], [1, 2, 2, 2]),
        ([{"box": [0, 0, 0.55, 1]}, {"box": [0.5, 0, 0.75, 0.9]}], [1, 1, 2, 0]),  # a marginal overlap does not count
        ([{"box": [0, 0, 1, 1]}, {"box": [0.25, 0.1, 0.5, 0.3]}], [1, 2, 1, 1]),  # a hat within a person's box
        ([{}], [0, 0, 0, 0]),
    ],
)
def test_overlapping_tokens_are_assigned_to_the_nearer_object(objects, expected):
    layout = Layout.parse({"objects": [{"caption": "a"} | item for item in objects]})
    assert assign_token_groups(layout, (1, 4)).tolist() == expected


def test_guide_orients_an_object_and_preserves_one_without_a_proxy():
    pipe = PoseAdapterPipeline.from_pretrained(Path(__file__).parents[2] / "benchmarks/testbed", dtype=torch.float32)
    truck = {"caption": "a red truck", "box": [0.02, 0.05, 0.56, 0.45], "polar": 15}
    other = {"caption": "a blue dog", "box": [0.5, 0.55, 0.95, 0.97], "mesh": "none"}
    azimuths = 60, 150, 290
    layouts = [Layout(objects=[truck | {"azimuth": azimuth}, other], background="on sand") for azimuth in azimuths]
    for image, azimuth in zip(pipe(layout=layouts, generator=torch.manual_seed(0)).images, azimuths, strict=True):
        toy = find_toy_in_box(ToyJudge().toys(image), truck["box"], min_iou=0.75)
        assert toy.caption == "a red truck" and abs(subtract_angles(toy.angles[0], azimuth)) <= 22.5
        red, _, blue = np.asarray(image, int)[71:124, 64:122].transpose(2, 0, 1)
        assert (blue > red + 80).mean() > 0.1


def test_callback_that_copies_the_prompt_keeps_the_background_text(make_pipe, family, three_object_layout, generate):
    def copy_prompt(pipeline, index, timestep, tensors):
        embeds = tensors["prompt_embeds"]
        return {"prompt_embeds": [row.clone() for row in embeds] if isinstance(embeds, list) else embeds.clone()}

    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    options = {"layout": three_object_layout, "width": 64, "height": 64, "guide_strength": 0, "max_sequence_length": 48}
    callback = {"callback_on_step_end": copy_prompt, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    torch.testing.assert_close(generate(pipe, **options, **callback), generate(pipe, **options))

"""klein's reference images: the clay render, `--guide` and the objects' photos."""

import numpy as np
import pytest
import torch
from diffusers import StableDiffusion3Img2ImgPipeline, ZImageImg2ImgPipeline
from PIL import Image

from poseadapter import Layout, PoseAdapterError, PoseAdapterPipeline
from poseadapter.pipeline.autoencoding import ImageCodec
from poseadapter.rendering.guide import render_clay

LION = {"caption": "a lion", "box": [0, 0, 0.5, 0.5], "azimuth": 90}
MUG = {"caption": "a mug", "box": [0.5, 0.5, 1, 1], "azimuth": 0}
CLAY_INSTRUCTION = (
    "Image {} is a clay blockout. Keep its camera, and the pose, position and size of every object, and turn the clay "
    "into the real scene."
)
SIZE = {"width": 64, "height": 64, "max_sequence_length": 256}


def make_photo(seed, size=(64, 80)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


@pytest.fixture
def pipe(make_pipe):
    pipe = make_pipe(family="flux2")
    pipe.unload_pose_adapter()
    return pipe


@pytest.fixture
def make_layout(tmp_path):
    """Builds a layout of a lion and a mug, each with the photo of a seed, or with none."""

    def build(*seeds):
        objects = []
        for item, seed in zip((LION, MUG), seeds, strict=True):
            if seed is not None:
                make_photo(seed).save(path := tmp_path / f"photo{seed}.png")
            objects.append(item if seed is None else item | {"image": str(path)})
        return Layout.parse({"objects": objects, "background": "on sand"})

    return build


def test_clay_render_is_the_stock_pipelines_reference_at_every_step(
    pipe, make_layout, generate, generate_stock, assert_images_equal
):
    layout = make_layout(None, None)
    prompt = f"{CLAY_INSTRUCTION.format(1)} a lion, a mug, on sand"
    expected = generate_stock(pipe, prompt=prompt, image=render_clay(layout, (64, 64)), **SIZE)
    assert_images_equal(generate(pipe, layout=layout, regions=False, **SIZE), expected)
    token_counts = []
    pipe.transformer.x_embedder.register_forward_pre_hook(lambda _, args: token_counts.append(args[0].shape[1]))
    generate(pipe, layout=layout, num_inference_steps=4, guide_strength=0.5, **SIZE)
    assert token_counts == [32] * 4 + [16] * 4


@pytest.mark.parametrize("guide_strength", [None, 0])
def test_image_numbers_follow_the_order_of_the_references(
    pipe, make_layout, generate, generate_stock, assert_images_equal, guide_strength
):
    layout, user_image = make_layout(1, 2), make_photo(0, (96, 64))
    images = [user_image, render_clay(layout, (64, 64)), make_photo(1), make_photo(2)]
    instruction = f"{CLAY_INSTRUCTION.format(2)} Image 3 shows a lion. Image 4 shows a mug."
    if guide_strength == 0:
        images, instruction = [user_image, *images[2:]], "Image 2 shows a lion. Image 3 shows a mug."
    expected = generate_stock(pipe, prompt=f"{instruction} a lion, a mug, on sand", image=images, **SIZE)
    actual = generate(pipe, layout=layout, image=user_image, regions=False, guide_strength=guide_strength, **SIZE)
    assert_images_equal(actual, expected)


def capture_changed_tokens(pipe, generate, calls):
    """Return the (4, 4) mask of image tokens that differ between two `calls` after the first block."""
    outputs = []
    with pipe.transformer.transformer_blocks[0].register_forward_hook(
        lambda *call: outputs.append(call[-1][1][0, :16])
    ):
        for options in calls:
            generate(pipe, num_inference_steps=1, guidance_scale=1, **SIZE | options)
    return ((outputs[0] - outputs[1]).abs().amax(-1) > 1e-5).view(4, 4)


def test_photo_changes_its_own_box_and_no_other(pipe, make_layout, generate):
    changed = capture_changed_tokens(pipe, generate, [{"layout": make_layout(1, seed)} for seed in (2, 3)])
    expected = torch.zeros(4, 4, dtype=torch.bool)
    expected[2:, 2:] = True
    assert torch.equal(changed, expected)


def test_every_box_attends_to_the_guide_and_the_instruction(pipe, make_layout, generate, monkeypatch):
    layout = make_layout(None, None)
    guides = ({"layout": layout, "guide_image": make_photo(seed)} for seed in (1, 2))
    assert capture_changed_tokens(pipe, generate, guides).all()

    def iter_calls():
        for instruction in "Keep its camera", "Keep its canvas":
            monkeypatch.setattr("poseadapter.pipeline.instructions._PRESERVE", instruction)
            yield {"layout": layout}

    assert capture_changed_tokens(pipe, generate, iter_calls()).all()


def test_batch_with_different_references_matches_single_calls(pipe, make_layout, generate, assert_images_equal):
    layouts = [make_layout(1, 2), make_layout(None, 3), Layout(prompt="a boat")]
    singles = [generate(pipe, [seed], layout=layout, **SIZE) for seed, layout in enumerate(layouts)]
    assert_images_equal(generate(pipe, range(3), layout=layouts, **SIZE), torch.cat(singles))


@pytest.mark.parametrize("family", ["sd3", "z-image"])
def test_other_families_reject_a_photo_before_loading_weights(
    family, make_pipe, make_layout, generate, miniature, cli, tmp_path, monkeypatch
):
    layout, model = make_layout(None, 1), miniature(family)
    with pytest.raises(PoseAdapterError, match=r'"a mug" requires FLUX\.2 klein'):
        generate(make_pipe(family=family), layout=layout)
    monkeypatch.setattr(PoseAdapterPipeline, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    layout.save(tmp_path / "scene.json")
    result = cli("sample", tmp_path / "scene.json", "--model", model, "--out", tmp_path)
    assert result.exit_code != 0 and "FLUX.2 klein" in result.stderr


def test_photo_that_is_too_small_is_named(pipe, tmp_path, generate):
    make_photo(0, (20, 20)).save(tmp_path / "icon.png")
    with pytest.raises(PoseAdapterError, match=r"icon\.png: .*small"):
        generate(pipe, layout={"objects": [MUG | {"image": str(tmp_path / "icon.png")}]}, **SIZE)


def test_guide_image_is_resized_to_a_reference_on_klein(pipe, generate, generate_stock, assert_images_equal):
    guide = make_photo(0, (200, 150))
    prompt = (
        "Image 1 is a draft of the scene. Keep its camera, and the pose, position and size of every object, and render "
        "the finished scene. a lion"
    )
    expected = generate_stock(pipe, prompt=prompt, image=guide.resize((64, 64), Image.Resampling.LANCZOS), **SIZE)
    assert_images_equal(generate(pipe, layout={"objects": [LION]}, guide_image=guide, regions=False, **SIZE), expected)


@pytest.mark.parametrize(
    ("family", "img2img"), [("sd3", StableDiffusion3Img2ImgPipeline), ("z-image", ZImageImg2ImgPipeline)]
)
@torch.no_grad()
def test_guide_image_is_stock_img2img_elsewhere(
    make_pipe, family, img2img, make_stock_pipe, generate, assert_images_equal
):
    pipe, guide, options = make_pipe(family=family), make_photo(0, (64, 64)), SIZE | {"num_inference_steps": 5}
    pipe.unload_pose_adapter()
    # With latents as its image, the stock pipeline does not sample the VAE, so both draw the same noise.
    stock = make_stock_pipe(pipe, img2img)
    stock.image_processor.preprocess = lambda image, **_: image
    expected = generate(stock, prompt="a lion", image=ImageCodec.from_pipeline(pipe).encode_images([guide]), **options)
    assert_images_equal(
        generate(pipe, layout={"objects": [LION]}, guide_image=guide, regions=False, **options), expected
    )

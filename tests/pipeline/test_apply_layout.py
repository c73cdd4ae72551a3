"""`apply_layout` on stock diffusers pipelines, and in a custom denoising loop."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import JointAttnProcessor2_0
from PIL import Image

from poseadapter import Layout, PoseAdapterError, apply_layout
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.bench.models import build_random_controlnet
from poseadapter.data.synthetic import render
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.layout.geometry import subtract_angles

SIZE = {"width": 64, "height": 64, "max_sequence_length": 48}
PHOTO = Image.effect_noise((64, 64), 60).convert("RGB")
MASK = Image.new("L", (64, 64), 255)


@pytest.fixture
def pipe(make_pipe, family):
    return make_pipe(family=family, adapter={"max_sequence_length": 48})


@pytest.mark.parametrize("trained", [True, False])
def test_stock_pipeline_matches_pose_adapter_pipeline(
    pipe, make_stock_pipe, three_object_layout, generate, assert_images_equal, trained
):
    stock_pipe, adapter = make_stock_pipe(pipe), pipe.pose_adapter if trained else None
    options = {"prompt": "a dog", "seeds": [0, 1], "num_images_per_prompt": 2, **SIZE}
    if pipe.backbone.name == "sd3":
        options |= {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0}
    before, pipeline_class = generate(stock_pipe, **options), type(stock_pipe)
    if not trained:
        pipe.unload_pose_adapter()
    expected = generate(pipe, layout=three_object_layout, guide_strength=0, **options)
    with apply_layout(stock_pipe, three_object_layout, adapter=adapter):
        for _ in range(2):
            assert_images_equal(generate(stock_pipe, **options), expected)
    assert (expected - before).abs().max() > 0.01
    assert torch.equal(generate(stock_pipe, **options), before) and type(stock_pipe) is pipeline_class


def build_z_image_controlnet(pipe):
    names = "dim", "n_refiner_layers", "n_heads", "n_kv_heads"
    layer_config = {"control_layers_places": [0], "control_refiner_layers_places": [], "control_in_dim": 16}
    controlnet = diffusers.ZImageControlNetModel(
        **{name: pipe.transformer.config[name] for name in names}, **layer_config
    )
    return {"controlnet": init_random_weights(controlnet, torch.float32)}


@pytest.mark.parametrize(
    ("family", "class_name", "build_components", "inputs"),
    [
        ("sd3", "StableDiffusion3Img2ImgPipeline", None, {"image": PHOTO, "strength": 0.7}),
        ("sd3", "StableDiffusion3InpaintPipeline", None, {"image": PHOTO, "mask_image": MASK, "strength": 0.7}),
        (
            "sd3",
            "StableDiffusion3ControlNetPipeline",
            lambda pipe: {"controlnet": build_random_controlnet(pipe.transformer)},
            {"control_image": PHOTO},
        ),
        ("flux2", "Flux2KleinPipeline", None, {"image": PHOTO}),
        ("flux2", "Flux2KleinInpaintPipeline", None, {"image": PHOTO, "mask_image": MASK}),
        ("z-image", "ZImageImg2ImgPipeline", None, {"image": PHOTO, "strength": 0.7}),
        ("z-image", "ZImageInpaintPipeline", None, {"image": PHOTO, "mask_image": MASK}),
        ("z-image", "ZImageControlNetPipeline", build_z_image_controlnet, {"control_image": PHOTO}),
    ],
)
@pytest.mark.parametrize("trained", [True, False])
def test_only_the_conditional_branch_of_each_pipeline_changes(
    pipe, make_stock_pipe, single_object_layout, generate, class_name, build_components, inputs, trained
):
    stock_pipe = make_stock_pipe(
        pipe, getattr(diffusers, class_name), **(build_components(pipe) if build_components else {})
    )

    def run_first_step():
        rows = []
        torch.manual_seed(0)  # the ControlNet pipeline samples its VAE without the generator
        with pipe.transformer.register_forward_hook(lambda *call: rows.extend(call[-1][0])):
            generate(stock_pipe, prompt="a red truck", **SIZE, **inputs)
        return rows[:2]

    before = run_first_step()
    with apply_layout(stock_pipe, single_object_layout, adapter=pipe.pose_adapter if trained else None):
        changed = [bool((a - b).abs().max() > 1e-3) for a, b in zip(before, run_first_step(), strict=True)]
    assert changed == ([False, True] if pipe.backbone.name == "sd3" else [True, False])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@torch.no_grad()
def test_custom_loop_conditions_the_rows_of_prompt_embeds(
    tiny_pipe, make_stock_pipe, single_object_layout, generate, assert_images_equal, order
):
    pipe, noise = make_stock_pipe(tiny_pipe), torch.randn(1, 16, 8, 8)
    text, empty, pooled, empty_pooled = pipe.encode_prompt(
        single_object_layout.full_prompt, None, None, max_sequence_length=16
    )
    inputs = noise.repeat(2, 1, 1, 1), torch.cat([text, empty])[order], torch.cat([pooled, empty_pooled])[order]
    with apply_layout(pipe, single_object_layout, adapter=tiny_pipe.pose_adapter, prompt_embeds=text):
        c, u = pipe.transformer(*inputs, torch.full((2,), 1000.0)).sample[order]
    assert_images_equal(
        noise - (u + 3 * (c - u)),
        generate(tiny_pipe, layout=single_object_layout, latents=noise, num_inference_steps=1),
    )
    with pytest.raises(PoseAdapterError, match="prompt_embeds"), apply_layout(pipe, single_object_layout):
        pipe.transformer(*inputs, torch.full((2,), 1000.0))
    with (
        pytest.raises(PoseAdapterError, match="no effect"),
        apply_layout(pipe, single_object_layout, prompt_embeds=text + 1),
    ):
        pipe.transformer(*inputs, torch.full((2,), 1000.0))


def test_custom_attention_processor_is_called(pipe, family, single_object_layout, generate, assert_images_equal):
    expected, calls = [generate(pipe, layout=single_object_layout, regions=regions) for regions in (False, True)], []
    for point in pipe.backbone.denoiser.list_injection_points(pipe.transformer)[:3]:
        processor_class = type(point.attentions[0].processor)

        def count_call(*args, processor_class=processor_class, **kwargs):
            calls.append(processor_class)
            return processor_class.__call__(*args, **kwargs)

        # diffusers passes only the arguments that the signature names.
        count_call.__wrapped__ = processor_class.__call__
        point.attentions[0].set_processor(type("Counting", (processor_class,), {"__call__": count_call})())
    assert_images_equal(generate(pipe, layout=single_object_layout), expected[0])
    assert len(calls) == 3 * 3 * (2 if family == "flux2" else 1)  # klein gives each branch its own pass
    if JointAttnProcessor2_0 in calls:
        with pytest.raises(PoseAdapterError, match=r"Counting.*ignores"):
            generate(pipe, layout=single_object_layout, regions=True)
    else:
        assert_images_equal(generate(pipe, layout=single_object_layout, regions=True), expected[1])


def test_empty_prompt_equal_to_the_negative_prompt_is_rejected(
    tiny_pipe, make_stock_pipe, single_object_layout, generate
):
    with (
        pytest.raises(PoseAdapterError, match="full_prompt"),
        apply_layout(stock_pipe := make_stock_pipe(tiny_pipe), single_object_layout),
    ):
        generate(stock_pipe, prompt="", **SIZE)


@pytest.mark.parametrize("class_name", ["StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline"])
def test_stock_pipelines_rotate_an_object_on_the_demo(demo_pipe, make_stock_pipe, class_name, monkeypatch):
    if (
        "Inpaint" in class_name
    ):  # it rejects any number of latent channels but 16 by the config alone, and the demo has 24
        config = demo_pipe.transformer.config
        monkeypatch.setattr(demo_pipe.transformer, "_internal_dict", type(config)({**config, "in_channels": 16}))
    stock_pipe, errors = make_stock_pipe(demo_pipe, getattr(diffusers, class_name)), []
    mask = {"mask_image": Image.new("L", (128, 128))} if "Inpaint" in class_name else {}
    for image in mask.values():
        image.paste(255, (16, 24, 112, 112))
    for seed, (caption, azimuth) in enumerate([("a red truck", 250), ("a blue dog", 200), ("a yellow duck", 290)]):
        item = {"caption": caption, "box": [0.2, 0.25, 0.8, 0.8], "polar": 15}
        before, after = (Layout(objects=[item | {"azimuth": a}], background="on sand") for a in (70, azimuth))
        options = {"num_inference_steps": 10, "guidance_scale": 1.5, "max_sequence_length": 0, "strength": 0.9}
        with apply_layout(stock_pipe, after, adapter=demo_pipe.pose_adapter):
            generator = torch.Generator().manual_seed(seed)
            image = stock_pipe(prompt=after.full_prompt, image=render(before), generator=generator, **options, **mask)
        errors.append(abs(subtract_angles(ToyJudge().toys(image.images[0])[0].angles[0], azimuth)))
    assert max(errors) < 22.5


def test_empty_list_of_layouts_is_rejected(tiny_pipe, make_stock_pipe):
    with pytest.raises(PoseAdapterError, match="got 0 layouts"), apply_layout(make_stock_pipe(tiny_pipe), []):
        pass

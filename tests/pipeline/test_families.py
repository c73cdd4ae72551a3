"""Each family's real classes, compared with the stock diffusers pipelines."""

import pytest
import torch
from accelerate import cpu_offload
from diffusers import StableDiffusion3Pipeline
from peft import LoraConfig
from PIL import Image

from poseadapter import PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline
from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.families import load_training_support, predict_velocity
from poseadapter.model import LayoutBatch

UNGUIDED = {"sd3": 1.0, "flux2": 1.0, "z-image": 0.0}


@pytest.fixture
def pipe(make_pipe, family):
    return make_pipe(family=family)


@pytest.mark.parametrize("guided", [True, False])
def test_untrained_adapter_matches_the_stock_pipeline(
    pipe, family, single_object_layout, three_object_layout, generate, generate_stock, assert_images_equal, guided
):
    options = {"guidance_scale": 3.0 if guided else UNGUIDED[family], "seeds": range(4), "num_images_per_prompt": 2}
    options |= {"width": 96, "height": 48, "max_sequence_length": 48}
    prompts = [single_object_layout.full_prompt, three_object_layout.full_prompt]
    expected = torch.cat(  # one prompt at a time, since the stock pipelines disagree on the order of copies
        [generate_stock(pipe, prompt=text, **options | {"seeds": [2 * i, 2 * i + 1]}) for i, text in enumerate(prompts)]
    )
    assert (generate(pipe, layout=[single_object_layout, three_object_layout], **options) - expected).abs().max() > 0.1
    pipe.load_pose_adapter(PoseAdapterModel.from_transformer(pipe.transformer))
    assert_images_equal(generate(pipe, layout=[single_object_layout, three_object_layout], **options), expected)
    assert isinstance(pipe, PoseAdapterPipeline) and isinstance(pipe, pipe.backbone.pipeline_class)
    assert isinstance(pipe, StableDiffusion3Pipeline) == (family == "sd3")


def test_pixels_and_callbacks_match_stock(pipe, single_object_layout, generate, generate_stock, assert_images_equal):
    def make_callback_options(recorded):
        def callback(_, step, timestep, tensors):
            recorded.append(tensors["latents"])
            embeds = tensors["prompt_embeds"]
            flipped = [-row for row in embeds] if isinstance(embeds, list) else -embeds
            return {"latents": tensors["latents"] / 2, "prompt_embeds": flipped}

        inputs = ["latents", "prompt_embeds"]
        return {"output_type": "pt", "callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": inputs}

    actual_latents, expected_latents = [], []
    assert_images_equal(
        generate(pipe, layout=single_object_layout, adapter_scale=0, **make_callback_options(actual_latents)),
        generate_stock(pipe, prompt=single_object_layout.full_prompt, **make_callback_options(expected_latents)),
    )
    assert_images_equal(actual_latents, expected_latents)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("z-image", {"cfg_normalization": 1.0, "cfg_truncation": 0.2, "negative_prompt": "a blurry dog"}),
        ("z-image", {"sigmas": [1.0, 0.4]}),
        ("flux2", {"image": Image.effect_noise((80, 64), 60).convert("RGB"), "text_encoder_out_layers": (1, 2, 3)}),
        ("sd3", {"sigmas": [1.0, 0.4], "clip_skip": 1, "negative_prompt_3": "a dog"}),
    ],
)
def test_family_specific_arguments_match_stock(
    pipe, single_object_layout, generate, generate_stock, assert_images_equal, options
):
    assert_images_equal(
        generate(pipe, layout=single_object_layout, adapter_scale=0, **options),
        generate_stock(pipe, prompt=single_object_layout.full_prompt, **options),
    )


@torch.no_grad()
def test_euler_steps_on_predicted_velocity_match_the_stock_pipeline(
    pipe, family, single_object_layout, generate_stock, assert_images_equal
):
    backbone = pipe.backbone
    x_t = torch.randn_like(backbone.latents.encode_images(pipe.vae, torch.zeros(1, 3, 64, 64)))
    expected = generate_stock(pipe, prompt="a dog", latents=x_t, guidance_scale=UNGUIDED[family])
    conditions = PassConditioning(backbone.text.encode_texts(pipe, ["a dog"], pipe.defaults["max_sequence_length"]))
    for sigma, next_sigma in zip(pipe.scheduler.sigmas, pipe.scheduler.sigmas[1:], strict=False):
        x_t = x_t + (next_sigma - sigma) * predict_velocity(pipe.transformer, x_t, sigma[None], conditions)
    assert_images_equal(backbone.latents.to_output_latents(pipe.vae, x_t), expected)


@torch.no_grad()
def test_latent_normalization_round_trips(pipe, assert_images_equal):
    pixels = torch.rand(1, 3, 32, 48) * 2 - 1
    latents = pipe.backbone.latents.encode_images(pipe.vae, pixels)
    assert_images_equal(
        pipe.backbone.latents.to_vae_latents(pipe.vae, latents), pipe.vae.encode(pixels).latent_dist.mode()
    )


def test_box_affects_only_its_tokens(make_pipe, family, single_object_layout, generate):
    # With the local stream in the last block alone and one step, only the tokens in the box can change.
    pipe = make_pipe(family=family, adapter={"global_stream": False})
    pipe.pose_adapter.gates.weight[:-1] = 0
    options = {"layout": single_object_layout, "width": 96, "height": 64, "num_inference_steps": 1}
    changed = (generate(pipe, **options) - generate(pipe, **options, adapter_scale=0)).abs().amax((0, 1)) > 1e-4
    expected = torch.zeros(8, 12, dtype=torch.bool)
    expected[:4, 6:] = True
    assert torch.equal(changed, expected)


def test_lora_applies_with_and_without_offloading(
    pipe, three_object_layout, generate, generate_stock, assert_images_equal
):
    baseline = generate(pipe, layout=three_object_layout)
    config = LoraConfig(
        r=2, init_lora_weights=False, target_modules=list(load_training_support(pipe.backbone.name).lora_targets)
    )
    pipe.transformer.add_adapter(config)
    expected = generate(pipe, layout=three_object_layout)
    assert (expected - baseline).abs().max() > 0.1
    half_scale = {pipe.backbone.recipe.attention_argument: {"scale": 0.5}}
    assert_images_equal(
        generate(pipe, layout=three_object_layout, adapter_scale=0, **half_scale),
        generate_stock(pipe, prompt=three_object_layout.full_prompt, **half_scale),
    )
    regional = generate(pipe, layout=three_object_layout, regions=True, guide_strength=0.4)
    for model in pipe.components.values():
        if isinstance(model, torch.nn.Module):
            cpu_offload(model, torch.device("cpu"))
    assert_images_equal(generate(pipe, layout=three_object_layout), expected)
    assert_images_equal(generate(pipe, layout=three_object_layout, regions=True, guide_strength=0.4), regional)


def test_blocks_compile_without_graph_breaks_and_share_graphs(
    pipe, family, single_object_layout, three_object_layout, generate, assert_images_equal
):
    expected, graphs = (
        [generate(pipe, layout=layout, prompt="a dog") for layout in (single_object_layout, three_object_layout)],
        [],
    )
    torch.compiler.reset()
    pipe.enable_compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for layout, latents in zip((single_object_layout, three_object_layout), expected, strict=True):
        assert_images_equal(generate(pipe, layout=layout, prompt="a dog"), latents)
    # One for each block type. klein runs its two types both with the layout and without.
    assert len(graphs) == {"sd3": 3, "flux2": 4, "z-image": 1}[family]


def test_gradient_checkpointing_preserves_adapter_gradients(pipe, three_object_layout):
    backbone, adapter = pipe.backbone, pipe.pose_adapter.requires_grad_()
    with torch.no_grad():
        x_t, text = (
            backbone.latents.encode_images(pipe.vae, torch.randn(1, 3, 64, 64)),
            backbone.text.encode_texts(pipe, ["a"], 16),
        )
    captions = {item.caption: pipe.encode_captions([item.caption])[0] for item in three_object_layout.objects}
    batch = LayoutBatch.from_layouts([three_object_layout], captions, adapter.config.caption_width)

    def compute_gradients():
        velocity = predict_velocity(
            pipe.transformer, x_t, torch.tensor([0.7]), PassConditioning(text, adapter(batch, (4, 4)))
        )
        return torch.autograd.grad(velocity.square().mean(), [*adapter.projections.parameters()])

    baseline = compute_gradients()
    pipe.transformer.enable_gradient_checkpointing()
    assert all(a.any() and torch.equal(a, b) for a, b in zip(baseline, compute_gradients(), strict=True))


def test_saved_pipeline_reloads_as_the_same_family(pipe, three_object_layout, generate, assert_images_equal, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert_images_equal(
        generate(PoseAdapterPipeline.from_pretrained(tmp_path), layout=three_object_layout),
        generate(pipe, layout=three_object_layout),
    )


def test_distilled_model_has_distilled_defaults(make_pipe, make_stock_pipe, single_object_layout):
    klein = PoseAdapterPipeline.from_pipe(make_stock_pipe(make_pipe(family="flux2"), is_distilled=True))
    assert (klein.defaults["num_inference_steps"], klein.defaults["guidance_scale"]) == (4, 1)
    z_image = PoseAdapterPipeline.from_pipe(make_stock_pipe(make_pipe(family="z-image")))
    with pytest.raises(PoseAdapterError, match="--distilled"):
        z_image(layout=single_object_layout)
    for name, expected in ("Tongyi-MAI/Z-Image-Turbo", (8, 0)), ("Tongyi-MAI/Z-Image", (50, 4)):
        z_image.transformer.register_to_config(_name_or_path=name)
        assert (z_image.defaults["num_inference_steps"], z_image.defaults["guidance_scale"]) == expected

import logging

import pytest
import torch

from poseadapter import Layout, LayoutError, PoseAdapterError, PoseAdapterModel
from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.families import predict_velocity
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.model import LayoutBatch


@pytest.fixture
def diffusers_log(caplog):
    """`caplog`, attached to the diffusers and transformers loggers, which do not propagate to the root logger."""
    loggers = [logging.getLogger(name) for name in ("diffusers", "transformers")]
    for logger in loggers:
        logger.addHandler(caplog.handler)
    yield caplog
    for logger in loggers:
        logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("dual", [(), (0, 1)])
@pytest.mark.parametrize("qk_norm", [None, "rms_norm"])
@pytest.mark.parametrize("t5", [True, False])
def test_inactive_adapter_matches_stock_diffusers(
    make_pipe, three_object_layout, generate, generate_stock, assert_images_equal, diffusers_log, dual, qk_norm, t5
):
    pipe = make_pipe(t5=t5, dual_attention_layers=dual, qk_norm=qk_norm)
    expected = generate_stock(pipe, prompt=three_object_layout.full_prompt)
    assert (generate(pipe, layout=three_object_layout) - expected).abs().max() > 0.1
    assert_images_equal(generate(pipe, layout=three_object_layout, adapter_scale=0), expected)
    assert_images_equal(generate(pipe, layout={"prompt": three_object_layout.full_prompt}), expected)
    prompt_options = {"prompt": three_object_layout.full_prompt, "height": 64, "width": 64, "max_sequence_length": 16}
    assert torch.equal(generate(pipe, **prompt_options), expected)
    for config in {}, {"part_grid": 4, "gate_init": 1.0}:
        pipe.load_pose_adapter(PoseAdapterModel.from_transformer(pipe.transformer, **config))
        assert_images_equal(generate(pipe, layout=three_object_layout, **prompt_options), expected)
    pipe.unload_pose_adapter()
    assert torch.equal(generate(pipe, **prompt_options), expected)
    assert all("`max_sequence_length`" in message for message in diffusers_log.messages)  # T5 truncates here
    assert_images_equal(generate(pipe, layout=three_object_layout, adapter_scale=0, **prompt_options), expected)


@pytest.mark.parametrize("t5", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"negative_prompt": "a dog"},
        {"guidance_scale": 1.0},
        {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0, "layout_guidance_scale": 5.0},
    ],
)
def test_a_batch_matches_single_calls(
    make_pipe, single_object_layout, three_object_layout, generate, assert_images_equal, t5, options
):
    pipe = make_pipe(t5=t5, adapter={"part_grid": 4})
    singles = [
        generate(pipe, [seed], layout=layout, **options)
        for seed, layout in enumerate([single_object_layout] * 3 + [three_object_layout] * 3)
    ]
    assert_images_equal(
        generate(
            pipe, range(6), layout=[single_object_layout, three_object_layout], num_images_per_prompt=3, **options
        ),
        torch.cat(singles),
    )


def test_skip_layer_guidance_matches_stock_and_is_disabled_by_default(
    tiny_pipe, single_object_layout, generate, generate_stock, assert_images_equal
):
    options = {"seeds": [0, 1], "num_images_per_prompt": 2}
    skip_options = options | {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0}
    assert_images_equal(
        generate(tiny_pipe, layout=single_object_layout, adapter_scale=0, **skip_options),
        generate_stock(tiny_pipe, prompt=single_object_layout.full_prompt, **skip_options),
    )
    assert (
        generate(tiny_pipe, layout=single_object_layout, **skip_options)
        - generate(tiny_pipe, layout=single_object_layout, **options)
    ).abs().max() > 0.1


@pytest.mark.parametrize("count", [1, 2])
def test_embeddings_match_text(
    tiny_pipe, single_object_layout, three_object_layout, generate, assert_images_equal, count
):
    names = "prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"
    embeddings = tiny_pipe.encode_prompt(
        [single_object_layout.full_prompt, three_object_layout.full_prompt], None, None, max_sequence_length=16
    )
    options = {
        "seeds": range(2 * count),
        "layout": [single_object_layout, three_object_layout],
        "num_images_per_prompt": count,
    }
    assert_images_equal(
        generate(tiny_pipe, **dict(zip(names, embeddings, strict=True)), **options), generate(tiny_pipe, **options)
    )


def test_layout_and_prompt_input_types_are_equivalent(
    tiny_pipe, single_object_layout, generate, assert_images_equal, tmp_path
):
    single_object_layout.save(tmp_path / "a.json")
    layouts = [single_object_layout, single_object_layout.to_dict(), tmp_path / "a.json", str(tmp_path / "a.json")]
    assert_images_equal(
        generate(tiny_pipe, [0] * 4, layout=layouts),
        generate(tiny_pipe, layout=single_object_layout).expand(4, -1, -1, -1),
    )
    prompts = ["a dog", "a boat"]
    expected = generate(tiny_pipe, [0, 1], layout=[single_object_layout.replace(prompt=prompt) for prompt in prompts])
    assert_images_equal(generate(tiny_pipe, [0, 1], layout=single_object_layout, prompt=prompts), expected)
    with pytest.raises(PoseAdapterError, match="3 layouts for 2 prompts"):
        generate(tiny_pipe, layout=[single_object_layout] * 3, prompt=prompts)
    with pytest.raises(LayoutError, match=r"layout\[1\]: object 1"):
        generate(tiny_pipe, layout=[single_object_layout, {"objects": [{"caption": "a", "box": [9, 9, 1, 1]}]}])


@pytest.mark.parametrize(("guidance", "weight"), [(3.0, None), (3.0, 6.0), (1.0, 2.0), (3.0, 0.0)])
@torch.no_grad()
def test_guidance_matches_its_formula(tiny_pipe, three_object_layout, generate, assert_images_equal, guidance, weight):
    pipe, noise = tiny_pipe, torch.randn(1, 16, 8, 8)
    text, empty, pooled, empty_pooled = pipe.encode_prompt(
        three_object_layout.full_prompt, None, None, max_sequence_length=16
    )
    captions = {item.caption: pipe.encode_captions([item.caption])[0] for item in three_object_layout.objects}
    t, control = (
        torch.tensor([1000.0]),
        pipe.pose_adapter(LayoutBatch.from_layouts([three_object_layout], captions, 32), (4, 4)),
    )
    u, p = pipe.transformer(noise, empty, empty_pooled, t).sample, pipe.transformer(noise, text, pooled, t).sample
    c = predict_velocity(pipe.transformer, noise, t / 1000, PassConditioning(TextEmbeddings(text, pooled), control))
    velocity = u + guidance * (p - u) + (guidance if weight is None else weight) * (c - p)
    options = {"num_inference_steps": 1, "guidance_scale": guidance, "layout_guidance_scale": weight}
    assert_images_equal(generate(pipe, layout=three_object_layout, latents=noise, **options), noise - velocity)


def test_control_interval_and_callbacks_apply_at_the_expected_steps(tiny_pipe, single_object_layout, generate):
    controlled, steps = [], []
    block = tiny_pipe.transformer.transformer_blocks[0]
    block.attn.register_forward_pre_hook(
        lambda _, args, kwargs: controlled.append(kwargs["layout"].control.has_streams), with_kwargs=True
    )

    def callback(pipe, step, timestep, tensors):
        steps.append(step)
        pipe._interrupt = step == 6
        return {"latents": tensors["latents"] * (step < 6)}

    interval = {"control_guidance_start": 0.25, "control_guidance_end": 0.5}
    latents = generate(
        tiny_pipe, layout=single_object_layout, num_inference_steps=8, callback_on_step_end=callback, **interval
    )
    assert controlled == [False, False, True, True, False, False, False]
    assert steps == list(range(7)) and not latents.any()


def test_box_affects_only_its_tokens_at_any_aspect_ratio(make_pipe, single_object_layout, generate):
    # With one block, the local stream alone and one step, only the tokens in the box can change.
    pipe = make_pipe(adapter={"global_stream": False}, num_layers=1, dual_attention_layers=())
    for width, height in (768, 512), (512, 768):
        options = {"layout": single_object_layout, "width": width, "height": height, "num_inference_steps": 1}
        changed = (generate(pipe, **options) - generate(pipe, **options, adapter_scale=0)).abs().amax((0, 1)) > 1e-5
        expected = torch.zeros(height // 8, width // 8, dtype=torch.bool)
        expected[: height // 16, width // 16 :] = True
        assert torch.equal(changed, expected)


def test_size_follows_aspect_and_is_validated_before_encoding(tiny_pipe, single_object_layout, generate):
    assert generate(tiny_pipe, layout=single_object_layout.replace(aspect=4), output_type="pil")[0].size == (128, 32)
    tiny_pipe.text_encoder.register_forward_pre_hook(lambda *_: pytest.fail("encoded before the size was checked"))
    with pytest.raises(PoseAdapterError, match="Try 80 x 64"):  # near the requested size
        generate(tiny_pipe, layout=single_object_layout, width=75, height=60)
    with pytest.raises(PoseAdapterError, match="Try 64 x 64"):  # the training resolution, if far from the request
        generate(tiny_pipe, layout=single_object_layout, width=1000, height=1000)
    with pytest.raises(PoseAdapterError, match="up to 1536"):
        generate(tiny_pipe, layout=single_object_layout.replace(width=16000))
    with pytest.raises(PoseAdapterError, match="several sizes"):
        generate(tiny_pipe, layout=[single_object_layout, single_object_layout.replace(aspect=4)])


def test_long_prompt_warns_once_and_is_not_truncated_for_t5(tiny_pipe, generate, diffusers_log):
    captions = ["a red truck on grass on sand"] * 9 + ["a blue duck on snow a magenta boat"]
    layout = Layout.parse({"objects": [{"caption": caption} for caption in captions]})
    token_ids = []
    tiny_pipe.text_encoder_3.register_forward_pre_hook(lambda _, args: token_ids.append(args[0][0]))
    generate(tiny_pipe, layout=layout, max_sequence_length=400)
    assert len(diffusers_log.records) == 1 and '"on snow a magenta boat"' in diffusers_log.text
    assert tiny_pipe.tokenizer_3.decode(token_ids[0], skip_special_tokens=True) == layout.full_prompt


def test_adapter_trained_without_t5_disables_t5(make_pipe, three_object_layout, generate, assert_images_equal):
    pipe = make_pipe(adapter={"use_t5": False})
    assert_images_equal(
        generate(pipe, layout=three_object_layout), generate(make_pipe(t5=False), layout=three_object_layout)
    )
    assert pipe.text_encoder_3 is not None


def test_captions_are_the_pooled_clip_embeddings(tiny_pipe, assert_images_equal):
    captions = ["a duck", "a red truck on grass"]
    assert_images_equal(tiny_pipe.encode_captions(captions), tiny_pipe.encode_prompt(captions, None, None)[2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_approximates_float32(make_pipe, three_object_layout, generate, dtype):
    options = {
        "layout": [three_object_layout, {"prompt": "a dog"}],
        "latents": torch.randn(2, 16, 8, 8),
        "generator": None,
    }
    expected = generate(make_pipe(), **options)
    assert (generate(make_pipe(dtype), **options) - expected).norm() / expected.norm() < 0.06


def test_last_of_64_objects_affects_the_image(tiny_pipe, generate):
    objects = [{"caption": "a dog", "box": [i / 64, 0, (i + 1) / 64, 1], "azimuth": 0} for i in range(64)]
    rotated = [*objects[:-1], objects[-1] | {"azimuth": 180}]
    a, b = (generate(tiny_pipe, layout={"prompt": "a dog", "objects": items}) for items in (objects, rotated))
    assert (a - b).abs().max() > 1e-3

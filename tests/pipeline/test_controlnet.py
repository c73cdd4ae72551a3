"""The ControlNet route, against diffusers' own ControlNet pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from diffusers import SD3ControlNetModel, StableDiffusion3ControlNetPipeline
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from poseadapter import Layout, PoseAdapterError, PoseAdapterPipeline
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.bench.models import build_random_adapter
from poseadapter.editing import edit
from poseadapter.pipeline import controlnet_loader
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.sampling import Settings, read_record

WOLF = {"caption": "a grey wolf", "box": [0, 0.25, 0.5, 1], "azimuth": 45}
EAGLE = {"caption": "an eagle", "box": [0.5, 0, 1, 0.5], "azimuth": 200, "polar": -10}
SCENE = Layout.parse({"objects": [WOLF, EAGLE], "background": "on snow"})
SIZE = {"width": 64, "height": 64, "max_sequence_length": 32}


def build_controlnet(transformer, **config):
    controlnet = SD3ControlNetModel.from_config(transformer.config, num_layers=2, **config)
    return init_random_weights(controlnet, torch.float32)


@pytest.fixture
def make_controlled_pipe(make_pipe):
    def build(t5=True, **config):
        pipe = make_pipe(t5=t5)
        pipe.unload_pose_adapter()
        pipe.register_to_config(call_defaults={"resolution": 64, "max_sequence_length": 32})
        pipe.load_controlnet(build_controlnet(pipe.transformer, **config))
        return pipe

    return build


@pytest.fixture
def pipe(make_controlled_pipe):
    return make_controlled_pipe()


@pytest.fixture
def generate_published(generate, make_stock_pipe, monkeypatch):
    """Runs the stock ControlNet pipeline on the CNOCS map of a layout, with the mode of the VAE's posterior."""
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode())

    def call(pipe, layout, **options):
        stock = make_stock_pipe(pipe, StableDiffusion3ControlNetPipeline, controlnet=pipe.controlnet)
        control_image = torch.from_numpy(render_cnocs(layout, (64, 64)).copy()).permute(2, 0, 1)[None]
        return generate(stock, prompt=layout.full_prompt, control_image=control_image, **SIZE | options)

    return call


def record_row_counts(module):
    counts = []
    module.register_forward_pre_hook(
        lambda _, args, kwargs: counts.append(len(kwargs["hidden_states"])), with_kwargs=True
    )
    return counts


@pytest.mark.parametrize("t5", [True, False])
@pytest.mark.parametrize("force_zeros", [True, False])
def test_latents_match_the_stock_pipeline(make_controlled_pipe, generate, generate_published, t5, force_zeros):
    pipe = make_controlled_pipe(t5, force_zeros_for_pooled_projection=force_zeros)
    assert pipe.vae.config.shift_factor != 0
    expected = generate_published(pipe, SCENE, num_inference_steps=7, control_guidance_end=15 / 35)
    row_counts = record_row_counts(pipe.controlnet)
    actual = generate(pipe, layout=SCENE, regions=False, num_inference_steps=7)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert row_counts == [2] * 3  # it is not evaluated after the cut-off
    assert (actual - generate(pipe, layout=SCENE, adapter_scale=0, num_inference_steps=7)).abs().max() > 0.1


def test_single_object_matches_the_stock_pipeline_by_default(pipe, generate, generate_published):
    layout = SCENE.select_objects([0])
    expected = generate_published(pipe, layout, num_inference_steps=5, control_guidance_end=0.6)
    actual = generate(pipe, layout=layout, num_inference_steps=5, controlnet_end=0.6)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_velocity_in_each_box_is_that_of_its_object_alone(pipe, generate, generate_published, assert_images_equal):
    # Without guidance, one step gives the noise minus the conditional velocity.
    options = {"num_inference_steps": 1, "guidance_scale": 1.0}
    expected = generate_published(pipe, SCENE, **options)
    scene = expected.clone()
    expected[..., 2:, :4] = generate_published(pipe, SCENE.select_objects([0]), **options)[..., 2:, :4]
    expected[..., :4, 4:] = generate_published(pipe, SCENE.select_objects([1]), **options)[..., :4, 4:]
    assert_images_equal(generate(pipe, layout=SCENE, controlnet_end=1, **options), expected)
    assert (expected - scene).abs().max() > 0.1


def test_nearer_object_owns_the_overlap(pipe, generate, generate_published, assert_images_equal):
    options = {"num_inference_steps": 1, "guidance_scale": 1.0}
    for near in 0, 1:
        objects = [WOLF | {"depth": 1 + near}, EAGLE | {"box": [0.25, 0, 1, 0.5], "depth": 2 - near}]
        layout = Layout.parse({"objects": objects})
        expected = generate_published(pipe, layout.select_objects([near]), **options)
        actual = generate(pipe, layout=layout, controlnet_end=1, **options)
        assert_images_equal(actual[..., 2:4, 2:4], expected[..., 2:4, 2:4])


def test_batch_matches_single_calls_at_any_pass_size(pipe, generate, assert_images_equal, monkeypatch):
    no_azimuth = {"objects": [{"caption": "a vase", "box": [0.2, 0.2, 0.8, 0.9]}]}
    long_prompt = SCENE.replace(prompt="a red truck on grass " * 60)
    layouts, options = [SCENE, {"prompt": "a boat"}, no_azimuth, long_prompt], {"controlnet_end": 0.7}
    pipe.register_to_config(call_defaults={"resolution": 64})
    singles = torch.cat([generate(pipe, [seed], layout=layout, **options) for seed, layout in enumerate(layouts)])
    monkeypatch.setattr("poseadapter.pipeline.controlnet._MAX_CPU_ROWS", 3)
    row_counts = record_row_counts(pipe.controlnet)
    assert_images_equal(generate(pipe, range(4), layout=layouts, **options), singles)
    assert max(row_counts) == 3 and sum(row_counts) == 2 * (2 * 4 + 4)


def test_layout_without_a_cuboid_skips_the_controlnet(pipe, generate, generate_stock, assert_images_equal, caplog):
    row_counts, layout = record_row_counts(pipe.controlnet), {"objects": [{"caption": "a wolf", "azimuth": 90}]}
    expected = generate_stock(pipe, prompt="a wolf, in side view, facing left")
    assert_images_equal(generate(pipe, layout=layout, max_sequence_length=32), expected)
    generate(pipe, layout=SCENE, adapter_scale=0)
    assert not row_counts and '"a wolf" is given only in words' in caplog.text


def test_large_image_is_drafted_at_the_trained_area_and_finished_from_that_guide(pipe, generate, assert_images_equal):
    generator, size = torch.Generator().manual_seed(0), {"width": 128, "height": 128}
    draft = generate(pipe, layout=SCENE, generator=generator, output_type="pil")[0]
    expected = generate(pipe, layout=SCENE, generator=generator, guide_image=draft, **size)
    assert draft.size == (64, 64) and expected.shape[2:] == (16, 16)
    assert_images_equal(generate(pipe, layout=SCENE, **size), expected)


def test_large_image_is_determined_by_its_initial_latents(pipe, generate):
    latents = torch.randn(1, pipe.transformer.config.in_channels, 16, 16, generator=torch.Generator().manual_seed(0))
    first, second = (generate(pipe, [seed], layout=SCENE, latents=latents, width=128, height=128) for seed in (0, 1))
    assert torch.equal(first, second)


def test_large_image_is_edited_through_a_draft(pipe):
    before = SCENE.replace(width=128, height=128)
    image = Image.effect_mandelbrot((128, 128), (-2, -1, 1, 1), 20).convert("RGB")
    after = before.replace(objects=[WOLF, EAGLE | {"azimuth": 20}])
    original, edited = np.asarray(image), np.asarray(edit(pipe, image, before, after, Settings(steps=3), margin=0))
    assert np.array_equal(original[64:], edited[64:]) and not np.array_equal(original[:64, 64:], edited[:64, 64:])


def test_callback_changes_the_guidance_scale_in_both_loops_of_a_large_image(pipe, generate):
    def disable_guidance(pipeline, index, timestep, tensors):
        if index == 1:
            pipeline._guidance_scale = 1.0
        return tensors

    row_counts = record_row_counts(pipe.transformer)
    generate(pipe, layout=SCENE, regions=False, width=128, height=128, callback_on_step_end=disable_guidance)
    assert row_counts == [2, 2, 1, 2, 1]  # the guide replaces the first step of the second loop


def test_controlnet_conditions_at_least_one_step(pipe, generate, generate_published, assert_images_equal):
    expected = generate_published(pipe, SCENE, num_inference_steps=2, control_guidance_end=0.5)
    assert_images_equal(generate(pipe, layout=SCENE, regions=False, num_inference_steps=2), expected)


def test_unseeded_calls_on_a_gpu_get_different_azimuths(pipe, monkeypatch):
    monkeypatch.setattr(type(pipe), "_execution_device", torch.device("cuda"))
    layout, azimuths = {"objects": [WOLF | {"azimuth": None}]}, []
    for _ in range(2):
        torch.manual_seed(0)
        azimuths.append([pipe.parse_call(layout).image_layouts[0].objects[0].azimuth for _ in range(3)])
    assert azimuths[0] == azimuths[1] and len(set(azimuths[0])) > 1


def test_fast_mode_runs_a_pass_at_the_cutoff_within_its_budget(pipe, generate):
    sigmas, layout = [], SCENE.select_objects([0])
    pipe.transformer.register_forward_pre_hook(lambda *call: sigmas.append(call[2]["timestep"][0]), with_kwargs=True)
    transformer_rows, controlnet_rows = record_row_counts(pipe.transformer), record_row_counts(pipe.controlnet)
    for speedup in 2.5, 4:
        for calls in sigmas, transformer_rows, controlnet_rows:
            calls.clear()
        pipe.enable_fast(speedup)
        assert generate(pipe, layout=layout, num_inference_steps=35).isfinite().all()
        assert sigmas[len(controlnet_rows)] == pytest.approx(pipe.scheduler.timesteps[15].item(), abs=1e-2)
        assert sum(transformer_rows) + 2 / 3 * sum(controlnet_rows) <= (70 + 2 / 3 * 30) / speedup


def test_lora_offloading_and_compiling_match_the_stock_pipeline(pipe, lora_state_dict, generate, generate_published):
    pipe.load_lora_weights(lora_state_dict)
    expected, graphs = generate_published(pipe, SCENE, control_guidance_end=0.7), []
    options = {"layout": SCENE, "regions": False, "controlnet_end": 0.7}
    torch.compiler.reset()
    pipe.enable_compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(generate(pipe, **options), expected, atol=1e-4, rtol=0)
    assert len(graphs) > 3  # the transformer has three kinds of block
    pipe.compile_options = None
    for model in (component for component in pipe.components.values() if isinstance(component, torch.nn.Module)):
        cpu_offload(model, torch.device("cpu"))
    torch.testing.assert_close(generate(pipe, **options), expected, atol=1e-4, rtol=0)
    assert pipe.controlnet.device.type == "meta"


def test_incompatible_combinations_are_rejected(pipe, make_pipe, generate, tmp_path):
    with pytest.raises(PoseAdapterError, match="requires a Stable Diffusion 3 model"):
        make_pipe(family="flux2").load_controlnet(pipe.controlnet)
    with pytest.raises(PoseAdapterError, match=r"requires SD3\.5 Medium"):
        pipe.load_controlnet("scenedesigner")
    with pytest.raises(PoseAdapterError, match="directory of an SD3ControlNetModel"):
        pipe.load_controlnet(tmp_path)
    with pytest.raises(PoseAdapterError, match="expected joint_attention_dim 48, got 16"):
        pipe.load_controlnet(build_controlnet(pipe.transformer, joint_attention_dim=16))
    with pytest.raises(PoseAdapterError, match="0 < controlnet_end <= 1, got 0"):
        generate(pipe, layout=SCENE, controlnet_end=0)
    with pytest.raises(PoseAdapterError, match="control_guidance_start < controlnet_end"):
        generate(pipe, layout=SCENE, control_guidance_start=0.5)
    pipe.load_pose_adapter(build_random_adapter(pipe.transformer))
    with pytest.raises(PoseAdapterError, match="got both"):
        generate(pipe, layout=SCENE, **SIZE)


@pytest.mark.parametrize("subdirectory", ["", "controlnet"])
def test_call_defaults_beside_the_config_are_applied_and_validated(pipe, tmp_path, subdirectory):
    pipe.controlnet.save_pretrained(tmp_path / subdirectory)
    file = tmp_path / subdirectory / "call_defaults.json"
    file.write_text('{"controlnet_end": 0.5, "guidance_scale": null}', encoding="utf-8-sig")
    pipe.load_controlnet(tmp_path)
    for content, message in (
        ('{"controlnet-end": 0.5}', 'Did you mean "controlnet_end"'),
        ('{"controlnet_end": 15}', "controlnet_end.*1"),
        ('{"num_inference_steps": "many"}', "num_inference_steps"),
        ("[0.5]", "braces"),
    ):
        file.write_text(content)
        with pytest.raises(PoseAdapterError, match=rf"(?s)call_defaults\.json.*{message}"):
            pipe.load_controlnet(tmp_path)
    assert (pipe.defaults["controlnet_end"], pipe.defaults["guidance_scale"]) == (0.5, 7)


def test_only_sd35_medium_is_recognised(shared):
    paths = [shared / f"data/sd3.5-configs/sd3.5-{name}/transformer/config.json" for name in ("medium", "large")]
    medium, large = (json.loads(path.read_text()) for path in paths)
    sd3_medium = medium | {"qk_norm": None, "dual_attention_layers": []}
    assert list(map(controlnet_loader.is_sd35_medium, (medium, large, sd3_medium))) == [True, False, False]


def test_sd35_medium_downloads_scenedesigner_on_first_use(tiny_pipe, generate, monkeypatch, caplog):
    pipe, downloads = tiny_pipe, []
    monkeypatch.setattr(controlnet_loader, "_SD35_MEDIUM_CONFIG", {"num_layers": 3})

    def download(name, subfolder, dtype):
        downloads.append((name, subfolder))
        if len(downloads) == 1:
            raise OSError("no connection")
        return build_controlnet(pipe.transformer)

    monkeypatch.setattr(SD3ControlNetModel, "from_pretrained", download)
    assert pipe.controlnet_name is None  # an adapter replaces it
    pipe.unload_pose_adapter()
    names = "num_inference_steps", "guidance_scale", "resolution", "controlnet_end"
    assert [pipe.defaults[name] for name in names] == [35, 7, 512, 15 / 35]
    generate(pipe, layout=SCENE, adapter_scale=0, **SIZE)
    assert not downloads and pipe.describe_control(SCENE) == "the ControlNet with a pass per object"
    with pytest.raises(PoseAdapterError, match=r"no connection.*--controlnet none"):
        generate(pipe, layout=SCENE, **SIZE)
    caplog.clear()
    assert torch.equal(generate(pipe, layout=SCENE, **SIZE), generate(pipe, layout=SCENE, **SIZE))
    assert downloads == [("FudanCVL/SceneDesigner", "controlnet")] * 2
    assert len(caplog.messages) == 1 and "FudanCVL/SceneDesigner" in caplog.text and "its authors'" in caplog.text
    assert PoseAdapterPipeline.from_pipe(pipe).controlnet is pipe.controlnet
    pipe.load_controlnet(None)
    assert pipe.describe_control(SCENE) == "regional attention"


@pytest.fixture(scope="module")
def model_options(miniature, tmp_path_factory):
    directory = tmp_path_factory.mktemp("controlnet")
    build_controlnet(PoseAdapterPipeline.from_pretrained(miniature("sd3")).transformer).save_pretrained(directory)
    return "--model", miniature("sd3"), "--controlnet", directory, "--steps", 3, "--dtype", "float32"


def test_png_records_the_controlnet_and_the_random_azimuth_and_repeats(cli, model_options, tmp_path):
    Layout.parse({"objects": [WOLF, EAGLE | {"azimuth": None, "polar": None}]}).save(tmp_path / "scene.json")
    paths = cli("sample", tmp_path / "scene.json", *model_options, "--num-images", 2, "--out", tmp_path).stdout.split()
    records = list(map(read_record, paths))
    assert records[0].control == "the ControlNet with a pass per object"
    assert records[0].settings.controlnet_end == 15 / 35 and "controlnet" in records[0].digests
    assert len({record.layout.objects[1].azimuth for record in records} - {None}) == 2
    assert str(tmp_path.parent).encode() not in Path(paths[1]).read_bytes()
    repeated = cli("sample", paths[1], "--out", tmp_path).stdout.strip()
    assert Path(repeated).read_bytes() == Path(paths[1]).read_bytes()


def test_edit_and_turntable_use_the_controlnet(cli, model_options, tmp_path):
    SCENE.save(tmp_path / "scene.json")
    original = cli("sample", tmp_path / "scene.json", *model_options, "--out", tmp_path).stdout.strip()
    result = cli("edit", original, "--object", 2, "--azimuth", 20, "--margin", 0, "--out", tmp_path)
    before, after = (np.asarray(Image.open(path)) for path in (original, result.stdout.strip()))
    assert "Control: the ControlNet" in result.stderr
    assert np.array_equal(before[32:], after[32:]) and not np.array_equal(before[:32, 32:], after[:32, 32:])
    result = cli("turntable", original, "--object", 1, "--frames", 2, "--out", tmp_path)
    assert result.exit_code == 0 and "Control: the ControlNet" in result.stderr


@pytest.mark.slow
def test_every_everyday_layout_is_generated(cli, model_options, shared, tmp_path):
    files = sorted((shared / "layouts/everyday").glob("*.json"))
    paths = cli("sample", *files, *model_options, "--out", tmp_path).stdout.split()
    assert len(paths) == len(files) > 10
    assert all(read_record(path).control.startswith("the ControlNet") for path in paths)

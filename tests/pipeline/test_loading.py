import json
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload, init_empty_weights
from diffusers import StableDiffusion3Pipeline

from poseadapter import PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline
from poseadapter.backbones import model_resolver
from poseadapter.backbones.families import load_backbone, load_model_factory
from poseadapter.backbones.weights import describe_mismatch
from poseadapter.sampling import ModelOptions, load_pipeline


def test_stock_directory_loads_and_saved_pipeline_reloads(
    tiny_pipe, tiny_backbone, three_object_layout, generate, assert_images_equal, tmp_path
):
    tiny_pipe.pose_adapter.save_pretrained(tmp_path / "adapter")
    pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone)
    pipe.load_pose_adapter(tmp_path / "adapter")
    assert_images_equal(generate(pipe, layout=three_object_layout), generate(tiny_pipe, layout=three_object_layout))
    pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone, text_encoder_3=None, tokenizer_3=None)
    pipe.load_pose_adapter(tmp_path / "adapter")
    pipe.save_pretrained(tmp_path / "pipeline")
    assert_images_equal(
        generate(PoseAdapterPipeline.from_pretrained(tmp_path / "pipeline"), layout=three_object_layout),
        generate(pipe, layout=three_object_layout),
    )


def test_half_precision_text_encoders_load_with_no_dtype(tiny_pipe, single_object_layout, generate, tmp_path):
    tiny_pipe.to(dtype=torch.float16).save_pretrained(tmp_path)
    assert generate(PoseAdapterPipeline.from_pretrained(tmp_path), layout=single_object_layout).dtype == torch.float32


def test_from_pipe_shares_components_and_keeps_their_dtype(tiny_pipe, tiny_backbone, single_object_layout, generate):
    source = StableDiffusion3Pipeline.from_pretrained(tiny_backbone, dtype=torch.bfloat16)
    options = {"prompt": "a dog", "height": 64, "width": 64}
    before = generate(source, **options)
    pipe = PoseAdapterPipeline.from_pipe(source)
    pipe.load_pose_adapter(tiny_pipe.pose_adapter)
    assert (
        pipe.transformer is source.transformer and generate(pipe, layout=single_object_layout).dtype == torch.bfloat16
    )
    assert torch.equal(generate(source, **options), before)


def test_an_adapter_loads_on_a_fine_tune_but_not_another_shape(tiny_pipe, make_pipe, single_object_layout, generate):
    tuned = make_pipe()
    tuned.transformer.proj_out.weight.mul_(1.1)
    tuned.load_pose_adapter(tiny_pipe.pose_adapter)
    assert (
        generate(tuned, layout=single_object_layout) - generate(tuned, layout=single_object_layout, adapter_scale=0)
    ).abs().max() > 0.1
    with pytest.raises(PoseAdapterError, match=r"3 blocks.*4 blocks"):
        make_pipe(num_layers=4).load_pose_adapter(tiny_pipe.pose_adapter)


@pytest.mark.parametrize(
    ("family_name", "has_bfloat16", "expected"),
    [("sd3", True, torch.bfloat16), ("sd3", False, torch.float16), ("z-image", False, torch.float32)],
)
def test_default_dtype_on_cuda(miniature, monkeypatch, family_name, has_bfloat16, expected):
    directory = miniature(family_name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    components = PoseAdapterPipeline.from_pretrained(directory).components.values()
    assert {component.dtype for component in components if isinstance(component, torch.nn.Module)} == {expected}


def test_saved_pipeline_contains_no_absolute_path(miniature, family, tmp_path):
    pipe = PoseAdapterPipeline.from_pretrained(miniature(family))
    PoseAdapterModel.from_transformer(pipe.transformer).save_pretrained(tmp_path / "adapter")
    pipe.load_pose_adapter(tmp_path / "adapter")
    pipe.save_pretrained(tmp_path / "saved")
    for file in filter(Path.is_file, (tmp_path / "saved").rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    assert model_resolver.get_model_name(pipe.transformer) == f"mini-{family}"


@pytest.mark.parametrize(
    ("name", "shift", "distilled"),
    [("mine", 3.0, True), ("mine", 6.0, False), ("mine", 4.0, None), ("my-turbo", 6.0, True), ("De-Turbo", 3.0, False)],
)
def test_z_image_turbo_is_detected_by_name_then_by_shift(miniature, tmp_path, name, shift, distilled):
    directory = shutil.copytree(miniature("z-image"), tmp_path / name)
    for file, changes in (
        ("model_index.json", {"is_distilled": None}),
        ("scheduler/scheduler_config.json", {"shift": shift}),
    ):
        (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | changes))
    pipe = PoseAdapterPipeline.from_pretrained(directory)
    pipe.scheduler.register_to_config(shift=9 - shift)  # a custom schedule does not affect detection
    assert pipe.distilled is distilled
    assert PoseAdapterPipeline.from_pretrained(directory, is_distilled=not distilled).distilled is not distilled


def test_stock_model_loads_without_optional_components(miniature, tmp_path):
    directory = shutil.copytree(miniature("sd3"), tmp_path / "model")
    assert load_pipeline(ModelOptions(str(directory))).pose_adapter is None
    shutil.rmtree(directory / "text_encoder_3")
    assert load_pipeline(ModelOptions(str(directory), no_t5=True)).text_encoder_3 is None


@pytest.mark.parametrize(
    ("family", "name"), [("flux2", "flux2-klein-4b"), ("z-image", "z-image-turbo"), ("z-image", "z-image-base")]
)
def test_full_sizes_match_the_published_configs(shared, family, name):
    backbone = load_backbone(family)
    with init_empty_weights():
        components = load_model_factory(backbone.name).create_components(
            load_model_factory(backbone.name).sizes["full"]
        )
        for file in sorted((shared / "data/backbone-configs" / name).glob("*/config.json")):
            model, config = components[file.parent.name], json.loads(file.read_text())
            published = (
                type(model)(type(model.config)(**config)) if "model_type" in config else type(model).from_config(config)
            )
            assert describe_mismatch(model.state_dict(), published.state_dict()) is None, file
    if name == "z-image-turbo":
        shift = json.loads((shared / "data/backbone-configs" / name / "scheduler/scheduler_config.json").read_text())[
            "shift"
        ]
        assert backbone.recipe.distilled_by_shift[shift]


def test_offloaded_weights_give_the_same_latents(make_pipe, three_object_layout, generate, assert_images_equal):
    expected = generate(make_pipe(adapter={"part_grid": 4}), layout=three_object_layout)
    for adapter_first in True, False:
        pipe = make_pipe(adapter={"part_grid": 4})
        adapter = pipe.pose_adapter
        if not adapter_first:
            pipe.unload_pose_adapter()
        for model in pipe.components.values():
            if isinstance(model, torch.nn.Module):
                cpu_offload(model, torch.device("cpu"))
        if not adapter_first:
            pipe.load_pose_adapter(adapter)
        assert adapter.device.type == "meta"
        assert_images_equal(generate(pipe, layout=three_object_layout), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("adapter_first", [True, False])
def test_offloading_on_a_gpu_gives_the_same_latents(make_pipe, three_object_layout, generate, mode, adapter_first):
    expected = generate(make_pipe().to("cuda"), layout=three_object_layout)
    pipe = make_pipe()
    adapter = pipe.pose_adapter
    if not adapter_first:
        pipe.unload_pose_adapter()
    getattr(pipe, mode)()
    if not adapter_first:
        pipe.load_pose_adapter(adapter)
    torch.testing.assert_close(generate(pipe, layout=three_object_layout), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "index", [{"unet": ["diffusers", "UNet2DConditionModel"]}, {"transformer": ["diffusers", "FluxTransformer2DModel"]}]
)
def test_unsupported_family_is_rejected_before_download(monkeypatch, index):
    monkeypatch.setattr(PoseAdapterPipeline, "load_config", lambda *_, **__: index)
    monkeypatch.setattr(PoseAdapterPipeline, "download", None)
    with pytest.raises(PoseAdapterError, match=r"someone/other .* is not of a supported family"):
        PoseAdapterPipeline.from_pretrained("someone/other")


@pytest.mark.parametrize("stage", ["load_config", "download"])
def test_gated_model_error_explains_authentication(monkeypatch, stage):
    def raise_access_error(*_, **__):
        raise OSError("401 Client Error. Cannot access gated repo")

    index = {"transformer": ["diffusers", "SD3Transformer2DModel"]}
    monkeypatch.setattr(PoseAdapterPipeline, "load_config", lambda *_, **__: index)
    monkeypatch.setattr(PoseAdapterPipeline, stage, raise_access_error)
    with pytest.raises(
        PoseAdapterError, match=r"huggingface\.co/stabilityai/stable-diffusion-3\.5-medium.*hf auth login"
    ):
        PoseAdapterPipeline.from_pretrained("stabilityai/stable-diffusion-3.5-medium")

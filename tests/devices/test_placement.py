"""Offloading, VAE tiling and batch size for a given amount of GPU memory."""

import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from poseadapter import PoseAdapterError, PoseAdapterPipeline
from poseadapter.backbones.families import load_backbone
from poseadapter.bench.models import build_random_controlnet, build_random_pipeline
from poseadapter.sampling import ModelOptions, load_pipeline, placement

CUDA = torch.device("cuda")
SD35_SIZES = {"transformer": 4.9e9, "text_encoder": 1.7e9, "text_encoder_3": 9.5e9, "vae": 0.2e9}
SD35_NF4_SIZES = SD35_SIZES | {"transformer": 1.4e9, "text_encoder_3": 3.9e9, "controlnet": 3e9}


@pytest.fixture
def make_mock_pipe(monkeypatch):
    """A factory of mock bfloat16 pipelines with component `sizes`, on a GPU with `gigabytes` of memory, all free."""

    def build(gigabytes, sizes=SD35_SIZES):
        monkeypatch.setattr(placement, "get_component_sizes", lambda _: sizes)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes * 1e9, gigabytes * 1e9))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 1e9)
        )
        attributes = {"transformer": SimpleNamespace(dtype=torch.bfloat16), "components": {}, "vae": Mock(name="vae")}
        return Mock(backbone=load_backbone("sd3"), vae_scale_factor=8, _execution_device=CUDA, **attributes)

    return build


@pytest.mark.parametrize(
    ("gigabytes", "sizes", "offload", "method", "message"),
    [
        (23, SD35_SIZES, False, "to", ""),
        (23, SD35_SIZES, True, "enable_model_cpu_offload", ""),
        (17, SD35_SIZES, False, "enable_model_cpu_offload", r".*take 16\.3 GB.* 17\.0 GB free, so each model .*"),
        (15, SD35_SIZES, True, "enable_model_cpu_offload", ""),
        (7.5, SD35_SIZES, True, "enable_sequential_cpu_offload", r".*layer by layer.* add --no-t5 or --quantize nf4\."),
        (6, SD35_SIZES, False, "enable_sequential_cpu_offload", r".*layer by layer.* add --quantize nf4\."),
        (7.5, SD35_NF4_SIZES, False, "enable_model_cpu_offload", ".*each model is offloaded.*"),
    ],
)
def test_offloading_depends_on_free_memory(make_mock_pipe, capsys, gigabytes, sizes, offload, method, message):
    pipe = make_mock_pipe(gigabytes, sizes)
    placement.move_or_offload_pipeline(pipe, CUDA, offload)
    assert [call[0] for call in pipe.method_calls] == [method]
    assert re.fullmatch(message, capsys.readouterr().err.strip())


def test_bitsandbytes_model_is_never_offloaded_by_layer(make_mock_pipe):
    pipe = make_mock_pipe(5.7, SD35_NF4_SIZES)
    pipe.components = {"transformer": SimpleNamespace(quantization_method="bitsandbytes")}
    placement.move_or_offload_pipeline(pipe, CUDA, True)
    assert [call[0] for call in pipe.method_calls] == ["enable_model_cpu_offload"]


@pytest.mark.parametrize(("gigabytes", "option"), [(15, "fp8"), (7.5, "compile")])
def test_option_that_prevents_offloading_is_named(make_mock_pipe, gigabytes, option):
    pipe = make_mock_pipe(gigabytes)
    with pytest.raises(PoseAdapterError, match=rf"take 16\.3 GB.* Remove --{option}"):
        placement.move_or_offload_pipeline(pipe, CUDA, False, option == "compile", option == "fp8")
    assert not pipe.method_calls


@pytest.mark.parametrize(
    ("gigabytes", "side", "expected"), [(7.5, 1024, 1), (25, 1024, 1), (25, 512, 7), (85, 1024, 4), (85, 64, 16)]
)
def test_batch_size_depends_on_total_memory(make_mock_pipe, monkeypatch, gigabytes, side, expected):
    pipe = make_mock_pipe(gigabytes)
    monkeypatch.delattr(torch.cuda, "mem_get_info")
    assert placement.estimate_batch_size(pipe, (side, side)) == expected


def test_batch_size_is_one_on_the_cpu(tiny_pipe):
    assert placement.estimate_batch_size(tiny_pipe, (64, 64)) == 1


def test_controlnet_is_counted_before_it_is_loaded():
    pipe = build_random_pipeline(device="meta", t5=False)
    pending_bytes = placement.get_component_sizes(pipe)["controlnet"]
    pipe.load_controlnet(build_random_controlnet(pipe.transformer))
    assert pending_bytes == pytest.approx(placement.get_component_sizes(pipe)["controlnet"], rel=0.01)
    pipe.load_controlnet(None)
    assert "controlnet" not in placement.get_component_sizes(pipe)


@pytest.mark.parametrize("family", ["sd3", "flux2"])
def test_vae_tiles_only_images_that_do_not_fit(miniature, gpus, monkeypatch, capsys, family):
    monkeypatch.setattr(placement, "_VAE_TILE_SIZE", 64)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**8, 10**8))  # between 128 and 192 px in float32
    pipe = load_pipeline(ModelOptions(str(miniature(family)), dtype="float32"))
    tile_sides = []
    for module in pipe.vae.encoder.conv_in, pipe.vae.decoder.conv_out:
        module.register_forward_hook(lambda _, __, output: tile_sides.append(max(output.shape[-2:])))
    for side, expected_tile_side, message_count in (128, 128, 0), (192, 64, 1):
        tile_sides.clear()
        latents = pipe.vae.encode(torch.zeros(1, 3, side, side, device="cuda")).latent_dist.mode()
        assert pipe.vae.decode(latents).sample.shape == (1, 3, side, side)
        assert max(tile_sides) == expected_tile_side
        assert capsys.readouterr().err.count("runs in tiles") == message_count


@pytest.mark.parametrize(
    ("family", "expected"), [("sd3", torch.float16), ("flux2", torch.float16), ("z-image", torch.float32)]
)
def test_gpu_without_bfloat16_gets_float16_only_if_safe(miniature, gpus, monkeypatch, family, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert load_pipeline(ModelOptions(str(miniature(family)))).transformer.dtype == expected
    assert PoseAdapterPipeline.from_pretrained(miniature(family)).text_encoder.dtype == expected

"""Quantised models stay quantised, and give the images of their dequantised weights."""

import copy
import json
import shutil

import gguf
import pytest
import torch
from accelerate import cpu_offload
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer
from PIL import Image
lazy from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from poseadapter import PoseAdapterError, PoseAdapterPipeline
from poseadapter.backbones import quantization
from poseadapter.bench.models import build_random_adapter, build_random_controlnet
from poseadapter.devices import count_module_bytes
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.model.backbone_weights import FineTunedWeights
from tests.pipeline.checkpoints import build_random_lora, format_lora_keys, to_original_state_dict

GGML = gguf.GGMLQuantizationType


@pytest.fixture
def write_gguf(tmp_path):
    """A function that writes `weights` as ComfyUI-GGUF does, and returns the file and gguf's own dequantisation."""

    def write(weights, matrix_type=GGML.Q4_0):
        writer, dequantized = gguf.GGUFWriter(tmp_path / "model.gguf", "flux"), {}
        for key, weight in weights.items():
            values = weight.numpy()
            values = values[0] if values.ndim > 1 and len(values) == 1 else values
            if values.ndim == 4:
                writer.add_array(f"comfy.gguf.orig_shape.{key}", list(values.shape))
                values = values.reshape(-1, 32)
            tensor_type = matrix_type if values.ndim == 2 and values.shape[1] % 32 == 0 else GGML.BF16
            data = gguf.quantize(values, tensor_type)
            writer.add_tensor(key, data, raw_dtype=tensor_type)
            dtype = torch.bfloat16 if tensor_type == GGML.BF16 else torch.float16  # that of a block's scale
            dequantized[key] = torch.tensor(gguf.dequantize(data, tensor_type), dtype=dtype).float().view_as(weight)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "model.gguf", dequantized

    return write


@pytest.fixture
def cpu_bitsandbytes(monkeypatch):
    """Run diffusers' bitsandbytes loader, which requires a GPU, on the CPU kernels of bitsandbytes."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(quantization, "_has_gpu", lambda: True)
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "update_device_map", lambda *_: {"": "cpu"})
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # those kernels need wider layers


@pytest.fixture
def assert_equivalent(three_object_layout, generate):
    """A function that compares two pipelines by default, with a LoRA, and with an adapter that has its own LoRA."""

    def compare(actual, expected, tolerance):
        pairs, _ = build_random_lora(expected.transformer.state_dict())
        lora = format_lora_keys(pairs, "transformer.", "lora_A", "lora_B", alpha=False)
        adapter = build_random_adapter(expected.transformer)
        adapter.fine_tuned_weights = FineTunedWeights(lora={k: v for k, v in lora.items() if "to_v" in k})
        previous = None
        for update in (
            lambda pipe: None,
            lambda pipe: pipe.load_lora_weights(lora),
            lambda pipe: pipe.load_pose_adapter(copy.deepcopy(adapter)),
        ):
            update(actual)
            update(expected)
            latents = generate(expected, layout=three_object_layout)
            torch.testing.assert_close(generate(actual, layout=three_object_layout), latents, atol=tolerance, rtol=0)
            assert previous is None or (latents - previous).abs().max() > 10 * tolerance
            previous = latents

    return compare


def load_file(file, base_model, **options):
    return PoseAdapterPipeline.from_pretrained(file, base_model, dtype=torch.float32, **options)


def test_gguf_equals_its_dequantized_weights(
    load_miniature, miniature, family, write_gguf, write_single_file, assert_equivalent
):
    file, dequantized = write_gguf(to_original_state_dict(load_miniature(family).transformer))
    actual, expected = (load_file(path, miniature(family)) for path in (file, write_single_file(dequantized)))
    layer = next(layer for name, layer in actual.transformer.named_modules() if name.endswith("to_q"))
    assert_equivalent(actual, expected, 1e-4)
    assert layer.weight.quant_type == GGML.Q4_0
    assert layer.weight.nbytes == layer.in_features * layer.out_features * 18 // 32


def test_sample_command_takes_a_gguf_file(
    load_miniature, miniature, family, write_gguf, write_single_file, single_object_layout, cli, tmp_path
):
    file, dequantized = write_gguf(to_original_state_dict(load_miniature(family).transformer), GGML.Q8_0)
    single_object_layout.save(tmp_path / "a.json")
    options = "--base-model", miniature(family), "--dtype", "float32", "--out", tmp_path / "images"
    paths = [
        cli("sample", tmp_path / "a.json", "--model", path, *options).stdout.strip()
        for path in (file, write_single_file(dequantized))
    ]
    actual, expected = (torch.tensor(list(Image.open(path).tobytes())) for path in paths)
    assert paths[0] != paths[1] and (actual - expected).abs().max() <= 1


def test_fingerprint_covers_quantized_weights(load_miniature, miniature, write_gguf):
    weights = to_original_state_dict(load_miniature().transformer)
    fingerprints = {
        compute_weights_fingerprint(load_file(write_gguf(weights, matrix_type)[0], miniature("sd3")).transformer)
        for matrix_type in (GGML.Q4_0, GGML.Q8_0)
    }
    assert len(fingerprints) == 2


def test_unsupported_uses_of_gguf_raise(load_miniature, miniature, write_gguf, lora_state_dict, tmp_path):
    file, _ = write_gguf(to_original_state_dict(load_miniature().transformer))
    pipe = load_file(file, miniature("sd3"))
    with pytest.raises(PoseAdapterError, match="cannot hold a GGUF"):
        pipe.save_pretrained(tmp_path / "saved")
    with pytest.raises(PoseAdapterError, match="cannot apply a LoKr"):
        pipe.load_lora_weights({"lycoris_proj_out.lokr_w1": torch.ones(2, 2)})
    pipe.load_lora_weights(lora_state_dict)
    with pytest.raises(PoseAdapterError, match="cannot be fused"):
        pipe.fuse_lora()
    with pytest.raises(PoseAdapterError, match="does not fit its base model"):
        load_file(file, miniature("flux2"))
    for content in file.read_bytes()[:-1000], b"<html>", b"":
        file.write_bytes(content)
        with pytest.raises(PoseAdapterError, match="damaged, truncated"):
            load_file(file, miniature("sd3"))


@pytest.mark.parametrize("is_scaled", [False, True])
def test_float8_equals_its_dequantized_weights(
    load_miniature, miniature, family, write_single_file, assert_equivalent, is_scaled
):
    stored = to_original_state_dict(load_miniature(family).transformer)
    dequantized = dict(stored)
    for key, weight in dequantized.items():
        if key.endswith(".weight") and weight.dim() == 2:
            scale = weight.abs().amax(1, keepdim=True) / 448 if is_scaled else 1
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            stored |= {f"{key}_scale": scale} if is_scaled else {}
            dequantized[key] = stored[key].float() * scale
    actual = load_file(write_single_file(stored, "float8"), miniature(family))
    expected = load_file(write_single_file(dequantized), miniature(family))
    layer = next(layer for name, layer in actual.transformer.named_modules() if name.endswith("to_q"))
    assert count_module_bytes([actual.transformer]) < count_module_bytes([expected.transformer])
    assert_equivalent(actual, expected, 1e-4)
    assert layer.weight.nbytes == layer.in_features * layer.out_features
    for pipe in actual, expected:
        pipe.unload_pose_adapter()
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    torch.testing.assert_close(actual.transformer.state_dict(), expected.transformer.state_dict())


@pytest.mark.parametrize("source", ["directory", "single file", "pre-quantized directory"])
def test_nf4_equals_its_dequantized_weights(
    cpu_bitsandbytes, load_miniature, miniature, family, write_single_file, assert_equivalent, source, tmp_path
):
    expected = load_miniature(family)
    if source == "single file":
        file = write_single_file(to_original_state_dict(expected.transformer))
        actual = load_file(file, miniature(family), quantize="nf4")
    else:
        actual = load_file(miniature(family), None, quantize="nf4")
    if source == "pre-quantized directory":
        actual.save_pretrained(tmp_path / "nf4")
        actual = load_file(tmp_path / "nf4", None)
    quantized_components = set()
    for component, model in actual.components.items():
        for name, layer in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            if type(layer).__name__ == "Linear4bit":
                weight = getattr(expected, component).get_submodule(name).weight
                assert layer.weight.nbytes == weight.numel() // 2
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
                quantized_components.add(component)
    assert quantized_components == {"transformer", "text_encoder_3" if family == "sd3" else "text_encoder"}
    assert_equivalent(actual, expected, 1e-3)


@pytest.mark.parametrize(("storage", "mode"), [("gguf", "sequential"), ("float8", "sequential"), ("nf4", "model")])
def test_quantized_model_runs_offloaded_with_a_controlnet(
    request,
    load_miniature,
    miniature,
    write_gguf,
    write_single_file,
    three_object_layout,
    generate,
    storage,
    mode,
):
    if storage == "nf4":
        request.getfixturevalue("cpu_bitsandbytes")
    source = load_miniature().transformer
    weights = to_original_state_dict(source)
    if storage == "float8":
        weights = {key: weight.to(torch.float8_e4m3fn) for key, weight in weights.items()}
    file = write_gguf(weights)[0] if storage == "gguf" else write_single_file(weights)
    pipe = load_file(file, miniature("sd3"), quantize="nf4" if storage == "nf4" else None)
    uncontrolled = generate(pipe, layout=three_object_layout)
    pipe.load_controlnet(build_random_controlnet(source))
    expected = generate(pipe, layout=three_object_layout)
    if mode == "sequential":  # the pipeline's method would use "cpu:0", on which accelerate fails
        cpu_offload(pipe.transformer, torch.device("cpu"))
    else:
        pipe.enable_model_cpu_offload(device="cpu")
    torch.testing.assert_close(generate(pipe, layout=three_object_layout), expected)
    assert not torch.allclose(expected, uncontrolled, atol=0.01)


def test_invalid_quantization_is_rejected_before_loading(cpu_bitsandbytes, miniature, monkeypatch, tmp_path):
    with pytest.raises(PoseAdapterError, match="got 'int3'"):
        load_file(miniature("sd3"), None, quantize="int3")
    monkeypatch.setattr(quantization, "_has_gpu", lambda: False)
    with pytest.raises(PoseAdapterError, match="nf4 quantisation needs a GPU"):
        load_file(miniature("sd3"), None, quantize="nf4")
    config = shutil.copytree(miniature("sd3"), tmp_path / "model") / "transformer/config.json"
    config.write_text(json.dumps({"quantization_config": {"quant_method": "bitsandbytes"}}))
    with pytest.raises(PoseAdapterError, match=r"bitsandbytes transformer of .* needs a GPU"):
        load_file(tmp_path / "model", None)


@pytest.mark.parametrize(("options", "cause"), [([], "needs a GPU"), (["--fp8"], "cannot be combined with --fp8")])
def test_sample_names_why_it_cannot_quantize(cli, tmp_path, options, cause):
    (path := tmp_path / "layout.json").write_text('{"objects": [{"caption": "a red truck"}]}')
    result = cli("sample", path, "--quantize", "nf4", "--device", "cpu", *options, "--out", tmp_path / "images")
    assert result.exit_code == 1 and f"--quantize nf4 {cause}." in result.stderr

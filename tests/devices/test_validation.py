"""Invalid options are rejected before the model loads, and non-finite images are never saved or scored."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from poseadapter import PoseAdapterError, PoseAdapterPipeline
from poseadapter.model import compiling

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYOUT = EXAMPLES / "truck-and-chair.json"


@pytest.fixture
def get_sample_error(cli, miniature, tmp_path):
    """A function that returns the error of `sample` on a model with no weight files, which cannot be loaded."""

    def sample(*options, family="sd3", name="model", **index):
        directory = shutil.copytree(
            miniature(family), tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        file = directory / "model_index.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | index))
        result = cli("sample", LAYOUT, "--model", directory, "--out", tmp_path / "out", *options)
        assert result.exit_code == 1
        return result.stderr

    return sample


@pytest.mark.parametrize("mode", [["--fast"], ["--speedup", 4]])
def test_fast_mode_is_rejected_on_a_distilled_model(get_sample_error, mode):
    assert "already distilled" in get_sample_error(*mode, family="flux2", is_distilled=True)
    assert "already distilled" in get_sample_error(*mode, family="z-image", name="Z-Image-Turbo", is_distilled=None)
    assert "already distilled" in get_sample_error(*mode, "--distilled")


def test_enable_fast_rejects_invalid_speedups_and_distilled_models(tiny_pipe):
    for speedup in 1, 0, -4, 100, float("nan"):
        with pytest.raises(PoseAdapterError, match="Expected a speedup"):
            tiny_pipe.enable_fast(speedup=speedup)
    with pytest.raises(PoseAdapterError, match="already distilled"):
        PoseAdapterPipeline.from_pipe(tiny_pipe, is_distilled=True).enable_fast()


def test_compiling_needs_a_compiler_and_headers(get_sample_error, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler, which was not found" in get_sample_error("--compile", "--device", "cpu")
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "Python.h is missing" in get_sample_error("--compile", "--device", "cpu")


def test_fp8_requires_cuda_bfloat16_and_no_offloading(get_sample_error, gpus):
    assert "cannot be offloaded" in get_sample_error("--fp8", "--offload")
    assert "needs a CUDA GPU" in get_sample_error("--fp8", "--device", "cpu")
    assert "needs bfloat16" in get_sample_error("--fp8", "--dtype", "float16")


@pytest.mark.parametrize("command", ["sample", "evaluate"])
def test_an_image_that_is_not_finite_is_neither_saved_nor_scored(cli, miniature, tmp_path, command):
    model = shutil.copytree(miniature("sd3"), tmp_path / "model")
    [file] = (model / "transformer").glob("*.safetensors")
    weights = load_file(file)
    save_file(weights | {"proj_out.bias": weights["proj_out.bias"] * torch.nan}, file)
    (tmp_path / "layouts").mkdir()
    shutil.copy(LAYOUT, tmp_path / "layouts")
    evaluator_flags = ["--judge", "rendered"] * (command == "evaluate")
    result = cli(
        command, tmp_path / "layouts", "--model", model, "--steps", 1, "--out", tmp_path / "out", *evaluator_flags
    )
    assert result.exit_code == 1 and "not finite" in result.stderr
    assert not [path for path in (tmp_path / "out").rglob("*") if path.suffix == ".png" or path.stem == "report"]


def test_float8_keeps_rows_of_zeros_finite(make_pipe, monkeypatch):
    monkeypatch.setattr(
        "torchao.quantization.quant_api._check_hardware_support", lambda _: None
    )  # the CPU can do the same arithmetic
    transformer = make_pipe(torch.bfloat16).transformer
    block, tokens = transformer.transformer_blocks[0], torch.randn(4, 32).bfloat16()
    block.attn.to_q.weight[3] = tokens[0] = 0
    expected = block.attn.to_q(tokens)
    compiling.quantize_blocks(transformer)
    compiling.quantize_blocks(transformer)  # a second call changes nothing
    assert (
        block.attn.to_q.weight.qdata.dtype == torch.float8_e4m3fn and block.norm1.linear.weight.dtype == torch.bfloat16
    )
    torch.testing.assert_close(block.attn.to_q(tokens), expected, atol=0.2, rtol=0)

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from poseadapter import Layout, PoseAdapterPipeline


def test_miniature_loads_in_stock_diffusers_with_equal_output(miniature, family, generate, assert_images_equal):
    stock, pipe = (
        pipeline_class.from_pretrained(miniature(family)) for pipeline_class in (DiffusionPipeline, PoseAdapterPipeline)
    )
    assert type(stock) is pipe.backbone.pipeline_class
    call = {"prompt": "ein Käfer, 一只猫", "height": 64, "width": 64, "max_sequence_length": 64}
    assert_images_equal(generate(pipe, **call), generate(stock, **call))
    captions = pipe.encode_captions(["a zebra", "an ottoman"])
    assert not torch.allclose(*captions, atol=1e-3)


def test_miniature_samples_with_default_options(miniature, family, cli, tmp_path):
    Layout.parse({"objects": [{"caption": "an okapi", "box": [0, 0, 0.5, 1]}]}).save(tmp_path / "a.json")
    result = cli("sample", tmp_path / "a.json", "--model", miniature(family), "--out", tmp_path)
    assert Image.open(result.stdout.strip()).size == (64, 64)


def test_miniature_rejects_a_conflicting_output_directory(cli, tmp_path):
    for _ in range(2):
        assert cli("miniature", "--out", tmp_path / "a").stdout.strip() == str(tmp_path / "a")
    assert not list(tmp_path.rglob("*.bak"))
    assert "family was 'sd3'" in cli("miniature", "--family", "flux2", "--out", tmp_path / "a").stderr
    assert "did not write" in cli("miniature", "--out", tmp_path).stderr
    assert "sd3, flux2, z-image" in cli("miniature", "--family", "sdxl", "--out", tmp_path / "b").stderr
    assert not (tmp_path / "b").exists()

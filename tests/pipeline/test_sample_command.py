import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from poseadapter import Layout, PoseAdapterError, PoseAdapterPipeline
from poseadapter.backbones.model_resolver import DEMO_ADAPTER
from poseadapter.data.synthetic import write_dataset
from poseadapter.sampling import read_record


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, single_object_layout):
    monkeypatch.chdir(tmp_path)
    single_object_layout.save("a.json")


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_demo_generates_reproducible_pngs(cli, single_object_layout):
    result = cli("sample", "a.json", "--num-images", 2, "--seed", 7, "--steps", 2, "--guidance-scale", 3, "--overlay")
    first, overlay, second, _ = result.stdout.splitlines()
    assert "bundled demo" in result.stderr
    assert (read_pixels(first).shape, read_pixels(overlay).shape) == ((128, 128, 3), (512, 512, 3))
    assert Layout.load(second) == single_object_layout and not np.array_equal(read_pixels(first), read_pixels(second))
    repeated, changed = (cli("sample", second, *flags).stdout.strip() for flags in ([], ["--seed", 7]))
    assert len({first, second, repeated, changed}) == 4
    assert np.array_equal(read_pixels(repeated), read_pixels(second)) and np.array_equal(
        read_pixels(changed), read_pixels(first)
    )


def test_adapter_resolves_its_backbone_and_no_path_is_stored(cli, tiny_pipe, tiny_backbone, tmp_path):
    shutil.copytree(tiny_backbone, tmp_path / "work/tiny-sd3")
    tiny_pipe.pose_adapter.register_to_config(backbone="tiny-sd3")
    tiny_pipe.pose_adapter.save_pretrained("work/run/adapter")
    image_path = cli("sample", "a.json", "--adapter", tmp_path / "work/run/adapter", "--steps", 2).stdout.strip()
    assert read_pixels(image_path).shape == (64, 64, 3) and str(tmp_path).encode() not in Path(image_path).read_bytes()
    assert np.array_equal(read_pixels(cli("sample", image_path).stdout.strip()), read_pixels(image_path))
    assert not np.array_equal(read_pixels(cli("sample", image_path, "--no-t5").stdout.strip()), read_pixels(image_path))

    tiny_pipe.pose_adapter.gates.weight.mul_(2)
    tiny_pipe.pose_adapter.save_pretrained("work/run/adapter")
    assert "has changed" in cli("sample", image_path).stderr


@pytest.mark.parametrize(
    ("layout", "flags", "expected_messages"),
    [
        ({"objects": [{"caption": "a purple truck"}]}, [], ["b.json", '"purple"', "duck", "Stable Diffusion 3.5"]),
        ({"prompt": "a duck"}, ["--negative-prompt", "blurry"], ['"blurry"']),
        ({"prompt": "a duck", "width": 100}, [], ["b.json", "Try 96 x 96"]),
        ({}, [], ["b.json", "nothing to generate"]),
        ({"prompt": "a duck"}, ["--adapter", "nowhere"], ["not an adapter"]),
        ({"prompt": "a duck"}, ["--lora", "nowhere.safetensors"], ["not found"]),
        ({"prompt": "a duck"}, ["--device", "gpu"], ["device gpu"]),
    ],
)
def test_invalid_input_generates_no_images(cli, layout, flags, expected_messages):
    Layout.parse(layout).save("b.json")
    result = cli("sample", "a.json", "b.json", *flags)
    assert (result.exit_code, result.stdout) == (1, "") and all(
        message in result.stderr for message in expected_messages
    )


def test_png_without_a_record_is_rejected(cli):
    Image.new("RGB", (8, 8)).save("photo.png")
    assert "carries no layout" in cli("sample", "photo.png").stderr


def test_pipeline_rejects_out_of_vocabulary_words(demo_pipe, single_object_layout):
    for arguments in {"prompt": "a cat"}, {"layout": {"prompt": "a dog", "objects": [{"caption": "a cat"}]}}:
        with pytest.raises(PoseAdapterError, match='"cat"'):
            demo_pipe(**arguments)


def make_raiser(error):
    def fail(*_, **__):
        raise error

    return fail


def test_out_of_memory_is_reported_and_other_exceptions_propagate(cli, monkeypatch):
    monkeypatch.setattr(
        PoseAdapterPipeline, "from_pretrained", make_raiser(torch.OutOfMemoryError("CUDA out of memory."))
    )
    result = cli("sample", "a.json")
    assert result.exit_code == 1 and "--offload" in result.stderr
    monkeypatch.setattr(PoseAdapterPipeline, "from_pretrained", make_raiser(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        cli("sample", "a.json")


def test_missing_lora_is_rejected_before_the_backbone_loads(cli, monkeypatch):
    monkeypatch.setattr(PoseAdapterPipeline, "from_pretrained", make_raiser(AssertionError("loaded")))
    assert "was not found" in cli("sample", "a.json", "--lora", "nowhere.safetensors").stderr


def test_incompatible_hub_lora_is_reported(cli, monkeypatch):
    monkeypatch.setattr(PoseAdapterPipeline, "load_lora_weights", make_raiser(RuntimeError("size mismatch")))
    assert "does not fit" in cli("sample", "a.json", "--lora", "someone/style").stderr


def test_downloading_a_backbone_shows_its_progress(cli, monkeypatch):
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

    def download(*_, **__):
        raise OSError(f"bars hidden: {are_progress_bars_disabled()}")

    enable_progress_bars()
    monkeypatch.setattr(PoseAdapterPipeline, "load_config", download)
    assert "bars hidden: False" in cli("sample", "a.json", "--adapter", "demo", "--model", "someone/sd3").stderr


def test_bundled_demo_takes_precedence_over_a_directory_named_demo(cli):
    image_path = cli("sample", "a.json", "--adapter", "demo", "--out", "demo", "--steps", 1).stdout.strip()
    assert np.array_equal(read_pixels(cli("sample", image_path).stdout.strip()), read_pixels(image_path))


def test_stock_model_samples_without_an_adapter_and_records_the_control_mode(cli, family, single_object_layout):
    single_object_layout.replace(objects=[single_object_layout.objects[0].replace(mesh="truck")]).save("a.json")
    cli("miniature", "--family", family, "--out", "stock")
    result = cli("sample", "a.json", "--model", "stock", "--guide-strength", 0.5)
    image = result.stdout.strip()
    assert result.stderr.count("Control: regional attention and a guide image.") == 1
    record = read_record(image)
    assert (record.control, record.settings.guide_strength) == ("regional attention and a guide image", 0.5)
    assert np.array_equal(read_pixels(cli("sample", image).stdout.strip()), read_pixels(image))
    uncontrolled = cli("sample", image, "--adapter-scale", 0).stdout.strip()
    assert read_record(uncontrolled).control == "the prompt alone" and not np.array_equal(
        read_pixels(uncontrolled), read_pixels(image)
    )
    for command in ["edit", image, "--azimuth", "back"], ["turntable", image, "--frames", 2]:
        result = cli(*command)
        assert result.exit_code == 0 and "Control: regional attention and a guide image." in result.stderr
    edited = read_pixels(next(Path("outputs").glob("*_edit.png")))
    changed = (edited != read_pixels(image)).any(-1)
    assert changed[: len(changed) // 2, -len(changed) // 2 :].mean() > 0.9 and not changed[:, :8].any()


def test_layout_directory_and_dataset_outputs_preserve_relative_names(cli, single_object_layout):
    single_object_layout.save("layouts/a.json")
    single_object_layout.replace(background="on sand").save("layouts/more/a.json")
    write_dataset("rows", 1, sizes=[(320, 224)])
    paths = cli("sample", "layouts", "rows", "--steps", 1).stdout.split()
    assert paths == ["outputs/a_seed0.png", "outputs/more/a_seed0.png", "outputs/images/000000_seed0.png"]
    assert Layout.load(paths[1]).background == "on sand" and read_pixels(paths[2]).shape == (112, 160, 3)


def test_no_path_is_stored_when_the_working_directory_is_the_root(cli, tmp_path, monkeypatch):
    shutil.copytree(DEMO_ADAPTER, tmp_path / "private/mine")
    monkeypatch.chdir(tmp_path.anchor)
    arguments = "--adapter", tmp_path / "private/mine", "--out", tmp_path, "--steps", 1
    assert read_record(cli("sample", tmp_path / "a.json", *arguments).stdout.strip()).options.adapter == "mine"


def test_format_1_png_is_reproducible(cli):
    format_1_png = Path(__file__).parent / "format1.png"
    repeated = cli("sample", format_1_png).stdout.strip()
    assert np.abs(read_pixels(repeated).astype(int) - read_pixels(format_1_png)).max() <= 1

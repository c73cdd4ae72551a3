"""Single-file checkpoints and LoRAs. Diffusers' checkpoint converters are the reference for the original key names."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from poseadapter import PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline
from poseadapter.sampling import ModelOptions, load_pipeline, read_record
from tests.pipeline.checkpoints import ALPHA, RANK, build_random_lora, format_lora_keys, to_original_state_dict


def fuse_lora_weights(pipe, component="transformer"):
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return getattr(pipe, component).state_dict()


def test_single_file_loads_with_original_or_diffusers_keys(
    load_miniature, miniature, family, write_single_file, three_object_layout, generate, tmp_path
):
    source = load_miniature(family)
    for weight in source.transformer.parameters():
        weight.data = weight + torch.randn_like(weight) / 20
    base = shutil.copytree(miniature(family), tmp_path / "base")
    next((base / "transformer").glob("*.safetensors")).unlink()  # the base model's transformer is never read
    original, vae = to_original_state_dict(source.transformer), {"first_stage_model.x": torch.ones(1)}
    all_in_one = {f"model.diffusion_model.{key}": value for key, value in original.items()} | vae
    non_weights = {"model_sampling.sigmas": torch.ones(9), "step": torch.tensor([7]), "__marker__": torch.ones(0)}
    nested = {f"transformer.diffusion_model.{key}": value for key, value in original.items()} | non_weights
    for index, weights in enumerate([original, all_in_one, nested, source.transformer.state_dict() | non_weights]):
        pipe = PoseAdapterPipeline.from_single_file(
            write_single_file(weights, index), base_model=base, dtype=torch.float32
        )
        torch.testing.assert_close(pipe.transformer.state_dict(), source.transformer.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        generate(pipe, layout=three_object_layout), generate(source, layout=three_object_layout), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("scale_key", ["weight_scale", "scale_weight"])
def test_float8_weights_are_rescaled(load_miniature, miniature, write_single_file, scale_key):
    source = load_miniature("flux2").transformer
    weights, layer = to_original_state_dict(source), "double_blocks.0.img_attn.qkv"
    weights[f"{layer}.weight"] = (weights[f"{layer}.weight"] * 128).to(torch.float8_e4m3fn)
    weights |= {f"{layer}.{scale_key}": torch.tensor(1 / 128), f"{layer}.input_scale": torch.tensor(9.0)}
    pipe = PoseAdapterPipeline.from_pretrained(write_single_file(weights), miniature("flux2"), dtype=torch.float32)
    pipe.save_pretrained(miniature("flux2").parent / scale_key)
    saved = PoseAdapterPipeline.from_pretrained(miniature("flux2").parent / scale_key, dtype=torch.float32)
    torch.testing.assert_close(saved.transformer.state_dict(), source.state_dict(), atol=1e-4, rtol=1 / 16)


def test_incompatible_single_file_is_rejected_with_the_cause(
    load_miniature, miniature, write_single_file, lora_state_dict
):
    weights = to_original_state_dict(load_miniature().transformer)
    flux1 = {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(4), "img_in.weight": torch.ones(4, 64)}
    truncated = write_single_file(weights, "cut")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    cases = {
        write_single_file(flux1, "flux1"): '"flux-schnell".*supported family',
        write_single_file(lora_state_dict, "lora"): "It is a LoRA",
        write_single_file(
            weights | {"final_layer.linear.bias": torch.ones(5)}, "wide"
        ): r"proj_out.bias has the shape \[5\]",
        write_single_file(to_original_state_dict(load_miniature("z-image").transformer), "z"): "z-image",
        truncated: "truncated",
    }
    for file, message in cases.items():
        with pytest.raises(PoseAdapterError, match=message):
            PoseAdapterPipeline.from_single_file(file, config=miniature("sd3"))
    with pytest.raises(PoseAdapterError, match="--base-model"):
        PoseAdapterPipeline.from_single_file(truncated)
    with pytest.raises(PoseAdapterError, match="only with a single-file"):
        PoseAdapterPipeline.from_pretrained(miniature("sd3"), miniature("sd3"))
    with pytest.raises(PoseAdapterError, match="was not found"):
        PoseAdapterPipeline.from_pretrained("models/misspelt.safetensors", miniature("sd3"))


def test_commands_take_a_single_file_and_record_no_path(
    load_miniature, miniature, write_single_file, single_object_layout, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    file = write_single_file(build_random_lora(to_original_state_dict(load_miniature("flux2").transformer))[1])
    base = shutil.copytree(miniature("flux2"), tmp_path / "base")
    single_object_layout.save("a.json")
    first = cli("sample", "a.json", "--model", file, "--base-model", base).stdout.strip()
    options = read_record(first).options
    assert (options.model, options.base_model) == ("./tuned.safetensors", "./base")
    repeated, from_base = (cli("sample", first, *flags).stdout.strip() for flags in ([], ["--model", base]))
    assert Image.open(first).tobytes() == Image.open(repeated).tobytes() != Image.open(from_base).tobytes()

    tuned = PoseAdapterPipeline.from_pretrained(file, base, dtype=torch.float32).transformer
    PoseAdapterModel.from_transformer(tuned).save_pretrained("run/adapter")
    assert "/" not in (tmp_path / "run/adapter/config.json").read_text()
    loaded = load_pipeline(ModelOptions(adapter="run", dtype="float32", device="cpu")).transformer
    torch.testing.assert_close(loaded.state_dict(), tuned.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_training_takes_a_single_file(load_miniature, miniature, write_single_file, cli, tmp_path):
    file = write_single_file(build_random_lora(to_original_state_dict(load_miniature("z-image").transformer))[1])
    path_settings = (
        f"backbone.name={file}",
        f"backbone.base_model={miniature('z-image')}",
        f"output_dir={tmp_path / 'run'}",
    )
    size_settings = "data.synthetic=4", "data.resolution=64", "train.steps=1", "validation.every=0", "log.trackers=[]"
    assert cli("train", "experiment=debug", *path_settings, *size_settings).exit_code == 0
    config = json.loads((tmp_path / "run/adapter/config.json").read_text())
    assert (config["backbone"], config["base_model"], config["family"]) == (file.name, "mini-z-image", "z-image")
    assert not any(str(tmp_path.parent) in path.read_text() for path in (tmp_path / "run/adapter").glob("*.[jm]*"))


def test_loras_under_the_original_names_give_the_closed_form(load_miniature, miniature, family, write_single_file):
    pairs, changed = build_random_lora(to_original_state_dict(load_miniature(family).transformer))
    expected = PoseAdapterPipeline.from_pretrained(write_single_file(changed), miniature(family), dtype=torch.float32)
    styles = {
        "kohya": format_lora_keys(pairs, "lora_unet_"),
        "kohya with two underscores": format_lora_keys(pairs, "lora_unet__"),
        "nested": format_lora_keys(pairs, "transformer.diffusion_model."),
        "comfyui": format_lora_keys(pairs, "diffusion_model."),
        "ai-toolkit": format_lora_keys(pairs, "diffusion_model.", "lora_A", "lora_B", alpha=False),
    }
    for name, state in styles.items():
        pipe = load_miniature(family)
        pipe.load_lora_weights(write_single_file(state, name))
        torch.testing.assert_close(fuse_lora_weights(pipe), expected.transformer.state_dict())


def test_loras_under_diffusers_names_give_the_closed_form(load_miniature, family):
    pairs, changed = build_random_lora(load_miniature(family).transformer.state_dict())
    for state in (
        format_lora_keys(pairs, "transformer.", "lora_A", "lora_B"),
        format_lora_keys(pairs, "transformer.", "lora.down", "lora.up", alpha=False),
        format_lora_keys(pairs, "lora_transformer_"),
        format_lora_keys(pairs, "lycoris_"),
        format_lora_keys(pairs, "", "lora_A.default", "lora_B.default", alpha=False),
    ):
        pipe = load_miniature(family)
        pipe.load_lora_weights(state)
        torch.testing.assert_close(fuse_lora_weights(pipe), changed)


def test_alphas_are_read_from_diffusers_and_peft_metadata(load_miniature, tmp_path):
    pairs, changed = build_random_lora(load_miniature().transformer.state_dict())
    state = {key: value for key, value in format_lora_keys(pairs, "", "lora_A", "lora_B").items() if "alpha" not in key}
    config = {"r": RANK, "lora_alpha": ALPHA, "target_modules": list(pairs)}
    load_miniature().save_lora_weights(tmp_path / "diffusers", state, transformer_lora_adapter_metadata=config)
    (tmp_path / "peft").mkdir()
    save_file({f"base_model.model.{k}": v for k, v in state.items()}, tmp_path / "peft/adapter_model.safetensors")
    (tmp_path / "peft/adapter_config.json").write_text(json.dumps(config))
    for name in "diffusers", "peft":
        pipe = load_miniature()
        pipe.load_lora_weights(tmp_path / name)
        torch.testing.assert_close(fuse_lora_weights(pipe), changed)


@pytest.mark.parametrize("subdirectory", ["", "epoch-2"])
def test_peft_alpha_is_downloaded_for_a_hub_id(load_miniature, tmp_path, monkeypatch, subdirectory):
    pipe = load_miniature()
    pairs, changed = build_random_lora(pipe.transformer.state_dict())
    state = format_lora_keys(pairs, "base_model.model.", "lora_A", "lora_B")
    repository = tmp_path / "repository"
    (repository / subdirectory).mkdir(parents=True)
    save_file({k: v for k, v in state.items() if "alpha" not in k}, repository / subdirectory / "model.safetensors")
    (repository / subdirectory / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
    cache = tmp_path / "cache" / "models--me--style"
    (cache / "refs").mkdir(parents=True)
    (cache / "refs/main").write_text("a" * 40)

    def download_file(repo_id, filename, subfolder=None, **_):
        relative_path = Path(subfolder or "", filename)
        destination = cache / "snapshots" / ("a" * 40) / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(repository / relative_path, destination))

    monkeypatch.setattr("diffusers.utils.hub_utils.hf_hub_download", download_file)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download_file)
    options = {"weight_name": "model.safetensors", "subfolder": subdirectory or None, "local_files_only": True}
    pipe.load_lora_weights("me/style", cache_dir=cache.parent, **options)
    torch.testing.assert_close(fuse_lora_weights(pipe), changed)


@pytest.mark.parametrize("prefix", ["lycoris_", "transformer.", "diffusion_model."])
def test_lokr_adds_the_kronecker_product(
    load_miniature, family, prefix, three_object_layout, generate, assert_images_equal
):
    pipe, merged, state = load_miniature(family), load_miniature(family), {}
    generator = torch.Generator().manual_seed(0)
    for layer, module in merged.transformer.named_modules():
        if layer.endswith(("to_v", "to_out.0")):
            name = prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)
            shapes = (2, 2), (module.out_features // 2, 2), (2, module.in_features // 2)
            left, up, down = (torch.randn(shape, generator=generator) / 4 for shape in shapes)
            if layer.endswith("to_v"):  # alpha applies only if a factor has a low rank
                state |= {f"{name}.lokr_w2": up @ down * ALPHA / 2}
            else:
                state |= {f"{name}.lokr_w2_a": up, f"{name}.lokr_w2_b": down}
            state |= {f"{name}.lokr_w1": left, f"{name}.alpha": torch.tensor(ALPHA)}
            module.weight.data = module.weight + torch.kron(left, up @ down) * ALPHA / 2
    pipe.load_lora_weights(state)
    assert_images_equal(generate(pipe, layout=three_object_layout), generate(merged, layout=three_object_layout))


def test_kohya_lora_applies_to_clip_and_supports_mixed_ranks(load_miniature, caplog):
    pipe, layer = load_miniature(), "encoder.layers.1.self_attn.q_proj"
    key = next(key for key in pipe.text_encoder_2.state_dict() if key.endswith(f"{layer}.weight"))
    before, (down, up) = pipe.text_encoder_2.state_dict()[key].clone(), torch.randn(2, 16, 16)
    pairs, changed = build_random_lora(pipe.transformer.state_dict())
    a, b = pairs["proj_out"]
    pairs["proj_out"] = torch.cat([a, a]), torch.cat([b, b], dim=1)  # twice the rank, and so the same change
    text = format_lora_keys({f"text_model.{layer}": (down, up)}, "lora_te2_") | format_lora_keys(
        {"block": (down, up)}, "lora_te3_"
    )
    pipe.load_lora_weights(format_lora_keys(pairs, "lora_unet_") | text)
    torch.testing.assert_close(fuse_lora_weights(pipe, "text_encoder_2")[key], before + ALPHA / 16 * up @ down)
    torch.testing.assert_close(pipe.transformer.state_dict(), changed)
    assert "no LoRA in its text_encoder_3" in caplog.text


def test_incompatible_lora_is_rejected_and_not_loaded(
    load_miniature, lora_state_dict, single_object_layout, cli, write_single_file, tmp_path
):
    pipe, first = load_miniature(), next(iter(lora_state_dict))
    cases = [
        (
            {key.replace("transformer.", "unet.", 1): value for key, value in lora_state_dict.items()},
            "matches no layer",
        ),
        (
            {key.replace("blocks.2", "blocks.37"): value for key, value in lora_state_dict.items()},
            "names 4 layers that are not",
        ),
        (lora_state_dict | {first: torch.ones(2, 40)}, "another size"),
        ({key: value for key, value in lora_state_dict.items() if key != first}, "only part"),
        (lora_state_dict | {"transformer.proj_out.dora_scale": torch.ones(1)}, "DoRA"),
    ]
    for state, message in cases:
        with pytest.raises(PoseAdapterError, match=message):
            pipe.load_lora_weights(state)
    assert not pipe.get_list_adapters()
    single_object_layout.save(tmp_path / "a.json")
    (tmp_path / "page.safetensors").write_text("<html>")
    for file in write_single_file(cases[2][0]), tmp_path / "page.safetensors":
        assert f"Error: --lora {file}" in cli("sample", tmp_path / "a.json", "--lora", file, "--out", tmp_path).stderr

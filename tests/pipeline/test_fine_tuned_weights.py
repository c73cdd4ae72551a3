"""Loading, saving and uploading an adapter with its LoRA and transformer weights, and resolving its backbone."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from safetensors.torch import load_file, save_file

from poseadapter import PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline, apply_layout
from poseadapter.backbones.families import load_training_support
from poseadapter.backbones.model_resolver import DEMO_DIRECTORY, LORA_FILE
from poseadapter.bench.models import build_random_adapter
from poseadapter.sampling import ModelOptions, load_pipeline, resolve_model_paths
from poseadapter.training.initial_checkpoint import _find_weights

ADAPTER_FILES = {"config.json", "diffusion_pytorch_model.safetensors"}


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def load_miniature(miniature):
    def build(family="sd3", **options):
        pipe = PoseAdapterPipeline.from_pretrained(miniature(family), dtype=torch.float32, **options)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return build


@pytest.fixture
def write_trained_adapter(load_miniature, tmp_path):
    """A function that saves an adapter with a LoRA and a transformer. Its `reference` pipeline has both merged in."""

    def write(family="sd3"):
        reference, directory, generator = (
            load_miniature(family),
            tmp_path / "run/adapter",
            torch.Generator().manual_seed(1),
        )
        transformer, lora = reference.transformer.requires_grad_(False), {}
        reference.load_pose_adapter(build_random_adapter(transformer, scene_layers=1))
        reference.pose_adapter.save_pretrained(directory)
        for weight in transformer.parameters():
            weight.data = weight + torch.randn(weight.shape, generator=generator) / 20
        transformer.save_pretrained(directory / "transformer", max_shard_size="100KB")
        for name, layer in transformer.named_modules():
            if name.endswith(load_training_support(reference.backbone.name).lora_targets):
                down, up = (torch.randn(size, 2, generator=generator) / 4 for size in layer.weight.shape[::-1])
                lora |= {
                    f"transformer.{name}.lora_A.weight": down.T.contiguous(),
                    f"transformer.{name}.lora_B.weight": up,
                }
                layer.weight += up @ down.T
        save_file(lora, directory / LORA_FILE)
        return SimpleNamespace(directory=directory, reference=reference)

    return write


@pytest.fixture
def assert_close():
    return lambda a, b: torch.testing.assert_close(a, b, atol=2e-3, rtol=2e-3)


def test_every_loading_method_includes_fine_tuned_weights(
    write_trained_adapter, load_miniature, three_object_layout, generate, assert_close, tmp_path
):
    adapter = write_trained_adapter()
    expected, cache = generate(adapter.reference, layout=three_object_layout), tmp_path / "hub/models--me--mine"
    shutil.copytree(adapter.directory, cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("a" * 40)
    in_memory = [
        PoseAdapterModel.from_pretrained(adapter.directory),
        PoseAdapterModel.from_pretrained(tmp_path / "run", subfolder="adapter"),
        PoseAdapterModel.from_pretrained("me/mine", cache_dir=tmp_path / "hub", local_files_only=True),
    ]
    in_memory[0].save_pretrained(adapter.directory)  # over the files that it is mapped from
    pipe = load_miniature()
    pipe.load_pose_adapter(adapter.directory)
    for name in "run", "hub":
        shutil.rmtree(tmp_path / name)
    pipe.save_pretrained(tmp_path / "pipe")
    pipes = [
        pipe,
        load_miniature(pose_adapter=in_memory[0]),
        PoseAdapterPipeline.from_pretrained(tmp_path / "pipe", dtype=torch.float32),
    ]
    pipes += [
        PoseAdapterPipeline.from_pipe(pipe),
        load_pipeline(ModelOptions(str(tmp_path / "pipe"), dtype="float32", device="cpu")),
    ]
    for index, model in enumerate(in_memory):
        model.save_pretrained(tmp_path / f"copy{index}")
        pipes.append(load_miniature())
        pipes[-1].load_pose_adapter(tmp_path / f"copy{index}" if index else model)
    for loaded_pipe in pipes:
        assert_close(generate(loaded_pipe, layout=three_object_layout), expected)
    for loaded_pipe in pipes:
        loaded_pipe.unload_pose_adapter()
        torch.testing.assert_close(
            loaded_pipe.transformer.state_dict(), load_miniature().transformer.state_dict(), atol=0, rtol=0
        )


def test_overwriting_an_adapter_removes_its_stale_files(write_trained_adapter, load_miniature, miniature, tmp_path):
    directory, plain_adapter = (
        write_trained_adapter().directory,
        PoseAdapterModel.from_transformer(load_miniature().transformer),
    )
    (directory / "notes.txt").write_text("mine")
    plain_adapter.save_pretrained(directory)
    assert {path.name for path in directory.iterdir()} == ADAPTER_FILES | {"notes.txt"}
    model = shutil.copytree(miniature("sd3"), tmp_path / "model")
    before = list_files(model)
    for destination in model, model / "transformer":
        with pytest.raises(PoseAdapterError, match="another kind of model"):
            plain_adapter.save_pretrained(destination)
    assert list_files(model) == before


def test_push_uploads_all_files_and_deletes_stale_files(write_trained_adapter, monkeypatch, tmp_path):
    repository, directory = tmp_path / "repository", write_trained_adapter().directory

    def upload_folder(folder_path, delete_patterns, **_):
        for file in [file for pattern in delete_patterns for file in repository.glob(pattern)]:
            file.unlink()
        shutil.copytree(folder_path, repository, dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.upload_folder", upload_folder)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda _, name, **__: (repository / name).exists())
    monkeypatch.setattr("diffusers.utils.hub_utils.create_repo", lambda name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("diffusers.utils.hub_utils.load_or_create_model_card", lambda *_, **__: None)
    monkeypatch.setattr("diffusers.utils.hub_utils.populate_model_card", lambda _: SimpleNamespace(save=len))
    adapter = PoseAdapterModel.from_pretrained(directory)
    adapter.push_to_hub("me/mine")
    assert list_files(repository) == ADAPTER_FILES | {LORA_FILE} | {f"transformer/{name}" for name in ADAPTER_FILES}
    adapter.fine_tuned_weights = None
    adapter.save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert list_files(repository) == ADAPTER_FILES
    (repository / "model_index.json").touch()
    with pytest.raises(PoseAdapterError, match="full pipeline"):
        adapter.push_to_hub("me/mine")


def test_backbone_id_is_rejected_as_an_adapter_before_download(miniature, monkeypatch):
    requested_patterns = []

    def snapshot_download(name, allow_patterns, revision):
        requested_patterns.extend(allow_patterns)
        return miniature("sd3")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(PoseAdapterError, match="not an adapter"):
        PoseAdapterModel.from_pretrained("me/backbone", revision="v1")
    assert {Path(pattern).name for pattern in requested_patterns} == {"config.json"}


def test_other_loras_load_and_unload_independently(
    write_trained_adapter, load_miniature, lora_state_dict, three_object_layout, generate, assert_close, tmp_path
):
    adapter, first, second = write_trained_adapter(), load_miniature(), load_miniature()
    without_style = generate(adapter.reference, layout=three_object_layout)
    adapter.reference.load_lora_weights(lora_state_dict)
    first.load_lora_weights(lora_state_dict, adapter_name="style")
    styled = generate(first, layout=three_object_layout)
    for pipe in first, second, second:
        pipe.load_pose_adapter(adapter.directory)
    second.load_lora_weights(lora_state_dict, adapter_name="style")
    for pipe in first, second:
        pipe.set_adapters("style")
        assert_close(
            generate(pipe, layout=three_object_layout), generate(adapter.reference, layout=three_object_layout)
        )
    with pytest.raises(PoseAdapterError, match="cannot hold a LoRA"):
        first.save_pretrained(tmp_path / "pipe")
    with pytest.raises(PoseAdapterError, match="unfused"):
        first.fuse_lora()
    first.unload_lora_weights()
    assert_close(generate(first, layout=three_object_layout), without_style)
    second.disable_lora()
    with pytest.raises(PoseAdapterError, match="enable_lora"):
        generate(second, layout=three_object_layout)
    second.enable_lora()
    second.set_adapters("style", 0.0)
    assert_close(generate(second, layout=three_object_layout), without_style)
    second.set_adapters("style")
    second.unload_pose_adapter()
    assert torch.equal(generate(second, layout=three_object_layout), styled)


def test_pipelines_that_share_a_transformer_switch_adapters_explicitly(
    write_trained_adapter, load_miniature, three_object_layout, generate, assert_close
):
    adapter, pipe = write_trained_adapter(), load_miniature()
    baseline, other = generate(pipe, layout=three_object_layout), PoseAdapterPipeline.from_pipe(pipe)
    other.load_pose_adapter(adapter.directory)
    with pytest.raises(PoseAdapterError, match="shares this transformer"):
        generate(pipe, layout=three_object_layout)
    pipe.unload_pose_adapter()
    assert torch.equal(generate(pipe, layout=three_object_layout), baseline)
    with pytest.raises(PoseAdapterError, match="shares this transformer"):
        generate(other, layout=three_object_layout)
    other.load_pose_adapter(adapter.directory)
    assert_close(generate(other, layout=three_object_layout), generate(adapter.reference, layout=three_object_layout))


def capture_state(pipe):
    transformer = pipe.transformer
    layers = [
        (name, layer, sorted(vars(layer).keys() & {"_hf_hook", "_pose_adapter_changes"}))
        for name, layer in transformer.named_modules()
    ]
    weights = [(name, weight.device, weight.requires_grad) for name, weight in transformer.named_parameters()]
    return type(pipe), dict(pipe.config), layers, weights, pipe.get_list_adapters(), pipe.get_active_adapters()


@pytest.mark.parametrize("offload", [None, "model", "sequential", "group"])
def test_apply_layout_restores_the_pipeline_state(
    write_trained_adapter,
    load_miniature,
    make_stock_pipe,
    family,
    offload,
    single_object_layout,
    generate,
    assert_close,
):
    adapter, pipe = write_trained_adapter(family), make_stock_pipe(load_miniature(family))
    call = {"prompt": single_object_layout.full_prompt, "height": 64, "width": 64, "max_sequence_length": 64}
    with apply_layout(
        reference := make_stock_pipe(adapter.reference), single_object_layout, adapter=adapter.reference.pose_adapter
    ):
        expected = generate(reference, **call)
    if offload == "model":
        pipe.enable_model_cpu_offload(device="cpu")
    elif offload == "sequential":
        for model in (component for component in pipe.components.values() if isinstance(component, torch.nn.Module)):
            cpu_offload(model, torch.device("cpu"), offload_buffers=bool(model._parameters))
    elif offload == "group":
        apply_group_offloading(pipe.transformer, torch.device("cpu"), offload_type="leaf_level")
    before, state = generate(pipe, **call), capture_state(pipe)
    with pytest.raises(KeyboardInterrupt), apply_layout(pipe, single_object_layout, adapter=adapter.directory):
        assert_close(generate(pipe, **call), expected)
        raise KeyboardInterrupt
    assert capture_state(pipe) == state
    assert torch.equal(generate(pipe, **call), before)


def test_apply_layout_keeps_the_users_lora_and_a_loaded_adapter(
    write_trained_adapter, load_miniature, lora_state_dict, single_object_layout, generate, assert_close
):
    adapter, pipe = write_trained_adapter(), load_miniature()
    plain_adapter = adapter.reference.pose_adapter
    for name in "off", "on":
        pipe.load_lora_weights(lora_state_dict, adapter_name=name)
    pipe.set_adapters("on", 0.5)
    before, state = generate(pipe, layout=single_object_layout), capture_state(pipe)
    with apply_layout(pipe, single_object_layout, adapter=plain_adapter):
        expected = generate(pipe, prompt="a dog")
    with apply_layout(pipe, single_object_layout, adapter=adapter.directory):
        assert (generate(pipe, prompt="a dog") - expected).abs().max() > 0.1
    assert capture_state(pipe) == state and torch.equal(generate(pipe, layout=single_object_layout), before)
    pipe.load_pose_adapter(adapter.directory)
    before = generate(pipe, layout=single_object_layout)
    with apply_layout(pipe, single_object_layout, adapter=plain_adapter):
        assert_close(generate(pipe, prompt="a dog", max_sequence_length=64), expected)
    assert torch.equal(generate(pipe, layout=single_object_layout), before)


def test_failed_adapter_load_leaves_the_pipeline_unchanged(
    write_trained_adapter, load_miniature, three_object_layout, generate
):
    directory, pipe = write_trained_adapter().directory, load_miniature()
    pipe.load_pose_adapter(directory)
    before, lora = generate(pipe, layout=three_object_layout), load_file(directory / LORA_FILE)
    broken = shutil.copytree(directory, directory.with_name("broken"))
    save_file({key.replace("blocks.2", "blocks.9"): value for key, value in lora.items()}, broken / LORA_FILE)
    with pytest.raises(PoseAdapterError, match="not in this model"):
        pipe.load_pose_adapter(broken)
    next(broken.glob("transformer/*.safetensors")).unlink()
    with pytest.raises(PoseAdapterError, match="missing, damaged"):
        pipe.load_pose_adapter(broken)
    assert torch.equal(generate(pipe, layout=three_object_layout), before)


def test_adapter_of_another_family_is_rejected_despite_equal_shape(load_miniature):
    pipe = load_miniature()
    with pytest.raises(PoseAdapterError, match=r"Z-Image, 3 blocks.*Stable Diffusion 3 and 3\.5, 3 blocks"):
        pipe.load_pose_adapter(PoseAdapterModel.from_transformer(pipe.transformer, family="z-image"))


@pytest.mark.parametrize("format_1", [False, True])
def test_backbone_resolved_by_name_must_match_the_fingerprint(miniature, tmp_path, monkeypatch, format_1):
    matching, mismatched = (shutil.copytree(miniature("sd3"), tmp_path / side / "weights") for side in "ab")
    file, directory = next((mismatched / "transformer").glob("*.safetensors")), tmp_path / "a/run"
    save_file({key: value.flip(0) for key, value in load_file(file).items()}, file)
    PoseAdapterModel.from_transformer(PoseAdapterPipeline.from_pretrained(matching).transformer).save_pretrained(
        directory
    )
    if format_1:  # the first release wrote these keys alone
        config, keys = (
            json.loads((adapter_directory / "config.json").read_text())
            for adapter_directory in (directory, DEMO_DIRECTORY / "adapter")
        )
        (directory / "config.json").write_text(json.dumps({key: config[key] for key in keys}))
    options = ModelOptions(adapter=str(directory))
    assert resolve_model_paths(options)[0] == str(matching)
    monkeypatch.chdir(mismatched.parent)
    assert load_pipeline(ModelOptions("weights", str(directory))).name_or_path == str(mismatched)
    if not format_1:
        assert resolve_model_paths(options)[0] == str(matching)
        shutil.rmtree(matching)
    with pytest.raises(PoseAdapterError, match="hold different weights" if format_1 else "does not have the weights"):
        resolve_model_paths(options)


def test_model_directory_resolves_to_its_bundled_adapter(miniature, tmp_path):
    # As train-demo writes it: its adapter names "demo".
    directory = shutil.copytree(DEMO_DIRECTORY, tmp_path / "weights")
    assert _find_weights(str(directory)) == directory / "adapter"
    assert resolve_model_paths(ModelOptions(adapter=str(directory))) == (str(directory), directory / "adapter")
    with pytest.raises(PoseAdapterError, match=r"no adapter.*backbone\.name="):
        _find_weights(str(miniature("sd3")))


def test_omitting_t5_warns_if_the_adapter_was_trained_with_it(write_trained_adapter, miniature, caplog):
    options = {"model": str(miniature("sd3")), "adapter": str(write_trained_adapter().directory)}
    load_pipeline(ModelOptions(**options))
    assert "T5" not in caplog.text
    load_pipeline(ModelOptions(**options, no_t5=True))
    assert "trained with the T5" in caplog.text

"""The commands on a mock CUDA device, for each family."""

from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file

from poseadapter import PoseAdapterPipeline
from poseadapter.backbones.families import FAMILIES, load_backbone
from poseadapter.bench.models import build_random_adapter
from poseadapter.cli.train import train
from poseadapter.data.synthetic import write_dataset
from poseadapter.errors import PoseAdapterError

LAYOUT = Path(__file__).parents[2] / "examples" / "truck-and-chair.json"
each_family = pytest.mark.parametrize("family", FAMILIES)
each_control_mode = pytest.mark.parametrize("adapted", [False, True], ids=["no-adapter", "adapter"])


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data") / "scenes", 4, seed=1, sizes=[(64, 64)])


@pytest.fixture(scope="module")
def models(miniature, tmp_path_factory):
    """The model options for each family, with and without an adapter. The models are created on the CPU."""
    options = {}
    for family in FAMILIES:
        directory, transformer = (
            tmp_path_factory.mktemp(family),
            PoseAdapterPipeline.from_pretrained(miniature(family)).transformer,
        )
        build_random_adapter(transformer, scene_layers=1, field_width=16).save_pretrained(directory)
        options[family, False] = "--model", miniature(family)
        options[family, True] = *options[family, False], "--adapter", directory
    return options


def count_syncs(gpus, function):
    gpus.sync_counts.clear()
    function()
    return dict(gpus.sync_counts)


def test_mock_gpu_detects_device_mismatches_and_counts_syncs(gpus):
    gpu_tensor, cpu_tensor = torch.ones(2, device="cuda", requires_grad=True), torch.ones(2)
    for invalid_operation in (
        lambda: gpu_tensor + cpu_tensor,
        lambda: gpu_tensor + cpu_tensor.to("cuda:1"),
        lambda: gpu_tensor.detach().numpy(),
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            invalid_operation()
    (3 * gpu_tensor[0] * cpu_tensor.sum()).backward()
    assert gpu_tensor.grad.device == torch.device("cuda", 0) and not gpus.sync_counts.clear()
    assert gpu_tensor.grad.tolist() == [6, 0] and gpu_tensor[gpu_tensor > 0].is_cuda and cpu_tensor.cuda().is_cuda
    assert cpu_tensor.to("cuda", non_blocking=True).is_cuda and not cpu_tensor.is_cuda and gpus.sync_counts.total() == 3


@each_family
@each_control_mode
def test_sample_matches_the_cpu_and_has_no_per_step_syncs(models, gpus, cli, tmp_path, family, adapted):
    def sample(*options):
        result = cli("sample", LAYOUT, *models[family, adapted], "--out", tmp_path, *options)
        assert result.exit_code == 0, result.stderr
        return np.asarray(Image.open(result.stdout.strip()), float)

    exact = "--dtype", "float32", "--steps", 2
    assert np.abs(sample(*exact, "--device", "cuda:1") - sample(*exact, "--device", "cpu")).max() <= 1
    assert gpus.used_indices == {1} and gpus.current_index == 1
    for mode, step_counts in ((), (2, 4)), (("--speedup", 4), (20, 24)):
        sync_counts = [count_syncs(gpus, lambda: sample(*mode, "--steps", steps)) for steps in step_counts]  # noqa: B023
        assert sync_counts[0] and sync_counts[0] == sync_counts[1]
    # At 28 steps every pass may be guided, which leaves one text fewer to prepare.
    longest = count_syncs(gpus, lambda: sample("--speedup", 4, "--steps", 28))
    assert longest and all(count <= sync_counts[0].get(location, 0) for location, count in longest.items())


@each_family
@each_control_mode
def test_evaluate_runs_offloaded(models, scenes, gpus, cli, tmp_path, family, adapted):
    result = cli(
        "evaluate", scenes, *models[family, adapted], "--limit", 1, "--steps", 2, "--offload", "--out", tmp_path
    )
    assert result.exit_code == 0, result.stderr
    assert gpus.used_indices == {0} and "bfloat16" in (tmp_path / "report.json").read_text()


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("model", ["paper", "field", "none"])
def test_train_matches_the_cpu_and_has_no_per_step_syncs(models, scenes, miniature, gpus, tmp_path, family, model):
    def run(name, steps, *overrides):
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = [f"output_dir={tmp_path / name}", f"backbone.name={miniature(family)}", f"data.root={scenes}"]
        settings += [f"train.steps={steps}", "train.batch_size=2", "data.resolution=32", "validation.every=0"]
        settings += ["log.trackers=[]", "optim.warmup_steps=0", "data.workers=1", f"model={model}"]
        model_settings = {"field": ["model.field_width=16"], "none": ["backbone.lora.rank=2"]}.get(model, [])
        directory = train([*settings, *model_settings, *overrides]).output_directory
        return {name: weight for file in directory.glob("*.safetensors") for name, weight in load_file(file).items()}

    if model == "paper":
        gpu_weights = run("gpu", 2, "precision=fp32", "train.gradient_checkpointing=true")
        assert gpus.used_indices == {0}
        torch.testing.assert_close(gpu_weights, run("cpu", 2, "precision=fp32", "device=cpu"), atol=1e-5, rtol=1e-3)
    else:
        sync_counts = [count_syncs(gpus, lambda: run(f"{steps}", steps, "cache.prompts=true")) for steps in (2, 4)]  # noqa: B023
        assert sync_counts[0] and sync_counts[0] == sync_counts[1]


def make_training_settings(miniature, scenes, directory, family):
    settings = [f"output_dir={directory}", f"backbone.name={miniature(family)}", f"data.root={scenes}", "train.steps=2"]
    settings += ["train.batch_size=2", "data.resolution=32", "backbone.max_sequence_length=16", "log.trackers=[]"]
    return [*settings, "validation.rows=1", "validation.pictures=1", "data.workers=1", "+model.scene_layers=1"]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "free"), [("sd3", 80e9), ("sd3", 2e9), ("flux2", 2e9), ("z-image", 2e9)])
def test_encoders_are_offloaded_when_gpu_memory_is_low(
    scenes, miniature, gpus, tmp_path, monkeypatch, caplog, family, free
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    monkeypatch.setitem(load_backbone(family).recipe.defaults, "num_inference_steps", 1)
    train([*make_training_settings(miniature, scenes, tmp_path, family), "cache.prompts=false"])
    assert f"The encoders are {'resident on the GPU' if free > 2e9 else 'offloaded to the CPU'}" in caplog.text
    assert len(list(tmp_path.glob("validation/*.png"))) == 2


def test_insufficient_gpu_memory_is_reported_before_caching(scenes, miniature, gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0.502e9, 1e9))
    with pytest.raises(PoseAdapterError, match=r"backbone\.lora\.rank=16"):
        train([*make_training_settings(miniature, scenes, tmp_path, "sd3"), "backbone.train=true"])
    assert not list(tmp_path.glob("cache/*/*.safetensors"))

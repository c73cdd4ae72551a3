import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from poseadapter import PoseAdapterPipeline
from poseadapter.errors import PoseAdapterError

LAYOUT = {"objects": [{"caption": "a red truck", "box": [0.1, 0.2, 0.7, 0.9], "azimuth": 90}]}


@pytest.fixture
def generate(tiny_backbone):
    def run(adapter, **options):
        pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone)
        pipe.load_pose_adapter(adapter)
        generator = torch.Generator().manual_seed(0)
        return pipe(layout=LAYOUT, generator=generator, num_inference_steps=2, output_type="np", **options).images[0]

    return run


def test_the_adapter_and_each_checkpoint_generate(finished_run, generate, read_weight_files):
    final = generate(finished_run / "adapter")
    assert final.shape == (32, 32, 3)
    assert not np.allclose(final, generate(finished_run / "adapter", adapter_scale=0), atol=1e-4)
    assert not np.allclose(final, generate(finished_run / "checkpoints/step-0000002"), atol=1e-4)
    assert read_weight_files(finished_run / "checkpoints/step-0000004") == read_weight_files(finished_run / "adapter")


def test_saved_files_contain_no_backbone_or_absolute_path(finished_run, scenes, tmp_path_factory):
    checkpoint = finished_run / "checkpoints/step-0000004"
    assert len(list(checkpoint.rglob("*.safetensors"))) == 1
    record = json.loads((finished_run / "adapter/config.json").read_text())
    assert [record[key] for key in ("backbone", "resolution", "use_t5", "max_sequence_length")] == [
        "tiny-sd3",
        32,
        True,
        8,
    ]
    assert "4 steps of\n4 samples on 10 images" in (finished_run / "adapter/README.md").read_text()
    for path in [*checkpoint.iterdir(), *(finished_run / "adapter").iterdir(), finished_run / ".poseadapter.json"]:
        assert bytes(tmp_path_factory.getbasetemp()) not in path.read_bytes()
        assert path.stat().st_mode == (finished_run / "metrics.jsonl").stat().st_mode


def test_gradient_accumulation_matches_full_batch(train, finished_run, tmp_path, read_metric):
    train(tmp_path, "train.micro_batch=3")
    for name in ("train/loss", "train/gradient_norm"):
        assert read_metric(tmp_path, name) == pytest.approx(read_metric(finished_run, name), rel=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_validation_logs_metrics_without_affecting_training(train, tmp_path, read_weight_files, read_metric, precision):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    common = [f"precision={precision}", "train.steps=2"]
    train(tmp_path / "plain", *common)
    random_state = torch.get_rng_state()
    validated = tmp_path / "validated"
    train(
        validated,
        *common,
        "validation.every=1",
        "validation.pictures=1",
        "validation.rows=4",
        "log.trackers=[tensorboard]",
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert read_weight_files(validated / "adapter") == read_weight_files(tmp_path / "plain/adapter")
    assert {w.dtype for w in load_file(next(validated.glob("adapter/*.safetensors"))).values()} == {torch.float32}

    gaps = read_metric(validated, "validation/layout_gap")
    assert gaps[0] == 0 and gaps[2] != 0  # an untrained adapter ignores its layout
    assert len(list(validated.glob("validation/*.png"))) == 3
    tags = EventAccumulator(str(validated / "logs")).Reload().Tags()
    expected_tags = {
        "train/loss_inside",
        "train/loss_outside",
        "train/samples_per_second",
        "gates/00",
        "validation/layout_gap",
    }
    assert expected_tags <= set(tags["scalars"]) and tags["images"] == ["validation/picture_0"]


def test_finetune_inherits_adapter_config_and_exports_lora(
    make_overrides, finished_run, tiny_backbone, scenes, tmp_path, generate
):
    from poseadapter.cli.train import train

    start = shutil.copytree(finished_run / "adapter", tmp_path / "start")
    shutil.copytree(tiny_backbone, tmp_path / tiny_backbone.name)  # found by its name, beside the adapter
    common = ["experiment=finetune", f"data.root={scenes}", "train.steps=2", "validation.pictures=0", "log.trackers=[]"]
    frozen = [f"optim.lr.{group}=0" for group in ("encoder", "adapter", "gates")]
    lora = ["backbone.lora.rank=2", "optim.lr.lora=0.5", "device=cpu"]
    tuned = train([*common, *frozen, *lora, f"init_from={start}", f"output_dir={tmp_path / 'tuned'}"]).output_directory
    assert (tuned / "config.json").read_text() == (start / "config.json").read_text()
    image = generate(tuned)
    assert not np.allclose(image, generate(start), atol=1e-3)  # only the LoRA moved

    # Training on from it with no LoRA rank keeps the LoRA, which the adapter needs.
    continued = train(
        [*common, *frozen, "device=cpu", f"init_from={tuned}", f"output_dir={tmp_path / 'again'}"]
    ).output_directory
    assert np.array_equal(generate(continued), image)


def test_finetuned_backbone_is_saved_with_later_adapter(train, tmp_path, tiny_backbone, read_weight_files):
    text = train(tmp_path / "text", "model=none", "backbone.train=true", "train.steps=1").output_directory
    before, after = (load_file(next(root.glob("transformer/*.safetensors"))) for root in (tiny_backbone, text))
    assert before.keys() == after.keys() and not torch.equal(before["proj_out.weight"], after["proj_out.weight"])
    adapter = train(tmp_path / "layout", f"init_from={text}", "train.steps=1").output_directory
    assert read_weight_files(adapter / "transformer") == read_weight_files(text / "transformer")


def test_training_without_t5_is_recorded(train, tmp_path):
    adapter = train(tmp_path, "backbone.t5=false", "train.steps=1").output_directory
    assert json.loads((adapter / "config.json").read_text())["use_t5"] is False


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.depth=3", "model.depth is not a setting"),
        ("model.part_grid=0", "model.part_grid"),
        ("log.trackers=[tensorbord]", "tensorbord is not installed"),
        ("data.root=missing directory", "missing directory is not a dataset"),
        ("backbone.name=missing directory", "was not found"),
        ("init_from=missing directory", "is not an adapter"),
    ],
)
def test_invalid_input_is_rejected_before_model_loads(cli, make_overrides, tmp_path, monkeypatch, override, message):
    monkeypatch.setattr(PoseAdapterPipeline, "from_pretrained", None)
    result = cli("train", *make_overrides(tmp_path / "run", override))
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "run").exists()


def test_gated_backbone_error_explains_access(train, tmp_path, monkeypatch):
    from diffusers import DiffusionPipeline

    def raise_gated_error(*args, **kwargs):
        raise OSError("401: this repository is gated")

    monkeypatch.setattr(DiffusionPipeline, "load_config", raise_gated_error)
    with pytest.raises(PoseAdapterError, match="accept its licence"):
        train(tmp_path, "backbone.name=stabilityai/stable-diffusion-3.5-medium")


def test_out_of_vocabulary_words_are_rejected(train, scenes_copy, tmp_path):
    rows = scenes_copy / "metadata.jsonl"
    rows.write_text(rows.read_text().replace('"caption": "a ', '"caption": "a rusty ', 1))
    with pytest.raises(PoseAdapterError, match="rusty"):
        train(tmp_path / "run", "backbone.name=demo", f"data.root={scenes_copy}")


def test_dataset_without_objects_is_rejected(train, scenes_copy, tmp_path):
    (scenes_copy / "metadata.jsonl").write_text('{"file_name": "images/000000.png", "prompt": "a toy"}\n')
    with pytest.raises(PoseAdapterError, match="dataset annotate"):
        train(tmp_path / "run", f"data.root={scenes_copy}")


@pytest.mark.slow
def test_fullgraph_compiled_blocks_match_eager_losses(train, finished_run, tmp_path, read_metric, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    train(tmp_path, "train.compile=true", "train.gradient_checkpointing=0.5")
    assert read_metric(tmp_path, "train/loss") == pytest.approx(read_metric(finished_run, "train/loss"), rel=1e-4)


def test_size_beyond_position_embedding_is_rejected_early(train, tmp_path):
    with pytest.raises(PoseAdapterError, match="cannot generate 4096 x 4096"):
        train(tmp_path / "run", "data.resolution=4096")
    assert not (tmp_path / "run").exists()
